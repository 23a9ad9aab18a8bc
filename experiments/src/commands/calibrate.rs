//! `twinfer calibrate`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;

use super::kernels_flag::KernelsFlag;
use super::launch_args::LaunchArgs;
use super::scenario_args::{SIMULATED_SCENARIO, ScenarioArgs};
use super::validate::with_settings;
use crate::calibrate::{self, TimedOperation};
use crate::error::{Error, Result};
use crate::out_dir::{OutDir, PROFILE_FILE};
use crate::report::{self, Report};
use crate::scenario::{Registry, ScenarioBuilder};
use crate::validate::{Measurements, StartFrom};

#[derive(Args)]
pub(super) struct CalibrateArgs {
    #[command(flatten)]
    scenario: ScenarioArgs,
    /// Fit one GPU's folder of kernel tables instead of timing the scenario's backend
    #[arg(long, value_name = "DIR", conflicts_with_all = ["kernels", "hosts"])]
    tables: Option<PathBuf>,
    /// Move one operation's kernel model to a CSV of your own timings instead, with a column time_us or time_ms
    #[arg(long, value_name = "CSV", requires = "op", conflicts_with_all = ["tables", "measured", "kernels", "hosts"])]
    timings: Option<PathBuf>,
    /// The operation of those timings, on one GPU's share of the scenario's model
    #[arg(long, value_name = "NAME", requires = "timings", ignore_case = true)]
    op: Option<TimedOperation>,
    /// Fit the engines' overheads to measured runs instead, given as for `validate`. Repeat it for several
    #[arg(long, value_name = "PATH", conflicts_with_all = ["tables", "kernels", "hosts"])]
    measured: Vec<PathBuf>,
    /// Corrections to those runs, as for `validate`
    #[arg(long, value_name = "CSV", requires = "measured")]
    corrections: Option<PathBuf>,
    /// Start that fit from round guesses, and not from the profile's own figures
    #[arg(long, requires = "measured")]
    from_scratch: bool,
    #[command(flatten)]
    kernels: KernelsFlag,
    #[command(flatten)]
    launch: LaunchArgs,
}

pub(super) fn run(
    args: &CalibrateArgs,
    registry: &Registry,
    own_arguments: Option<&[OsString]>,
) -> Result<Report> {
    let registry = &args.kernels.apply(registry)?;
    let Some(folder) = &args.scenario.out else {
        return Err(Error::setting(
            "out",
            "calibrate needs --out DIR, to write the profile into",
        ));
    };
    let out = OutDir::create(folder)?;
    if !args.measured.is_empty() {
        return fit_overheads(args, registry, out);
    }
    let Some(path) = args.tables.as_ref().or(args.timings.as_ref()) else {
        return time_backend(args, registry, out, own_arguments);
    };
    let builder = args.scenario.builder(SIMULATED_SCENARIO, registry)?;
    let out = sparing_inputs_of(&builder, out)?;
    let scenario = builder.build()?;
    let refit = match args.op {
        Some(operation) => calibrate::refit_to_timings(path, operation, &scenario)?,
        None => calibrate::refit_to_tables(path, scenario.profile())?,
    };
    report::profile_keeping(&refit.profile, refit.kept, &out)
}

fn sparing_inputs_of(builder: &ScenarioBuilder, out: OutDir) -> Result<OutDir> {
    let out = out.with_inputs(builder.document.input_files());
    out.refuse_inputs_among(&[PROFILE_FILE])?;
    Ok(out)
}

fn fit_overheads(args: &CalibrateArgs, registry: &Registry, out: OutDir) -> Result<Report> {
    let scenario = args.scenario.scenario.as_deref();
    let measurements =
        Measurements::read_all(&args.measured, scenario, args.corrections.as_deref())?;
    let measurements = with_settings(measurements, &args.scenario.set)?.registry(registry);
    let out = out.with_inputs(measurements.input_files());
    let mut files = Vec::from_iter(measurements.gpus().map(report::fitted_profile_file));
    files.push(PROFILE_FILE.into());
    files.dedup();
    out.refuse_inputs_among(&files)?;

    let start = if args.from_scratch {
        StartFrom::Guesses
    } else {
        StartFrom::Profile
    };
    report::fitted_profiles(&measurements.fit_overheads(start)?, &out)
}

#[cfg(feature = "engine")]
fn time_backend(
    args: &CalibrateArgs,
    registry: &Registry,
    out: OutDir,
    own_arguments: Option<&[OsString]>,
) -> Result<Report> {
    let builder = args
        .scenario
        .builder(super::scenario_args::REAL_SCENARIO, registry)?;
    let out = sparing_inputs_of(&builder, out)?;
    let scenario = builder.build()?;
    let Some(launch) = args.launch.launch(&args.kernels, own_arguments)? else {
        if scenario.groups().len() > 1 {
            crate::progress::notice(
                "The link from prefill to decode is timed only with --processes, --slurm or --launcher.",
            );
        }
        return report::profile(&calibrate::from_backend(&scenario)?, &out);
    };
    let (profile, link) = crate::twins::calibrate_in_processes(&scenario, &launch)?;
    report::profile_with_link(&profile, link, &out)
}

#[cfg(not(feature = "engine"))]
fn time_backend(
    _: &CalibrateArgs,
    _: &Registry,
    _: OutDir,
    _: Option<&[OsString]>,
) -> Result<Report> {
    Err(Error::needs_engine(
        "calibrate without --tables, --timings or --measured",
    ))
}

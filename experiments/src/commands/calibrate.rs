//! `twinfer calibrate`.

use std::path::PathBuf;

use clap::Args;

use super::kernels_flag::KernelsFlag;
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
    #[arg(long, value_name = "DIR", conflicts_with = "kernels")]
    tables: Option<PathBuf>,
    /// Move one operation's kernel model to a CSV of your own timings instead, with a column time_us or time_ms
    #[arg(long, value_name = "CSV", requires = "op", conflicts_with_all = ["tables", "measured", "kernels"])]
    timings: Option<PathBuf>,
    /// The operation of those timings, on one GPU's share of the scenario's model
    #[arg(long, value_name = "NAME", requires = "timings", ignore_case = true)]
    op: Option<TimedOperation>,
    /// Fit the engines' overheads to measured runs instead, given as for `validate`. Repeat it for several
    #[arg(long, value_name = "PATH", conflicts_with_all = ["tables", "kernels"])]
    measured: Vec<PathBuf>,
    /// Corrections to those runs, as for `validate`
    #[arg(long, value_name = "CSV", requires = "measured")]
    corrections: Option<PathBuf>,
    /// Start that fit from round guesses, and not from the profile's own figures
    #[arg(long, requires = "measured")]
    from_scratch: bool,
    #[command(flatten)]
    kernels: KernelsFlag,
}

pub(super) fn run(args: &CalibrateArgs, registry: &Registry) -> Result<Report> {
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
        return time_backend(&args.scenario, registry, out);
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
fn time_backend(args: &ScenarioArgs, registry: &Registry, out: OutDir) -> Result<Report> {
    let builder = args.builder(super::scenario_args::REAL_SCENARIO, registry)?;
    let out = sparing_inputs_of(&builder, out)?;
    report::profile(&calibrate::from_backend(&builder.build()?)?, &out)
}

#[cfg(not(feature = "engine"))]
fn time_backend(_: &ScenarioArgs, _: &Registry, _: OutDir) -> Result<Report> {
    Err(Error::needs_engine(
        "calibrate without --tables, --timings or --measured",
    ))
}

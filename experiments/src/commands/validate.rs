//! `twinfer validate`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;

use super::out_args;
use super::scenario_args::parse_setting;
use crate::error::Result;
use crate::metrics::Keep;
use crate::out_dir::ResultKind;
use crate::report::{self, Report};
use crate::scenario::Registry;
use crate::validate::Measurements;

#[derive(Args)]
pub(super) struct ValidateArgs {
    /// Tables of measured runs, or files or folders of benchmark results [default: some public H100 figures]
    measured: Vec<PathBuf>,
    /// A table whose lines each give a new `value` to one `column` of the row with their `id`
    #[arg(long, value_name = "CSV", requires = "measured")]
    corrections: Option<PathBuf>,
    /// For benchmark results: how the server was set up [default: the one TOML file beside them]
    #[arg(long, value_name = "SCENARIO")]
    scenario: Option<String>,
    /// Predict each group of one model, GPU and engine by overheads that are fitted to the others alone
    #[arg(long)]
    cross_validate: bool,
    /// Then calibrate each group on so many of its own runs, and predict its others
    #[arg(long, value_name = "N", requires = "cross_validate")]
    own_runs: Option<NonZeroUsize>,
    /// Override a key in every run, as in hardware.gpu=profile.toml
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Write the results and plots into this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub(super) fn run(args: &ValidateArgs, registry: &Registry) -> Result<Report> {
    let measurements = if args.measured.is_empty() {
        if args.scenario.is_some() {
            tracing::warn!(
                "--scenario does nothing without benchmark results; name their files or folders"
            );
        }
        Measurements::built_in()
    } else {
        Measurements::read_all(
            &args.measured,
            args.scenario.as_deref(),
            args.corrections.as_deref(),
        )?
    };
    let measurements = with_settings(measurements, &args.set)?
        .registry(registry)
        .keep(Keep::Summary);
    let inputs = measurements.input_files();
    let out = out_args::open(args.out.as_ref(), ResultKind::Validation, inputs)?;
    let validation = match args.own_runs {
        Some(own_runs) => measurements.cross_validate_calibrated(own_runs)?,
        None if args.cross_validate => measurements.cross_validate()?,
        None => measurements.validate(),
    };
    report::validation(&validation, out.as_ref())
}

/// Applies `--set` options to every run.
pub(super) fn with_settings(
    mut measurements: Measurements,
    options: &[String],
) -> Result<Measurements> {
    for option in options {
        let (key, value) = parse_setting(option)?;
        measurements = measurements.set(key, value)?;
    }
    Ok(measurements)
}

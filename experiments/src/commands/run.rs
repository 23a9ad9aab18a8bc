//! `twinfer run`.

use std::ffi::OsString;

use clap::Args;

use super::kernels_flag::KernelsFlag;
use super::launch_args::LaunchArgs;
use super::scenario_args::{REAL_SCENARIO, ScenarioArgs};
use crate::error::Result;
use crate::out_dir::ResultKind;
use crate::report::{self, Report};
use crate::scenario::Registry;
use crate::twins::{self, RunOptions};

#[derive(Args)]
pub(super) struct RunArgs {
    #[command(flatten)]
    scenario: ScenarioArgs,
    #[command(flatten)]
    kernels: KernelsFlag,
    #[command(flatten)]
    launch: LaunchArgs,
}

pub(super) fn run(
    args: &RunArgs,
    registry: &Registry,
    own_arguments: Option<&[OsString]>,
) -> Result<Report> {
    let registry = &args.kernels.apply(registry)?;
    let launch = args.launch.launch(&args.kernels, own_arguments)?;
    let args = &args.scenario;
    let scenario = args.builder(REAL_SCENARIO, registry)?.build()?;
    let out = args.out_dir(ResultKind::Run, &scenario)?;
    let keep = args.records_needed();
    let measured = match launch {
        Some(launch) => twins::run_in_processes(&scenario, &launch, keep)?,
        None => twins::run_with(&scenario, RunOptions::new().keep(keep))?,
    };
    report::measured_run(&measured, out.as_ref())
}

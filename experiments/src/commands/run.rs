//! `twinfer run`.

use clap::Args;

use super::kernels_flag::KernelsFlag;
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
}

pub(super) fn run(args: &RunArgs, registry: &Registry) -> Result<Report> {
    let registry = &args.kernels.apply(registry)?;
    let args = &args.scenario;
    let scenario = args.builder(REAL_SCENARIO, registry)?.build()?;
    let out = args.out_dir(ResultKind::Run, &scenario)?;
    let measured = twins::run_with(&scenario, RunOptions::new().keep(args.records_needed()))?;
    report::measured_run(&measured, out.as_ref())
}

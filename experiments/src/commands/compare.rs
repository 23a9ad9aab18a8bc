//! `twinfer compare`.

use clap::Args;

use super::kernels_flag::KernelsFlag;
use super::scenario_args::{REAL_SCENARIO, ScenarioArgs};
use crate::error::Result;
use crate::out_dir::ResultKind;
use crate::report::{self, Report};
use crate::scenario::Registry;
use crate::twins;

#[derive(Args)]
pub(super) struct CompareArgs {
    #[command(flatten)]
    scenario: ScenarioArgs,
    /// Replay the real run's calls under this policy instead of its own
    #[arg(long, value_name = "NAME")]
    replay_policy: Option<String>,
    #[command(flatten)]
    kernels: KernelsFlag,
}

pub(super) fn run(args: &CompareArgs, registry: &Registry) -> Result<Report> {
    let registry = &args.kernels.apply(registry)?;
    let scenario = args.scenario.builder(REAL_SCENARIO, registry)?.build()?;
    let out = args.scenario.out_dir(ResultKind::Run, &scenario)?;
    let comparison = match &args.replay_policy {
        Some(policy) => twins::compare_with_replay_under(&scenario, policy)?,
        None => twins::compare(&scenario)?,
    };
    report::comparison(&comparison, out.as_ref())
}

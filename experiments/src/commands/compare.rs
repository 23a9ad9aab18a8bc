//! `twinfer compare`.

use std::ffi::OsString;

use clap::Args;

use super::kernels_flag::KernelsFlag;
use super::launch_args::LaunchArgs;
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
    #[command(flatten)]
    launch: LaunchArgs,
}

pub(super) fn run(
    args: &CompareArgs,
    registry: &Registry,
    own_arguments: Option<&[OsString]>,
) -> Result<Report> {
    let registry = &args.kernels.apply(registry)?;
    let scenario = args.scenario.builder(REAL_SCENARIO, registry)?.build()?;
    let out = args.scenario.out_dir(ResultKind::Run, &scenario)?;
    let launch = args.launch.launch(&args.kernels, own_arguments)?;
    let comparison = match (launch, args.replay_policy.as_deref()) {
        (Some(launch), policy) => twins::compare_in_processes(&scenario, &launch, policy)?,
        (None, Some(policy)) => twins::compare_with_replay_under(&scenario, policy)?,
        (None, None) => twins::compare(&scenario)?,
    };
    report::comparison(&comparison, out.as_ref())
}

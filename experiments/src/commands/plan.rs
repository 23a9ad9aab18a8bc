//! `twinfer plan`.

use super::scenario_args::{SIMULATED_SCENARIO, ScenarioArgs};
use crate::error::Result;
use crate::report::{self, Report};
use crate::scenario::Registry;

pub(super) fn run(args: &ScenarioArgs, registry: &Registry) -> Result<Report> {
    let scenario = args.builder(SIMULATED_SCENARIO, registry)?.build()?;
    report::plan(&scenario.deploy()?, args.out_dir()?.as_ref())
}

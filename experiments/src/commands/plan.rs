//! `twinfer plan`.

use super::scenario_args::{SIMULATED_SCENARIO, ScenarioArgs};
use crate::error::Result;
use crate::out_dir::ResultKind;
use crate::report::{self, Report};
use crate::scenario::Registry;

pub(super) fn run(args: &ScenarioArgs, registry: &Registry) -> Result<Report> {
    let scenario = args.builder(SIMULATED_SCENARIO, registry)?.build()?;
    let deployment = scenario.deploy()?;
    let out = args.out_dir(ResultKind::Plan, &scenario)?;
    report::plan(&deployment, out.as_ref())
}

//! `twinfer simulate`.

use super::scenario_args::{SIMULATED_SCENARIO, ScenarioArgs};
use crate::error::Result;
use crate::out_dir::ResultKind;
use crate::report::{self, Report};
use crate::scenario::Registry;
use crate::twins::{self, RunOptions};

pub(super) fn run(args: &ScenarioArgs, registry: &Registry) -> Result<Report> {
    let scenario = args.builder(SIMULATED_SCENARIO, registry)?.build()?;
    let out = args.out_dir(ResultKind::Run, &scenario)?;
    let run = twins::simulate_with(&scenario, RunOptions::new().keep(args.records_needed()))?;
    report::simulation(&scenario, &run, out.as_ref())
}

//! `twinfer run`.

use super::scenario_args::{REAL_SCENARIO, ScenarioArgs};
use crate::error::Result;
use crate::report::{self, Report};
use crate::scenario::Registry;
use crate::twins::{self, RunOptions};

pub(super) fn run(args: &ScenarioArgs, registry: &Registry) -> Result<Report> {
    let scenario = args.builder(REAL_SCENARIO, registry)?.build()?;
    let out = args.out_dir()?;
    let measured = twins::run_with(&scenario, RunOptions::new().keep(args.records_needed()))?;
    report::measured_run(&measured, out.as_ref())
}

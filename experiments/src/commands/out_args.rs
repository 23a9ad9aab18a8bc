//! `--out`. Commands open the folder before their work, so that one which cannot be made, or in which the results
//! would replace an input, is refused at once.

use std::path::PathBuf;

use crate::error::Result;
use crate::out_dir::{OutDir, RESOLVED_SCENARIO_FILE, ResultKind};
use crate::scenario::{Scenario, ScenarioBuilder};

/// The folder for a result that is made from `inputs`.
pub(crate) fn open(
    path: Option<&PathBuf>,
    kind: ResultKind,
    inputs: Vec<PathBuf>,
) -> Result<Option<OutDir>> {
    let Some(path) = path else {
        return Ok(None);
    };
    let out = OutDir::create(path)?.with_inputs(inputs);
    check(&out, kind, kind.files())?;
    Ok(Some(out))
}

/// The folder for a run or a plan. It may be made again from the folder's own scenario file, which then stays as it is.
pub(crate) fn open_for_scenario(
    path: Option<&PathBuf>,
    kind: ResultKind,
    scenario: &Scenario,
) -> Result<Option<OutDir>> {
    let Some(path) = path else {
        return Ok(None);
    };
    let out = OutDir::create(path)?.with_inputs(scenario.document.input_files());
    let mut at_stake = kind.files();
    if out.is_input(RESOLVED_SCENARIO_FILE) && has_same_scenario(&out, scenario) {
        at_stake.retain(|name| name != RESOLVED_SCENARIO_FILE);
    }
    check(&out, kind, at_stake)?;
    Ok(Some(out))
}

fn has_same_scenario(out: &OutDir, scenario: &Scenario) -> bool {
    let compare = || -> Result<bool> {
        let builder = ScenarioBuilder::load(out.path().join(RESOLVED_SCENARIO_FILE))?;
        let stored = builder.registry(&scenario.registry).build()?;
        Ok(stored.to_toml()? == scenario.to_toml()?)
    };
    compare().unwrap_or(false)
}

fn check(out: &OutDir, kind: ResultKind, at_stake: Vec<String>) -> Result<()> {
    out.refuse_inputs_among(&at_stake)?;
    for rival in out.rivals_of(kind) {
        tracing::warn!(
            "{} stays, but this result's report.html will take the place of its page",
            out.path().join(rival.main_file()).display()
        );
    }
    Ok(())
}

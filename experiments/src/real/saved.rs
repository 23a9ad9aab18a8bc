//! The scheduler's calls during a real run, as `recording.json` keeps them.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use twinfer_scheduler::{Difference, Recording};

use crate::input::typed;
use crate::registry::Plugins;
use crate::report::Report;
use crate::scenario::Scenario;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedRun {
    format: u32,
    policy: String,
    parameters: toml::Table,
    recording: Recording,
}

impl SavedRun {
    pub(crate) fn new(scenario: &Scenario, recording: Recording) -> Self {
        Self {
            format: FORMAT,
            policy: scenario.engine().policy.clone(),
            parameters: scenario.sides[0].policy.clone(),
            recording,
        }
    }

    pub(crate) fn from_json(json: Value) -> Result<Self> {
        ensure!(
            json["format"] == FORMAT,
            "it has format {}, and this release reads format {FORMAT}; upgrade twinfer",
            json["format"]
        );
        typed("", json)
    }

    /// Makes the same calls on a new scheduler, under the recorded policy or `other`.
    pub(crate) fn replay(&self, other: Option<&str>, plugins: &Plugins) -> Result<Option<Difference>> {
        let policy = match other.filter(|&name| name != self.policy) {
            Some(name) => plugins.policies.make(name, &toml::Table::new())?,
            None => plugins.policies.make(&self.policy, &self.parameters)?,
        };
        Ok(self.recording.replay(policy)?)
    }

    pub(crate) fn describe(&self, difference: Option<&Difference>) -> String {
        match difference {
            None => format!(
                "All {} decisions of the real run are made again in the replay.",
                self.recording.decisions().count()
            ),
            Some(Difference { step, recorded, replayed, .. }) => {
                format!("Decision {step} differs.\n  recorded: {}\n  replayed: {}", json!(recorded), json!(replayed))
            }
        }
    }

    pub(crate) fn report(&self, other: Option<&str>, plugins: &Plugins) -> Result<Report> {
        let difference = self.replay(other, plugins)?;
        let agreed = self.recording.decisions().take(difference.as_ref().map_or(usize::MAX, |at| at.step));
        let steps: Vec<_> = agreed.chain(difference.as_ref().map(|at| &at.replayed)).collect();
        let json = json!({"matches": difference.is_none(), "first_difference": difference, "steps": steps});
        Ok(Report { json, text: self.describe(difference.as_ref()), passed: difference.is_none() })
    }
}

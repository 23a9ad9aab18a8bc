//! The schedulers' calls during a real run, as `recording.json` keeps them.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use twinfer_scheduler::{Difference, Recording};

use crate::input::typed;
use crate::registry::Plugins;
use crate::report::Report;
use crate::scenario::{Deployment, Placed};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Worker {
    policy: String,
    parameters: toml::Table,
    recording: Recording,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedRun {
    format: u32,
    workers: Vec<Worker>,
}

#[derive(Serialize)]
pub(crate) struct Mismatch {
    worker: usize,
    #[serde(flatten)]
    difference: Difference,
}

impl SavedRun {
    /// `recordings` are in the order of the cluster's workers.
    pub(crate) fn new(
        deployment: &Deployment,
        recordings: impl Iterator<Item = Recording>,
    ) -> Self {
        let worker = |(Placed { side, .. }, recording): (&Placed, _)| Worker {
            policy: side.engine.policy.clone(),
            parameters: side.policy.clone(),
            recording,
        };
        Self {
            format: FORMAT,
            workers: deployment.workers().zip(recordings).map(worker).collect(),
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

    /// Makes the same calls on new schedulers, under the recorded policies or `other`.
    pub(crate) fn replay(
        &self,
        other: Option<&str>,
        plugins: &Plugins,
    ) -> Result<Option<Mismatch>> {
        for (
            worker,
            Worker {
                policy,
                parameters,
                recording,
            },
        ) in self.workers.iter().enumerate()
        {
            let policy = match other.filter(|name| name != policy) {
                Some(name) => plugins.policies.make(name, &toml::Table::new())?,
                None => plugins.policies.make(policy, parameters)?,
            };
            if let Some(difference) = recording.replay(policy)? {
                return Ok(Some(Mismatch { worker, difference }));
            }
        }
        Ok(None)
    }

    pub(crate) fn describe(&self, mismatch: Option<&Mismatch>) -> String {
        let count: usize = self
            .workers
            .iter()
            .map(|worker| worker.recording.decisions().count())
            .sum();
        match mismatch {
            None => format!("All {count} decisions of the real run are made again in the replay."),
            Some(Mismatch {
                worker,
                difference:
                    Difference {
                        step,
                        recorded,
                        replayed,
                        ..
                    },
            }) => {
                format!(
                    "Decision {step} of worker {worker} differs.\n  recorded: {}\n  replayed: {}",
                    json!(recorded),
                    json!(replayed)
                )
            }
        }
    }

    /// Its steps are those of the worker that differs, or else of every worker in turn.
    pub(crate) fn report(&self, other: Option<&str>, plugins: &Plugins) -> Result<Report> {
        let mismatch = self.replay(other, plugins)?;
        let steps: Vec<_> = match &mismatch {
            Some(Mismatch { worker, difference }) => self.workers[*worker]
                .recording
                .decisions()
                .take(difference.step)
                .chain([&difference.replayed])
                .collect(),
            None => self
                .workers
                .iter()
                .flat_map(|worker| worker.recording.decisions())
                .collect(),
        };
        let json =
            json!({"matches": mismatch.is_none(), "first_difference": mismatch, "steps": steps});
        Ok(Report {
            json,
            text: self.describe(mismatch.as_ref()),
            passed: mismatch.is_none(),
        })
    }
}

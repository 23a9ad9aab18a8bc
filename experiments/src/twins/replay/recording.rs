//! The schedulers' calls during a real run, as `recording.json` keeps them.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use toml::Table;
use twinfer_scheduler::{Decision, Difference, Recording};

use crate::error::{Error, ErrorKind, Result};
use crate::input::{absolute_class_name, typed};
use crate::scenario::Registry;

const FORMAT: u32 = 1;

/// Every call that the schedulers of a real run received, and what each decided.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunRecording {
    format: u32,
    workers: Vec<WorkerRecording>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct WorkerRecording {
    policy: String,
    parameters: Table,
    #[serde(default = "default_eviction")]
    eviction: String,
    #[serde(default)]
    eviction_parameters: Table,
    recording: Recording,
}

/// That of a recording which names none.
fn default_eviction() -> String {
    "lru".into()
}

/// The first decision at which a replay parts from its recording.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Mismatch {
    /// Whose decision it is.
    pub worker: usize,
    /// What was decided then, and what is now.
    #[serde(flatten)]
    pub difference: Difference,
}

impl RunRecording {
    /// `recordings` are in the order of the cluster's workers.
    #[cfg(feature = "engine")]
    pub(crate) fn new(
        deployment: &crate::scenario::Deployment,
        recordings: impl Iterator<Item = Recording>,
    ) -> Self {
        let mut workers = Vec::new();
        for (group, recording) in deployment.workers().zip(recordings) {
            workers.push(WorkerRecording {
                policy: group.settings.engine.policy.clone(),
                parameters: group.settings.policy_parameters.clone(),
                eviction: group.settings.engine.eviction.clone(),
                eviction_parameters: group.settings.eviction_parameters.clone(),
                recording,
            });
        }
        let format = FORMAT;
        Self { format, workers }
    }

    pub(super) fn from_json(json: Value) -> Result<Self> {
        match json["format"].as_u64() {
            Some(found) if found == u64::from(FORMAT) => typed("", json),
            Some(found) if found > u64::from(FORMAT) => {
                let supported = FORMAT;
                Err(ErrorKind::NewerFormat { found, supported }.into())
            }
            _ => Err(Error::malformed(format!(
                "its format is {}, which no release has written",
                json["format"]
            ))),
        }
    }

    /// How many workers were recorded.
    pub fn num_workers(&self) -> usize {
        self.workers.len()
    }

    /// One worker's decisions, in order.
    ///
    /// # Panics
    /// If there is no such worker.
    pub fn decisions(&self, worker: usize) -> impl Iterator<Item = &Decision> {
        self.workers[worker].recording.decisions()
    }

    /// Makes the same calls on new schedulers, under the recorded policies or else under `other_policy` with its
    /// default parameters. The eviction policies are the recorded ones. `None` means that every decision is the same.
    pub fn replay(
        &self,
        other_policy: Option<&str>,
        registry: &Registry,
    ) -> Result<Option<Mismatch>> {
        let other_policy = other_policy.map(absolute_class_name);
        for (worker, recorded) in self.workers.iter().enumerate() {
            let policies = &registry.policies;
            let policy = match other_policy.as_deref() {
                Some(name) if name != recorded.policy => policies.make(name, &Table::new())?,
                _ => policies.make(&recorded.policy, &recorded.parameters)?,
            };
            let evictions = &registry.evictions;
            let eviction = evictions.make(&recorded.eviction, &recorded.eviction_parameters)?;
            if let Some(difference) = recorded.recording.replay_with_eviction(policy, eviction)? {
                return Ok(Some(Mismatch { worker, difference }));
            }
        }
        Ok(None)
    }
}

//! A recording of vLLM's scheduler, and what twinfer's makes of its requests.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use twinfer_model::EngineVersion;
use twinfer_scheduler::{CacheRules, Config, Refusal, RequestId, Scheduler, StateLayout};

use super::vllm_driver::{Driver, RecordedRequest, VllmStep};
use crate::error::{Error, Locate, Result};
use crate::input::typed;
use crate::scenario::Registry;

const DEFAULT_BLOCK_SIZE: u32 = 16;
/// The first version that the preset `vllm-0.26` does not stand for.
const AFTER_VLLM_026: EngineVersion = EngineVersion::new(0, 28, 0);

#[derive(Deserialize)]
struct RecordingFile {
    vllm_version: Option<Value>,
    settings: Map<String, Value>,
    requests: Vec<RecordedRequest>,
    steps: Option<Vec<VllmStep>>,
    outcome: Option<String>,
}

/// What twinfer's scheduler does with the requests of a recording of vLLM.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct VllmReplay {
    /// Its steps.
    pub steps: Vec<VllmStep>,
    /// The requests that it refused.
    pub refused: Vec<(RequestId, Refusal)>,
    /// vLLM's steps, if the file has them.
    pub recorded: Option<Vec<VllmStep>>,
    /// Whether vLLM's queue stalled, as it does on a request that can never fit.
    pub vllm_stalled: bool,
}

impl VllmReplay {
    /// The number of the first step that is not as recorded.
    pub fn first_difference(&self) -> Option<usize> {
        let recorded = self.recorded.as_ref()?;
        let steps = self.steps.len().max(recorded.len());
        (0..steps).find(|&step| self.steps.get(step) != recorded.get(step))
    }
}

pub(super) fn replay(
    json: Value,
    other_policy: Option<&str>,
    registry: &Registry,
) -> Result<VllmReplay> {
    let mut file: RecordingFile = typed("", json)?;
    if let Some(name) = other_policy {
        file.settings.insert("policy".into(), name.into());
    }
    for (index, request) in file.requests.iter().enumerate() {
        request
            .check_lengths()
            .at(format_args!("requests[{index}]"))?;
    }
    file.requests
        .sort_by_key(|request| (request.arrival_step, request.id));
    let transfer_steps = take(&mut file.settings, "transfer_steps", NonZeroU32::MIN)?;
    let scheduler = new_scheduler(&mut file, registry)?;
    let mut driver = Driver::new(scheduler, transfer_steps);
    Ok(VllmReplay {
        steps: driver.play(&file.requests)?,
        refused: driver.refused,
        recorded: file.steps,
        vllm_stalled: file.outcome.as_deref() == Some("stalled"),
    })
}

/// Removes a setting that is no field of the scheduler's [`Config`].
fn take<T: DeserializeOwned>(
    settings: &mut Map<String, Value>,
    key: &str,
    default: T,
) -> Result<T> {
    match settings.remove(key) {
        Some(value) => typed(&format!("settings.{key}"), value),
        None => Ok(default),
    }
}

fn new_scheduler(file: &mut RecordingFile, registry: &Registry) -> Result<Scheduler> {
    let policy = take(&mut file.settings, "policy", "fcfs".to_owned())?;
    let groups = take(&mut file.settings, "state_groups", 0)?;

    let mut defaults = Config::new(DEFAULT_BLOCK_SIZE, 0, Config::MAX_TOKENS);
    defaults.keep_unwritten_blocks = true;
    defaults.cache_rules = cache_rules(file.vllm_version.as_ref());
    if groups > 0 {
        defaults.state = StateLayout::Shared { groups };
    }
    let mut config = json!(defaults);
    for (key, value) in std::mem::take(&mut file.settings) {
        let Some(field) = config.get_mut(&key) else {
            let problem = format!("settings.{key} is not a setting of the scheduler; remove it");
            return Err(Error::malformed(problem));
        };
        *field = value;
    }
    let config = typed("settings", config)?;
    let policy = registry.policies.make(&policy, &toml::Table::new())?;
    Ok(Scheduler::new(config, policy)?)
}

/// A file that names no version is taken to be of the newest.
fn cache_rules(version: Option<&Value>) -> CacheRules {
    match version.map(EngineVersion::deserialize) {
        Some(Ok(version)) if version < AFTER_VLLM_026 => CacheRules::Vllm026,
        _ => CacheRules::Vllm035,
    }
}

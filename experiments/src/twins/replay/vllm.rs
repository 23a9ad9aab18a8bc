//! Plays the steps that were recorded from vLLM's scheduler. There, a request with all its tokens computed samples
//! one, and time is counted in steps.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use twinfer_scheduler::{
    Config, Ending, Nanos, NewRequest, Outcome, Plan, Refusal, RequestId, Scheduler, SharedPrefix,
    StateLayout, StepShape,
};

use crate::error::{Error, Result};
use crate::input::typed;
use crate::scenario::Registry;

const MAX_STEPS: u64 = 1_000_000;
const DEFAULT_BLOCK_SIZE: u32 = 16;

#[derive(Deserialize)]
struct RecordingFile {
    settings: Map<String, Value>,
    requests: Vec<RecordedRequest>,
    steps: Option<Vec<VllmStep>>,
    outcome: Option<String>,
}

#[derive(Deserialize)]
struct RecordedRequest {
    id: u64,
    #[serde(default)]
    arrival_step: u64,
    prompt_len: u32,
    output_len: u32,
    #[serde(default)]
    priority: i32,
    prefix_group: Option<i64>,
    prefix_len: Option<u32>,
}

/// One step, as recordings of vLLM have it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VllmStep {
    /// Its number, from 0.
    pub step: u64,
    /// Each request with its tokens and the tokens already computed, in scheduling order.
    pub scheduled: Vec<(RequestId, u32, u32)>,
    /// The requests taken from the queue.
    pub admitted: Vec<RequestId>,
    /// The requests preempted, in order of id.
    pub preempted: Vec<RequestId>,
    /// Blocks left free.
    pub free_blocks: u32,
    /// The requests that ended, in order of id.
    pub finished: Vec<RequestId>,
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
    file.requests
        .sort_by_key(|request| (request.arrival_step, request.id));
    let mut replay = play(new_scheduler(file.settings, registry)?, &file.requests)?;
    replay.recorded = file.steps;
    replay.vllm_stalled = file.outcome.as_deref() == Some("stalled");
    Ok(replay)
}

fn new_scheduler(mut settings: Map<String, Value>, registry: &Registry) -> Result<Scheduler> {
    let policy = settings.remove("policy").unwrap_or("fcfs".into());
    let policy: String = typed("settings.policy", policy)?;
    let groups = settings.remove("state_groups").unwrap_or(0.into());
    let groups: u32 = typed("settings.state_groups", groups)?;

    let mut defaults = Config::new(DEFAULT_BLOCK_SIZE, 0, Config::MAX_TOKENS);
    defaults.keep_unwritten_blocks = true;
    if groups > 0 {
        defaults.state = StateLayout::Shared { groups };
    }
    let mut config = json!(defaults);
    for (key, value) in settings {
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

impl RecordedRequest {
    fn to_request(&self, config: &Config) -> NewRequest {
        let arrival = Nanos(self.arrival_step);
        let mut request = NewRequest::new(
            RequestId(self.id),
            arrival,
            self.prompt_len,
            self.output_len,
        );
        request.priority = self.priority;
        if let (Some(group), Some(prefix_len)) = (self.prefix_group, self.prefix_len) {
            let hashed_len = self.prompt_len.min(config.max_model_len);
            let prefix = SharedPrefix::new([group as u64].into(), prefix_len, hashed_len);
            request.hashes = Some(Arc::new(prefix.block_hashes(config.block_size)));
        }
        request
    }
}

fn play(mut scheduler: Scheduler, requests: &[RecordedRequest]) -> Result<VllmReplay> {
    let mut replay = VllmReplay::default();
    let mut requests = requests.iter().peekable();
    let mut in_flight = None;
    while requests.peek().is_some() || scheduler.has_work() {
        let number = replay.steps.len() as u64;
        if number >= MAX_STEPS {
            let problem = format!("it takes over {MAX_STEPS} steps; shorten it");
            return Err(Error::malformed(problem));
        }
        while let Some(request) = requests.next_if(|request| request.arrival_step <= number) {
            scheduler.add(request.to_request(scheduler.config()));
        }
        let (mut step, mut outcome) = plan_step(&mut scheduler, number);
        // With async scheduling, the step that completes now is the one before.
        if scheduler.config().async_scheduling {
            std::mem::swap(&mut outcome, &mut in_flight);
        }
        if let Some(outcome) = outcome {
            scheduler.complete(Nanos(number), &outcome);
        }
        for record in scheduler.take_ended() {
            match record.ending {
                Ending::Refused(refusal) => replay.refused.push((record.id, refusal)),
                _ => step.finished.push(record.id),
            }
        }
        step.finished.sort_unstable();
        replay.steps.push(step);
    }
    Ok(replay)
}

/// What is decided, and the outcome of the batch if there is one.
fn plan_step(scheduler: &mut Scheduler, number: u64) -> (VllmStep, Option<Outcome>) {
    let mut step = VllmStep {
        step: number,
        ..VllmStep::default()
    };
    let mut outcome = None;
    let mut one_step = |_: &StepShape| Nanos(1);
    if let Plan::Run(batch) = scheduler.plan(Nanos(number), &mut one_step) {
        for sequence in batch.sequences() {
            let chunk = sequence.chunk();
            step.scheduled
                .push((sequence.id(), chunk.tokens, chunk.start));
            if sequence.is_admitted() {
                step.admitted.push(sequence.id());
            }
        }
        outcome = Some(Outcome::plain(&batch));
    }
    step.preempted = scheduler.preempted().to_vec();
    step.preempted.sort_unstable();
    step.free_blocks = scheduler.load().free_blocks;
    (step, outcome)
}

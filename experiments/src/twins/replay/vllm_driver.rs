//! Drives a scheduler as the recordings of vLLM were made. Time is counted in steps. A request with all its tokens
//! computed samples one, after the drafts that its script accepts, and every copy takes the same number of steps.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU32;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use twinfer_scheduler::{
    Config, CopyId, CopyKind, CopyPlan, Ending, Nanos, NewRequest, Outcome, Plan, Refusal,
    RequestId, Scheduler, Sequence, SharedPrefix, StepShape,
};

use crate::error::{Error, Result, require};

const MAX_STEPS: u64 = 1_000_000;

#[derive(Deserialize)]
pub(super) struct RecordedRequest {
    pub(super) id: u64,
    #[serde(default)]
    pub(super) arrival_step: u64,
    prompt_len: u32,
    output_len: u32,
    #[serde(default)]
    priority: i32,
    prefix_group: Option<i64>,
    prefix_len: Option<u32>,
    /// The most drafts that each of its steps with drafts accepts. The list repeats.
    #[serde(default)]
    accepted: Vec<u32>,
}

impl RecordedRequest {
    pub(super) fn check_lengths(&self) -> Result<()> {
        for (key, tokens) in [
            ("prompt_len", self.prompt_len),
            ("output_len", self.output_len),
            ("prefix_len", self.prefix_len.unwrap_or(0)),
        ] {
            let rule = format_args!("must be at most {}", Config::MAX_TOKENS);
            require(tokens <= Config::MAX_TOKENS, key, rule)?;
        }
        Ok(())
    }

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
            request.hashes = Some(Arc::new(prefix.block_hashes_for(config)));
        }
        request
    }
}

/// One step, as recordings of vLLM have it. The optional fields are there in every step of a recording with drafts, or
/// with a host tier.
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
    /// Each request that has drafts, with their number and how many are accepted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drafts: Option<Vec<(RequestId, u32, u32)>>,
    /// Each load that begins: its request, its blocks, the tokens hit on the GPU, and those hit in all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loads: Option<Vec<(RequestId, u32, u32, u32)>>,
    /// Each store that begins: its request and its blocks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stores: Option<Vec<(RequestId, u32)>>,
    /// The request of each store that the step waits for, in order of id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flushed: Option<Vec<RequestId>>,
    /// Blocks of the host tier that hold nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_free_blocks: Option<u32>,
}

/// What the worker reports of one step.
struct StepOutput {
    outcome: Option<Outcome>,
    ended_copies: Vec<CopyId>,
}

/// A copy that no step's output has reported yet.
struct OpenCopy {
    request: RequestId,
    last_step: u64,
}

/// The drafts that each request goes on to accept.
type Scripts<'a> = HashMap<RequestId, std::iter::Cycle<std::slice::Iter<'a, u32>>>;

pub(super) struct Driver {
    scheduler: Scheduler,
    transfer_steps: u64,
    copies: BTreeMap<CopyId, OpenCopy>,
    /// With async scheduling, the output of the step before.
    in_flight: Option<StepOutput>,
    pub(super) refused: Vec<(RequestId, Refusal)>,
}

impl Driver {
    pub(super) fn new(scheduler: Scheduler, transfer_steps: NonZeroU32) -> Self {
        Self {
            scheduler,
            transfer_steps: transfer_steps.get().into(),
            copies: BTreeMap::new(),
            in_flight: None,
            refused: Vec::new(),
        }
    }

    /// `requests` are in order of arrival.
    pub(super) fn play(&mut self, requests: &[RecordedRequest]) -> Result<Vec<VllmStep>> {
        let mut steps = Vec::new();
        let mut scripts = Scripts::new();
        let mut requests = requests.iter().peekable();
        while requests.peek().is_some() || self.scheduler.has_work() || self.in_flight.is_some() {
            let number = steps.len() as u64;
            if number >= MAX_STEPS {
                let problem = format!("it takes over {MAX_STEPS} steps; shorten it");
                return Err(Error::malformed(problem));
            }
            while let Some(request) = requests.next_if(|request| request.arrival_step <= number) {
                scripts.insert(RequestId(request.id), request.accepted.iter().cycle());
                self.scheduler
                    .add(request.to_request(self.scheduler.config()));
            }
            steps.push(self.step(number, &mut scripts));
        }
        Ok(steps)
    }

    fn step(&mut self, number: u64, scripts: &mut Scripts) -> VllmStep {
        let mut step = VllmStep {
            step: number,
            ..VllmStep::default()
        };
        let outcome = self.plan(&mut step, scripts);
        if self.scheduler.config().offload_blocks > 0 {
            let copies = self.scheduler.take_copies().unwrap_or_default();
            self.start_copies(&copies, &mut step);
        }
        let ended = self
            .copies
            .extract_if(.., |_, copy| copy.last_step <= number);
        let output = StepOutput {
            outcome,
            ended_copies: ended.map(|(id, _)| id).collect(),
        };

        if let Some(earlier) = self.in_flight.take() {
            self.apply(earlier, &step);
        }
        // A step without tokens does not run ahead.
        if self.scheduler.config().async_scheduling && output.outcome.is_some() {
            self.in_flight = Some(output);
        } else {
            self.apply(output, &step);
        }
        self.note_ended(&mut step);
        step
    }

    /// Notes what is decided, and returns the outcome of the batch if there is one.
    fn plan(&mut self, step: &mut VllmStep, scripts: &mut Scripts) -> Option<Outcome> {
        let mut outcome = None;
        let mut drafts = Vec::new();
        let mut one_step = |_: &StepShape| Nanos(1);
        if let Plan::Run(batch) = self.scheduler.plan(Nanos(step.step), &mut one_step) {
            let outcome = outcome.insert(Outcome::plain(&batch));
            for (sequence, sampled) in batch.sequences().zip(&mut outcome.sampled) {
                let chunk = sequence.chunk();
                step.scheduled
                    .push((sequence.id(), chunk.tokens, chunk.start));
                if sequence.is_admitted() {
                    step.admitted.push(sequence.id());
                }
                if sequence.samples() > 1 {
                    let accepted = accepted_drafts(sequence, scripts);
                    drafts.push((sequence.id(), sequence.samples() - 1, accepted));
                    sampled.tokens += accepted as u8;
                }
            }
        }
        if self.scheduler.config().num_speculative_tokens > 0 {
            step.drafts = Some(drafts);
        }
        step.preempted = self.scheduler.preempted().to_vec();
        step.preempted.sort_unstable();
        step.free_blocks = self.scheduler.load().free_blocks;
        outcome
    }

    fn start_copies(&mut self, plan: &CopyPlan, step: &mut VllmStep) {
        let mut copies: Vec<_> = plan.copies().collect();
        copies.sort_by_key(|copy| copy.id);
        let loads = step.loads.insert(Vec::new());
        let stores = step.stores.insert(Vec::new());
        for copy in copies {
            let request = copy.request;
            let num_blocks = copy.blocks.len() as u32;
            // vLLM's worker starts a store one step late.
            let mut last_step = step.step + self.transfer_steps;
            if let Some(hit) = copy.spares {
                loads.push((request, num_blocks, hit.start, hit.start + hit.tokens));
                last_step -= 1;
            } else if copy.kind != CopyKind::Spill {
                stores.push((request, num_blocks));
            }
            self.copies.insert(copy.id, OpenCopy { request, last_step });
        }

        let flushed = step.flushed.insert(Vec::new());
        for id in &plan.flushed {
            if let Some(copy) = self.copies.get_mut(id) {
                copy.last_step = step.step;
                flushed.push(copy.request);
            }
        }
        flushed.sort_unstable();
        let host_blocks = self.scheduler.config().offload_blocks;
        step.host_free_blocks = Some(host_blocks - self.scheduler.load().host_blocks);
    }

    fn apply(&mut self, output: StepOutput, step: &VllmStep) {
        let now = Nanos(step.step);
        if let Some(outcome) = output.outcome {
            self.scheduler.complete(now, &outcome);
        }
        for id in output.ended_copies {
            self.scheduler.copied(now, id);
        }
    }

    fn note_ended(&mut self, step: &mut VllmStep) {
        for record in self.scheduler.take_ended() {
            match record.ending {
                Ending::Refused(refusal) => self.refused.push((record.id, refusal)),
                _ => step.finished.push(record.id),
            }
        }
        step.finished.sort_unstable();
    }
}

/// The dummy drafts of an admission take nothing from the script.
fn accepted_drafts(sequence: Sequence, scripts: &mut Scripts) -> u32 {
    if sequence.drafts() == 0 {
        return 0;
    }
    let script = scripts.get_mut(&sequence.id());
    let wanted = script.and_then(|script| script.next());
    wanted.map_or(0, |&wanted| wanted.min(sequence.drafts()))
}

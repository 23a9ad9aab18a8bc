//! The `slo-aware` policy.

use serde::Deserialize;

use super::interface::Policy;
use crate::blocked::Blocked;
use crate::cost::{Chunk, StepShape};
use crate::options::not_negative;
use crate::request::Request;
use crate::slo::RequestSlo;
use crate::step::Step;
use crate::units::{Nanos, RequestId};

/// A chunk that the TPOT target cuts short is a multiple of this. A smaller one wastes more of a
/// step than it saves.
const MIN_CHUNK_TOKENS: u32 = 32;
/// The most requests from each end of the queue that are weighed against each other in a step.
const MAX_CANDIDATES: usize = 64;

/// Aims at goodput. Decodes go first; prefills get as many tokens as the cost model says still keep
/// every decoding request within its TPOT target; and among prefills, the least TTFT slack goes
/// first, but those that cannot make it any more go last. A request of a class has the targets of
/// its own SLO.
#[derive(Debug, Deserialize)]
#[non_exhaustive]
pub struct SloAware {
    /// The target for the first token.
    #[serde(deserialize_with = "not_negative")]
    pub ttft_ms: f64,
    /// The target for the mean time between tokens.
    #[serde(deserialize_with = "not_negative")]
    pub tpot_ms: f64,
    /// The share of the TPOT target that is aimed at, which leaves room for the cost model's error.
    #[serde(default = "default_aim", deserialize_with = "not_negative")]
    pub aim: f64,
    /// When the steps planned so far are expected to end, if the last of them has a prefill.
    #[serde(skip)]
    busy_until: Nanos,
}

fn default_aim() -> f64 {
    0.95
}

/// The order in which prefills get tokens: by variant, and then the earliest time first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    /// The request was preempted, and its client is waiting between tokens.
    Resuming { arrival: Nanos },
    /// The request meets its TTFT target if it starts by this time.
    InTime { latest_start: Nanos },
    /// The request cannot meet its TTFT target any more.
    TooLate { arrival: Nanos },
}

/// A request, running or waiting, with a prefill to do.
#[derive(PartialEq)]
struct PendingPrefill {
    urgency: Urgency,
    id: RequestId,
    remaining: Chunk,
}

impl Policy for SloAware {
    fn plan(&mut self, step: &mut Step) {
        let max_step_time = self.max_step_time(step);
        if advance_decodes(step).is_err() {
            // Memory is short, and vLLM's pass preempts to make room.
            step.advance_running(self);
            return;
        }
        let prefills = self.prefills_by_urgency(step);
        if schedule_prefills(step, prefills, max_step_time) {
            self.busy_until = self.next_start(step) + step.estimate(&step.shape());
        }
    }
}

impl SloAware {
    /// When the step being planned is expected to start.
    fn next_start(&self, step: &Step) -> Nanos {
        self.busy_until.max(step.now())
    }

    /// The longest that the step may take. TPOT is a mean, so a request that is ahead of its target
    /// has time to lend.
    fn max_step_time(&self, step: &Step) -> Nanos {
        let start = self.next_start(step);
        let time_to_next_deadline = |request: &Request| {
            let tpot = self.aimed_tpot(request);
            match request.first_token() {
                Some(first_token) => tpot.max(first_token + tpot * request.output_len() - start),
                None => tpot,
            }
        };
        let tightest = step
            .running()
            .filter(|request| !request.is_prefilling() && request.max_tokens() > 1)
            .map(time_to_next_deadline)
            .min();
        tightest.unwrap_or(Nanos(u64::MAX))
    }

    fn aimed_tpot(&self, request: &Request) -> Nanos {
        let tpot_ms = class_slo(request).tpot.map_or(self.tpot_ms, Nanos::millis);
        Nanos::from_millis(tpot_ms * self.aim)
    }

    fn ttft(&self, request: &Request) -> Nanos {
        class_slo(request)
            .ttft
            .unwrap_or(Nanos::from_millis(self.ttft_ms))
    }

    /// The unfinished prefills, the oldest waiting requests, and the newest whose TTFT target has
    /// not passed. A short queue's requests are among both of the last two, and appear once.
    fn prefills_by_urgency(&self, step: &Step) -> Vec<PendingPrefill> {
        let unfinished = step.running().filter(|request| request.is_prefilling());
        let oldest = step.waiting().take(MAX_CANDIDATES);
        let is_in_time = |request: &&Request| request.arrival() + self.ttft(request) > step.now();
        // Past a late request, only one of another class can still be in time.
        let newest = step
            .waiting()
            .rev()
            .take_while(|request| is_in_time(request) || !request.class().is_empty())
            .take(MAX_CANDIDATES)
            .filter(is_in_time);
        let mut prefills: Vec<PendingPrefill> = unfinished
            .chain(oldest)
            .chain(newest)
            .map(|request| PendingPrefill::new(step, request, self.ttft(request)))
            .collect();
        prefills.sort_unstable_by_key(|prefill| (prefill.urgency, prefill.id));
        prefills.dedup();
        prefills
    }
}

/// No bounds for a request without a class, so that the policy's own targets hold for it.
fn class_slo(request: &Request) -> RequestSlo {
    if request.class().is_empty() {
        RequestSlo::default()
    } else {
        request.slo()
    }
}

impl PendingPrefill {
    fn new(step: &Step, request: &Request, ttft: Nanos) -> Self {
        let arrival = request.arrival();
        let remaining = Chunk {
            start: request.computed(),
            tokens: request.num_tokens() - request.computed(),
        };
        // A recording keeps the cost model's answers in order, so this asks even for a request that
        // is resuming: leaving the question out would change the replay of existing recordings.
        let latest_start = latest_start(step, remaining, arrival + ttft);
        let urgency = if request.output_len() > 0 {
            Urgency::Resuming { arrival }
        } else if let Some(latest_start) = latest_start {
            Urgency::InTime { latest_start }
        } else {
            Urgency::TooLate { arrival }
        };
        Self {
            urgency,
            id: request.id(),
            remaining,
        }
    }
}

/// The last time at which a step of `prefill` alone can start and end by `deadline`, unless that
/// time has passed.
fn latest_start(step: &Step, prefill: Chunk, deadline: Nanos) -> Option<Nanos> {
    if deadline <= step.now() {
        return None;
    }
    let latest = deadline - step.estimate(&StepShape::of_prefill(prefill));
    if latest < step.now() {
        return None;
    }
    Some(latest)
}

/// Gives each decoding request its tokens, and stops at the first that lacks a block.
fn advance_decodes(step: &mut Step) -> Result<(), Blocked> {
    let decoding: Vec<RequestId> = step
        .running()
        .filter(|request| !request.is_prefilling())
        .map(Request::id)
        .collect();
    for id in decoding {
        if step.advance(id, u32::MAX) == Err(Blocked::Memory) {
            return Err(Blocked::Memory);
        }
    }
    Ok(())
}

/// Adds prefills in order while the step stays within `max_step_time`. Returns whether it added
/// any.
fn schedule_prefills(step: &mut Step, prefills: Vec<PendingPrefill>, max_step_time: Nanos) -> bool {
    let mut added_any = false;
    let mut may_admit = true;
    for PendingPrefill { id, remaining, .. } in prefills {
        let is_waiting = remaining.start == 0;
        if step.budget() == 0 || (is_waiting && !may_admit) {
            continue;
        }
        let tokens = largest_chunk(step, remaining, max_step_time);
        if tokens == 0 {
            break;
        }
        let result = if is_waiting {
            step.admit(id, tokens)
        } else {
            step.advance(id, tokens)
        };
        match result {
            Ok(_) => added_any = true,
            // Nobody overtakes a request that waits for a running slot or for memory.
            Err(Blocked::Seats | Blocked::Memory) => may_admit = false,
            Err(_) => {}
        }
    }
    added_any
}

/// The most of `remaining` that the step can take within `max_step_time`; 0 if not even the
/// smallest chunk.
fn largest_chunk(step: &Step, remaining: Chunk, max_step_time: Nanos) -> u32 {
    let planned = step.shape();
    let fits = |tokens: u32| {
        let samples = if tokens == remaining.tokens { 1 } else { 0 };
        let mut shape = planned.clone();
        shape.push(
            Chunk {
                tokens,
                ..remaining
            },
            samples,
        );
        step.estimate(&shape) <= max_step_time
    };
    let max_tokens = remaining.tokens.min(step.budget());
    if fits(max_tokens) {
        return max_tokens;
    }
    // Bisects, in units of the smallest chunk.
    let mut fitting = 0;
    let mut too_many = max_tokens.div_ceil(MIN_CHUNK_TOKENS);
    while too_many - fitting > 1 {
        let middle = u32::midpoint(fitting, too_many);
        if fits(middle * MIN_CHUNK_TOKENS) {
            fitting = middle;
        } else {
            too_many = middle;
        }
    }
    fitting * MIN_CHUNK_TOKENS
}

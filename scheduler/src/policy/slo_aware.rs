use serde::Deserialize;

use super::not_negative;
use crate::{Chunk, Nanos, Policy, Request, RequestId, Step};

/// A smaller chunk wastes more of a step than it saves.
const SMALLEST_CHUNK: u32 = 32;
/// The most requests that are weighed against each other in a step.
const WINDOW: usize = 64;

/// Aims at goodput. Decodes go first; prefills get as many tokens as the cost model says still keep every decoding
/// request within its TPOT target; and among prefills, the least TTFT slack goes first, but those that cannot make it
/// any more go last.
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
    #[serde(default = "usual_aim", deserialize_with = "not_negative")]
    pub aim: f64,
    /// When the steps planned so far are expected to end, if the last of them has a prefill.
    #[serde(skip)]
    busy_until: Nanos,
}

fn usual_aim() -> f64 {
    0.95
}

impl SloAware {
    /// The longest that the step may take. TPOT is a mean, so a request that is ahead of its target has time to lend.
    fn allowance(&self, step: &Step) -> Nanos {
        let (tpot, start) = (
            Nanos::from_millis(self.tpot_ms * self.aim),
            self.busy_until.max(step.now()),
        );
        let decoding = step
            .running()
            .filter(|request| !request.is_prefilling() && request.max_tokens() > 1);
        let lead = |request: &Request| {
            request
                .first_token()
                .map_or(tpot, |first| first + tpot * request.output_len() - start)
        };
        decoding
            .map(lead)
            .min()
            .map_or(Nanos(u64::MAX), |lead| lead.max(tpot))
    }

    /// The prefills, running or waiting, in the order in which they get tokens, each with what it has yet to compute.
    fn by_slack(&self, step: &Step) -> Vec<(RequestId, Chunk)> {
        let ttft = Nanos::from_millis(self.ttft_ms);
        let hopeful = step
            .waiting()
            .rev()
            .take_while(|request| request.arrival() + ttft > step.now());
        let unfinished = step.running().filter(|request| request.is_prefilling());
        let candidates: Vec<&Request> = unfinished
            .chain(step.waiting().take(WINDOW))
            .chain(hopeful.take(WINDOW))
            .collect();
        let weigh = |request: &Request| {
            let rest = Chunk {
                start: request.computed(),
                tokens: request.known() - request.computed(),
            };
            let mut alone = crate::StepShape::default();
            alone.push(rest, 1);
            let deadline = request.arrival() + ttft;
            let latest_start = (deadline > step.now()).then(|| deadline - step.estimate(&alone));
            let order = match latest_start.filter(|&latest| latest >= step.now()) {
                _ if request.output_len() > 0 => (0, request.arrival()),
                Some(latest) => (1, latest),
                None => (2, request.arrival()),
            };
            (order, request.id(), rest)
        };
        let mut weighed: Vec<_> = candidates.into_iter().map(weigh).collect();
        weighed.sort_unstable_by_key(|&(order, id, _)| (order, id));
        weighed.dedup();
        weighed
            .into_iter()
            .map(|(_, id, rest)| (id, rest))
            .collect()
    }
}

/// The most of `rest` that the step can take within `allowance`; 0 if not even the smallest chunk.
fn largest_chunk(step: &Step, rest: Chunk, allowance: Nanos) -> u32 {
    let planned = step.shape();
    let fits = |tokens: u32| {
        let mut shape = planned.clone();
        shape.push(Chunk { tokens, ..rest }, u32::from(tokens == rest.tokens));
        step.estimate(&shape) <= allowance
    };
    let most = rest.tokens.min(step.budget());
    if fits(most) {
        return most;
    }
    let (mut fitting, mut too_many) = (0, most.div_ceil(SMALLEST_CHUNK));
    while too_many - fitting > 1 {
        let middle = fitting.midpoint(too_many);
        *(if fits(middle * SMALLEST_CHUNK) {
            &mut fitting
        } else {
            &mut too_many
        }) = middle;
    }
    fitting * SMALLEST_CHUNK
}

impl Policy for SloAware {
    fn plan(&mut self, step: &mut Step) {
        let decoding: Vec<RequestId> = step
            .running()
            .filter(|r| !r.is_prefilling())
            .map(Request::id)
            .collect();
        let (allowance, mut prefills) = (self.allowance(step), false);
        if decoding
            .into_iter()
            .any(|id| step.advance(id, u32::MAX) == Err(crate::Blocked::Memory))
        {
            return step.advance_running(self);
        }
        let mut admitting = true;
        for (id, rest) in self.by_slack(step) {
            if step.budget() == 0 || (rest.start == 0 && !admitting) {
                continue;
            }
            let tokens = largest_chunk(step, rest, allowance);
            if tokens == 0 {
                break;
            }
            let moved = if rest.start > 0 {
                step.advance(id, tokens)
            } else {
                step.admit(id, tokens)
            };
            // Nobody overtakes a request that waits for a seat or for memory.
            admitting &= !matches!(moved, Err(crate::Blocked::Seats | crate::Blocked::Memory));
            prefills |= moved.is_ok();
        }
        if prefills {
            self.busy_until = self.busy_until.max(step.now()) + step.estimate(&step.shape());
        }
    }
}

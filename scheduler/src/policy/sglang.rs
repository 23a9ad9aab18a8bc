//! The `sglang` policy. SGLang says "retract" where vLLM says "preempt".

use std::cmp::Reverse;
use std::num::NonZeroU32;

use serde::Deserialize;

use super::interface::Policy;
use crate::options::not_negative;
use crate::rank::Rank;
use crate::request::Request;
use crate::step::Step;
use crate::units::RequestId;

// The constants of SGLang 1.0.1's admission rule.
/// The most future output that counts for one request.
const MAX_RESERVED_OUTPUT: u32 = 4096;
/// The new-token ratio at the start, before `schedule_conservativeness` scales it.
const INITIAL_NEW_TOKEN_RATIO: f64 = 0.7;
/// The ratio falls linearly to this share of its initial value.
const MIN_NEW_TOKEN_RATIO_FACTOR: f64 = 0.14;
/// The decode steps that the fall takes.
const NEW_TOKEN_RATIO_DECAY_STEPS: f64 = 600.0;
/// After a retraction, the ratio is set as if each request had decoded for this many more steps.
const RETRACT_DECODE_STEPS: u64 = 20;

/// SGLang's scheduler: a prefill batch runs alone whenever one can be formed, admission sets memory
/// aside for future output, and the requests with the least output are retracted when decoding runs
/// out of memory.
#[derive(Debug, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Sglang {
    /// Scales the share of future output that is set aside. It matters only when memory binds.
    #[serde(deserialize_with = "not_negative")]
    pub schedule_conservativeness: f64,
    /// Lets decodes share a step with a prefill batch.
    pub enable_mixed_chunk: bool,
    /// A prefill batch takes no further request that would bring it to this many tokens. It never cuts one.
    pub max_prefill_tokens: Option<NonZeroU32>,
    /// The most requests in a prefill batch.
    pub prefill_max_requests: Option<NonZeroU32>,
    /// The share of future output that is set aside, once it has left its initial value.
    #[serde(skip)]
    new_token_ratio: Option<f64>,
}

impl Default for Sglang {
    fn default() -> Self {
        Self {
            schedule_conservativeness: 1.0,
            enable_mixed_chunk: false,
            max_prefill_tokens: None,
            prefill_max_requests: None,
            new_token_ratio: None,
        }
    }
}

impl Policy for Sglang {
    fn can_skip(&self) -> bool {
        !self.enable_mixed_chunk
    }

    fn rank(&self, _: &Request) -> Rank {
        Rank::BACK
    }

    fn victim(&self, step: &Step) -> Option<RequestId> {
        step.running()
            .min_by_key(|request| (request.output_len(), Reverse(request.prompt_len())))
            .map(Request::id)
    }

    fn plan(&mut self, step: &mut Step) {
        for _ in 0..step.skipped_steps() {
            self.new_token_ratio = Some(self.decayed_ratio());
        }
        if step.num_running() == 0 {
            self.new_token_ratio = None;
        }
        if self.enable_mixed_chunk {
            decode_without_retracting(step);
        }
        let budget_before = step.budget();
        self.prefill(step);
        if step.budget() == budget_before {
            self.decode(step);
        }
    }
}

impl Sglang {
    /// Goes on with the unfinished prefills and, if they all got tokens, admits new requests.
    fn prefill(&self, step: &mut Step) {
        let unfinished: Vec<RequestId> = step
            .running()
            .filter(|request| request.is_prefilling())
            .map(Request::id)
            .collect();
        let num_unfinished = unfinished.len() as u32;
        for id in unfinished {
            if step.advance(id, u32::MAX).is_err() {
                return;
            }
        }
        if step.admit_loaded().is_ok()
            && step.table.has_free_running_slot()
            && step.head().is_some()
        {
            self.admit_while_output_fits(step, num_unfinished);
        }
    }

    /// Admits from the head of the queue while the free blocks cover what is set aside. The batch has
    /// `num_prefills` so far.
    fn admit_while_output_fits(&self, step: &mut Step, mut num_prefills: u32) {
        let mut reserved = self.reserved_tokens(step);
        while let Some(head) = step.head() {
            let uncached = head.num_tokens() - step.cached_tokens(head);
            if num_prefills > 0 && self.is_batch_full(step, num_prefills, uncached) {
                return;
            }
            let uncached = f64::from(uncached);
            let needed = uncached + f64::from(future_output(head, head.output_len()));
            if step.num_running() > 0 && reserved + needed >= step.free_tokens() as f64 {
                return;
            }
            let allocated = match step.admit(head.id(), u32::MAX) {
                // A transfer or a load takes the blocks of the whole prompt at once.
                Ok(0) => uncached,
                Ok(tokens) => f64::from(tokens),
                Err(_) => return,
            };
            reserved += needed - allocated;
            num_prefills += 1;
        }
    }

    /// Whether a batch of `num_prefills` is closed to a prompt with so many `uncached` tokens.
    fn is_batch_full(&self, step: &Step, num_prefills: u32, uncached: u32) -> bool {
        let tokens = step.config().max_num_batched_tokens - step.budget();
        // As in SGLang 1.0, a bound that is not below the budget has no effect.
        let is_over = |max: NonZeroU32| {
            max.get() < step.config().max_num_batched_tokens
                && tokens.saturating_add(uncached) >= max.get()
        };
        self.max_prefill_tokens.is_some_and(is_over)
            || self
                .prefill_max_requests
                .is_some_and(|max| num_prefills >= max.get())
    }

    /// The tokens that are set aside for the running requests.
    fn reserved_tokens(&self, step: &Step) -> f64 {
        let mut future: u64 = 0;
        let mut uncomputed: u64 = 0;
        for (request, lag) in step.table.running_with_lags() {
            let output_len = request.output_len() + lag.completed;
            let num_tokens = request.prompt_len() + output_len;
            future += u64::from(future_output(request, output_len));
            uncomputed += u64::from(num_tokens.saturating_sub(request.computed() + lag.planned));
        }
        self.ratio() * future as f64 + uncomputed as f64
    }

    fn decode(&mut self, step: &mut Step) {
        step.advance_running(self);
        if !step.preempted().is_empty() {
            self.new_token_ratio = Some(ratio_after_retraction(step));
        } else if !step.is_empty() {
            self.new_token_ratio = Some(self.decayed_ratio());
        }
    }

    fn initial_ratio(&self) -> f64 {
        (INITIAL_NEW_TOKEN_RATIO * self.schedule_conservativeness).min(1.0)
    }

    fn ratio(&self) -> f64 {
        self.new_token_ratio.unwrap_or_else(|| self.initial_ratio())
    }

    /// The ratio after one more decode step.
    fn decayed_ratio(&self) -> f64 {
        let min_ratio = self.initial_ratio() * MIN_NEW_TOKEN_RATIO_FACTOR;
        let decay = (self.initial_ratio() - min_ratio) / NEW_TOKEN_RATIO_DECAY_STEPS;
        (self.ratio() - decay).max(min_ratio)
    }
}

fn future_output(request: &Request, output_len: u32) -> u32 {
    (request.max_tokens() - output_len).min(MAX_RESERVED_OUTPUT)
}

fn ratio_after_retraction(step: &Step) -> f64 {
    let mut generated = 0;
    let mut allowed = 0;
    for request in step.running() {
        generated += u64::from(request.output_len()) + RETRACT_DECODE_STEPS;
        allowed += u64::from(request.max_tokens());
    }
    (generated as f64 / (allowed + 1) as f64).min(1.0)
}

fn decode_without_retracting(step: &mut Step) {
    let decoding: Vec<RequestId> = step
        .running()
        .filter(|request| !request.is_prefilling())
        .map(Request::id)
        .collect();
    for id in decoding {
        // A request that is blocked waits for the next decode step, which retracts if need be.
        let _ = step.advance(id, u32::MAX);
    }
}

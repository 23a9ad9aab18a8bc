use std::cmp::Reverse;

use serde::Deserialize;

use super::not_negative;
use crate::{Policy, Rank, Request, RequestId, Step};

// The constants of SGLang 1.0.1's admission rule.
const MOST_OUTPUT_RESERVED: u32 = 4096;
const INITIAL_RATIO: f64 = 0.7;
const FINAL_SHARE: f64 = 0.14;
const DECAY_STEPS: f64 = 600.0;
const STEPS_AFTER_RETRACTION: u64 = 20;

/// SGLang's scheduler: a prefill batch runs alone whenever one can be formed, admission sets memory aside for future
/// output, and the requests with the least output are retracted when decoding runs out of it.
#[derive(Debug, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Sglang {
    /// Scales the share of future output that is set aside. It matters only when memory binds.
    #[serde(deserialize_with = "not_negative")]
    pub schedule_conservativeness: f64,
    /// Lets decodes ride along in a prefill batch.
    pub enable_mixed_chunk: bool,
    /// That share, once it has left its initial value.
    #[serde(skip)]
    ratio: Option<f64>,
}

impl Default for Sglang {
    fn default() -> Self {
        Self {
            schedule_conservativeness: 1.0,
            enable_mixed_chunk: false,
            ratio: None,
        }
    }
}

fn future_output(request: &Request) -> f64 {
    (request.max_tokens() - request.output_len())
        .min(MOST_OUTPUT_RESERVED)
        .into()
}

impl Sglang {
    fn initial_ratio(&self) -> f64 {
        (INITIAL_RATIO * self.schedule_conservativeness).min(1.0)
    }

    fn ratio(&self) -> f64 {
        self.ratio.unwrap_or_else(|| self.initial_ratio())
    }

    fn prefill(&self, step: &mut Step) {
        let unfinished: Vec<RequestId> = step
            .running()
            .filter(|r| r.is_prefilling())
            .map(Request::id)
            .collect();
        if !unfinished
            .into_iter()
            .all(|id| step.advance(id, u32::MAX).is_ok())
            || step.head().is_none()
        {
            return;
        }
        let unfilled =
            |request: &Request| f64::from(request.known().saturating_sub(request.computed()));
        let mut promised: f64 = step
            .running()
            .map(|r| self.ratio() * future_output(r) + unfilled(r))
            .sum();
        while let Some(head) = step.head() {
            let unfilled = f64::from(head.known() - step.cached_tokens(head));
            let (id, need) = (head.id(), unfilled + future_output(head));
            if step.running().len() > 0 && promised + need >= step.free_tokens() as f64 {
                return;
            }
            let Ok(tokens) = step.admit(id, u32::MAX) else {
                return;
            };
            // A transfer takes the blocks of the whole prompt at once.
            promised += if tokens == 0 {
                need - unfilled
            } else {
                need - f64::from(tokens)
            };
        }
    }

    fn decode(&mut self, step: &mut Step) {
        step.advance_running(self);
        if !step.preempted().is_empty() {
            let generated: u64 = step
                .running()
                .map(|r| u64::from(r.output_len()) + STEPS_AFTER_RETRACTION)
                .sum();
            let allowed: u64 = step.running().map(|r| u64::from(r.max_tokens())).sum();
            self.ratio = Some((generated as f64 / (allowed + 1) as f64).min(1.0));
        } else if !step.is_empty() {
            let floor = self.initial_ratio() * FINAL_SHARE;
            self.ratio =
                Some((self.ratio() - (self.initial_ratio() - floor) / DECAY_STEPS).max(floor));
        }
    }

    /// Advances only the requests that decode, and retracts nobody.
    fn ride_along(step: &mut Step) {
        let decoding: Vec<RequestId> = step
            .running()
            .filter(|r| !r.is_prefilling())
            .map(Request::id)
            .collect();
        for id in decoding {
            // One that is blocked waits for the next decode step, which retracts if need be.
            let _ = step.advance(id, u32::MAX);
        }
    }
}

impl Policy for Sglang {
    fn rank(&self, _: &Request) -> Rank {
        Rank::BACK
    }

    fn victim(&self, step: &Step) -> Option<RequestId> {
        step.running()
            .min_by_key(|request| (request.output_len(), Reverse(request.prompt_len())))
            .map(Request::id)
    }

    fn plan(&mut self, step: &mut Step) {
        if step.running().len() == 0 {
            self.ratio = None;
        }
        if self.enable_mixed_chunk {
            Self::ride_along(step);
        }
        let budget = step.budget();
        self.prefill(step);
        if step.budget() == budget {
            self.decode(step);
        }
    }
}

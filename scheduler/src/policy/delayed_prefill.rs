use serde::Deserialize;

use super::not_negative;
use crate::{Nanos, Policy, Step};

/// Holds prefills back while others decode, so that several share a step. This is vLLM's former
/// `--scheduler-delay-factor`: the oldest must have waited for that share of the time that the last prefill step took.
#[derive(Debug, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DelayedPrefill {
    /// That share.
    #[serde(deserialize_with = "not_negative", alias = "scheduler_delay_factor")]
    pub delay_factor: f64,
    /// The least that the oldest waits.
    #[serde(deserialize_with = "not_negative")]
    pub delay_ms: f64,
    #[serde(skip)]
    last_prefill: Nanos,
}

impl Default for DelayedPrefill {
    fn default() -> Self {
        Self {
            delay_factor: 0.3,
            delay_ms: 0.0,
            last_prefill: Nanos::ZERO,
        }
    }
}

impl Policy for DelayedPrefill {
    fn plan(&mut self, step: &mut Step) {
        step.advance_running(self);
        let delay = Nanos::from_millis(
            self.delay_ms
                .max(self.delay_factor * self.last_prefill.millis()),
        );
        let is_due = step
            .head()
            .is_some_and(|head| step.running().len() == 0 || step.now() >= head.arrival() + delay);
        if is_due && step.preempted().is_empty() {
            let budget = step.budget();
            step.admit_waiting();
            if step.budget() < budget {
                self.last_prefill = step.estimate(&step.shape());
            }
        }
    }
}

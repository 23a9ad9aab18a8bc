//! The `delayed-prefill` policy.

use serde::Deserialize;

use super::interface::Policy;
use crate::options::not_negative;
use crate::step::Step;
use crate::units::Nanos;

const DEFAULT_DELAY_FACTOR: f64 = 0.3;

/// Holds prefills back while others decode, so that several share a step. This is vLLM's former
/// `--scheduler-delay-factor`.
#[derive(Debug, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DelayedPrefill {
    /// The oldest request waits for this share of the time that the last prefill step took.
    #[serde(deserialize_with = "not_negative", alias = "scheduler_delay_factor")]
    pub delay_factor: f64,
    /// The least that the oldest request waits.
    #[serde(deserialize_with = "not_negative")]
    pub delay_ms: f64,
    #[serde(skip)]
    last_prefill_time: Nanos,
}

impl Default for DelayedPrefill {
    fn default() -> Self {
        Self {
            delay_factor: DEFAULT_DELAY_FACTOR,
            delay_ms: 0.0,
            last_prefill_time: Nanos::ZERO,
        }
    }
}

impl DelayedPrefill {
    fn is_prefill_due(&self, step: &Step) -> bool {
        let Some(oldest) = step.head() else {
            return false;
        };
        let scaled_delay_ms = self.delay_factor * self.last_prefill_time.millis();
        let delay = Nanos::from_millis(self.delay_ms.max(scaled_delay_ms));
        step.num_running() == 0 || step.now() >= oldest.arrival() + delay
    }
}

impl Policy for DelayedPrefill {
    fn can_skip(&self) -> bool {
        true
    }

    fn preempts_last_admitted(&self) -> bool {
        true
    }

    fn plan(&mut self, step: &mut Step) {
        step.advance_running(self);
        if self.is_prefill_due(step) && step.preempted().is_empty() {
            let budget_before = step.budget();
            step.admit_waiting();
            if step.budget() < budget_before {
                self.last_prefill_time = step.estimate(&step.shape());
            }
        }
    }
}

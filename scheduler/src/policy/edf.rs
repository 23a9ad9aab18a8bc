//! The `edf` policy, after the TTFT guard of Tang et al., "SCORPIO: Serving the Right Requests at
//! the Right Time for Heterogeneous SLOs in LLM Inference" (arXiv:2505.23022).

use serde::Deserialize;

use super::interface::Policy;
use crate::config::Role;
use crate::cost::StepShape;
use crate::rank::Rank;
use crate::request::Request;
use crate::step::Step;
use crate::units::Nanos;

/// The requests at the head of the queue whose deadlines are checked in a step.
const MAX_CHECKED: usize = 32;
const TOO_LATE: &str = "it could not have met its deadline";

/// Earliest deadline first. A request's deadline is that of its first token, or else that of its
/// whole answer. One without either goes last, and a preempted one first.
#[derive(Debug, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Edf {
    /// Whether to refuse a request whose prefill, after those ahead of it, would end too late.
    pub admission_control: bool,
}

impl Default for Edf {
    fn default() -> Self {
        Self {
            admission_control: true,
        }
    }
}

impl Policy for Edf {
    fn can_skip(&self) -> bool {
        true
    }

    fn preempts_last_admitted(&self) -> bool {
        true
    }

    fn rank(&self, request: &Request) -> Rank {
        if request.preemptions() > 0 {
            return Rank::FRONT;
        }
        deadline(request).map_or(Rank::BACK, Rank::from)
    }

    fn plan(&mut self, step: &mut Step) {
        step.advance_running(self);
        if self.admission_control {
            refuse_the_late(step);
        }
        if step.preempted().is_empty() {
            step.admit_waiting();
        }
    }
}

fn deadline(request: &Request) -> Option<Nanos> {
    let slo = request.slo();
    Some(request.arrival() + slo.ttft.or(slo.e2el)?)
}

fn refuse_the_late(step: &mut Step) {
    let mut busy_until = step.now();
    let mut late = Vec::new();
    for request in step.waiting().take(MAX_CHECKED) {
        let Some(deadline) = deadline(request) else {
            continue;
        };
        let first_token = busy_until + prefill_time(step, request);
        if first_token > deadline && request.preemptions() == 0 {
            late.push(request.id());
        } else {
            busy_until = first_token;
        }
    }
    for id in late {
        let _ = step.reject(id, TOO_LATE);
    }
}

/// A decode worker is sent the prompt's cache.
fn prefill_time(step: &Step, request: &Request) -> Nanos {
    if step.config().role == Role::Decode {
        return Nanos::ZERO;
    }
    step.estimate(&StepShape::of_prefill(step.uncached(request)))
}

//! The `fcfs` policy, whose every decision is the trait's default.

use serde::Deserialize;

use super::interface::Policy;

/// vLLM's default: first come, first served, and the request admitted last is preempted first.
#[derive(Debug, Default, Deserialize)]
#[non_exhaustive]
pub struct Fcfs {}

impl Policy for Fcfs {
    fn can_skip(&self) -> bool {
        true
    }

    fn preempts_last_admitted(&self) -> bool {
        true
    }
}

//! The `fcfs` policy, which is every default of the trait.

use serde::Deserialize;

use super::interface::Policy;

/// vLLM's default: first come, first served, and the request admitted last is preempted first.
#[derive(Debug, Default, Deserialize)]
#[non_exhaustive]
pub struct Fcfs {}

impl Policy for Fcfs {}

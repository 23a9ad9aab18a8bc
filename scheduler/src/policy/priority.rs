//! The `priority` policy.

use serde::Deserialize;

use super::interface::Policy;
use crate::rank::Rank;
use crate::request::Request;
use crate::step::Step;
use crate::units::RequestId;

/// vLLM's `priority`: the smallest priority is admitted first and preempted last. A waiting request
/// never evicts a running one.
#[derive(Debug, Default, Deserialize)]
#[non_exhaustive]
pub struct Priority {}

impl Policy for Priority {
    fn can_skip(&self) -> bool {
        true
    }

    fn rank(&self, request: &Request) -> Rank {
        request.priority().into()
    }

    fn victim(&self, step: &Step) -> Option<RequestId> {
        step.running()
            .max_by_key(|request| (request.priority(), request.arrival(), request.id()))
            .map(Request::id)
    }
}

use serde::Deserialize;

use crate::{Policy, Rank, Request, RequestId, Step};

/// vLLM's `priority`: the smallest priority is admitted first and preempted last. A waiting request never evicts a
/// running one.
#[derive(Debug, Default, Deserialize)]
#[non_exhaustive]
pub struct Priority {}

impl Policy for Priority {
    fn rank(&self, request: &Request) -> Rank {
        request.priority().into()
    }

    fn victim(&self, step: &Step) -> Option<RequestId> {
        step.running()
            .max_by_key(|request| (request.priority(), request.arrival(), request.id()))
            .map(Request::id)
    }
}

//! The least that a run can be followed by.

use twinfer_scheduler::{Observer, RequestRecord};

use super::stats::Stats;
use super::summary::Summary;
use crate::scenario::Scenario;

/// Keeps each request's record, and nothing of steps or tokens.
#[derive(Default)]
pub(crate) struct EndedRequests(Vec<RequestRecord>);

impl EndedRequests {
    /// It has no ITL, and nothing on the workers.
    pub(crate) fn summary(&self, scenario: &Scenario) -> Summary {
        Summary::of_requests(
            &self.0,
            Stats::default(),
            scenario.slo(),
            scenario.num_gpus(),
        )
    }
}

impl Observer for EndedRequests {
    fn ended(&mut self, record: &RequestRecord) {
        self.0.push(record.clone());
    }
}

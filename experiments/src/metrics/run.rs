//! What a run on either twin gives.

use twinfer_scheduler::{Load, Nanos, RequestRecord, StepRecord};
use twinfer_sim::TimeBreakdown;

use super::summary::Summary;
use crate::scenario::RequestFit;

/// Which of a run's records are kept beside its summary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Keep {
    /// None.
    Summary,
    /// A record of each request.
    Requests,
    /// Those, and a row for each step up to [`Run::MAX_STEPS`].
    Steps,
}

/// The results of one run, on either twin.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Run {
    /// Its figures.
    pub summary: Summary,
    /// The life of each request, in order of id, if they were [kept](Keep).
    pub requests: Vec<RequestRecord>,
    /// The steps of all workers, each worker's in order, if they were [kept](Keep).
    pub steps: Vec<StepRow>,
    /// What lies behind the summary's `requests_that_fit`.
    pub(crate) request_fit: Option<RequestFit>,
}

impl Run {
    /// Later steps are counted but not kept, which holds a timeline within what ui.perfetto.dev loads. An
    /// [`Observer`](super::Observer) sees them all.
    pub const MAX_STEPS: usize = 500_000;

    /// A run with no records.
    pub(crate) fn from_summary(summary: Summary) -> Self {
        Self {
            summary,
            requests: Vec::new(),
            steps: Vec::new(),
            request_fit: None,
        }
    }

    /// Adds where each worker group's time went, which only the simulator knows.
    pub(crate) fn set_time_breakdowns(&mut self, breakdowns: &[TimeBreakdown]) {
        for (role, breakdown) in self.summary.roles.values_mut().zip(breakdowns) {
            role.set_time_breakdown(breakdown);
        }
    }
}

/// One step of one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StepRow {
    /// The worker. Those for prefill are numbered first.
    pub worker: usize,
    /// When the device began it.
    pub start: Nanos,
    /// When the device finished it.
    pub end: Nanos,
    /// Requests that decoded, with or without drafts.
    pub decodes: u32,
    /// Requests that computed a chunk of their prompt.
    pub prefills: u32,
    /// The tokens of both.
    pub tokens: u32,
    /// The scheduler just after planning it.
    pub load: Load,
}

impl From<&StepRecord<'_>> for StepRow {
    fn from(step: &StepRecord) -> Self {
        Self {
            worker: step.worker,
            start: step.start,
            end: step.end,
            decodes: step.shape.decodes,
            prefills: step.shape.prefills.len() as u32,
            tokens: step.shape.tokens(),
            load: step.load,
        }
    }
}

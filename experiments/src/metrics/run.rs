//! What a run on either twin gives.

use std::sync::Arc;

use twinfer_scheduler::{
    Arrival, Image, Load, Nanos, RequestId, RequestRecord, SharedPrefix, StepRecord,
};
use twinfer_sim::TimeBreakdown;

use super::copy_tally::LinkCurves;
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
    /// The life of each request, in order of id, if they were [kept](Keep). Those of the warm-up are among them.
    pub requests: Vec<RequestRecord>,
    /// The steps of all workers, each worker's in order, if they were [kept](Keep).
    pub steps: Vec<StepRow>,
    /// What lies behind the summary's `requests_that_fit`.
    pub(crate) request_fit: Option<RequestFit>,
    /// One for each of `requests`, if a workload's clients sent them.
    pub(crate) sent: Vec<SentRequest>,
    /// Those of each worker group, if the steps were kept.
    pub(crate) link_curves: Vec<LinkCurves>,
    /// A twin knows each request's cached tokens, and a server's client only if the server tells it.
    pub(crate) has_cached_tokens: bool,
}

/// What it takes, beside a request's record, to send the request again.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SentRequest {
    id: RequestId,
    pub(crate) output_len: u32,
    pub(crate) max_tokens: u32,
    pub(crate) follows: Option<(RequestId, Nanos)>,
    pub(crate) prefix: Option<SharedPrefix>,
    /// `None` if it has none of them, which keeps a long run small.
    pub(crate) options: Option<Box<SentOptions>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct SentOptions {
    pub(crate) predicted_output_len: Option<u32>,
    pub(crate) timeout: Option<Nanos>,
    pub(crate) images: Option<Arc<Vec<Image>>>,
}

impl From<&Arrival> for SentRequest {
    fn from(arrival: &Arrival) -> Self {
        let request = &arrival.request;
        let options = SentOptions {
            predicted_output_len: request.predicted_output_len,
            timeout: request.timeout,
            images: request.images.clone(),
        };
        Self {
            id: request.id,
            output_len: arrival.output_len,
            max_tokens: request.max_tokens,
            follows: arrival.follows,
            prefix: arrival.prefix.clone(),
            options: (options != SentOptions::default()).then(|| Box::new(options)),
        }
    }
}

impl Run {
    /// Later steps are counted but not kept, which holds a timeline within what ui.perfetto.dev loads. An
    /// [`Observer`](super::Observer) sees them all.
    pub const MAX_STEPS: usize = 500_000;

    /// Whether it may have had more steps than it has kept.
    pub(crate) fn has_lost_steps(&self) -> bool {
        self.steps.len() == Self::MAX_STEPS || self.summary.steps > self.steps.len() as u64
    }

    /// A run with no records.
    pub(crate) fn from_summary(summary: Summary) -> Self {
        Self::with_requests(summary, Vec::new(), Vec::new())
    }

    /// The records may come in any order.
    pub(super) fn with_requests(
        summary: Summary,
        mut requests: Vec<RequestRecord>,
        mut sent: Vec<SentRequest>,
    ) -> Self {
        requests.sort_unstable_by_key(|request| request.id);
        sent.sort_unstable_by_key(|request| request.id);
        Self {
            summary,
            requests,
            sent,
            steps: Vec::new(),
            request_fit: None,
            link_curves: Vec::new(),
            has_cached_tokens: true,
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
    /// Those of the decodes.
    pub decode_tokens: u32,
    /// The tokens that the decodes attend to, summed.
    pub decode_context: u64,
    /// The tokens that the prefills' chunks come after, summed.
    pub prefill_context: u64,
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
            decode_tokens: step.shape.decode_tokens,
            decode_context: step.shape.decode_context,
            prefill_context: step
                .shape
                .prefills
                .iter()
                .map(|chunk| u64::from(chunk.start))
                .sum(),
            load: step.load,
        }
    }
}

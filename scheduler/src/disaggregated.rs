//! A request that is on a prefill worker and a decode worker, and the one record of its two parts.

use crate::record::RequestRecord;
use crate::routed_workers::Assignment;
use crate::time_split::TimeSplit;
use crate::units::Nanos;

/// Which of a cluster's two groups a worker is in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WorkerKind {
    Prefill,
    Decode,
}

impl WorkerKind {
    pub(crate) fn other(self) -> Self {
        match self {
            Self::Prefill => Self::Decode,
            Self::Decode => Self::Prefill,
        }
    }
}

/// The part of a disaggregated request that one of its two workers serves.
pub(crate) struct SubRequest {
    pub(crate) assignment: Assignment,
    pub(crate) is_ready_for_transfer: bool,
    pub(crate) has_ended: bool,
}

impl SubRequest {
    fn new(assignment: Assignment) -> Self {
        Self {
            assignment,
            is_ready_for_transfer: false,
            has_ended: false,
        }
    }
}

/// A request that is prefilled on one worker and decoded on another.
pub(crate) struct DisaggregatedRequest {
    prefill: SubRequest,
    decode: SubRequest,
    /// The prompt, less the last token, which the decode worker computes.
    pub(crate) transferred_tokens: u32,
    /// The prefill worker's record, once the request has left it.
    pub(crate) prefill_record: Option<RequestRecord>,
    /// When both workers were ready.
    pub(crate) transfer_start: Option<Nanos>,
}

impl DisaggregatedRequest {
    pub(crate) fn new(prefill: Assignment, decode: Assignment, transferred_tokens: u32) -> Self {
        Self {
            prefill: SubRequest::new(prefill),
            decode: SubRequest::new(decode),
            transferred_tokens,
            prefill_record: None,
            transfer_start: None,
        }
    }

    pub(crate) fn part_on(&mut self, kind: WorkerKind) -> &mut SubRequest {
        match kind {
            WorkerKind::Prefill => &mut self.prefill,
            WorkerKind::Decode => &mut self.decode,
        }
    }

    /// The prefill worker and the decode worker.
    pub(crate) fn workers(&self) -> [usize; 2] {
        [
            self.prefill.assignment.worker,
            self.decode.assignment.worker,
        ]
    }

    /// The record of the whole request, from that of the part that ended last.
    pub(crate) fn into_record(self, mut record: RequestRecord) -> RequestRecord {
        let [prefill_worker, decode_worker] = self.workers();
        record.prompt_len = self.transferred_tokens + 1;
        record.prefill_worker = Some(prefill_worker as u32);
        record.worker = Some(decode_worker as u32);
        let moving = self.transfer_start.map(|start| {
            let prefill_end = self.prefill_record.as_ref().map(|prefill| prefill.end);
            prefill_end.unwrap_or(record.end) - start
        });
        join_records(self.prefill_record, record, moving.unwrap_or_default())
    }
}

/// Adds what the prefill worker knows of a request to the `record` of the part that ended last. The cache was on its way
/// for the time `moving`.
pub(crate) fn join_records(
    prefill: Option<RequestRecord>,
    mut record: RequestRecord,
    moving: Nanos,
) -> RequestRecord {
    let mut after_transfer = TimeSplit::default();
    if let Some(prefill) = prefill {
        if prefill.ending.is_success() {
            after_transfer = record.time_split;
        }
        record.time_split = prefill.time_split;
        record.cached_tokens = prefill.cached_tokens;
        record.loaded_tokens = prefill.loaded_tokens;
        record.storage_tokens = prefill.storage_tokens;
        record.swaps += prefill.swaps;
        record.cache_misses = prefill.cache_misses;
        record.preemptions += prefill.preemptions;
    }

    // While one worker was ready and the other was not, the request was waiting for room.
    let split = &mut record.time_split;
    let waiting = split.transfer - moving;
    split.queue += waiting;
    split.transfer = split.transfer - waiting;
    record.time_split = record.time_split + after_transfer;
    record
}

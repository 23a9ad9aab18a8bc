//! A request on workers in other processes, and its record as its client saw it.

use crate::disaggregated::join_records;
use crate::new_request::NewRequest;
use crate::record::{Emitted, Ending, RequestRecord};
use crate::units::Nanos;

/// Where one role's router has sent a request.
#[derive(Clone, Copy)]
pub(crate) struct Destination {
    /// The router's choice, under which it is told of the request from then on.
    pub(crate) chosen: usize,
    /// The worker that has it: another, if that one was down.
    pub(crate) worker: usize,
}

pub(crate) struct RemoteRequest {
    request: NewRequest,
    pub(crate) prefill: Option<Destination>,
    pub(crate) decode: Destination,
    /// Whether a prefill worker has it, and that role's router has yet to be told of its end.
    pub(crate) is_on_prefill: bool,
    pub(crate) prefill_record: Option<RequestRecord>,
    /// How long the decode worker took to read the cache. `None` unless it has.
    pub(crate) transfer_time: Option<Nanos>,
    first_token: Option<Nanos>,
    last_token: Option<Nanos>,
    output_len: u32,
}

impl RemoteRequest {
    pub(crate) fn new(
        request: NewRequest,
        prefill: Option<Destination>,
        decode: Destination,
    ) -> Self {
        Self {
            request,
            prefill,
            decode,
            is_on_prefill: prefill.is_some(),
            prefill_record: None,
            transfer_time: None,
            first_token: None,
            last_token: None,
            output_len: 0,
        }
    }

    pub(crate) fn add_tokens(&mut self, now: Nanos, tokens: u32) -> Emitted {
        let gap = self.last_token.replace(now).map(|last| now - last);
        self.first_token.get_or_insert(now);
        self.output_len += tokens;
        Emitted::new(self.request.id, tokens, gap)
    }

    /// For a request whose worker has given no record.
    pub(crate) fn bare_record(&self, now: Nanos, ending: Ending) -> RequestRecord {
        let mut record = RequestRecord::new(&self.request, now, ending);
        record.output_len = self.output_len;
        record
    }

    /// From the decode worker's `record`, which is on that worker's clock. Time that neither worker accounts for was
    /// spent on the way between them, and counts as queueing.
    pub(crate) fn into_record(self, now: Nanos, mut record: RequestRecord) -> RequestRecord {
        if let (Some(prefill), Some(moving)) = (self.prefill_record, self.transfer_time) {
            record = join_records(Some(prefill), record, moving);
        }
        record.id = self.request.id;
        record.arrival = self.request.arrival;
        record.first_token = self.first_token;
        record.end = match self.last_token {
            Some(last_token) if record.ending.is_success() => last_token,
            _ => now,
        };
        record.worker = Some(self.decode.worker as u32);
        record.prefill_worker = self.prefill.map(|prefill| prefill.worker as u32);

        let split = &mut record.time_split;
        let at_work = split.prefill + split.transfer + split.decode + split.preempted;
        let latency = record.end - record.arrival;
        split.queue = latency - at_work;
        // The first token may have taken longer to arrive than the last.
        split.decode = split.decode - (at_work - latency);
        record
    }
}

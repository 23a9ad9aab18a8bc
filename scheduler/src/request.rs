//! One request's progress, from the time it is added until it ends.

use std::ops::{Index, IndexMut};

use crate::allocation::Allocation;
use crate::new_request::{Image, NewRequest, Turn};
use crate::rank::QueueKey;
use crate::record::{CacheMisses, Ending, RequestRecord};
use crate::slo::RequestSlo;
use crate::time_split::{Phase, PhaseClock};
use crate::units::{BlockHash, Nanos, RequestId};

/// Where a request stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RequestStatus {
    /// Added, but kept out of the queue by `scheduler_recv_interval`.
    Unreceived,
    /// In the queue: new, or preempted.
    Waiting,
    /// In the running list, with blocks.
    Running,
    /// Running, but out of that list while steps [skip over it](crate::steady_decodes).
    Steady,
    /// Holding blocks for a KV transfer, with no running slot. On a decode worker this is vLLM's
    /// `WAITING_FOR_REMOTE_KVS`.
    InTransfer,
    /// Holding blocks for a copy to the GPU, and then waiting for a running slot. It is in vLLM's
    /// second queue.
    Loading,
    /// Paused, and on its way to another worker. It keeps its blocks until it has arrived.
    Leaving,
    /// On its way from another worker, to which it still belongs.
    Arriving,
    /// Ended. The request stays in the table only until its steps in flight complete.
    Finished,
}

/// A request as a policy sees it: everything but where it will really stop.
#[derive(Debug)]
pub struct Request {
    pub(crate) new: NewRequest,
    pub(crate) status: RequestStatus,
    /// The request's number among all those added, from 1.
    pub(crate) arrival_order: u64,
    /// Its number among the requests that have been given a running slot, while it has one.
    pub(crate) admission_order: u64,
    /// The request's key in the queue, while it waits.
    pub(crate) queue_key: QueueKey,
    /// The request's blocks, while it runs or is in a transfer.
    pub(crate) allocation: Option<Box<Allocation>>,
    pub(crate) first_token: Nanos,
    pub(crate) last_token: Nanos,
    pub(crate) output_len: u32,
    /// Tokens computed once every planned step has run.
    pub(crate) num_computed_tokens: u32,
    /// Tokens in steps that are planned and have not completed.
    pub(crate) num_in_flight_tokens: u32,
    /// Output tokens that the steps in flight give if every draft is accepted.
    pub(crate) num_output_placeholders: u32,
    /// Steps in flight that give the request at least one token.
    pub(crate) num_sampling_steps: u32,
    /// Prompt tokens that the first admission found in the prefix cache.
    pub(crate) num_cached_tokens: u32,
    /// Further prompt tokens that it loaded from the lower tiers, and those of them from storage.
    pub(crate) num_loaded_tokens: u32,
    pub(crate) num_storage_tokens: u32,
    pub(crate) num_preemptions: u32,
    pub(crate) num_swaps: u32,
    pub(crate) num_migrations: u32,
    /// The drafts that its last completed step accepted, which says where its GDN state is.
    pub(crate) num_accepted_drafts: u32,
    /// The number of the last step that scheduled the request; 0 for none.
    pub(crate) last_scheduled_step: u32,
    /// Whether the request has sampled since its admission, so that drafts exist for it.
    pub(crate) is_decoding: bool,
    /// Whether the host has its cache, while it waits.
    pub(crate) is_swapped: bool,
    /// Whether a copy to its blocks has yet to end.
    pub(crate) has_open_load: bool,
    /// Whether it has ended, and the lower tiers have yet to deal with that.
    pub(crate) awaits_last_stores: bool,
    /// Its output's length when it was last picked to migrate.
    pub(crate) migrated_at: Option<u32>,
    pub(crate) clock: PhaseClock,
    pub(crate) cache_misses: CacheMisses,
}

impl Request {
    pub(crate) fn new(new: NewRequest, arrival_order: u64) -> Self {
        Self {
            clock: PhaseClock::new(Phase::Queue, new.arrival),
            cache_misses: CacheMisses::default(),
            new,
            status: RequestStatus::Unreceived,
            arrival_order,
            admission_order: 0,
            queue_key: QueueKey::UNQUEUED,
            allocation: None,
            first_token: Nanos::ZERO,
            last_token: Nanos::ZERO,
            output_len: 0,
            num_computed_tokens: 0,
            num_in_flight_tokens: 0,
            num_output_placeholders: 0,
            num_sampling_steps: 0,
            num_cached_tokens: 0,
            num_loaded_tokens: 0,
            num_storage_tokens: 0,
            num_preemptions: 0,
            num_swaps: 0,
            num_migrations: 0,
            num_accepted_drafts: 0,
            last_scheduled_step: 0,
            is_decoding: false,
            is_swapped: false,
            has_open_load: false,
            awaits_last_stores: false,
            migrated_at: None,
        }
    }

    /// The id by which the driver knows the request.
    pub fn id(&self) -> RequestId {
        self.new.id
    }

    /// When the client sent it.
    pub fn arrival(&self) -> Nanos {
        self.new.arrival
    }

    /// Prompt tokens.
    #[doc(alias = "num_prompt_tokens")]
    pub fn prompt_len(&self) -> u32 {
        self.new.prompt_len
    }

    /// The most tokens that it may generate.
    pub fn max_tokens(&self) -> u32 {
        self.new.max_tokens
    }

    /// Smaller is more urgent.
    pub fn priority(&self) -> i32 {
        self.new.priority
    }

    /// Its tenant, or its kind of traffic; empty if it has none.
    pub fn class(&self) -> &str {
        self.new.class.as_deref().unwrap_or_default()
    }

    /// Its conversation and its place there, if it is in one.
    pub fn turn(&self) -> Option<Turn> {
        self.new.turn
    }

    /// The latencies that it should stay within.
    pub fn slo(&self) -> RequestSlo {
        self.new.slo.as_deref().copied().unwrap_or_default()
    }

    /// A guess at how many tokens it will generate in all. Without one, `max_tokens`.
    pub fn predicted_output_len(&self) -> u32 {
        self.new.predicted_output_len.unwrap_or(self.new.max_tokens)
    }

    /// Prompt tokens that its first admission found in the prefix cache; 0 before that. For what a
    /// waiting request would find, ask [`Step::cached_tokens`](crate::Step::cached_tokens).
    pub fn cached_tokens(&self) -> u32 {
        self.num_cached_tokens
    }

    /// Further prompt tokens that it loaded from the lower tiers before its first admission.
    pub fn loaded_tokens(&self) -> u32 {
        self.num_loaded_tokens
    }

    /// Whether it waits with its cache swapped out to the host.
    pub fn is_swapped(&self) -> bool {
        self.is_swapped
    }

    /// Whether it is in the queue.
    pub fn is_waiting(&self) -> bool {
        self.status == RequestStatus::Waiting
    }

    /// Tokens generated so far.
    #[doc(alias = "num_output_tokens")]
    pub fn output_len(&self) -> u32 {
        self.output_len
    }

    /// Prompt plus output so far.
    #[inline]
    pub fn num_tokens(&self) -> u32 {
        self.new.prompt_len + self.output_len
    }

    /// Prompt plus output so far.
    #[deprecated(note = "use `Request::num_tokens`")]
    pub fn known(&self) -> u32 {
        self.num_tokens()
    }

    /// Tokens in its cache once every planned step has run; 0 while it waits. This is vLLM's
    /// `num_computed_tokens`.
    #[doc(alias = "num_computed_tokens")]
    pub fn computed(&self) -> u32 {
        if self.is_swapped {
            return 0;
        }
        self.num_computed_tokens
    }

    /// Whether it still has to compute its prompt (and, after a preemption, its output so far).
    pub fn is_prefilling(&self) -> bool {
        !self.is_decoding
    }

    /// How often it has been preempted.
    #[doc(alias = "num_preemptions")]
    pub fn preemptions(&self) -> u32 {
        self.num_preemptions
    }

    /// When its first token came out.
    pub fn first_token(&self) -> Option<Nanos> {
        (self.output_len > 0).then_some(self.first_token)
    }

    /// When its latest token came out.
    pub fn last_token(&self) -> Option<Nanos> {
        (self.output_len > 0).then_some(self.last_token)
    }

    /// The images and video frames in its prompt.
    pub fn images(&self) -> &[Image] {
        self.new.images.as_deref().map_or(&[], Vec::as_slice)
    }

    pub(crate) fn has_running_slot(&self) -> bool {
        matches!(self.status, RequestStatus::Running | RequestStatus::Steady)
    }

    /// Whether its computed tokens are kept, on the GPU or on the host.
    #[inline]
    pub(crate) fn has_cache(&self) -> bool {
        self.allocation.is_some() || self.is_swapped
    }

    /// Tokens computed by the steps that have completed.
    #[inline]
    pub(crate) fn num_completed_tokens(&self) -> u32 {
        self.num_computed_tokens - self.num_in_flight_tokens
    }

    /// The request's length once the steps in flight complete, if every draft is accepted.
    #[inline]
    pub(crate) fn num_tokens_with_placeholders(&self) -> u32 {
        self.num_tokens() + self.num_output_placeholders
    }

    /// A step was planned as if it would give `num_planned` tokens, and gave `num_kept`.
    #[inline]
    pub(crate) fn roll_back_rejected(&mut self, num_planned: u32, num_kept: u32) {
        self.num_output_placeholders -= num_planned;
        self.num_sampling_steps -= 1;
        self.num_computed_tokens -= num_planned - num_kept;
        self.num_accepted_drafts = num_kept.saturating_sub(1);
    }

    /// From this position on, a step is a decode.
    pub(crate) fn prefill_end(&self) -> u32 {
        self.new.prompt_len.max(self.num_tokens() - 1)
    }

    /// The hash that the driver gave for a block. Other requests can share only such a block.
    pub(crate) fn shared_block_hash(&self, block: u32) -> Option<BlockHash> {
        self.new.block_hashes().get(block as usize).copied()
    }

    /// The driver's hash for a block, or else one that is unique to this request.
    pub(crate) fn block_hash(&self, block: u32) -> BlockHash {
        self.shared_block_hash(block)
            .unwrap_or_else(|| BlockHash(!self.arrival_order).then(block.into()))
    }

    /// The record of the request, were it to end at `now`.
    pub(crate) fn record(&self, now: Nanos, ending: Ending) -> RequestRecord {
        RequestRecord {
            first_token: self.first_token(),
            output_len: self.output_len,
            cached_tokens: self.num_cached_tokens,
            loaded_tokens: self.num_loaded_tokens,
            storage_tokens: self.num_storage_tokens,
            preemptions: self.num_preemptions,
            swaps: self.num_swaps,
            migrations: self.num_migrations,
            time_split: self.clock.split_until(now),
            cache_misses: self.cache_misses,
            ..RequestRecord::new(&self.new, now, ending)
        }
    }
}

/// A request's row in the request table. Queues and batches hold this rather than the id, which
/// would cost a hash lookup per request and step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RequestIndex(pub(crate) u32);

impl Index<RequestIndex> for Vec<Request> {
    type Output = Request;

    #[inline]
    fn index(&self, index: RequestIndex) -> &Request {
        &self[index.0 as usize]
    }
}

impl IndexMut<RequestIndex> for Vec<Request> {
    #[inline]
    fn index_mut(&mut self, index: RequestIndex) -> &mut Request {
        &mut self[index.0 as usize]
    }
}

impl Index<RequestIndex> for [Request] {
    type Output = Request;

    #[inline]
    fn index(&self, index: RequestIndex) -> &Request {
        &self[index.0 as usize]
    }
}

impl IndexMut<RequestIndex> for [Request] {
    #[inline]
    fn index_mut(&mut self, index: RequestIndex) -> &mut Request {
        &mut self[index.0 as usize]
    }
}

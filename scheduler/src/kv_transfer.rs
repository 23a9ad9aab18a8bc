//! A scheduler's part in moving a request from a prefill worker to a decode worker, as vLLM does it
//! with NIXL. Both workers hold blocks meanwhile, and the request takes no running slot and cannot
//! be preempted.

use crate::config::Role;
use crate::record::Ending;
use crate::request::{Request, RequestIndex, RequestStatus};
use crate::request_table::RequestTable;
use crate::time_split::{Phase, PhaseClock};
use crate::units::{BlockId, Nanos, RequestId};

/// Where the sender or the receiver of a transfer keeps the request's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Held<'a> {
    /// Leading tokens that the worker's prefix cache had. A receiver is not sent those.
    pub cached_tokens: u32,
    /// The request's attention blocks, in token order.
    pub kv: &'a [BlockId],
    /// The request's GDN state, as one block per group of layers.
    pub state: &'a [BlockId],
}

impl RequestTable {
    /// Whether admitting `request` means making room for a transfer. A request that was preempted
    /// is computed again where it is, and a prompt of one token has nothing to send.
    pub(crate) fn needs_remote_kvs(&self, request: &Request) -> bool {
        self.config.role == Role::Decode
            && !request.new.is_whole
            && request.num_preemptions == 0
            && request.prompt_len() > 1
    }

    /// Whether a decode worker takes `request` over once its prompt has been computed.
    #[inline]
    pub(crate) fn hands_over(&self, request: &Request) -> bool {
        self.config.role == Role::Prefill && !request.new.is_whole
    }

    /// Keeps a request's blocks for its transfer, and takes it out of the running list. A request
    /// that was preempted during its last step has no blocks, and stays in the queue.
    #[cold]
    pub(crate) fn hold_for_transfer(&mut self, index: RequestIndex, now: Nanos) {
        let request = &mut self.requests[index];
        if request.allocation.is_some() {
            request.status = RequestStatus::InTransfer;
            request.clock.enter(Phase::Transfer, now);
            self.num_in_transfer += 1;
            self.ready_for_transfer.push(request.id());
            self.remove_from_running(index);
        }
    }

    pub(crate) fn held(&self, id: RequestId) -> Option<Held<'_>> {
        let request = &self.requests[self.index_in_transfer(id)?];
        let allocation = request.allocation.as_ref()?;
        let states = &allocation.states;
        Some(Held {
            cached_tokens: request.num_cached_tokens,
            kv: &allocation.kv_blocks,
            state: states.running().map_or(&[], |state| states.blocks(state)),
        })
    }

    /// A prefill worker is done with the request, and a decode worker can run it.
    pub(crate) fn finish_transfer(&mut self, now: Nanos, id: RequestId) {
        let Some(index) = self.index_in_transfer(id) else {
            return;
        };
        let request = &mut self.requests[index];
        if self.config.role == Role::Prefill {
            self.end(index, now, Ending::Length);
        } else if !request.is_decoding {
            request.num_computed_tokens = request.prompt_len() - 1;
            request.is_decoding = true;
            // The prefill worker accounts for the time up to here.
            request.clock = PhaseClock::new(Phase::Queue, now);
            self.kv_cache.cache_completed_blocks(request);
            self.finished_receiving.push_back(index);
        }
    }

    /// From now on the request is served whole. If it had been given room for its cache, it loses that, and is
    /// returned to be queued again.
    pub(crate) fn give_up_transfer(&mut self, now: Nanos, id: RequestId) -> Option<RequestIndex> {
        let index = self.index_of(id)?;
        let request = &mut self.requests[index];
        request.new.is_whole = true;
        if request.status != RequestStatus::InTransfer || request.is_decoding {
            return None;
        }
        self.num_in_transfer -= 1;
        self.kv_cache.free(request);
        request.num_computed_tokens = 0;
        request.num_cached_tokens = 0;
        request.clock.enter(Phase::Queue, now);
        Some(index)
    }

    /// Gives running slots to the requests whose cache has arrived. They already hold blocks, so
    /// they go before all others, whatever the policy.
    #[inline]
    pub(crate) fn start_received_requests(&mut self, now: Nanos) {
        while self.has_free_running_slot()
            && let Some(index) = self.finished_receiving.pop_front()
        {
            self.num_in_transfer -= 1;
            self.start_running(index, now);
        }
    }

    fn index_in_transfer(&self, id: RequestId) -> Option<RequestIndex> {
        self.index_of(id)
            .filter(|&index| self.requests[index].status == RequestStatus::InTransfer)
    }
}

//! A scheduler's part in moving a request from a prefill worker to a decode worker, as vLLM does it with NIXL. Both
//! sides hold blocks meanwhile, and the request takes no seat and cannot be preempted.

use crate::books::Books;
use crate::{BlockId, Ending, Nanos, Request, RequestId, Role};

/// Where one side of a transfer keeps the request's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Held<'a> {
    /// Leading tokens that its prefix cache had. A receiver is not sent those.
    pub cached_tokens: u32,
    /// Its attention blocks, in token order.
    pub kv: &'a [BlockId],
    /// Its GDN state, as one block per group of layers.
    pub state: &'a [BlockId],
}

impl Books {
    /// Whether admitting `request` means making room for a transfer. One that was preempted is computed again.
    pub(crate) fn receives(&self, request: &Request) -> bool {
        self.config.role == Role::Decode && request.preemptions == 0 && request.prompt_len() > 1
    }

    /// Takes a request that holds blocks out of the running list. One that was preempted meanwhile stays queued.
    #[cold]
    pub(crate) fn hold_for_transfer(&mut self, slot: u32) {
        let request = &mut self.requests[slot as usize];
        if request.holding.is_some() {
            request.parked = true;
            self.pinned += 1;
            self.ready.push(request.id());
            self.running.retain(|&other| other != slot);
        }
    }

    pub(crate) fn held(&self, id: RequestId) -> Option<Held<'_>> {
        let request = Some(self.request(self.slot(id)?)).filter(|request| request.parked)?;
        let holding = request.holding.as_ref()?;
        Some(Held {
            cached_tokens: request.cached_tokens,
            kv: holding.kv_blocks(),
            state: holding.live_state(),
        })
    }

    pub(crate) fn transferred(&mut self, now: Nanos, id: RequestId) {
        let Some(slot) = self.held(id).and(self.slot(id)) else {
            return;
        };
        let request = &mut self.requests[slot as usize];
        if self.config.role == Role::Prefill {
            self.end(slot, now, Ending::Length);
        } else if !request.decoding {
            (request.computed, request.decoding) = (request.prompt_len() - 1, true);
            self.memory.publish_processed(request);
            self.arrived.push_back(slot);
        }
    }

    /// Requests that hold transferred blocks go before all others, whatever the policy.
    pub(crate) fn seat_arrived(&mut self) {
        while self.running.len() < self.config.max_num_seqs as usize
            && let Some(slot) = self.arrived.pop_front()
        {
            self.requests[slot as usize].parked = false;
            self.pinned -= 1;
            self.running.push(slot);
        }
    }
}

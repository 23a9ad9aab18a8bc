//! Freeing a request's blocks: vLLM's `free` and `remove_skipped_blocks`.

use super::manager::KvCacheManager;
use crate::allocation::Allocation;
use crate::request::Request;

impl KvCacheManager {
    /// Leaves in the prefix cache what a request that ran to its end should. Its blocks are freed next.
    pub(crate) fn cache_finished(&mut self, request: &mut Request) {
        self.with_allocation(request, |manager, request, allocation| {
            // vLLM does this only where a connector must be shown the blocks.
            if manager.config.offload_blocks > 0 {
                manager.free_skipped_blocks(request, allocation);
            }
            manager.cache_last_decode_state(request, allocation);
            manager.deprioritize_superseded_state(request, allocation);
        });
    }

    /// The same for a request that is preempted, cancelled or refused, and may come back.
    pub(crate) fn cache_unfinished(&mut self, request: &mut Request) {
        self.with_allocation(request, |manager, request, allocation| {
            manager.cache_last_decode_state(request, allocation);
            manager.cache_private_blocks(request, allocation);
        });
    }

    /// The order of freeing is the order of eviction. vLLM frees the GDN or window groups first, and
    /// then the full-attention blocks from last to first.
    pub(crate) fn free(&mut self, request: &mut Request) {
        let Some(mut allocation) = request.allocation.take() else {
            return;
        };
        let state_pool = self.pools.state_mut();
        allocation
            .states
            .remove_before(u32::MAX, |id| state_pool.free(id));
        for &id in &allocation.draft_state_blocks {
            state_pool.free(id);
        }
        allocation
            .windows
            .remove_before(u32::MAX, |id| self.pools.kv.free(id));
        let private = allocation.private_entries;
        let (before, rest) = allocation.kv_blocks.split_at(private.start as usize);
        let (dead, after) = rest.split_at(private.len());
        for &id in after.iter().rev() {
            self.pools.kv.free(id);
        }
        self.pools.kv.free_as_dead(dead);
        for &id in before.iter().rev() {
            self.pools.kv.free(id);
        }
        self.score_freed(request);
        if let Some(to_offer) = &mut self.states_to_offer {
            to_offer.retain(|block| block.request != request.id());
        }
    }

    /// Frees the states and window blocks that a request has left behind.
    #[inline]
    pub(super) fn free_skipped_blocks(&mut self, request: &Request, allocation: &mut Allocation) {
        if self.config.caches_states() {
            self.free_old_states(request, allocation);
        }
        if self.config.has_windows() {
            self.free_blocks_behind_window(request, &mut allocation.windows);
        }
    }

    /// Frees the states that no step in flight reads and that will not be cached.
    fn free_old_states(&mut self, request: &Request, allocation: &mut Allocation) {
        let oldest_needed = match self.last_decode_state(request, allocation) {
            Some(state) => allocation.states.positions[state].block,
            None => request.num_completed_tokens().saturating_sub(1) / self.config.block_size,
        };
        let state_pool = self.pools.state_mut();
        allocation
            .states
            .remove_before(oldest_needed, |id| state_pool.free(id));
        self.score_freed(request);
    }
}

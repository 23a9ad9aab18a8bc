//! The blocks of [steady requests](crate::steady_decodes), which steps skip over.

use super::manager::KvCacheManager;
use super::pools::BlockCount;
use crate::allocation::NewStates;
use crate::config::StateLayout;
use crate::cost::Chunk;
use crate::request::Request;

/// Larger blocks are needed so seldom that a request may as well be caught up for each.
const MAX_COUNTED_BLOCK_SIZE: u32 = 256;

impl KvCacheManager {
    /// Whether a request's new blocks can be [reserved](KvCacheManager::reserve) without it. That takes
    /// a request that grows by one token a step and frees nothing, and a pool that need not know who has which block.
    pub(crate) fn can_count_blocks(&self) -> bool {
        self.config.state == StateLayout::None
            && !self.config.has_windows()
            && self.config.num_speculative_tokens == 0
            && self.pools.kv.counts_dead_blocks()
            && self.config.block_size <= MAX_COUNTED_BLOCK_SIZE
    }

    /// The first context at which a decode of `request` needs more of this manager than a reserved block.
    #[inline]
    pub(crate) fn end_of_steady_context(&self, request: &Request, counts_blocks: bool) -> u32 {
        let Some(allocation) = &request.allocation else {
            return 0;
        };
        let block_size = self.config.block_size;
        let next_full = if self.config.enable_prefix_caching {
            allocation.num_offered_tokens + block_size
        } else {
            u32::MAX
        };
        if !counts_blocks {
            return allocation.fast_path_end.min(next_full);
        }
        let hashed_tokens = request.new.block_hashes().len() as u32 * block_size;
        if allocation.num_offered_tokens < hashed_tokens {
            next_full
        } else {
            u32::MAX
        }
    }

    /// No fewer blocks than a running request takes if it gets a chunk of up to `max_tokens`.
    #[inline]
    pub(crate) fn most_blocks_for_next_chunk(
        &self,
        request: &Request,
        max_tokens: u32,
    ) -> BlockCount {
        let start = request.num_computed_tokens;
        let num_drafts = self.config.num_speculative_tokens;
        let tokens = (request.num_tokens_with_placeholders() + num_drafts - start).min(max_tokens);
        let chunk = Chunk { start, tokens };
        let Some(allocation) = &request.allocation else {
            return BlockCount::default();
        };
        if chunk.end() < allocation.fast_path_end {
            return BlockCount::default();
        }
        // A chunk that is cut short may need more states than the whole.
        let may_be_cut = request.is_prefilling() || num_drafts > 0;
        let new_states = if may_be_cut && self.config.caches_states() {
            NewStates::SnapshotAndRunning
        } else {
            self.new_states(request, allocation.states.positions.last(), chunk)
        };
        let num_entries = self.entries_with_lookahead(chunk.end());
        self.blocks_to_grow(allocation, new_states, [num_entries; 2])
    }

    /// Takes blocks for steady requests. The caller has checked that enough are free.
    #[inline]
    pub(crate) fn reserve(&mut self, num_blocks: u32) {
        self.pools.kv.reserve(num_blocks);
        self.num_reserved += num_blocks;
    }

    /// Gives a request whose counters have been caught up the blocks that were reserved for it, and
    /// offers those among its first `full_tokens` to the prefix cache.
    pub(crate) fn catch_up(&mut self, request: &mut Request, full_tokens: u32) {
        self.with_allocation(request, |manager, request, allocation| {
            let num_entries = manager.entries_with_lookahead(request.num_computed_tokens);
            let table = &mut allocation.kv_blocks;
            let num_blocks = num_entries - table.len() as u32;
            manager.pools.kv.name_reserved(table, num_blocks);
            manager.num_reserved -= num_blocks;
            manager.cache_full_blocks(request, allocation, full_tokens);
        });
    }
}

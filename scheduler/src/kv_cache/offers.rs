//! What the GPU's pools tell a host tier: the blocks that it may store, and those that a step is
//! about to overwrite.

use super::manager::{CachedStateBlock, KvCacheManager};
use super::pools::GpuBlock;
use crate::allocation::Allocation;
use crate::block_label::BlockLabel;
use crate::copy::BlockKind;
use crate::request::Request;
use crate::units::BlockId;

impl KvCacheManager {
    /// The blocks that the step being planned has claimed, to write them.
    pub(crate) fn take_claimed(&mut self) -> Vec<GpuBlock> {
        self.pools.take_claimed()
    }

    /// An admission only reads these blocks of its hit, but vLLM counts them as claimed.
    pub(super) fn claim_states_and_windows(&mut self, allocation: &Allocation) {
        for &id in allocation.states.all_blocks() {
            self.pools.state_mut().claim(id);
        }
        for &id in allocation.windows.held_blocks().flatten() {
            self.pools.kv.claim(id);
        }
    }

    /// The states that have been cached since this was last called.
    pub(crate) fn take_states_to_offer(&mut self) -> Vec<CachedStateBlock> {
        let states = self.states_to_offer.as_mut();
        states.map(std::mem::take).unwrap_or_default()
    }

    /// Whether a block that `request` has cached has stayed so.
    pub(crate) fn is_still_cached(&self, request: &Request, block: CachedStateBlock) -> bool {
        self.pools.state().hash_of(block.id) == Some(block.label.hash(request))
    }

    /// The leading entries of a request's tables that may be stored: those of its prompt that are
    /// computed, or planned to be, and have a hash.
    pub(crate) fn num_storable_entries(&self, request: &Request) -> u32 {
        if !self.config.enable_prefix_caching {
            return 0;
        }
        let hashed_tokens = request.num_tokens() - self.config.hash_lookahead();
        let num_tokens = request
            .computed()
            .min(request.prompt_len())
            .min(hashed_tokens);
        num_tokens / self.config.block_size
    }

    /// The blocks at those entries from `first` on, in order. Of a window group, only those that the
    /// GPU has cached count.
    pub(crate) fn storable_blocks(
        &self,
        request: &Request,
        first: u32,
    ) -> Vec<(BlockLabel, BlockId)> {
        let Some(allocation) = &request.allocation else {
            return Vec::new();
        };
        let mut blocks = Vec::new();
        for entry in first..self.num_storable_entries(request) {
            for (group, table) in allocation.windows.tables().enumerate() {
                let id = table[entry as usize];
                if self.pools.kv.hash_of(id).is_some() {
                    blocks.push((BlockLabel::new(BlockKind::Window, group, entry), id));
                }
            }
            if let Some(&id) = allocation.kv_blocks.get(entry as usize) {
                blocks.push((BlockLabel::attention(entry), id));
            }
        }
        blocks
    }
}

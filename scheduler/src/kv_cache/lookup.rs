//! What a request finds in the prefix cache. Nothing here changes the cache.

use super::manager::KvCacheManager;
use crate::config::Role;
use crate::new_request::NewRequest;
use crate::request::Request;
use crate::units::{BlockHash, BlockId};

/// The cached blocks from which a waiting request could resume.
#[derive(Default)]
pub(crate) struct CacheHit {
    pub(crate) num_tokens: u32,
    /// Where the attention blocks stop matching, if that is past the last cached state.
    pub(crate) shared_prefix_end: Option<u32>,
    pub(super) kv_blocks: Vec<BlockId>,
    /// For a hybrid model, the state at the end of `kv_blocks`, and its hash.
    pub(super) state_blocks: Vec<BlockId>,
    pub(super) state_hash: Option<BlockHash>,
}

impl KvCacheManager {
    /// The longest cached prefix, as in vLLM's `find_longest_cache_hit`. A hybrid model also needs
    /// the state at exactly its end.
    pub(crate) fn find_longest_hit(&self, request: &Request) -> CacheHit {
        let mut hit = self.find_attention_hit(request);
        if self.config.caches_states() {
            self.shorten_to_cached_state(request, &mut hit);
        }
        hit
    }

    /// The longest prefix whose attention blocks are cached, whatever the states.
    pub(super) fn find_attention_hit(&self, request: &Request) -> CacheHit {
        let hashes = (0..).map(|block| request.block_hash(block));
        let kv_blocks = self.cached_kv_blocks(request.num_tokens(), hashes);
        CacheHit {
            num_tokens: kv_blocks.len() as u32 * self.config.block_size,
            kv_blocks,
            ..CacheHit::default()
        }
    }

    fn shorten_to_cached_state(&self, request: &Request, hit: &mut CacheHit) {
        let matched_tokens = hit.num_tokens;
        while let Some(last_block) = hit.kv_blocks.len().checked_sub(1) {
            let hash = request.block_hash(last_block as u32);
            if let Some(state_blocks) = self.pools.cached_state(hash) {
                hit.state_blocks = state_blocks;
                hit.state_hash = Some(hash);
                break;
            }
            hit.kv_blocks.pop();
        }
        hit.num_tokens = hit.kv_blocks.len() as u32 * self.config.block_size;
        if hit.num_tokens < matched_tokens {
            hit.shared_prefix_end = Some(matched_tokens);
        }
    }

    /// The tokens that a request which has not been added would find, up to the first block that is
    /// still being written.
    pub(crate) fn count_cached_tokens(
        &self,
        request: &NewRequest,
        is_being_written: impl Fn(BlockId) -> bool,
    ) -> u32 {
        let hashes = request.block_hashes();
        let blocks = self.cached_kv_blocks(request.prompt_len, hashes.iter().copied());
        let num_written = blocks
            .iter()
            .take_while(|&&id| !is_being_written(id))
            .count();
        // A decode worker is sent the state with the transfer.
        let needs_state = self.config.caches_states() && self.config.role != Role::Decode;
        let last_block = hashes[..num_written]
            .iter()
            .rposition(|&hash| !needs_state || self.pools.cached_state(hash).is_some());
        last_block.map_or(0, |block| (block as u32 + 1) * self.config.block_size)
    }

    /// The cached attention blocks for the leading `hashes`. At least one of `num_tokens` is left
    /// to compute, since the request needs logits.
    fn cached_kv_blocks(
        &self,
        num_tokens: u32,
        hashes: impl Iterator<Item = BlockHash>,
    ) -> Vec<BlockId> {
        if !self.config.enable_prefix_caching {
            return Vec::new();
        }
        let max_blocks = num_tokens.saturating_sub(1) / self.config.block_size;
        hashes
            .take(max_blocks as usize)
            .map_while(|hash| self.pools.kv.cached_block(hash))
            .collect()
    }
}

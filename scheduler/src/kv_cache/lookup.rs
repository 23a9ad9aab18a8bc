//! What a request finds in the prefix cache. Nothing here changes the cache.

use super::manager::KvCacheManager;
use crate::allocation::WindowTables;
use crate::computed_blocks::{ComputedBlocks, FirstAdmission};
use crate::config::{CacheRules, Role};
use crate::new_request::NewRequest;
use crate::request::{Request, RequestIndex};
use crate::units::{BlockHash, BlockId};

/// The cached blocks from which a waiting request could resume.
#[derive(Default)]
pub(crate) struct CacheHit {
    pub(crate) num_tokens: u32,
    /// Where the attention blocks stop matching, if that is past the last cached state or window.
    pub(crate) shared_prefix_end: Option<u32>,
    pub(super) kv_blocks: Vec<BlockId>,
    /// For sliding-window layers, the blocks of the last window.
    pub(super) windows: WindowTables,
    /// For a hybrid model, the state at the end of `kv_blocks`, and its hash.
    pub(super) state_blocks: Vec<BlockId>,
    pub(super) state_hash: Option<BlockHash>,
}

impl KvCacheManager {
    /// The longest cached prefix, as in vLLM's `find_longest_cache_hit`. A hybrid model also needs
    /// the state at exactly its end, and sliding-window layers need the window before its end.
    pub(crate) fn find_longest_hit(&self, request: &Request) -> CacheHit {
        let mut hit = self.find_attention_hit(request);
        if self.config.caches_states() {
            self.shorten_to_cached_state(request, &mut hit);
        }
        if self.config.has_windows() {
            self.shorten_to_cached_window(request, &mut hit);
        }
        hit
    }

    /// The longest prefix whose full-attention blocks are cached, whatever the states and windows.
    pub(super) fn find_attention_hit(&self, request: &Request) -> CacheHit {
        self.find_attention_hit_within(request, request.num_tokens())
    }

    /// The same among the request's first `num_tokens`.
    pub(crate) fn find_attention_hit_within(&self, request: &Request, num_tokens: u32) -> CacheHit {
        let num_blocks = num_tokens / self.config.block_size;
        let hashes = (0..num_blocks).map(|block| request.block_hash(block));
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

    fn shorten_to_cached_window(&self, request: &Request, hit: &mut CacheHit) {
        let matched_tokens = hit.num_tokens;
        let max_blocks = if self.config.only_window_groups {
            self.max_hit_blocks(request.num_tokens())
        } else {
            hit.kv_blocks.len() as u32
        };
        let num_blocks = self.longest_cached_window(max_blocks, |block| request.block_hash(block));
        hit.kv_blocks.truncate(num_blocks as usize);
        hit.windows = self.cached_window(request, num_blocks);
        hit.num_tokens = num_blocks * self.config.block_size;
        if hit.num_tokens < matched_tokens {
            hit.shared_prefix_end = Some(matched_tokens);
        }
    }

    /// How far a request's hit of `hit_tokens` went, and how far it might have gone on this worker.
    /// `None` if it has all that it shares.
    pub(crate) fn describe_hit(
        &self,
        index: RequestIndex,
        request: &Request,
        hit_tokens: u32,
        shared_prefix_end: Option<u32>,
    ) -> Option<FirstAdmission> {
        let block_size = self.config.block_size;
        let prompt =
            ComputedBlocks::between(request, [hit_tokens, request.prompt_len()], block_size)?;
        let hit_blocks = hit_tokens / block_size;
        let matched = shared_prefix_end.unwrap_or(0).max(hit_tokens) / block_size;
        let reach = if self.config.only_window_groups {
            self.max_hit_blocks(request.prompt_len())
        } else {
            matched
        };
        let was_resume_point = |&block: &u32| {
            let hash = request.block_hash(block);
            self.resume_points.get(&hash).is_some()
        };
        let last_lost = (hit_blocks..reach).rfind(was_resume_point);
        Some(FirstAdmission {
            request: index,
            hit: hit_blocks,
            hit_before_eviction: last_lost.map_or(hit_blocks, |block| block + 1),
            matched,
            prompt,
        })
    }

    /// Whether the full-attention layers have a block cached. A model without any lacks none.
    pub(crate) fn has_attention_block(&self, hash: BlockHash) -> bool {
        self.config.only_window_groups || self.pools.kv.cached_block(hash).is_some()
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
        // A decode worker is sent the state or the window with the transfer.
        let computes_prompt = self.config.role != Role::Decode;
        if self.config.has_windows() && computes_prompt {
            let max_blocks = if self.config.only_window_groups {
                self.max_hit_blocks(request.prompt_len)
                    .min(hashes.len() as u32)
            } else {
                num_written as u32
            };
            let num_blocks = self.longest_cached_window(max_blocks, |block| hashes[block as usize]);
            return num_blocks * self.config.block_size;
        }
        let needs_state = self.config.caches_states() && computes_prompt;
        let last_block = hashes[..num_written]
            .iter()
            .rposition(|&hash| !needs_state || self.pools.cached_state(hash).is_some());
        last_block.map_or(0, |block| (block as u32 + 1) * self.config.block_size)
    }

    /// At least one of `num_tokens` is left to compute, since the request needs logits.
    pub(crate) fn max_hit_blocks(&self, num_tokens: u32) -> u32 {
        if !self.config.enable_prefix_caching {
            return 0;
        }
        let unmatched = match self.config.cache_rules {
            CacheRules::Sglang => 1 + self.config.hash_lookahead(),
            _ => 1,
        };
        num_tokens.saturating_sub(unmatched) / self.config.block_size
    }

    /// The cached full-attention blocks for the leading `hashes` of a request with `num_tokens`.
    fn cached_kv_blocks(
        &self,
        num_tokens: u32,
        hashes: impl Iterator<Item = BlockHash>,
    ) -> Vec<BlockId> {
        let max_blocks = self
            .config
            .full_attention_blocks(self.max_hit_blocks(num_tokens));
        let mut blocks: Vec<BlockId> = hashes
            .take(max_blocks as usize)
            .map_while(|hash| self.pools.kv.cached_block(hash))
            .collect();
        if self.config.drops_last_hit_block() {
            blocks.pop();
        }
        blocks
    }
}

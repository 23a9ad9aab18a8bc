//! What a request finds in the prefix cache. Nothing here changes the cache.

use super::block_pool::BlockPool;
use super::manager::{KvCacheManager, ResumeSearch};
use crate::allocation::WindowTables;
use crate::computed_blocks::{ComputedBlocks, FirstAdmission};
use crate::config::{CacheRules, Role};
use crate::new_request::NewRequest;
use crate::request::{Request, RequestIndex};
use crate::units::{BlockHash, BlockId};

/// The cached blocks from which a waiting request could resume. It holds until the pool changes.
#[derive(Default)]
pub(crate) struct CacheHit {
    pub(crate) num_tokens: u32,
    /// Where the attention blocks stop matching, if that is past the last cached state or window.
    pub(crate) shared_prefix_end: Option<u32>,
    pub(super) kv_blocks: HitBlocks,
    /// For sliding-window layers, the blocks of the last window.
    pub(super) windows: WindowTables,
    /// For a hybrid model, the state at the end of `kv_blocks`, and its hash.
    pub(super) state_blocks: Vec<BlockId>,
    pub(super) state_hash: Option<BlockHash>,
}

/// The attention blocks of a hit: some of the pool's watched prefix, which are not copied, and then others.
#[derive(Default)]
pub(super) struct HitBlocks {
    num_watched: u32,
    others: Vec<BlockId>,
}

impl HitBlocks {
    pub(super) fn len(&self) -> u32 {
        self.num_watched + self.others.len() as u32
    }

    fn truncate(&mut self, len: u32) {
        self.num_watched = self.num_watched.min(len);
        self.others.truncate((len - self.num_watched) as usize);
    }

    pub(super) fn ids(&self, pool: &BlockPool) -> impl Iterator<Item = BlockId> {
        let watched = pool.watched.ids().take(self.num_watched as usize);
        watched.chain(self.others.iter().copied())
    }

    /// How many of them count as free, and would stop doing so if they were held.
    pub(super) fn count_evictable(&self, pool: &BlockPool) -> u32 {
        pool.watched.num_free_among(self.num_watched) + pool.count_evictable(&self.others)
    }
}

impl KvCacheManager {
    /// Makes the lookups of a request that is waiting for memory take a constant time, and those of
    /// others as far as they share its prefix.
    #[inline]
    pub(crate) fn watch_prefix_of(&mut self, request: &Request) {
        let current = (request.arrival_order, self.pools.num_changes());
        if self.last_watched != current {
            self.last_watched = current;
            self.update_watched_prefix(request);
        }
    }

    fn update_watched_prefix(&mut self, request: &Request) {
        let max_blocks = self.max_attention_hit_blocks(request.num_tokens());
        let hash_of = |block| request.block_hash(block);
        let pool = &mut self.pools.kv;
        let num_common = pool.watched.common_len(max_blocks, hash_of);
        pool.watched.truncate(num_common);
        pool.extend_watched((num_common..max_blocks).map(hash_of));

        if self.config.needs_resume_points() {
            let max_blocks = self.max_resumed_blocks(request, &self.find_attention_hit(request));
            self.last_resume_search = Some(ResumeSearch {
                arrival_order: request.arrival_order,
                num_changes: self.pools.num_resume_changes(),
                max_blocks,
                found: self.last_resume_point(request, max_blocks),
            });
        }
    }

    /// The longest cached prefix, as in vLLM's `find_longest_cache_hit`. A hybrid model also needs
    /// the state at exactly its end, and sliding-window layers need the window before its end.
    pub(crate) fn find_longest_hit(&self, request: &Request) -> CacheHit {
        let mut hit = self.find_attention_hit(request);
        if self.config.needs_resume_points() {
            self.shorten_to_resume_point(request, &mut hit);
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
        let hash_of = |block| request.block_hash(block);
        let kv_blocks = self.cached_kv_blocks(request.num_tokens(), num_blocks, hash_of);
        CacheHit {
            num_tokens: kv_blocks.len() * self.config.block_size,
            kv_blocks,
            ..CacheHit::default()
        }
    }

    fn shorten_to_resume_point(&self, request: &Request, hit: &mut CacheHit) {
        let matched_tokens = hit.num_tokens;
        let num_blocks = self.last_resume_point(request, self.max_resumed_blocks(request, hit));
        hit.kv_blocks.truncate(num_blocks);
        if self.config.has_windows() {
            hit.windows = self.cached_window(request, num_blocks);
        } else if let Some(last_block) = num_blocks.checked_sub(1) {
            let hash = request.block_hash(last_block);
            hit.state_blocks = self.pools.cached_state(hash).unwrap_or_default();
            hit.state_hash = Some(hash);
        }
        hit.num_tokens = num_blocks * self.config.block_size;
        if hit.num_tokens < matched_tokens {
            hit.shared_prefix_end = Some(matched_tokens);
        }
    }

    /// How far a request could resume, given the `hit` of its full-attention layers.
    fn max_resumed_blocks(&self, request: &Request, hit: &CacheHit) -> u32 {
        if self.config.only_window_groups {
            self.max_hit_blocks(request.num_tokens())
        } else {
            hit.kv_blocks.len()
        }
    }

    /// The most blocks, up to `max_blocks`, after which a state or a window is cached.
    fn last_resume_point(&self, request: &Request, max_blocks: u32) -> u32 {
        if let Some(search) = self.last_resume_search
            && search.arrival_order == request.arrival_order
            && search.num_changes == self.pools.num_resume_changes()
            && (search.found..=search.max_blocks).contains(&max_blocks)
        {
            return search.found;
        }
        if self.config.has_windows() {
            return self.longest_cached_window(max_blocks, |block| request.block_hash(block));
        }
        let has_state = |&block: &u32| self.pools.cached_state(request.block_hash(block)).is_some();
        let last_block = (0..max_blocks).rfind(has_state);
        last_block.map_or(0, |block| block + 1)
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
        let hash_of = |block: u32| hashes[block as usize];
        let blocks = self.cached_kv_blocks(request.prompt_len, hashes.len() as u32, hash_of);
        let num_written = blocks
            .ids(&self.pools.kv)
            .take_while(|&id| !is_being_written(id))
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
            let num_blocks = self.longest_cached_window(max_blocks, hash_of);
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

    fn max_attention_hit_blocks(&self, num_tokens: u32) -> u32 {
        self.config
            .full_attention_blocks(self.max_hit_blocks(num_tokens))
    }

    /// The cached full-attention blocks among the first `num_blocks` of a request with `num_tokens`.
    fn cached_kv_blocks(
        &self,
        num_tokens: u32,
        num_blocks: u32,
        hash_of: impl Fn(u32) -> BlockHash,
    ) -> HitBlocks {
        let pool = &self.pools.kv;
        let max_blocks = self.max_attention_hit_blocks(num_tokens).min(num_blocks);
        let num_watched = pool.watched.common_len(max_blocks, &hash_of);
        let others = (num_watched..max_blocks).map_while(|block| pool.cached_block(hash_of(block)));
        let mut blocks = HitBlocks {
            num_watched,
            others: others.collect(),
        };
        if self.config.drops_last_hit_block() {
            blocks.truncate(blocks.len().saturating_sub(1));
        }
        blocks
    }
}

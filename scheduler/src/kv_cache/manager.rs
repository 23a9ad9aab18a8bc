//! The KV cache manager's state, and how many blocks a request needs.

use super::conversations::ConversationTracker;
use super::pools::{BlockCount, BlockPools};
use crate::allocation::Allocation;
use crate::block_label::BlockLabel;
use crate::config::Config;
use crate::eviction::{Eviction, Evictor, Lru};
use crate::recent::RecentMap;
use crate::request::Request;
use crate::units::{BlockHash, BlockId, Nanos, RequestId};

/// Gives requests their blocks, all that they need or none, and keeps the prefix cache.
pub(crate) struct KvCacheManager {
    pub(super) config: Config,
    pub(super) pools: BlockPools,
    /// States cached by the step being planned. They exist only once it has run, so no request of
    /// the same step can resume from them.
    pub(super) states_cached_this_step: Vec<BlockHash>,
    pub(super) conversations: ConversationTracker,
    /// The shared prefixes after which a state or a window has been cached, evicted since or not.
    pub(super) resume_points: RecentMap<BlockHash, ()>,
    pub(crate) evictor: Evictor,
    /// With a host tier: the states within prompts that have been cached since the last step was
    /// planned, in order.
    pub(super) states_to_offer: Option<Vec<CachedStateBlock>>,
    /// Attention blocks that have been taken for requests that are skipped over, and are in no block table yet.
    pub(super) num_reserved: u32,
    /// The arrival order of the request whose prefix is watched, and [`BlockPools::num_changes`] when
    /// that was last brought up to date.
    pub(super) last_watched: (u64, u64),
    pub(super) last_resume_search: Option<ResumeSearch>,
    pub(super) last_misfit: Option<Misfit>,
}

/// A waiting request whose whole prompt did not fit. Until the pools change, it still does not.
#[derive(Clone, Copy)]
pub(crate) struct Misfit {
    pub(super) arrival_order: u64,
    /// [`BlockPools::num_changes`] at the time.
    pub(super) num_changes: u64,
    pub(super) watermark_blocks: u32,
    /// Those of its hit.
    pub(crate) hit_tokens: u32,
    pub(crate) shared_prefix_end: Option<u32>,
}

/// A search for the last block after which a request has a state or a window cached.
#[derive(Clone, Copy)]
pub(super) struct ResumeSearch {
    pub(super) arrival_order: u64,
    /// [`BlockPools::num_resume_changes`] at the time.
    pub(super) num_changes: u64,
    /// The blocks that it began with, and those that it ended with.
    pub(super) max_blocks: u32,
    pub(super) found: u32,
}

/// A block of a GDN state that a request has cached.
#[derive(Clone, Copy)]
pub(crate) struct CachedStateBlock {
    pub(crate) request: RequestId,
    pub(crate) label: BlockLabel,
    pub(crate) id: BlockId,
}

impl KvCacheManager {
    pub(crate) fn new(config: &Config) -> Self {
        let mut pools = BlockPools::new(config);
        let has_host_tier = config.offload_blocks > 0;
        for pool in pools.each_mut() {
            pool.claimed = has_host_tier.then(Vec::new);
        }
        Self {
            config: config.clone(),
            pools,
            states_cached_this_step: Vec::new(),
            conversations: ConversationTracker::default(),
            resume_points: RecentMap::default(),
            evictor: Evictor::new(Box::new(Lru::default()), config),
            states_to_offer: has_host_tier.then(Vec::new),
            num_reserved: 0,
            last_watched: (0, 0),
            last_resume_search: None,
            last_misfit: None,
        }
    }

    /// No block may have been cached yet.
    pub(crate) fn set_eviction(&mut self, eviction: Box<dyn Eviction>) {
        self.evictor = Evictor::new(eviction, &self.config);
        for pool in self.pools.each_mut() {
            pool.scored = (!self.evictor.is_lru()).then(Box::default);
        }
    }

    /// Tells the eviction policy the time of a call that may free or evict blocks.
    #[inline]
    pub(crate) fn set_time(&mut self, now: Nanos) {
        if self.evictor.is_lru() {
            return;
        }
        self.evictor.now = now;
        for scored in self.pools.each_mut().flat_map(|pool| &mut pool.scored) {
            scored.now = now;
        }
    }

    /// Follows whatever frees blocks of `request`.
    #[inline]
    pub(super) fn score_freed(&mut self, request: &Request) {
        if !self.evictor.is_lru() {
            for pool in self.pools.each_mut() {
                pool.score_freed(request, &mut self.evictor);
            }
        }
    }

    /// Cached blocks of the attention pool that nobody holds, and how many of them are of GDN states.
    #[inline]
    pub(crate) fn num_evictable_blocks(&self) -> (u32, u32) {
        let pool = &self.pools.kv;
        (pool.num_evictable(), pool.num_evictable_states())
    }

    /// What is known of a request that has been found too large, if that still holds.
    #[inline]
    pub(crate) fn known_misfit(&self, request: &Request, watermark_blocks: u32) -> Option<Misfit> {
        self.last_misfit.filter(|misfit| {
            misfit.arrival_order == request.arrival_order
                && misfit.num_changes == self.pools.num_changes()
                && misfit.watermark_blocks == watermark_blocks
        })
    }

    pub(crate) fn begin_step(&mut self) {
        self.states_cached_this_step.clear();
    }

    /// Blocks of the attention pool that nobody holds, cached ones included.
    pub(crate) fn num_free_blocks(&self) -> u32 {
        self.pools.kv.num_free()
    }

    pub(crate) fn num_used_blocks(&self) -> u32 {
        self.pools.kv.num_usable() - self.num_free_blocks()
    }

    /// Whether a prompt would fit if it had the pools to itself.
    pub(crate) fn could_ever_fit(&self, prompt_len: u32) -> bool {
        let num_entries = self.entries_with_lookahead(prompt_len);
        // Rounded down, since no prompt that small chunks could fit may be refused.
        let last_window = num_entries.min(self.config.sliding_window / self.config.block_size);
        let window_blocks = last_window.saturating_mul(self.config.window_groups);
        self.pools.fits_when_empty(BlockCount {
            kv: self
                .config
                .full_attention_blocks(num_entries)
                .saturating_add(window_blocks),
            state: self.pools.num_state_groups + self.num_draft_state_blocks(),
        })
    }

    /// A block table's entries for `num_tokens`, and for the positions that the drafter writes after
    /// them.
    pub(super) fn entries_with_lookahead(&self, num_tokens: u32) -> u32 {
        (num_tokens + self.config.num_speculative_tokens)
            .min(self.config.max_model_len)
            .div_ceil(self.config.block_size)
    }

    /// Blocks for one state per draft token.
    pub(super) fn num_draft_state_blocks(&self) -> u32 {
        self.pools.num_state_groups * self.config.num_speculative_tokens
    }

    /// Lets `work` change a request's allocation while it reads the rest of the request. Returns
    /// `None` if the request has no allocation.
    pub(super) fn with_allocation<T>(
        &mut self,
        request: &mut Request,
        work: impl FnOnce(&mut Self, &Request, &mut Allocation) -> T,
    ) -> Option<T> {
        let mut allocation = request.allocation.take()?;
        let result = work(self, request, &mut allocation);
        request.allocation = Some(allocation);
        Some(result)
    }

    /// Notes that a state or a window is being cached at the end of `block`.
    pub(super) fn note_resume_point(&mut self, request: &Request, block: u32) {
        if let Some(hash) = request.shared_block_hash(block) {
            self.resume_points.insert(hash, ());
        }
    }

    /// Checks the pools against what `requests` hold.
    pub(crate) fn audit(&self, requests: &[Request]) -> Result<(), String> {
        let allocations = requests
            .iter()
            .filter_map(|request| request.allocation.as_deref());
        let kv_blocks = allocations.clone().flat_map(|allocation| {
            let window_blocks = allocation.windows.held_blocks().flatten();
            allocation.kv_blocks.iter().chain(window_blocks)
        });
        let state_blocks = allocations.flat_map(|allocation| {
            let states = allocation.states.all_blocks();
            states.iter().chain(&allocation.draft_state_blocks)
        });
        self.pools
            .audit(kv_blocks.copied(), state_blocks.copied(), self.num_reserved)
    }
}

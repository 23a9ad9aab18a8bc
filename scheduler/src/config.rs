//! The limits and options of one scheduler.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// What a worker does with the requests that it is given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// The worker prefills and decodes.
    #[default]
    Combined,
    /// The worker computes prompts, and holds their cache until it has been transferred: vLLM's
    /// `kv_producer`.
    Prefill,
    /// The worker receives a prompt's cache and decodes: vLLM's `kv_consumer`. It computes the last
    /// prompt token itself, since a GDN state cannot be wound back.
    Decode,
}

/// Where the recurrent state of Gated DeltaNet (GDN) layers lives. vLLM calls it Mamba state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StateLayout {
    /// The model has attention layers only.
    None,
    /// vLLM's layout: a state is one block per group of layers, from the pool that also holds
    /// attention KV.
    Shared {
        /// Groups of GDN layers.
        groups: u32,
    },
    /// SGLang's layout: a state is one slot of a pool of its own.
    Separate {
        /// Slots in that pool, the null block included.
        slots: u32,
    },
}

impl StateLayout {
    /// Blocks that make up one state.
    pub fn groups(self) -> u32 {
        match self {
            Self::None => 0,
            Self::Shared { groups } => groups,
            Self::Separate { .. } => 1,
        }
    }
}

/// The engine whose rules for the prefix cache and for drafts apply, where engines differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CacheRules {
    /// Those of vLLM 0.35 without drafts. Drafts then ask nothing more of a driver, but a hit ignores
    /// that the drafter has seen the token after it, and no GDN state is cached during decoding.
    #[default]
    #[serde(rename = "basic")]
    Basic,
    /// vLLM 0.26 caches the GDN state at every block boundary where a chunk ends. With drafts, a hit
    /// gives up the last block that matched.
    #[serde(rename = "vllm-0.26")]
    Vllm026,
    /// vLLM 0.35 caches only a few states of each request. With drafts, a block's hash
    /// [covers one more token](Config::hash_lookahead).
    #[serde(rename = "vllm-0.35")]
    Vllm035,
    /// SGLang 1.0 with drafts: only a model without GDN layers hashes one more token, and that is
    /// never the last of a prompt. No admission is padded. Otherwise as [`CacheRules::Vllm035`].
    #[serde(rename = "sglang")]
    Sglang,
}

/// What becomes of the cache of a request that is preempted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PreemptionMode {
    /// It is dropped, and computed again but for what the prefix cache has kept.
    #[default]
    #[serde(alias = "RECOMPUTE")]
    Recompute,
    /// It goes to the host tier and back. If there is no room for it there, it is dropped.
    #[serde(alias = "SWAP")]
    Swap,
}

/// The limits within which a scheduler works. Fields carry vLLM's names where it has one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Config {
    /// Tokens in a block.
    pub block_size: u32,
    /// Blocks in the pool, the null block included.
    pub num_blocks: u32,
    /// Where GDN state lives.
    pub state: StateLayout,
    /// Groups of sliding-window layers, each of which takes blocks of its own from the pool. A
    /// model with GDN states can have none.
    #[serde(default)]
    pub window_groups: u32,
    /// The tokens that those layers attend to, the current one included.
    #[serde(default)]
    pub sliding_window: u32,
    /// Whether every layer is in a window group, so that none keeps the whole context.
    #[serde(default)]
    pub only_window_groups: bool,
    /// The longest prompt plus output.
    pub max_model_len: u32,
    /// The most requests that run at once.
    pub max_num_seqs: u32,
    /// The token budget of a step.
    pub max_num_batched_tokens: u32,
    /// The most tokens that one request gets in a step while others are present; 0 for no limit.
    pub long_prefill_token_threshold: u32,
    /// Whether a prompt may be spread over several steps.
    pub enable_chunked_prefill: bool,
    /// Whether full blocks and saved states are reused.
    pub enable_prefix_caching: bool,
    /// Whether admission needs room for the whole prompt, or only for its first chunk.
    pub scheduler_reserve_full_isl: bool,
    /// The share of the pool that admission leaves free while anything runs.
    pub watermark: f64,
    /// Whether a request is planned again before its last token has come back.
    pub async_scheduling: bool,
    /// Draft tokens per decode step.
    pub num_speculative_tokens: u32,
    /// Whether the GDN kernel can save a state in the middle of a chunk.
    pub state_checkpoint_in_pass: bool,
    /// What the worker does with its requests.
    pub role: Role,
    /// SGLang's option: new requests are received only every so many decode steps.
    pub scheduler_recv_interval: u32,
    /// The most images in a request.
    pub limit_images_per_prompt: u32,
    /// The most video frames in a request.
    pub limit_frames_per_prompt: u32,
    /// The most images that a step encodes.
    pub encoder_batch_size: u32,
    /// Tokens of encoded images that are kept.
    pub encoder_cache_size: u32,
    /// vLLM leaves blocks in the prefix cache when it takes back the step that would have written
    /// them, and a later hit then reads stale memory. Set this only to reproduce its recordings.
    pub keep_unwritten_blocks: bool,
    /// Whose rules apply. With drafts, any but the default need a driver that heeds
    /// [`Config::hash_lookahead`] and [`Sequence::boundary_states`](crate::Sequence::boundary_states).
    #[serde(default)]
    pub cache_rules: CacheRules,
    /// Blocks in the host tier; 0 for none. With one, the driver must
    /// [carry out copies](crate::Scheduler::take_copies).
    #[serde(default)]
    pub offload_blocks: u32,
    /// Blocks in the storage tier, which the host tier feeds; 0 for none.
    #[serde(default)]
    pub storage_blocks: u32,
    /// Whether the workers of one role in a cluster have one storage tier of that size between them.
    #[serde(default)]
    pub storage_is_shared: bool,
    /// The blocks of a lower tier that one slot of [a separate pool of states](StateLayout::Separate)
    /// takes. It is 1 in the other layouts.
    #[serde(default = "one")]
    pub blocks_per_state_slot: u32,
    /// What becomes of a victim's cache, unless [the policy says](crate::Policy::preemption_mode).
    #[serde(default)]
    pub preemption_mode: PreemptionMode,
}

fn one() -> u32 {
    1
}

impl Config {
    /// The most tokens in a request, a block or a step. Sums of a few such counts fit in 32 bits.
    pub const MAX_TOKENS: u32 = 1 << 26;
    /// The most draft tokens per step.
    pub const MAX_DRAFTS: u32 = 32;

    /// A synchronous scheduler for an attention-only model, without prefix caching.
    pub fn new(block_size: u32, num_blocks: u32, max_model_len: u32) -> Self {
        Self {
            block_size,
            num_blocks,
            state: StateLayout::None,
            window_groups: 0,
            sliding_window: 0,
            only_window_groups: false,
            max_model_len,
            max_num_seqs: 256,
            max_num_batched_tokens: 8192,
            long_prefill_token_threshold: 0,
            enable_chunked_prefill: true,
            enable_prefix_caching: false,
            scheduler_reserve_full_isl: true,
            watermark: 0.0,
            async_scheduling: false,
            num_speculative_tokens: 0,
            state_checkpoint_in_pass: false,
            role: Role::Combined,
            scheduler_recv_interval: 1,
            limit_images_per_prompt: u32::MAX,
            limit_frames_per_prompt: u32::MAX,
            encoder_batch_size: u32::MAX,
            encoder_cache_size: 16384,
            keep_unwritten_blocks: false,
            cache_rules: CacheRules::Basic,
            offload_blocks: 0,
            storage_blocks: 0,
            storage_is_shared: false,
            blocks_per_state_slot: 1,
            preemption_mode: PreemptionMode::Recompute,
        }
    }

    /// The tokens after a block that its hash must cover too, 0 or 1. The drafter's KV at a position
    /// depends on the next token. A request of `n` tokens has hashes for `(n - this) / block_size`
    /// blocks.
    #[inline]
    pub fn hash_lookahead(&self) -> u32 {
        let covers_next_token = match self.cache_rules {
            CacheRules::Basic | CacheRules::Vllm026 => false,
            CacheRules::Vllm035 => true,
            CacheRules::Sglang => self.state == StateLayout::None,
        };
        u32::from(covers_next_token && self.has_drafts())
    }

    /// Whether a hit ends one block before the match does, for the same reason.
    pub(crate) fn drops_last_hit_block(&self) -> bool {
        self.cache_rules == CacheRules::Vllm026 && self.has_drafts()
    }

    /// Whether an admission with one token to compute may get dummy drafts.
    pub(crate) fn pads_admissions(&self) -> bool {
        matches!(self.cache_rules, CacheRules::Vllm026 | CacheRules::Vllm035) && self.has_drafts()
    }

    /// Whether the driver saves the state at each block boundary that drafts step over.
    pub(crate) fn saves_states_under_drafts(&self) -> bool {
        self.cache_rules != CacheRules::Basic && self.has_drafts() && self.caches_states()
    }

    #[inline]
    fn has_drafts(&self) -> bool {
        self.num_speculative_tokens > 0
    }

    /// Whether a hit can end only where a GDN state or a window has been kept.
    pub(crate) fn needs_resume_points(&self) -> bool {
        self.state != StateLayout::None || self.has_windows()
    }

    /// The blocks that the full-attention layers take for a block table of `num_entries`.
    #[inline]
    pub(crate) fn full_attention_blocks(&self, num_entries: u32) -> u32 {
        if self.only_window_groups {
            0
        } else {
            num_entries
        }
    }

    /// The entries of a window table that a request reads when it resumes after `num_blocks`.
    pub(crate) fn window_before(&self, num_blocks: u32) -> Range<u32> {
        let earlier_tokens = self.sliding_window - 1;
        let reach = earlier_tokens.div_ceil(self.block_size);
        num_blocks.saturating_sub(reach)..num_blocks
    }

    /// The most blocks that a request holds in one window group, as vLLM counts them: those of the
    /// window and of the steps in flight, and one more since the window may begin inside a block.
    pub fn max_window_blocks(&self) -> u32 {
        let steps_in_flight = if self.async_scheduling { 2 } else { 1 };
        let tokens_in_flight = self.max_num_batched_tokens.saturating_mul(steps_in_flight);
        let tokens = tokens_in_flight.saturating_add(self.sliding_window.saturating_sub(1));
        tokens.min(self.max_model_len).div_ceil(self.block_size) + 1
    }

    #[inline]
    pub(crate) fn has_windows(&self) -> bool {
        self.window_groups > 0
    }

    /// Whether states are cached at block boundaries, which is what prefix caching means for a
    /// hybrid model: vLLM's Mamba cache mode `align`.
    #[inline]
    pub(crate) fn caches_states(&self) -> bool {
        self.enable_prefix_caching && self.state != StateLayout::None
    }

    /// `long_prefill_token_threshold`, with `u32::MAX` for no limit.
    #[inline]
    pub(crate) fn long_prefill_limit(&self) -> u32 {
        match self.long_prefill_token_threshold {
            0 => u32::MAX,
            threshold => threshold,
        }
    }

    /// Whether a new request waits for `scheduler_recv_interval` before it joins the queue.
    pub(crate) fn delays_new_requests(&self) -> bool {
        self.scheduler_recv_interval > 1
    }
}

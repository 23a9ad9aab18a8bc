//! How many requests a memory plan has room for.

use serde::{Deserialize, Serialize};
use twinfer_scheduler::StateLayout;

use super::plan::{MemoryPlan, PLACEHOLDER_BLOCKS};
use crate::error::MIN_REQUEST_TOKENS;

/// What keeps more requests from running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Limit {
    /// The setting of that name.
    MaxNumSeqs,
    /// The token budget, since every decode takes from that budget.
    MaxNumBatchedTokens,
    /// Memory, most of which holds attention KV.
    KvCache,
    /// Memory, most of which holds GDN state.
    GdnState,
}

/// How many requests of one length run at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fit {
    /// The real ceiling.
    pub requests: u32,
    /// What sets that ceiling.
    pub limit: Limit,
    /// How many the memory alone would hold.
    pub by_memory: u32,
}

impl MemoryPlan {
    /// vLLM's "Maximum concurrency": how many requests of `max_model_len` fit. It is not an admission limit.
    pub fn max_concurrency(&self) -> f64 {
        f64::from(self.scheduler.num_blocks) / self.worst_case_blocks() as f64
    }

    /// vLLM's "GPU KV cache size", which changes with `max_model_len` although the pool does not.
    pub fn kv_cache_tokens(&self) -> u64 {
        (self.max_concurrency() * f64::from(self.scheduler.max_model_len)) as u64
    }

    /// The "GPU KV cache size" of vLLM before 0.20.1: the tokens that the pool would hold if every group of layers took
    /// a block for each `block_size` of them. It understates the room that sliding windows or GDN layers leave.
    pub fn legacy_kv_cache_tokens(&self) -> u64 {
        let config = &self.scheduler;
        let state_groups = match config.state {
            StateLayout::Shared { groups } => groups,
            _ => 0,
        };
        let groups = self.full_attention_groups() + u64::from(config.window_groups + state_groups);
        u64::from(config.num_blocks) / groups * u64::from(config.block_size)
    }

    /// How many requests run at once if each has grown to `tokens` of prompt and output, and shares nothing.
    pub fn fit(&self, tokens: u32) -> Fit {
        let config = &self.scheduler;
        let mut fit = self.fit_in_pool(tokens);
        // On a tie, the limit that is applied later is the one that is named.
        let tokens_per_decode = 1 + config.num_speculative_tokens;
        let by_token_budget = config.max_num_batched_tokens.div_ceil(tokens_per_decode);
        fit.cap(by_token_budget, Limit::MaxNumBatchedTokens);
        if self.is_capped_by_states {
            fit.cap(config.max_num_seqs, Limit::GdnState);
            fit.by_memory = fit.by_memory.min(config.max_num_seqs);
        } else {
            fit.cap(config.max_num_seqs, Limit::MaxNumSeqs);
        }
        fit
    }

    /// The same if only the pool of blocks sets a limit.
    fn fit_in_pool(&self, tokens: u32) -> Fit {
        let config = &self.scheduler;
        // The last token is never fed back, so it needs no room. Drafts do.
        let tokens = tokens.clamp(MIN_REQUEST_TOKENS, config.max_model_len);
        let cached_tokens = tokens - 1 + config.num_speculative_tokens;
        let entries = cached_tokens.div_ceil(config.block_size);
        // A window mostly begins inside one block and ends inside another.
        let window_entries = entries.min(config.sliding_window.div_ceil(config.block_size) + 1);
        let window_blocks = u64::from(config.window_groups) * u64::from(window_entries);
        let kv_blocks = self.full_attention_groups() * u64::from(entries) + window_blocks;
        let state_blocks = self.state_blocks(0);
        let usable_blocks = u64::from(config.num_blocks - PLACEHOLDER_BLOCKS);
        let requests = (usable_blocks / (kv_blocks + state_blocks)) as u32;
        let limit = if state_blocks > kv_blocks {
            Limit::GdnState
        } else {
            Limit::KvCache
        };
        Fit {
            requests,
            limit,
            by_memory: requests,
        }
    }
}

impl Fit {
    fn cap(&mut self, max_requests: u32, limit: Limit) {
        if max_requests <= self.requests {
            self.requests = max_requests;
            self.limit = limit;
        }
    }
}

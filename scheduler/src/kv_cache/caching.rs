//! What a request leaves in the prefix cache. As in vLLM, a block is cached when the step that
//! fills it is planned, so a later request of the same step can hit it.

use std::ops::Range;

use super::manager::{CachedStateBlock, KvCacheManager};
use crate::alignment::boundary_before;
use crate::allocation::{Allocation, StatePosition};
use crate::block_label::BlockLabel;
use crate::config::CacheRules;
use crate::copy::BlockKind;
use crate::eviction::{StateCandidate, StateReason};
use crate::request::Request;
use crate::units::BlockHash;

/// The conversation tracker is pruned when it has this many entries per block of the state pool.
/// At most one per block is still cached, so each pruning drops at least half.
const TRACKED_STATES_PER_BLOCK: u32 = 2;

impl KvCacheManager {
    /// Caches the blocks that a completed step filled with tokens that were not known when it was
    /// planned.
    #[inline]
    pub(crate) fn cache_completed_blocks(&mut self, request: &mut Request) {
        let completed = request.num_completed_tokens();
        if self.config.enable_prefix_caching
            && let Some(allocation) = &request.allocation
            && completed >= allocation.num_offered_tokens + self.config.block_size
        {
            let num_tokens = completed.min(request.num_tokens());
            self.with_allocation(request, |manager, request, allocation| {
                manager.cache_full_blocks(request, allocation, num_tokens);
            });
        }
    }

    /// Caches the full blocks among the first `num_tokens`, and the states and windows worth keeping.
    pub(super) fn cache_full_blocks(
        &mut self,
        request: &Request,
        allocation: &mut Allocation,
        num_tokens: u32,
    ) {
        if !self.config.enable_prefix_caching {
            return;
        }
        let block_size = self.config.block_size;
        let hashed_tokens = request.num_tokens() - self.config.hash_lookahead();
        let full_tokens = num_tokens.min(hashed_tokens);
        if allocation.num_offered_tokens + block_size > full_tokens {
            return;
        }
        let entries = allocation.num_offered_tokens / block_size..full_tokens / block_size;
        allocation.num_offered_tokens = entries.end * block_size;
        if !self.config.only_window_groups {
            self.cache_attention_blocks(request, allocation, entries.clone());
        }
        if self.config.has_windows() {
            for entry in entries.clone() {
                self.cache_window_entry(request, allocation, entry);
            }
        }
        for state in 0..allocation.states.positions.len() {
            let position = allocation.states.positions[state];
            if entries.contains(&position.block)
                && self.is_worth_caching(request, allocation, position)
            {
                let hash = self.cache_state(request, allocation, state);
                self.states_cached_this_step.push(hash);
            }
        }
    }

    fn cache_attention_blocks(
        &mut self,
        request: &Request,
        allocation: &mut Allocation,
        entries: Range<u32>,
    ) {
        let pool = &mut self.pools.kv;
        let hashes = request.new.block_hashes();
        let first_private = (hashes.len() as u32).clamp(entries.start, entries.end);
        for entry in entries.start..first_private {
            let id = allocation.kv_blocks[entry as usize];
            pool.cache(id, hashes[entry as usize], BlockLabel::attention(entry));
        }

        let private = &mut allocation.private_entries;
        if private.start == private.end {
            *private = first_private..first_private;
        }
        if pool.counts_dead_blocks() && private.end == first_private {
            private.end = entries.end;
            return;
        }
        for entry in first_private..entries.end {
            let id = allocation.kv_blocks[entry as usize];
            pool.mark_private(id, BlockLabel::attention(entry));
        }
    }

    fn is_worth_caching(
        &mut self,
        request: &Request,
        allocation: &Allocation,
        state: StatePosition,
    ) -> bool {
        if !state.is_block_aligned {
            return false;
        }
        let position = (state.block + 1) * self.config.block_size;
        let serves_same_prompt = position == boundary_before(&self.config, request.prompt_len());
        let serves_longer_prompt = position == request.prompt_len() && !state.is_snapshot;
        let reason = if serves_same_prompt || serves_longer_prompt {
            StateReason::PromptEnd
        } else if Some(position) == allocation.shared_prefix_end {
            StateReason::Junction
        } else {
            StateReason::Passed
        };
        self.keeps_state(request, position, reason)
    }

    fn keeps_state(&mut self, request: &Request, position: u32, reason: StateReason) -> bool {
        let keeps_all = self.config.cache_rules == CacheRules::Vllm026;
        self.evictor.keeps_state(&StateCandidate {
            position,
            reason,
            is_kept_by_default: keeps_all || reason != StateReason::Passed,
            request,
        })
    }

    /// Caches the state at index `state` of the request's table, and returns its hash.
    fn cache_state(
        &mut self,
        request: &Request,
        allocation: &mut Allocation,
        state: usize,
    ) -> BlockHash {
        let block = allocation.states.positions[state].block;
        let hash = request.block_hash(block);
        self.note_resume_point(request, block);
        let blocks = allocation.states.blocks(state);
        self.pools.cache_state(blocks, hash, block);
        if let Some(to_offer) = &mut self.states_to_offer
            && block < request.prompt_len() / self.config.block_size
        {
            to_offer.extend(
                blocks
                    .iter()
                    .enumerate()
                    .map(|(group, &id)| CachedStateBlock {
                        request: request.id(),
                        label: BlockLabel::new(BlockKind::State, group, block),
                        id,
                    }),
            );
        }
        allocation.last_cached_state = Some(hash);
        hash
    }

    /// Makes the blocks without a driver's hash findable. Only the request itself can hit them,
    /// after a preemption, so a request that finishes skips this.
    pub(super) fn cache_private_blocks(&mut self, request: &Request, allocation: &mut Allocation) {
        let private_entries = std::mem::take(&mut allocation.private_entries);
        for (block, &id) in (0..).zip(&allocation.kv_blocks) {
            if private_entries.contains(&block) || self.pools.kv.is_private(id) {
                let label = BlockLabel::attention(block);
                self.pools.kv.cache(id, request.block_hash(block), label);
            }
        }
    }

    /// The index of the state at the last block boundary that decoding has passed, from which the
    /// next turn of a conversation resumes. vLLM 0.26 caches states as they pass, and holds on to none.
    pub(super) fn last_decode_state(
        &self,
        request: &Request,
        allocation: &Allocation,
    ) -> Option<usize> {
        let block_size = self.config.block_size;
        let block = (request.num_completed_tokens() / block_size).checked_sub(1)?;
        let ends_in_prompt = block < request.prompt_len() / block_size;
        let is_held = match self.config.cache_rules {
            CacheRules::Basic => self.config.num_speculative_tokens == 0,
            CacheRules::Vllm026 => false,
            CacheRules::Vllm035 | CacheRules::Sglang => true,
        };
        if ends_in_prompt || !is_held {
            return None;
        }
        let states = &allocation.states;
        states
            .find(block)
            .filter(|&state| states.positions[state].is_block_aligned)
    }

    pub(super) fn cache_last_decode_state(
        &mut self,
        request: &Request,
        allocation: &mut Allocation,
    ) {
        if !self.config.caches_states() {
            return;
        }
        let Some(state) = self.last_decode_state(request, allocation) else {
            return;
        };
        let position = (allocation.states.positions[state].block + 1) * self.config.block_size;
        let has_hash = position + self.config.hash_lookahead() <= request.num_tokens();
        if has_hash && self.keeps_state(request, position, StateReason::OutputEnd) {
            self.cache_state(request, allocation, state);
        }
    }

    /// Uncaches what a request cached for a chunk from `start` that will not run after all.
    pub(crate) fn uncache_from(&mut self, request: &mut Request, start: u32) {
        if self.config.keep_unwritten_blocks {
            return;
        }
        let Some(allocation) = &mut request.allocation else {
            return;
        };
        let first_block = start / self.config.block_size;
        let private = &mut allocation.private_entries;
        private.end = first_block.clamp(private.start, private.end);
        for table in allocation
            .windows
            .tables()
            .chain([&allocation.kv_blocks[..]])
        {
            for &id in table.iter().skip(first_block as usize) {
                self.pools.kv.uncache(id);
            }
        }
        for (state, position) in allocation.states.positions.iter().enumerate() {
            if position.block >= first_block {
                for &id in allocation.states.blocks(state) {
                    self.pools.state_mut().uncache(id);
                }
            }
        }
    }

    /// Takes a finished request as a turn of a conversation, and moves the state that it has
    /// superseded to the front of the free queue.
    pub(super) fn deprioritize_superseded_state(
        &mut self,
        request: &Request,
        allocation: &Allocation,
    ) {
        if self.config.cache_rules == CacheRules::Vllm026 {
            return;
        }
        let shared_state = allocation
            .shared_prefix_end
            .map(|end| request.block_hash(end / self.config.block_size - 1));
        if let Some(hash) = shared_state {
            self.conversations.mark_shared(hash);
        }
        let Some(last_state) = allocation.last_cached_state else {
            return;
        };
        if Some(last_state) == allocation.resumed_from || Some(last_state) == shared_state {
            return;
        }

        let superseded = self
            .conversations
            .finish_turn(allocation.resumed_from, last_state);
        if let Some(hash) = superseded
            && let Some(blocks) = self.pools.cached_state(hash)
        {
            for id in blocks {
                self.pools.state_mut().evict_next(id);
            }
        }
        let num_blocks = self.pools.state().num_usable();
        let limit = num_blocks.saturating_mul(TRACKED_STATES_PER_BLOCK);
        self.conversations
            .prune(limit, |hash| self.pools.may_have_state(hash));
    }
}

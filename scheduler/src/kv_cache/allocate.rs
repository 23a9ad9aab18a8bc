//! Giving a request its blocks: vLLM's `allocate_slots`. An allocation that does not fit returns
//! `None` and takes nothing.

use super::lookup::CacheHit;
use super::manager::{KvCacheManager, Misfit};
use super::pools::BlockCount;
use crate::alignment::{boundary_before, can_snapshot};
use crate::allocation::{Allocation, NewStates, StatePosition, WindowTables};
use crate::cost::Chunk;
use crate::request::Request;

impl KvCacheManager {
    /// Gives a waiting request that [can be admitted](KvCacheManager::can_admit) its cache hit and the
    /// blocks of its first chunk.
    pub(crate) fn allocate_first_chunk(
        &mut self,
        request: &mut Request,
        hit: CacheHit,
        chunk: Chunk,
    ) -> NewStates {
        let mut allocation = self.take_hit(request, hit);
        self.allocate_draft_states(&mut allocation);
        let new_states = self.new_states(request, None, chunk);
        self.allocate_chunk(request, &mut allocation, chunk, new_states);
        request.allocation = Some(Box::new(allocation));
        new_states
    }

    /// A state exists only once the step that caches it has run.
    pub(super) fn ends_on_unwritten_state(&self, hit: &CacheHit) -> bool {
        hit.state_hash
            .is_some_and(|hash| self.states_cached_this_step.contains(&hash))
    }

    /// vLLM's admission test. The first chunk must fit with its lookahead, and under
    /// `scheduler_reserve_full_isl` the whole prompt must fit without. `watermark_blocks` must remain free.
    pub(crate) fn can_admit(
        &mut self,
        request: &Request,
        hit: &CacheHit,
        chunk: Chunk,
        watermark_blocks: u32,
    ) -> bool {
        if !self.whole_prompt_fits(request, hit, chunk.start, watermark_blocks) {
            self.last_misfit = Some(Misfit {
                arrival_order: request.arrival_order,
                num_changes: self.pools.num_changes(),
                watermark_blocks,
                hit_tokens: hit.num_tokens,
                shared_prefix_end: hit.shared_prefix_end,
            });
            return false;
        }
        let num_entries = self.entries_with_lookahead(chunk.end());
        let needed = self.blocks_to_admit(request, hit, chunk, [num_entries; 2]);
        !self.ends_on_unwritten_state(hit) && self.fits_with_watermark(needed, watermark_blocks)
    }

    /// The test of `scheduler_reserve_full_isl`, for a request that computes from `start` on.
    pub(super) fn whole_prompt_fits(
        &self,
        request: &Request,
        hit: &CacheHit,
        start: u32,
        watermark_blocks: u32,
    ) -> bool {
        if !self.config.scheduler_reserve_full_isl {
            return true;
        }
        let rest = Chunk {
            start,
            tokens: request.num_tokens() - start,
        };
        let needed =
            self.blocks_to_admit(request, hit, rest, self.peak_entries(request.num_tokens()));
        self.fits_with_watermark(needed, watermark_blocks)
    }

    /// The entries of the full-attention table and of a window table, for a prefill of `num_tokens`.
    /// A window group frees its blocks on the way, so it never holds those of a long prompt.
    pub(super) fn peak_entries(&self, num_tokens: u32) -> [u32; 2] {
        let num_entries = num_tokens.div_ceil(self.config.block_size);
        [
            num_entries,
            num_entries.min(self.config.max_window_blocks()),
        ]
    }

    /// The free blocks that it takes to hold `hit`, run `chunk` and grow the tables to these lengths.
    pub(super) fn blocks_to_admit(
        &self,
        request: &Request,
        hit: &CacheHit,
        chunk: Chunk,
        [num_entries, window_entries]: [u32; 2],
    ) -> BlockCount {
        let new_kv_blocks = self.config.full_attention_blocks(num_entries) - hit.kv_blocks.len();
        let hit_kv_evictable = hit.kv_blocks.count_evictable(&self.pools.kv);
        let window_blocks = self.window_blocks_to_admit(&hit.windows, window_entries);
        let new_state_blocks = self.blocks_of(self.new_states(request, None, chunk));
        let hit_states_evictable = self.pools.state().count_evictable(&hit.state_blocks);
        BlockCount {
            kv: (new_kv_blocks + hit_kv_evictable).saturating_add(window_blocks),
            state: new_state_blocks + self.num_draft_state_blocks() + hit_states_evictable,
        }
    }

    pub(crate) fn fits_with_watermark(&self, needed: BlockCount, watermark_blocks: u32) -> bool {
        let watermark = BlockCount {
            kv: watermark_blocks,
            state: 0,
        };
        self.pools.has_free(needed + watermark)
    }

    /// Gives a waiting request room for a transferred prompt and for its first decode step, if
    /// `watermark_blocks` then remain free. Returns the tokens that the prefix cache had. The state
    /// or the last window comes with the transfer, so the hit needs neither.
    pub(crate) fn allocate_for_transfer(
        &mut self,
        request: &mut Request,
        watermark_blocks: u32,
    ) -> Option<u32> {
        let first_step_end = (request.prompt_len() + self.config.num_speculative_tokens)
            .min(self.config.max_model_len);
        let num_entries = self.entries_with_lookahead(first_step_end);
        let mut hit = self.find_attention_hit(request);
        if self.config.has_windows() {
            let first_entry = self.first_entry_in_window(request.prompt_len() - 1);
            hit.windows = WindowTables::starting_at(first_entry, self.config.window_groups);
        }
        let new_kv_blocks = self.config.full_attention_blocks(num_entries) - hit.kv_blocks.len();
        let window_blocks = self.new_window_blocks(&hit.windows, num_entries);
        let hit_evictable = hit.kv_blocks.count_evictable(&self.pools.kv);
        let needed = BlockCount {
            kv: (new_kv_blocks + hit_evictable)
                .saturating_add(window_blocks)
                .saturating_add(watermark_blocks),
            state: self.pools.num_state_groups + self.num_draft_state_blocks(),
        };
        if !self.pools.has_free(needed) {
            return None;
        }

        let num_cached_tokens = hit.num_tokens;
        let mut allocation = self.take_hit(request, hit);
        self.grow_block_tables(&mut allocation, num_entries);
        self.allocate_draft_states(&mut allocation);
        if self.pools.num_state_groups > 0 {
            let position = StatePosition {
                block: (first_step_end - 1) / self.config.block_size,
                is_block_aligned: false,
                is_snapshot: false,
            };
            allocation
                .states
                .push(position, self.pools.allocate_state());
        }
        request.allocation = Some(Box::new(allocation));
        Some(num_cached_tokens)
    }

    /// Gives a running request the blocks of its next chunk.
    #[inline(always)]
    pub(crate) fn allocate_next_chunk(
        &mut self,
        request: &mut Request,
        chunk: Chunk,
    ) -> Option<NewStates> {
        if chunk.end() < request.allocation.as_ref()?.fast_path_end {
            return Some(NewStates::None);
        }
        self.with_allocation(request, |manager, request, allocation| {
            manager.allocate_next_chunk_slow(request, allocation, chunk)
        })?
    }

    #[inline(never)]
    fn allocate_next_chunk_slow(
        &mut self,
        request: &Request,
        allocation: &mut Allocation,
        chunk: Chunk,
    ) -> Option<NewStates> {
        // As in vLLM, old states and windows are freed first, and stay free even if the allocation fails.
        self.free_skipped_blocks(request, allocation);
        let new_states = self.new_states(request, allocation.states.positions.last(), chunk);
        let num_entries = self.entries_with_lookahead(chunk.end());
        let needed = self.blocks_to_grow(allocation, new_states, [num_entries; 2]);
        if !self.pools.has_free(needed) {
            return None;
        }
        self.allocate_chunk(request, allocation, chunk, new_states);
        Some(new_states)
    }

    /// The blocks for `new_states`, and for tables of these lengths.
    #[inline]
    pub(super) fn blocks_to_grow(
        &self,
        allocation: &Allocation,
        new_states: NewStates,
        [num_entries, window_entries]: [u32; 2],
    ) -> BlockCount {
        let total_kv_blocks = self.config.full_attention_blocks(num_entries);
        let new_kv_blocks = total_kv_blocks.saturating_sub(allocation.kv_blocks.len() as u32);
        let window_blocks = self.new_window_blocks(&allocation.windows, window_entries);
        BlockCount {
            kv: new_kv_blocks.saturating_add(window_blocks),
            state: self.blocks_of(new_states),
        }
    }

    /// Starts an allocation with a reference to each block of a cache hit.
    pub(super) fn take_hit(&mut self, request: &Request, hit: CacheHit) -> Allocation {
        // With room for some output, most tables are never moved.
        let expected_tokens = request.num_tokens() + request.max_tokens().min(request.prompt_len());
        let mut kv_blocks = Vec::with_capacity((expected_tokens / self.config.block_size) as usize);
        kv_blocks.extend(hit.kv_blocks.ids(&self.pools.kv));
        for table in hit.windows.held_blocks().chain([&kv_blocks[..]]) {
            for &id in table {
                self.pools.kv.touch(id);
            }
        }
        for &id in &hit.state_blocks {
            self.pools.state_mut().touch(id);
        }
        let mut allocation = Allocation {
            kv_blocks,
            windows: hit.windows,
            num_offered_tokens: hit.num_tokens,
            shared_prefix_end: hit.shared_prefix_end,
            resumed_from: hit.state_hash,
            ..Allocation::default()
        };
        if hit.state_hash.is_some() {
            let position = StatePosition {
                block: allocation.kv_blocks.len() as u32 - 1,
                is_block_aligned: true,
                is_snapshot: false,
            };
            allocation
                .states
                .push(position, hit.state_blocks.into_iter());
        }
        self.claim_states_and_windows(&allocation);
        allocation
    }

    pub(super) fn allocate_draft_states(&mut self, allocation: &mut Allocation) {
        let count = self.num_draft_state_blocks();
        allocation.draft_state_blocks = self.pools.allocate_state_blocks(count).collect();
    }

    /// The states that `chunk` adds to a request whose running state is `running`. Without prefix
    /// caching one state serves throughout. With it, the state moves whenever a chunk ends in a new
    /// block.
    pub(super) fn new_states(
        &self,
        request: &Request,
        running: Option<&StatePosition>,
        chunk: Chunk,
    ) -> NewStates {
        let config = &self.config;
        if !config.caches_states() {
            let needs_first = running.is_none() && self.pools.num_state_groups > 0;
            return if needs_first {
                NewStates::Running
            } else {
                NewStates::None
            };
        }
        let last_block = (chunk.end() - 1) / config.block_size;
        if running.is_some_and(|state| last_block <= state.block) {
            return NewStates::None;
        }
        let boundary = boundary_before(config, chunk.end());
        let skips_an_entry = running.is_none_or(|state| state.block + 1 < last_block);
        let can_save = request.is_prefilling() || config.saves_states_under_drafts();
        if skips_an_entry && can_save && can_snapshot(config, request, chunk, boundary) {
            NewStates::SnapshotAndRunning
        } else {
            NewStates::Running
        }
    }

    fn blocks_of(&self, new_states: NewStates) -> u32 {
        new_states.count() * self.pools.num_state_groups
    }

    /// Takes the blocks that `chunk` needs, and caches those that it fills. The caller has checked
    /// that enough are free.
    pub(super) fn allocate_chunk(
        &mut self,
        request: &Request,
        allocation: &mut Allocation,
        chunk: Chunk,
        new_states: NewStates,
    ) {
        self.grow_block_tables(allocation, self.entries_with_lookahead(chunk.end()));
        self.advance_states(request, allocation, chunk, new_states);
        self.cache_full_blocks(request, allocation, chunk.end().min(request.num_tokens()));
        allocation.fast_path_end = self.fast_path_end(request, chunk);
        if self.config.has_windows() {
            let next_release = self.next_window_release(&allocation.windows);
            allocation.fast_path_end = allocation.fast_path_end.min(next_release);
        }
    }

    /// Gives the window groups and then the full-attention group a block for each new entry.
    pub(super) fn grow_block_tables(&mut self, allocation: &mut Allocation, num_entries: u32) {
        allocation
            .windows
            .grow_to(num_entries, |_, _| self.pools.kv.allocate());
        let table = &mut allocation.kv_blocks;
        let num_blocks = self.config.full_attention_blocks(num_entries);
        if num_blocks > table.len() as u32 {
            self.pools
                .kv
                .allocate_into(table, num_blocks - table.len() as u32);
        }
    }

    /// Brings the state table to where it stands after `chunk`.
    fn advance_states(
        &mut self,
        request: &Request,
        allocation: &mut Allocation,
        chunk: Chunk,
        new_states: NewStates,
    ) {
        let block_size = self.config.block_size;
        let is_decode = chunk.start + 1 >= request.num_tokens();
        let driver_saves_boundaries = is_decode && self.config.saves_states_under_drafts();
        // Otherwise the state that counts may be that of any draft, and lie in another block.
        let is_exact = request.is_prefilling() || self.config.num_speculative_tokens == 0;
        let states = &mut allocation.states;
        if let Some(running) = states.positions.last_mut() {
            // A state that gets a successor is only read, and stays at the chunk's start.
            let is_overwritten = new_states == NewStates::None;
            let position = if is_overwritten {
                chunk.end()
            } else {
                chunk.start
            };
            running.is_block_aligned =
                driver_saves_boundaries || is_exact && position == (running.block + 1) * block_size;
        }
        if new_states == NewStates::None {
            return;
        }
        let last_block = (chunk.end() - 1) / block_size;
        if new_states == NewStates::SnapshotAndRunning {
            let snapshot = StatePosition {
                block: last_block - 1,
                is_block_aligned: true,
                is_snapshot: true,
            };
            states.push(snapshot, self.pools.allocate_state());
        }
        let running = StatePosition {
            block: last_block,
            is_block_aligned: driver_saves_boundaries
                || is_exact && chunk.end().is_multiple_of(block_size),
            is_snapshot: false,
        };
        states.push(running, self.pools.allocate_state());
    }

    /// Later chunks need no work until they or their lookahead reach the next block boundary,
    /// provided that `chunk` and every step in flight lie inside one block.
    fn fast_path_end(&self, request: &Request, chunk: Chunk) -> u32 {
        let block_size = self.config.block_size;
        let completed = chunk.start - request.num_in_flight_tokens;
        let block = chunk.end() / block_size;
        if completed.is_multiple_of(block_size) || completed / block_size != block {
            return 0;
        }
        let next_boundary = (block + 1) * block_size;
        next_boundary.saturating_sub(self.config.num_speculative_tokens)
    }
}

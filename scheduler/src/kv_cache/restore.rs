//! The blocks of a request whose cache is copied to the GPU: from a lower tier, or from another worker.

use super::lookup::CacheHit;
use super::manager::KvCacheManager;
use super::pools::BlockCount;
use crate::allocation::{Allocation, NewStates, StatePosition, WindowTables};
use crate::block_label::BlockLabel;
use crate::copy::BlockKind;
use crate::cost::Chunk;
use crate::request::Request;
use crate::units::BlockId;

/// What must stay free once a load has taken its blocks.
#[derive(Clone, Copy, Default)]
pub(crate) struct Headroom {
    pub(crate) watermark_blocks: u32,
    /// What unfinished prefills and earlier loads will still need.
    pub(crate) reserved: BlockCount,
}

impl KvCacheManager {
    /// Gives a waiting request its `hit` on the GPU, and room for the rest of its first `num_tokens`.
    /// Returns the blocks that the copy must fill.
    pub(crate) fn allocate_for_load(
        &mut self,
        request: &mut Request,
        mut hit: CacheHit,
        num_tokens: u32,
        headroom: Headroom,
    ) -> Option<Vec<(BlockLabel, BlockId)>> {
        if self.ends_on_unwritten_state(&hit) {
            return None;
        }
        if self.config.has_windows() {
            self.move_window(&mut hit.windows, num_tokens);
        }
        if !self.has_room_for_load(request, &hit, num_tokens, headroom) {
            return None;
        }

        // The state comes with the copy.
        hit.state_blocks.clear();
        hit.state_hash = None;
        let first_kv_entry = hit.kv_blocks.len();
        let first_window_entry = hit.windows.held().end;
        let num_entries = num_tokens.div_ceil(self.config.block_size);
        let mut allocation = self.take_hit(request, hit);
        if self.pools.num_state_groups > 0 {
            let position = StatePosition {
                block: num_entries - 1,
                is_block_aligned: num_tokens.is_multiple_of(self.config.block_size),
                is_snapshot: false,
            };
            allocation
                .states
                .push(position, self.pools.allocate_state());
            self.allocate_draft_states(&mut allocation);
        }
        self.grow_block_tables(&mut allocation, num_entries);

        let mut to_fill = state_blocks(allocation.states.all_blocks(), num_entries - 1);
        to_fill.extend(table_blocks(
            &allocation,
            [first_kv_entry, first_window_entry],
            num_entries,
        ));
        request.allocation = Some(Box::new(allocation));
        Some(to_fill)
    }

    /// Keeps of a hit's window what the token at `position` still reads.
    fn move_window(&self, windows: &mut WindowTables, position: u32) {
        let first_entry = self.first_entry_in_window(position);
        if first_entry < windows.held().end {
            windows.remove_before(first_entry, |_| ());
        } else {
            *windows = WindowTables::starting_at(first_entry, self.config.window_groups);
        }
    }

    /// Whether all that a request has computed elsewhere could be loaded.
    pub(crate) fn has_room_for_cache_of(&self, request: &Request, headroom: Headroom) -> bool {
        // Drafts in flight may yet be rejected.
        let num_tokens = request.computed().min(request.num_tokens());
        let mut no_hit = CacheHit::default();
        if self.config.has_windows() {
            self.move_window(&mut no_hit.windows, num_tokens);
        }
        self.has_room_for_load(request, &no_hit, num_tokens, headroom)
    }

    fn has_room_for_load(
        &self,
        request: &Request,
        hit: &CacheHit,
        num_tokens: u32,
        headroom: Headroom,
    ) -> bool {
        let no_chunk = Chunk {
            start: num_tokens,
            tokens: 0,
        };
        let num_entries = num_tokens.div_ceil(self.config.block_size);
        let needed = self.blocks_to_admit(request, hit, no_chunk, [num_entries; 2]);
        self.whole_prompt_fits(request, hit, num_tokens, headroom.watermark_blocks)
            && self.fits_with_watermark(needed + headroom.reserved, headroom.watermark_blocks)
    }

    /// What a load leaves for an unfinished prefill that goes on from `start`: the blocks for all its
    /// tokens, and for its first step with drafts.
    pub(crate) fn blocks_to_reserve(&self, request: &Request, start: u32) -> BlockCount {
        self.blocks_lacking(
            request,
            start,
            request.num_tokens() + self.draft_step_tokens(),
        )
    }

    /// What a load leaves for its own first step with drafts.
    pub(crate) fn draft_step_blocks(&self) -> BlockCount {
        let num_groups = self.config.full_attention_blocks(1) + self.config.window_groups;
        BlockCount {
            kv: self.draft_step_tokens().div_ceil(self.config.block_size) * num_groups,
            state: 0,
        }
    }

    /// A token, its drafts and the drafter's lookahead.
    fn draft_step_tokens(&self) -> u32 {
        match self.config.num_speculative_tokens {
            0 => 0,
            drafts => 1 + 2 * drafts,
        }
    }

    /// What a request that has blocks still needs for `num_tokens`, if it goes on from `start`.
    fn blocks_lacking(&self, request: &Request, start: u32, num_tokens: u32) -> BlockCount {
        let Some(allocation) = &request.allocation else {
            return BlockCount::default();
        };
        let rest = Chunk {
            start,
            tokens: request.num_tokens() - start,
        };
        let new_states = self.new_states(request, allocation.states.positions.last(), rest);
        self.blocks_to_grow(allocation, new_states, self.peak_entries(num_tokens))
    }

    /// Puts the blocks that a copy has filled in the prefix cache.
    pub(crate) fn cache_loaded_blocks(&mut self, request: &mut Request) {
        self.with_allocation(request, |manager, request, allocation| {
            manager.cache_full_blocks(request, allocation, request.num_computed_tokens);
        });
    }

    /// Gives a request whose load has ended the blocks of its first chunk, if it passes the tests of
    /// any admission.
    pub(crate) fn allocate_after_load(
        &mut self,
        request: &mut Request,
        chunk: Chunk,
        watermark_blocks: u32,
    ) -> Option<NewStates> {
        let lacking = self.blocks_lacking(request, chunk.start, request.num_tokens());
        if self.config.scheduler_reserve_full_isl
            && !self.fits_with_watermark(lacking, watermark_blocks)
        {
            return None;
        }
        self.with_allocation(request, |manager, request, allocation| {
            let new_states = manager.new_states(request, allocation.states.positions.last(), chunk);
            let num_entries = manager.entries_with_lookahead(chunk.end());
            let needed = manager.blocks_to_grow(allocation, new_states, [num_entries; 2]);
            if !manager.fits_with_watermark(needed, watermark_blocks) {
                return None;
            }
            manager.claim_states_and_windows(allocation);
            manager.allocate_chunk(request, allocation, chunk, new_states);
            Some(new_states)
        })?
    }

    /// The blocks that hold a request's computed tokens. Its states are labelled by the drafts that
    /// each includes, since the steps in flight have yet to say how many count.
    ///
    /// `unwritten` are the states of a chunk that has been taken back.
    pub(crate) fn blocks_to_save(
        &self,
        request: &Request,
        unwritten: NewStates,
    ) -> Vec<(BlockLabel, BlockId)> {
        let Some(allocation) = &request.allocation else {
            return Vec::new();
        };
        let mut blocks = Vec::new();
        let num_written = allocation.states.positions.len() - unwritten.count() as usize;
        if let Some(running) = num_written.checked_sub(1) {
            let before_drafts = allocation.states.blocks(running);
            let after_drafts = allocation.draft_state_blocks.chunks(before_drafts.len());
            for (num_drafts, state) in (0..).zip([before_drafts].into_iter().chain(after_drafts)) {
                let may_count = request.num_in_flight_tokens > 0 && request.is_decoding;
                if may_count || num_drafts == request.num_accepted_drafts {
                    blocks.extend(state_blocks(state, num_drafts));
                }
            }
        }
        let num_entries = request.num_computed_tokens.div_ceil(self.config.block_size);
        let first_window_entry = allocation.windows.held().start;
        blocks.extend(table_blocks(
            allocation,
            [0, first_window_entry],
            num_entries,
        ));
        blocks
    }
}

fn state_blocks(blocks: &[BlockId], entry: u32) -> Vec<(BlockLabel, BlockId)> {
    let label = |(group, &id)| (BlockLabel::new(BlockKind::State, group, entry), id);
    blocks.iter().enumerate().map(label).collect()
}

/// The window blocks and the attention blocks before `end`, each from its own first entry.
fn table_blocks(
    allocation: &Allocation,
    [first_kv_entry, first_window_entry]: [u32; 2],
    end: u32,
) -> Vec<(BlockLabel, BlockId)> {
    let mut blocks = Vec::new();
    for (group, table) in allocation.windows.tables().enumerate() {
        for entry in first_window_entry..end {
            let label = BlockLabel::new(BlockKind::Window, group, entry);
            blocks.push((label, table[entry as usize]));
        }
    }
    let kv_blocks = (0..end).zip(&allocation.kv_blocks);
    for (entry, &id) in kv_blocks.skip(first_kv_entry as usize) {
        blocks.push((BlockLabel::attention(entry), id));
    }
    blocks
}

//! The blocks of sliding-window layers, as in vLLM's `SlidingWindowManager`. Each group of such
//! layers has a block table of its own in the attention pool, and gives a block back once the
//! window has left it.

use super::manager::KvCacheManager;
use crate::allocation::{Allocation, WindowTables};
use crate::block_label::{BlockLabel, group_hash};
use crate::copy::BlockKind;
use crate::request::Request;
use crate::units::{BlockHash, BlockId};

impl KvCacheManager {
    /// The first entry that the token at `position` reads.
    pub(super) fn first_entry_in_window(&self, position: u32) -> u32 {
        (position + 1).saturating_sub(self.config.sliding_window) / self.config.block_size
    }

    /// The first position that no longer reads the oldest entry of `windows`.
    pub(super) fn next_window_release(&self, windows: &WindowTables) -> u32 {
        (windows.held().start + 1) * self.config.block_size + self.config.sliding_window - 1
    }

    /// The longest prefix, of at most `max_blocks`, whose last window every group has cached.
    pub(super) fn longest_cached_window(
        &self,
        max_blocks: u32,
        hash_of: impl Fn(u32) -> BlockHash,
    ) -> u32 {
        // vLLM resumes only from a cached window block, and a window of one token leaves none.
        if self.config.sliding_window == 1 {
            return 0;
        }
        let is_missing = |&entry: &u32| {
            let hash = hash_of(entry);
            (0..self.config.window_groups as usize)
                .any(|group| self.window_block(hash, group).is_none())
        };
        let mut num_blocks = max_blocks;
        while let Some(missing) = self.config.window_before(num_blocks).rfind(is_missing) {
            num_blocks = missing;
        }
        num_blocks
    }

    /// The cached blocks of the window that ends after `num_blocks`.
    pub(super) fn cached_window(&self, request: &Request, num_blocks: u32) -> WindowTables {
        let entries = self.config.window_before(num_blocks);
        let mut windows = WindowTables::starting_at(entries.start, self.config.window_groups);
        windows.grow_to(entries.end, |group, entry| {
            self.window_block(request.block_hash(entry), group)
                .expect("a hit's window is cached")
        });
        windows
    }

    fn window_block(&self, hash: BlockHash, group: usize) -> Option<BlockId> {
        self.pools.kv.cached_block(group_hash(hash, group))
    }

    /// The free blocks that the window groups use up to take `hit` and grow to `num_entries`.
    pub(super) fn window_blocks_to_admit(&self, hit: &WindowTables, num_entries: u32) -> u32 {
        let tables = hit.held_blocks();
        let evictable: u32 = tables.map(|ids| self.pools.kv.count_evictable(ids)).sum();
        self.new_window_blocks(hit, num_entries)
            .saturating_add(evictable)
    }

    pub(super) fn new_window_blocks(&self, windows: &WindowTables, num_entries: u32) -> u32 {
        let new_entries = num_entries.saturating_sub(windows.held().end);
        new_entries.saturating_mul(self.config.window_groups)
    }

    /// Frees the blocks that neither a step in flight nor a later one reads: vLLM's
    /// `remove_skipped_blocks`.
    pub(super) fn free_blocks_behind_window(
        &mut self,
        request: &Request,
        windows: &mut WindowTables,
    ) {
        let first_needed = self.first_entry_in_window(request.num_completed_tokens());
        windows.remove_before(first_needed, |id| self.pools.kv.free(id));
        self.score_freed(request);
    }

    /// Caches a full entry, if it lies in the window of a place from which a later request is
    /// likely to resume.
    pub(super) fn cache_window_entry(
        &mut self,
        request: &Request,
        allocation: &Allocation,
        entry: u32,
    ) {
        let same_prompt = request.prompt_len() - 1;
        let longer_prompt = request.prompt_len();
        let block_size = self.config.block_size;
        let dropped_blocks = u32::from(self.config.drops_last_hit_block());
        let mut resume_points = [same_prompt, longer_prompt]
            .map(|end| (end / block_size).saturating_sub(dropped_blocks))
            .into_iter()
            .chain(allocation.shared_prefix_end.map(|end| end / block_size));
        let is_worth_caching = resume_points
            .clone()
            .any(|num_blocks| self.config.window_before(num_blocks).contains(&entry));
        if !is_worth_caching || !allocation.windows.held().contains(&entry) {
            return;
        }
        if resume_points.any(|num_blocks| num_blocks == entry + 1) {
            self.note_resume_point(request, entry);
        }
        let hash = request.block_hash(entry);
        for (group, table) in allocation.windows.tables().enumerate() {
            let id = table[entry as usize];
            let label = BlockLabel::new(BlockKind::Window, group, entry);
            self.pools.kv.cache(id, group_hash(hash, group), label);
        }
    }
}

//! The blocks that one request holds: its attention blocks and its GDN states.

use std::ops::Range;

use crate::units::{BlockHash, BlockId};

/// The block that no request holds. It fills the gaps of a block table.
pub(crate) const NULL_BLOCK: BlockId = BlockId(0);

/// The memory of a request that runs or is in a transfer.
#[derive(Debug, Default)]
pub(crate) struct Allocation {
    /// The blocks of the full-attention layers, in token order: vLLM's block table.
    pub(crate) kv_blocks: Vec<BlockId>,
    pub(crate) windows: WindowTables,
    pub(crate) states: StateTable,
    /// Room for one state per draft token, so that rejected drafts can be rolled back.
    pub(crate) draft_state_blocks: Vec<BlockId>,
    /// A chunk that ends before this position has no block to allocate, free or cache. Most decode
    /// steps are such, and skip the KV cache manager.
    pub(crate) fast_path_end: u32,
    /// Tokens in the leading blocks that have been offered to the prefix cache.
    pub(crate) num_offered_tokens: u32,
    /// Offered entries of `kv_blocks` that no other request can share, and that the pool has not been told
    /// of. They are freed as dead blocks, unless the request may come back.
    pub(crate) private_entries: Range<u32>,
    /// Where cached attention blocks stopped matching at admission, if no state or window was cached
    /// there. Other requests are likely to branch off at the same place, so that is worth
    /// caching. vLLM calls it the shared-prefix junction.
    pub(crate) shared_prefix_end: Option<u32>,
    /// The cached state that the request resumed from.
    pub(crate) resumed_from: Option<BlockHash>,
    /// The furthest state that the request has put in the prefix cache.
    pub(crate) last_cached_state: Option<BlockHash>,
}

/// A block table for each group of sliding-window layers. All have blocks at the same entries, and
/// the null block before those.
#[derive(Debug, Default)]
pub(crate) struct WindowTables {
    tables: Vec<Vec<BlockId>>,
    held: Range<u32>,
}

impl WindowTables {
    /// Tables with no blocks yet, whose first block will be at `entry`.
    pub(crate) fn starting_at(entry: u32, num_groups: u32) -> Self {
        Self {
            tables: vec![vec![NULL_BLOCK; entry as usize]; num_groups as usize],
            held: entry..entry,
        }
    }

    /// The entries that have blocks.
    pub(crate) fn held(&self) -> Range<u32> {
        self.held.clone()
    }

    /// Each group's whole table.
    pub(crate) fn tables(&self) -> impl ExactSizeIterator<Item = &[BlockId]> + Clone {
        self.tables.iter().map(Vec::as_slice)
    }

    /// Each group's blocks, without the gaps.
    pub(crate) fn held_blocks(&self) -> impl Iterator<Item = &[BlockId]> + Clone {
        self.tables()
            .map(|table| &table[self.held.start as usize..])
    }

    /// Lengthens the tables in turn, with the block that `block_for` gives for a group and an entry.
    pub(crate) fn grow_to(
        &mut self,
        num_entries: u32,
        mut block_for: impl FnMut(usize, u32) -> BlockId,
    ) {
        for (group, table) in self.tables.iter_mut().enumerate() {
            table.extend((self.held.end..num_entries).map(|entry| block_for(group, entry)));
        }
        self.held.end = self.held.end.max(num_entries);
    }

    /// Drops the blocks before `entry`. They go to `free` group by group and newest first, as in
    /// vLLM, which sets their order of eviction.
    pub(crate) fn remove_before(&mut self, entry: u32, mut free: impl FnMut(BlockId)) {
        let end = entry.clamp(self.held.start, self.held.end);
        for table in &mut self.tables {
            for id in table[self.held.start as usize..end as usize]
                .iter_mut()
                .rev()
            {
                free(std::mem::replace(id, NULL_BLOCK));
            }
        }
        self.held.start = end;
    }
}

/// Where in a request's tokens one of its states stands.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StatePosition {
    /// The attention block, counted from the request's start, that has the state's last token.
    pub(crate) block: u32,
    /// Whether the state is at the very end of that block, so that others can resume from it. Under
    /// drafts, whether it will be once decoding has got there.
    pub(crate) is_block_aligned: bool,
    /// Whether the state was saved in the middle of a chunk.
    pub(crate) is_snapshot: bool,
}

/// The states that a chunk adds to its request's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NewStates {
    /// The chunk updates the running state in place, or the model has no states.
    None,
    /// The chunk writes a new running state.
    Running,
    /// The chunk also saves the state at the last block boundary that it passes.
    SnapshotAndRunning,
}

impl NewStates {
    pub(crate) fn count(self) -> u32 {
        match self {
            Self::None => 0,
            Self::Running => 1,
            Self::SnapshotAndRunning => 2,
        }
    }
}

/// The states of one request, oldest first. The last is the running state, and those before it
/// wait to be cached or freed.
#[derive(Debug, Default)]
pub(crate) struct StateTable {
    pub(crate) positions: Vec<StatePosition>,
    /// One block per group of GDN layers for each of `positions`.
    blocks: Vec<BlockId>,
}

impl StateTable {
    fn num_groups(&self) -> usize {
        self.blocks.len() / self.positions.len().max(1)
    }

    /// The blocks of one state.
    pub(crate) fn blocks(&self, state: usize) -> &[BlockId] {
        let num_groups = self.num_groups();
        &self.blocks[state * num_groups..][..num_groups]
    }

    pub(crate) fn all_blocks(&self) -> &[BlockId] {
        &self.blocks
    }

    /// The index of the running state; `None` for a model without states.
    pub(crate) fn running(&self) -> Option<usize> {
        self.positions.len().checked_sub(1)
    }

    /// The index of the state whose last token lies in attention block `block`.
    pub(crate) fn find(&self, block: u32) -> Option<usize> {
        self.positions.iter().position(|state| state.block == block)
    }

    pub(crate) fn push(&mut self, position: StatePosition, blocks: impl Iterator<Item = BlockId>) {
        self.positions.push(position);
        self.blocks.extend(blocks);
    }

    /// Drops the states before attention block `block`. Their blocks go to `free` group by group
    /// and newest first, as in vLLM, which sets their order of eviction.
    pub(crate) fn remove_before(&mut self, block: u32, mut free: impl FnMut(BlockId)) {
        let num_removed = self.positions.partition_point(|state| state.block < block);
        if num_removed == 0 {
            return;
        }
        let num_groups = self.num_groups();
        for group in 0..num_groups {
            for state in (0..num_removed).rev() {
                free(self.blocks[state * num_groups + group]);
            }
        }
        self.positions.drain(..num_removed);
        self.blocks.drain(..num_removed * num_groups);
    }
}

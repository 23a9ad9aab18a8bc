//! The blocks that one request holds: its attention blocks and its GDN states.

use crate::units::{BlockHash, BlockId};

/// The memory of a request that runs or is in a transfer.
#[derive(Debug, Default)]
pub(crate) struct Allocation {
    /// The attention blocks, in token order: vLLM's block table.
    pub(crate) kv_blocks: Vec<BlockId>,
    pub(crate) states: StateTable,
    /// Room for one state per draft token, so that rejected drafts can be rolled back.
    pub(crate) draft_state_blocks: Vec<BlockId>,
    /// A chunk that ends before this position has no block to allocate, free or cache. Most decode
    /// steps are such, and skip the KV cache manager.
    pub(crate) fast_path_end: u32,
    /// Tokens in the leading blocks that have been offered to the prefix cache.
    pub(crate) num_offered_tokens: u32,
    /// Where cached attention blocks stopped matching at admission, if no state was cached there.
    /// Other requests are likely to branch off at the same place, so the state there is worth
    /// caching. vLLM calls it the shared-prefix junction.
    pub(crate) shared_prefix_end: Option<u32>,
    /// The cached state that the request resumed from.
    pub(crate) resumed_from: Option<BlockHash>,
    /// The furthest state that the request has put in the prefix cache.
    pub(crate) last_cached_state: Option<BlockHash>,
}

/// Where in a request's tokens one of its states stands.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StatePosition {
    /// The attention block, counted from the request's start, that has the state's last token.
    pub(crate) block: u32,
    /// Whether the state is at the very end of that block, so that others can resume from it.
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

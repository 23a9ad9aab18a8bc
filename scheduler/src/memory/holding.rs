use super::states::StateTable;
use crate::batch::Entry;
use crate::{BlockHash, BlockId, Config, StateAccess};

/// The memory of a running request.
#[derive(Debug, Default)]
pub(crate) struct Holding {
    /// A step that ends before this position needs no allocation, release or publication.
    pub(crate) quiet_until: u32,
    /// Where attention blocks matched at admission but no state had been saved; 0 if nowhere.
    pub(crate) junction: u32,
    /// Tokens in the leading blocks that the prefix cache has been offered.
    pub(super) published: u32,
    pub(super) kv: Vec<BlockId>,
    pub(super) table: StateTable,
    pub(super) drafts: Vec<BlockId>,
    /// The state that it resumed from, and the furthest that it has published.
    pub(super) resumed_from: Option<BlockHash>,
    pub(super) tip: Option<BlockHash>,
}

impl Holding {
    pub(crate) fn kv_blocks(&self) -> &[BlockId] {
        &self.kv
    }

    pub(crate) fn live_state(&self) -> &[BlockId] {
        self.table
            .states
            .len()
            .checked_sub(1)
            .map_or(&[], |live| self.table.blocks(live))
    }

    /// Valid for the step that was planned last.
    pub(crate) fn state_access(&self, config: &Config, entry: &Entry) -> Option<StateAccess<'_>> {
        let live = self.table.states.len().checked_sub(1)?;
        let read = (entry.chunk.start > 0)
            .then(|| self.table.blocks(live - usize::from(entry.new_states)));
        let snapshot = (entry.new_states == 2).then(|| {
            let position = (self.table.states[live - 1].column + 1) * config.block_size;
            (position - entry.chunk.start, self.table.blocks(live - 1))
        });
        Some(StateAccess {
            read,
            write: self.table.blocks(live),
            snapshot,
            drafts: &self.drafts,
        })
    }
}

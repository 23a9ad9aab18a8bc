use super::pool::Pool;
use crate::{BlockHash, BlockId};

/// One state that a request holds.
#[derive(Clone, Copy, Debug)]
pub(super) struct State {
    /// The attention block in which its last token lies.
    pub(super) column: u32,
    /// It is the state at the very end of that block, so others can resume from it.
    pub(super) on_boundary: bool,
    /// It was saved in the middle of a chunk.
    pub(super) in_pass: bool,
}

/// The states of one request, oldest first. The last is the live one; those before it wait to be published or
/// released.
#[derive(Debug, Default)]
pub(super) struct StateTable {
    pub(super) states: Vec<State>,
    /// One block per group for each of `states`.
    blocks: Vec<BlockId>,
}

/// Groups hold different layers, so the same prefix has a different key in each.
pub(super) fn state_key(hash: BlockHash, group: usize) -> BlockHash {
    hash.then(group as u64)
}

impl StateTable {
    fn groups(&self) -> usize {
        self.blocks.len() / self.states.len().max(1)
    }

    pub(super) fn blocks(&self, index: usize) -> &[BlockId] {
        &self.blocks[index * self.groups()..][..self.groups()]
    }

    pub(super) fn all_blocks(&self) -> &[BlockId] {
        &self.blocks
    }

    pub(super) fn push(&mut self, state: State, blocks: impl Iterator<Item = BlockId>) {
        self.states.push(state);
        self.blocks.extend(blocks);
    }

    pub(super) fn find(&self, column: u32) -> Option<usize> {
        self.states.iter().position(|state| state.column == column)
    }

    pub(super) fn publish(&self, index: usize, hash: BlockHash, pool: &mut Pool) {
        for (group, &id) in self.blocks(index).iter().enumerate() {
            pool.publish(id, state_key(hash, group));
        }
    }

    /// Releases the states before `column`, group by group and newest first, which sets their order of eviction.
    pub(super) fn release_before(&mut self, column: u32, pool: &mut Pool) {
        let (count, groups) = (
            self.states.partition_point(|state| state.column < column),
            self.groups(),
        );
        for group in 0..groups {
            (0..count)
                .rev()
                .for_each(|index| pool.release(self.blocks[index * groups + group]));
        }
        self.states.drain(..count);
        self.blocks.drain(..count * groups);
    }
}

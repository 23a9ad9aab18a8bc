//! The pool of attention blocks and the pool of GDN states, which in vLLM's layout are one.

use std::ops::Add;

use super::block_pool::BlockPool;
use crate::block_label::{BlockLabel, group_hash};
use crate::config::{Config, StateLayout};
use crate::copy::BlockKind;
use crate::units::{BlockHash, BlockId};

/// A number of blocks of each kind.
#[derive(Clone, Copy, Default)]
pub(crate) struct BlockCount {
    pub(crate) kv: u32,
    pub(crate) state: u32,
}

impl Add for BlockCount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            kv: self.kv.saturating_add(other.kv),
            state: self.state.saturating_add(other.state),
        }
    }
}

/// A block of the GPU. The two pools of SGLang's layout each number their own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct GpuBlock {
    pub(crate) is_in_state_pool: bool,
    pub(crate) id: BlockId,
}

pub(super) struct BlockPools {
    pub(super) kv: BlockPool,
    /// The states' pool, where they have one of their own.
    separate_states: Option<BlockPool>,
    /// Blocks that make up one state: one per group of GDN layers.
    pub(super) num_state_groups: u32,
}

impl BlockPools {
    pub(super) fn new(config: &Config) -> Self {
        let separate_states = match config.state {
            StateLayout::Separate { slots } => Some(BlockPool::new(slots)),
            StateLayout::None | StateLayout::Shared { .. } => None,
        };
        Self {
            kv: BlockPool::new(config.num_blocks),
            separate_states,
            num_state_groups: config.state.groups(),
        }
    }

    /// The pool that states come from.
    pub(super) fn state(&self) -> &BlockPool {
        self.separate_states.as_ref().unwrap_or(&self.kv)
    }

    pub(super) fn state_mut(&mut self) -> &mut BlockPool {
        self.separate_states.as_mut().unwrap_or(&mut self.kv)
    }

    pub(super) fn each_mut(&mut self) -> impl Iterator<Item = &mut BlockPool> {
        std::iter::once(&mut self.kv).chain(&mut self.separate_states)
    }

    /// The blocks that the step being planned has claimed, to write them.
    pub(super) fn take_claimed(&mut self) -> Vec<GpuBlock> {
        let mut claimed = Vec::new();
        for (pool, is_in_state_pool) in self.each_mut().zip([false, true]) {
            let in_pool = |id| GpuBlock {
                is_in_state_pool,
                id,
            };
            claimed.extend(pool.take_claimed().into_iter().map(in_pool));
        }
        claimed
    }

    pub(super) fn has_free(&self, needed: BlockCount) -> bool {
        self.fits(needed, BlockPool::num_free)
    }

    pub(super) fn fits_when_empty(&self, needed: BlockCount) -> bool {
        self.fits(needed, BlockPool::num_usable)
    }

    fn fits(&self, needed: BlockCount, room: impl Fn(&BlockPool) -> u32) -> bool {
        match &self.separate_states {
            Some(states) => needed.kv <= room(&self.kv) && needed.state <= room(states),
            None => needed.kv.saturating_add(needed.state) <= room(&self.kv),
        }
    }

    /// Takes `count` blocks for states, each as the iterator reaches it.
    pub(super) fn allocate_state_blocks(&mut self, count: u32) -> impl Iterator<Item = BlockId> {
        let pool = self.state_mut();
        (0..count).map(|_| pool.allocate())
    }

    /// Takes the blocks of one state, each as the iterator reaches it.
    pub(super) fn allocate_state(&mut self) -> impl Iterator<Item = BlockId> {
        self.allocate_state_blocks(self.num_state_groups)
    }

    /// The blocks of the state after the prefix `hash`, if every group has it cached.
    pub(super) fn cached_state(&self, hash: BlockHash) -> Option<Vec<BlockId>> {
        (0..self.num_state_groups as usize)
            .map(|group| self.state().cached_block(group_hash(hash, group)))
            .collect()
    }

    /// Whether the first group still has the state after the prefix `hash`.
    pub(super) fn may_have_state(&self, hash: BlockHash) -> bool {
        self.state().cached_block(group_hash(hash, 0)).is_some()
    }

    /// Puts `blocks` in the prefix cache, as the state after the prefix `hash`, which ends with `entry`.
    pub(super) fn cache_state(&mut self, blocks: &[BlockId], hash: BlockHash, entry: u32) {
        for (group, &id) in blocks.iter().enumerate() {
            let label = BlockLabel::new(BlockKind::State, group, entry);
            self.state_mut().cache(id, group_hash(hash, group), label);
        }
    }

    /// Grows with whatever could let a waiting request in, or change its hit.
    #[inline]
    pub(super) fn num_changes(&self) -> u64 {
        let of_states = self.separate_states.as_ref();
        self.kv.num_changes + of_states.map_or(0, |pool| pool.num_changes)
    }

    /// Grows whenever a block of a state or a window enters the prefix cache or leaves it.
    pub(super) fn num_resume_changes(&self) -> u64 {
        let of_states = self.separate_states.as_ref();
        self.kv.num_resume_changes + of_states.map_or(0, |pool| pool.num_resume_changes)
    }

    /// Checks the pools against the blocks that are held, each listed once per holder, and the
    /// attention blocks that are reserved.
    pub(super) fn audit(
        &self,
        kv_blocks: impl Iterator<Item = BlockId>,
        state_blocks: impl Iterator<Item = BlockId>,
        num_reserved: u32,
    ) -> Result<(), String> {
        match &self.separate_states {
            Some(states) => {
                self.kv.audit(kv_blocks, num_reserved)?;
                states.audit(state_blocks, 0)
            }
            None => self.kv.audit(kv_blocks.chain(state_blocks), num_reserved),
        }
    }
}

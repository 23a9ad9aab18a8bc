//! The evictable blocks of a GPU pool, in the order that an eviction policy other than LRU gives them.

use crate::block_label::BlockLabel;
use crate::copy::Tier;
use crate::eviction::{BlockHistory, EvictionQueue, Evictor, Recency};
use crate::request::Request;
use crate::units::{BlockHash, BlockId, Nanos};

#[derive(Clone, Copy)]
struct ScoredBlock {
    label: BlockLabel,
    /// Known once it has been scored.
    hash: BlockHash,
    history: BlockHistory,
    is_queued: bool,
}

#[derive(Default)]
pub(super) struct ScoredBlocks {
    /// By block id. An entry counts only while its block is cached.
    blocks: Vec<ScoredBlock>,
    queue: EvictionQueue,
    num_uses: i64,
    /// The blocks that the policy has yet to hear were evicted.
    evicted: Vec<BlockHash>,
    pub(super) now: Nanos,
}

impl ScoredBlocks {
    pub(super) fn len(&self) -> usize {
        self.queue.len()
    }

    /// A block has entered the prefix cache.
    #[inline(never)]
    pub(super) fn begin_history(&mut self, id: BlockId, label: BlockLabel) {
        let new = ScoredBlock {
            label,
            hash: BlockHash::default(),
            history: BlockHistory::default(),
            is_queued: false,
        };
        let index = id.0 as usize;
        if self.blocks.len() <= index {
            self.blocks.resize(index + 1, new);
        }
        self.blocks[index] = new;
    }

    /// `request` was the last to hold the block.
    pub(super) fn insert(&mut self, id: BlockId, request: &Request, evictor: &mut Evictor) {
        self.num_uses += 1;
        let block = &mut self.blocks[id.0 as usize];
        let place = evictor.place(
            Tier::Gpu,
            &self.queue,
            request,
            block.label,
            block.history,
            Recency::of_use(self.num_uses),
        );
        block.hash = block.label.hash(request);
        block.history.place = Some(place);
        block.is_queued = true;
        self.queue.insert(id, place);
    }

    /// A request has found a block. Returns whether that takes it out of the queue.
    #[inline(never)]
    pub(super) fn hit(&mut self, id: BlockId) -> bool {
        let block = &mut self.blocks[id.0 as usize];
        block.history.hits += 1;
        let was_queued = std::mem::take(&mut block.is_queued);
        if was_queued && let Some(place) = block.history.place {
            self.queue.remove(id, place);
        }
        was_queued
    }

    /// Puts a block before all others of its score. Returns whether it is in the queue.
    pub(super) fn demote(&mut self, id: BlockId) -> bool {
        let block = &mut self.blocks[id.0 as usize];
        if block.is_queued
            && let Some(place) = &mut block.history.place
        {
            self.queue.remove(id, *place);
            self.num_uses += 1;
            place.recency = Recency::of_use(-self.num_uses);
            self.queue.insert(id, *place);
        }
        block.is_queued
    }

    /// Takes the block to evict.
    #[inline(never)]
    pub(super) fn pop(&mut self) -> Option<BlockId> {
        let id = self.queue.pop(self.now)?;
        let block = &mut self.blocks[id.0 as usize];
        block.is_queued = false;
        self.evicted.push(block.hash);
        Some(id)
    }

    pub(super) fn report_evictions(&mut self, evictor: &mut Evictor) {
        for hash in self.evicted.drain(..) {
            evictor.on_evict(Tier::Gpu, hash);
        }
    }
}

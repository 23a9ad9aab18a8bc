//! A pool of reference-counted blocks with a prefix cache, as in vLLM's `BlockPool`.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::scored_blocks::ScoredBlocks;
use crate::allocation::NULL_BLOCK;
use crate::block_label::BlockLabel;
use crate::copy::BlockKind;
use crate::eviction::Evictor;
use crate::request::Request;
use crate::units::{BlockHash, BlockId};

#[derive(Clone)]
struct KvCacheBlock {
    ref_count: u32,
    /// The hash under which the block is cached.
    hash: Option<BlockHash>,
    /// The block counts as cached when it is freed, but cannot be looked up.
    is_private: bool,
    /// Whether it is cached as part of a GDN state.
    is_state: bool,
    /// Neighbours in the free queue, while the block is cached and nobody holds it.
    prev_free: BlockId,
    next_free: BlockId,
    /// Neighbours in the ring of blocks with the same hash, in the order in which they were cached.
    prev_duplicate: BlockId,
    next_duplicate: BlockId,
}

impl KvCacheBlock {
    const UNUSED: Self = Self {
        ref_count: 0,
        hash: None,
        is_private: false,
        is_state: false,
        prev_free: NULL_BLOCK,
        next_free: NULL_BLOCK,
        prev_duplicate: NULL_BLOCK,
        next_duplicate: NULL_BLOCK,
    };
}

/// Blocks with no cached content are reused first. The cached ones that nobody holds wait in the
/// free queue, and the one that was freed longest ago is evicted first. The null block serves as
/// both ends of that queue. Under an eviction policy of another kind, blocks go on from the free
/// queue to [`ScoredBlocks`].
pub(super) struct BlockPool {
    /// Grows as blocks are first used, so a huge pool costs nothing until it fills.
    blocks: Vec<KvCacheBlock>,
    /// The null block included.
    num_blocks: u32,
    /// Blocks that nobody holds, cached or not.
    num_free: u32,
    /// Blocks that were freed with no cached content.
    free_uncached: Vec<BlockId>,
    /// For each hash, the block that was cached first.
    cached: FxHashMap<BlockHash, BlockId>,
    /// Cached blocks of GDN states that nobody holds.
    num_free_states: u32,
    pub(super) scored: Option<Box<ScoredBlocks>>,
    /// With a host tier: the blocks that the step being planned has claimed, to write them.
    pub(super) claimed: Option<Vec<BlockId>>,
}

impl BlockPool {
    /// `num_blocks` includes the null block.
    pub(super) fn new(num_blocks: u32) -> Self {
        Self {
            blocks: vec![KvCacheBlock::UNUSED],
            num_blocks,
            num_free: num_blocks - 1,
            free_uncached: Vec::new(),
            cached: FxHashMap::default(),
            num_free_states: 0,
            scored: None,
            claimed: None,
        }
    }

    pub(super) fn num_free(&self) -> u32 {
        self.num_free
    }

    /// All blocks but the null block.
    pub(super) fn num_usable(&self) -> u32 {
        self.num_blocks - 1
    }

    /// Cached blocks that nobody holds.
    #[inline]
    pub(super) fn num_evictable(&self) -> u32 {
        let never_used = self.num_blocks - self.blocks.len() as u32;
        self.num_free - never_used - self.free_uncached.len() as u32
    }

    #[inline]
    pub(super) fn num_evictable_states(&self) -> u32 {
        self.num_free_states
    }

    pub(super) fn hash_of(&self, id: BlockId) -> Option<BlockHash> {
        self.block(id).hash
    }

    pub(super) fn cached_block(&self, hash: BlockHash) -> Option<BlockId> {
        self.cached.get(&hash).copied()
    }

    /// How many of these cached blocks count as free, and would stop doing so if they were held.
    pub(super) fn count_evictable(&self, ids: &[BlockId]) -> u32 {
        ids.iter().filter(|&&id| self.is_free(id)).count() as u32
    }

    /// Takes a free block. The caller has checked that there is one.
    #[inline]
    pub(super) fn allocate(&mut self) -> BlockId {
        self.num_free -= 1;
        let id = if let Some(id) = self.free_uncached.pop() {
            id
        } else if self.blocks.len() < self.num_blocks as usize {
            self.blocks.push(KvCacheBlock::UNUSED);
            BlockId(self.blocks.len() as u32 - 1)
        } else {
            self.evict()
        };
        self.block_mut(id).ref_count = 1;
        self.claim(id);
        id
    }

    #[inline]
    pub(super) fn claim(&mut self, id: BlockId) {
        if let Some(claimed) = &mut self.claimed {
            claimed.push(id);
        }
    }

    /// The claims since this was last called, but for those that have been given up.
    pub(super) fn take_claimed(&mut self) -> Vec<BlockId> {
        let mut claimed = self.claimed.replace(Vec::new()).unwrap_or_default();
        claimed.retain(|&id| !self.is_free(id));
        claimed
    }

    fn evict(&mut self) -> BlockId {
        let lowest_scored = self.scored.as_mut().and_then(|scored| scored.pop());
        let victim = lowest_scored.unwrap_or_else(|| {
            let oldest = self.block(NULL_BLOCK).next_free;
            self.remove_from_free_queue(oldest);
            oldest
        });
        self.num_free_states -= u32::from(self.block(victim).is_state);
        self.uncache(victim);
        victim
    }

    /// Has the eviction policy score the blocks that `request` has just freed.
    pub(super) fn score_freed(&mut self, request: &Request, evictor: &mut Evictor) {
        let Some(mut scored) = self.scored.take() else {
            return;
        };
        scored.report_evictions(evictor);
        while self.block(NULL_BLOCK).next_free != NULL_BLOCK {
            let oldest = self.block(NULL_BLOCK).next_free;
            self.remove_from_free_queue(oldest);
            scored.insert(oldest, request, evictor);
        }
        self.scored = Some(scored);
    }

    /// Adds a reference to a cached block.
    #[inline]
    pub(super) fn touch(&mut self, id: BlockId) {
        let was_scored = self.scored.as_mut().is_some_and(|scored| scored.hit(id));
        if self.is_free(id) {
            if !was_scored {
                self.remove_from_free_queue(id);
            }
            self.num_free -= 1;
            self.num_free_states -= u32::from(self.block(id).is_state);
        }
        self.block_mut(id).ref_count += 1;
    }

    /// Drops a reference to a block.
    #[inline]
    pub(super) fn free(&mut self, id: BlockId) {
        let block = self.block_mut(id);
        block.ref_count -= 1;
        if block.ref_count > 0 {
            return;
        }
        if block.hash.is_some() || block.is_private {
            self.num_free_states += u32::from(block.is_state);
            let newest = self.block(NULL_BLOCK).prev_free;
            self.insert_in_free_queue(id, newest);
        } else {
            self.free_uncached.push(id);
        }
        self.num_free += 1;
    }

    /// Makes a cached block the least recently used, if nobody holds it.
    pub(super) fn evict_next(&mut self, id: BlockId) {
        let was_scored = self.scored.as_mut().is_some_and(|scored| scored.demote(id));
        if self.is_free(id) && !was_scored {
            self.remove_from_free_queue(id);
            self.insert_in_free_queue(id, NULL_BLOCK);
        }
    }

    /// Treats a held block as cached when it is freed, without the cost of a map entry that nobody
    /// would look for.
    pub(super) fn mark_private(&mut self, id: BlockId, label: BlockLabel) {
        self.block_mut(id).is_private = true;
        self.label(id, label);
    }

    #[inline]
    fn label(&mut self, id: BlockId, label: BlockLabel) {
        self.block_mut(id).is_state = label.kind == BlockKind::State;
        if let Some(scored) = &mut self.scored {
            scored.begin_history(id, label);
        }
    }

    pub(super) fn is_private(&self, id: BlockId) -> bool {
        self.block(id).is_private
    }

    /// Puts a held block in the prefix cache, unless it is there already. As in vLLM, blocks with
    /// the same hash are not merged.
    pub(super) fn cache(&mut self, id: BlockId, hash: BlockHash, label: BlockLabel) {
        if self.block(id).hash.is_some() {
            return;
        }
        self.label(id, label);
        let first = *self.cached.entry(hash).or_insert(id);
        let last = if first == id {
            id
        } else {
            self.block(first).prev_duplicate
        };
        self.block_mut(last).next_duplicate = id;
        self.block_mut(first).prev_duplicate = id;
        let block = self.block_mut(id);
        block.hash = Some(hash);
        block.prev_duplicate = last;
        block.next_duplicate = first;
    }

    /// Takes a block out of the prefix cache. The block must not be in the free queue.
    pub(super) fn uncache(&mut self, id: BlockId) {
        let block = self.block_mut(id);
        block.is_private = false;
        let Some(hash) = block.hash.take() else {
            return;
        };
        let prev = block.prev_duplicate;
        let next = block.next_duplicate;
        self.block_mut(prev).next_duplicate = next;
        self.block_mut(next).prev_duplicate = prev;
        if let Entry::Occupied(mut first) = self.cached.entry(hash) {
            let was_alone = next == id;
            if was_alone {
                first.remove();
            } else if *first.get() == id {
                first.insert(next);
            }
        }
    }

    /// Checks the pool against `held`, which lists every block once per holder.
    pub(super) fn audit(&self, held: impl Iterator<Item = BlockId>) -> Result<(), String> {
        let mut holders = vec![0; self.blocks.len()];
        for id in held {
            holders[id.0 as usize] += 1;
        }
        for (id, (block, &count)) in self.blocks.iter().zip(&holders).enumerate() {
            let is_shared_uncached = count > 1 && block.hash.is_none();
            let is_null_held = id == NULL_BLOCK.0 as usize && count > 0;
            if block.ref_count != count || is_shared_uncached || is_null_held {
                return Err(format!(
                    "block {id} has {count} holders, and the pool counts {}",
                    block.ref_count
                ));
            }
        }

        let never_used = self.num_blocks as usize - self.blocks.len();
        let num_scored = self.scored.as_ref().map_or(0, |scored| scored.len());
        let listed = self.free_queue_len() + num_scored + self.free_uncached.len() + never_used;
        let num_held = holders.iter().filter(|&&count| count > 0).count();
        let unheld = self.num_usable() as usize - num_held;
        if listed != unheld || listed != self.num_free as usize {
            return Err(format!(
                "{unheld} blocks have no holder, {listed} are listed and {} counted",
                self.num_free
            ));
        }
        Ok(())
    }

    /// Walks the free queue, and no further than the pool's size in case the links form a loop.
    fn free_queue_len(&self) -> usize {
        let mut len = 0;
        let mut id = self.block(NULL_BLOCK).next_free;
        while id != NULL_BLOCK && len < self.blocks.len() {
            len += 1;
            id = self.block(id).next_free;
        }
        len
    }

    fn insert_in_free_queue(&mut self, id: BlockId, after: BlockId) {
        let next = std::mem::replace(&mut self.block_mut(after).next_free, id);
        self.block_mut(next).prev_free = id;
        let block = self.block_mut(id);
        block.prev_free = after;
        block.next_free = next;
    }

    fn remove_from_free_queue(&mut self, id: BlockId) {
        let prev = self.block(id).prev_free;
        let next = self.block(id).next_free;
        self.block_mut(prev).next_free = next;
        self.block_mut(next).prev_free = prev;
    }

    fn is_free(&self, id: BlockId) -> bool {
        self.block(id).ref_count == 0
    }

    fn block(&self, id: BlockId) -> &KvCacheBlock {
        &self.blocks[id.0 as usize]
    }

    fn block_mut(&mut self, id: BlockId) -> &mut KvCacheBlock {
        &mut self.blocks[id.0 as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uncached_blocks_are_reused_before_cached_ones() {
        let mut pool = BlockPool::new(4);
        let [older, newer, uncached] = std::array::from_fn(|_| pool.allocate());
        pool.cache(older, BlockHash(1), BlockLabel::attention(0));
        pool.cache(newer, BlockHash(2), BlockLabel::attention(1));
        for id in [older, newer, uncached] {
            pool.free(id);
        }
        assert_eq!(pool.allocate(), uncached);
        assert_eq!(pool.allocate(), older);
        assert_eq!(pool.cached_block(BlockHash(1)), None);
        assert_eq!(pool.cached_block(BlockHash(2)), Some(newer));
    }

    #[test]
    fn the_earliest_surviving_duplicate_is_found() {
        let hash = BlockHash(7);
        let mut pool = BlockPool::new(5);
        let ids: [BlockId; 4] = std::array::from_fn(|_| pool.allocate());
        for id in ids {
            pool.cache(id, hash, BlockLabel::attention(0));
        }
        pool.uncache(ids[1]);
        assert_eq!(pool.cached_block(hash), Some(ids[0]));
        pool.uncache(ids[0]);
        assert_eq!(pool.cached_block(hash), Some(ids[2]));
        pool.uncache(ids[2]);
        assert_eq!(pool.cached_block(hash), Some(ids[3]));
        pool.uncache(ids[3]);
        assert_eq!(pool.cached_block(hash), None);
    }

    #[test]
    fn the_audit_notices_a_leak() {
        let mut pool = BlockPool::new(4);
        let id = pool.allocate();
        assert!(pool.audit([id].into_iter()).is_ok());
        assert!(pool.audit([].into_iter()).is_err());
    }
}

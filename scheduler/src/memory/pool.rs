use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use crate::{BlockHash, BlockId};

/// The placeholder block is the sentinel of the eviction list.
const SENTINEL: u32 = 0;

#[derive(Clone, Default)]
struct Block {
    holders: u32,
    key: Option<BlockHash>,
    /// Its content counts as cached, but cannot be looked up.
    private: bool,
    /// Neighbours in the eviction list, while it is cached and nobody holds it.
    older: u32,
    newer: u32,
    /// Neighbours in the ring of blocks with the same key, in order of publication.
    earlier_twin: u32,
    later_twin: u32,
}

/// Reference-counted blocks with a prefix cache. Blocks with no cached content are reused first, then the cached
/// ones that were released longest ago.
pub(crate) struct Pool {
    /// Grows as blocks are first used, so a huge pool costs nothing until it fills.
    blocks: Vec<Block>,
    capacity: u32,
    free: u32,
    blank: Vec<BlockId>,
    /// The earliest published block of each key.
    cache: FxHashMap<BlockHash, u32>,
}

impl Pool {
    /// `capacity` includes the placeholder.
    pub(crate) fn new(capacity: u32) -> Self {
        let blocks = vec![Block::default()];
        Self {
            blocks,
            capacity,
            free: capacity - 1,
            blank: Vec::new(),
            cache: FxHashMap::default(),
        }
    }

    pub(crate) fn free(&self) -> u32 {
        self.free
    }

    pub(crate) fn usable(&self) -> u32 {
        self.capacity - 1
    }

    pub(crate) fn find(&self, key: BlockHash) -> Option<BlockId> {
        self.cache.get(&key).copied().map(BlockId)
    }

    pub(crate) fn holders(&self, id: BlockId) -> u32 {
        self.blocks[id.0 as usize].holders
    }

    /// How many of these cached blocks count as free, and would stop doing so if they were held.
    pub(crate) fn count_free(&self, ids: &[BlockId]) -> u32 {
        ids.iter().filter(|&&id| self.holders(id) == 0).count() as u32
    }

    /// The caller has checked that a block is free.
    pub(crate) fn take(&mut self) -> BlockId {
        self.free -= 1;
        let id = self.blank.pop().unwrap_or_else(|| {
            if self.blocks.len() < self.capacity as usize {
                self.blocks.push(Block::default());
                return BlockId(self.blocks.len() as u32 - 1);
            }
            let oldest = self.at(SENTINEL).newer;
            self.unlink(oldest);
            self.unpublish(BlockId(oldest));
            BlockId(oldest)
        });
        self.at(id.0).holders = 1;
        id
    }

    /// Adds a holder to a cached block.
    pub(crate) fn share(&mut self, id: BlockId) {
        if self.holders(id) == 0 {
            self.unlink(id.0);
            self.free -= 1;
        }
        self.at(id.0).holders += 1;
    }

    pub(crate) fn release(&mut self, id: BlockId) {
        let block = self.at(id.0);
        block.holders -= 1;
        if block.holders > 0 {
            return;
        }
        if block.key.is_some() || block.private {
            let newest = self.at(SENTINEL).older;
            self.link_after(newest, id.0);
        } else {
            self.blank.push(id);
        }
        self.free += 1;
    }

    /// Makes a cached block that nobody holds the next one to be evicted.
    pub(crate) fn demote(&mut self, id: BlockId) {
        if self.holders(id) == 0 {
            self.unlink(id.0);
            self.link_after(SENTINEL, id.0);
        }
    }

    /// Treats a held block as cached when it is released, without the cost of an entry that nobody would look for.
    pub(crate) fn keep(&mut self, BlockId(id): BlockId) {
        self.at(id).private = true;
    }

    pub(crate) fn is_private(&self, id: BlockId) -> bool {
        self.blocks[id.0 as usize].private
    }

    /// Enters a held block in the cache, unless it is there already. Equal blocks are not merged.
    pub(crate) fn publish(&mut self, BlockId(id): BlockId, key: BlockHash) {
        if self.at(id).key.is_some() {
            return;
        }
        let first = *self.cache.entry(key).or_insert(id);
        let last = if first == id {
            id
        } else {
            self.at(first).earlier_twin
        };
        self.at(last).later_twin = id;
        self.at(first).earlier_twin = id;
        let block = self.at(id);
        (block.key, block.earlier_twin, block.later_twin) = (Some(key), last, first);
    }

    /// Forgets the content of a block that is not in the eviction list.
    pub(crate) fn unpublish(&mut self, BlockId(id): BlockId) {
        let block = self.at(id);
        block.private = false;
        let Some(key) = block.key.take() else { return };
        let (earlier, later) = (block.earlier_twin, block.later_twin);
        self.at(earlier).later_twin = later;
        self.at(later).earlier_twin = earlier;
        if let Entry::Occupied(mut first) = self.cache.entry(key) {
            if later == id {
                first.remove();
            } else if *first.get() == id {
                first.insert(later);
            }
        }
    }

    /// Checks the pool against `held`, which lists every block once per holder.
    pub(crate) fn audit(&self, held: impl Iterator<Item = BlockId>) -> Result<(), String> {
        let mut holders = vec![0; self.blocks.len()];
        held.for_each(|id| holders[id.0 as usize] += 1);
        for (id, (block, &count)) in self.blocks.iter().zip(&holders).enumerate() {
            if block.holders != count
                || (count > 1 && block.key.is_none())
                || (id == 0 && count > 0)
            {
                return Err(format!(
                    "block {id} has {count} holders, and the pool counts {}",
                    block.holders
                ));
            }
        }
        let next =
            |&id: &u32| Some(self.blocks[id as usize].newer).filter(|&next| next != SENTINEL);
        let evictable = std::iter::successors(next(&SENTINEL), next)
            .take(self.blocks.len())
            .count();
        let listed = evictable + self.blank.len() + (self.capacity as usize - self.blocks.len());
        let unheld = self.usable() as usize - holders.iter().filter(|&&count| count > 0).count();
        if listed != unheld || listed != self.free as usize {
            return Err(format!(
                "{unheld} blocks have no holder, {listed} are listed and {} counted",
                self.free
            ));
        }
        Ok(())
    }

    fn at(&mut self, id: u32) -> &mut Block {
        &mut self.blocks[id as usize]
    }

    fn link_after(&mut self, older: u32, id: u32) {
        let newer = std::mem::replace(&mut self.at(older).newer, id);
        self.at(newer).older = id;
        let block = self.at(id);
        (block.older, block.newer) = (older, newer);
    }

    fn unlink(&mut self, id: u32) {
        let Block { older, newer, .. } = *self.at(id);
        self.at(older).newer = newer;
        self.at(newer).older = older;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blank_blocks_are_reused_before_cached_ones() {
        let mut pool = Pool::new(4);
        let [a, b, c] = [pool.take(), pool.take(), pool.take()];
        pool.publish(a, BlockHash(1));
        pool.publish(b, BlockHash(2));
        [a, b, c].into_iter().for_each(|id| pool.release(id));
        assert_eq!([pool.take(), pool.take()], [c, a]);
        assert_eq!(
            (pool.find(BlockHash(1)), pool.find(BlockHash(2))),
            (None, Some(b))
        );
    }

    #[test]
    fn the_earliest_surviving_twin_is_found() {
        let mut pool = Pool::new(4);
        let ids = [pool.take(), pool.take(), pool.take()];
        ids.into_iter()
            .for_each(|id| pool.publish(id, BlockHash(7)));
        pool.unpublish(ids[1]);
        assert_eq!(pool.find(BlockHash(7)), Some(ids[0]));
        pool.unpublish(ids[0]);
        assert_eq!(pool.find(BlockHash(7)), Some(ids[2]));
        pool.unpublish(ids[2]);
        assert_eq!(pool.find(BlockHash(7)), None);
    }

    #[test]
    fn the_audit_notices_a_leak() {
        let mut pool = Pool::new(4);
        let id = pool.take();
        assert!(pool.audit([id].into_iter()).is_ok());
        assert!(pool.audit([].into_iter()).is_err());
    }
}

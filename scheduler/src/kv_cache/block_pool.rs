//! A pool of reference-counted blocks with a prefix cache, as in vLLM's `BlockPool`.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::scored_blocks::ScoredBlocks;
use super::watched_prefix::WatchedPrefix;
use crate::allocation::NULL_BLOCK;
use crate::block_label::BlockLabel;
use crate::copy::BlockKind;
use crate::eviction::Evictor;
use crate::request::Request;
use crate::units::{BlockHash, BlockId};

#[derive(Clone)]
struct KvCacheBlock {
    /// Kept up only while the block is cached or claimed. Any other has one holder at most.
    ref_count: u32,
    /// The hash under which the block is cached.
    hash: Option<BlockHash>,
    /// The block counts as cached when it is freed, but cannot be looked up.
    is_private: bool,
    /// What it is cached as.
    kind: BlockKind,
    /// Neighbours in the free queue, while the block is cached and nobody holds it.
    prev_free: BlockId,
    next_free: BlockId,
    /// How many dead blocks had ever joined the free queue when this one did.
    dead_before: u64,
    /// The entry of a block table that it is cached for.
    entry: u32,
    /// Neighbours in the ring of blocks with the same hash, in the order in which they were cached.
    prev_duplicate: BlockId,
    next_duplicate: BlockId,
}

impl KvCacheBlock {
    const UNUSED: Self = Self {
        ref_count: 0,
        hash: None,
        is_private: false,
        kind: BlockKind::Attention,
        prev_free: NULL_BLOCK,
        next_free: NULL_BLOCK,
        dead_before: 0,
        entry: 0,
        prev_duplicate: NULL_BLOCK,
        next_duplicate: NULL_BLOCK,
    };

    fn is_state(&self) -> bool {
        self.kind == BlockKind::State
    }

    fn is_cached(&self) -> bool {
        self.hash.is_some() || self.is_private
    }
}

/// Blocks with no cached content are reused first. The cached ones that nobody holds wait in the
/// free queue, and the one that was freed longest ago is evicted first. The null block serves as
/// both ends of that queue. Under an eviction policy of another kind, blocks go on from the free
/// queue to [`ScoredBlocks`].
///
/// A *dead* block is a cached one that nobody can ever ask for, since only a finished request knew its
/// content. It waits its turn in the free queue as in vLLM, but only as a count: its id is reused at
/// once. So requests that share nothing cost the pool no work for each block.
pub(super) struct BlockPool {
    /// Grows as blocks are first cached, so a huge pool costs nothing until it fills.
    blocks: Vec<KvCacheBlock>,
    /// The null block included.
    num_blocks: u32,
    /// Blocks that nobody holds, cached or not.
    num_free: u32,
    /// Those of them that are not cached.
    num_uncached: u32,
    /// The ids that have been used, and now name no content and have no holder.
    spare_ids: Vec<BlockId>,
    /// The first id that has never been used.
    next_new_id: u32,
    /// How many dead blocks have ever joined the free queue, and how many have been evicted.
    num_dead_queued: u64,
    num_dead_evicted: u64,
    /// For each hash, the block that was cached first.
    cached: FxHashMap<BlockHash, BlockId>,
    /// Cached blocks of GDN states that nobody holds.
    num_free_states: u32,
    pub(super) scored: Option<Box<ScoredBlocks>>,
    /// With a host tier: the blocks that the step being planned has claimed, to write them.
    pub(super) claimed: Option<Vec<BlockId>>,
    pub(super) watched: WatchedPrefix,
    /// How often a block of a state or a window has entered the prefix cache or left it.
    pub(super) num_resume_changes: u64,
    /// Grows with whatever could let a waiting request in, or change its hit.
    pub(super) num_changes: u64,
}

impl BlockPool {
    /// `num_blocks` includes the null block.
    pub(super) fn new(num_blocks: u32) -> Self {
        Self {
            blocks: vec![KvCacheBlock::UNUSED],
            num_blocks,
            num_free: num_blocks - 1,
            num_uncached: num_blocks - 1,
            spare_ids: Vec::new(),
            next_new_id: NULL_BLOCK.0 + 1,
            num_dead_queued: 0,
            num_dead_evicted: 0,
            cached: FxHashMap::default(),
            num_free_states: 0,
            scored: None,
            claimed: None,
            watched: WatchedPrefix::default(),
            num_resume_changes: 0,
            num_changes: 0,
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
        self.num_free - self.num_uncached
    }

    #[inline]
    pub(super) fn num_evictable_states(&self) -> u32 {
        self.num_free_states
    }

    pub(super) fn hash_of(&self, id: BlockId) -> Option<BlockHash> {
        self.blocks.get(id.0 as usize)?.hash
    }

    /// Whether dead blocks may be mere counts. An eviction policy scores each block, and a host tier
    /// may still be reading one.
    #[inline]
    pub(super) fn counts_dead_blocks(&self) -> bool {
        self.scored.is_none() && self.claimed.is_none()
    }

    pub(super) fn cached_block(&self, hash: BlockHash) -> Option<BlockId> {
        #[cfg(test)]
        crate::lookup_counts::count_lookup();
        self.cached.get(&hash).copied()
    }

    /// How many of these cached blocks count as free, and would stop doing so if they were held.
    pub(super) fn count_evictable(&self, ids: &[BlockId]) -> u32 {
        ids.iter().filter(|&&id| self.is_free(id)).count() as u32
    }

    /// Takes a free block. The caller has checked that there is one.
    #[inline]
    pub(super) fn allocate(&mut self) -> BlockId {
        self.reserve(1);
        let id = self.spare_ids.pop().unwrap_or_else(|| self.new_id());
        self.claim(id);
        id
    }

    /// Lengthens `table` by `count` free blocks. The caller has checked that there are enough.
    pub(super) fn allocate_into(&mut self, table: &mut Vec<BlockId>, count: u32) {
        if self.counts_dead_blocks() {
            self.reserve(count);
            self.name_reserved(table, count);
        } else {
            table.extend((0..count).map(|_| self.allocate()));
        }
    }

    /// Takes `count` free blocks, which get their ids later. The caller has checked that there are enough.
    #[inline]
    pub(super) fn reserve(&mut self, count: u32) {
        self.num_free -= count;
        let num_uncached = count.min(self.num_uncached);
        self.num_uncached -= num_uncached;
        if count > num_uncached {
            self.evict(count - num_uncached);
        }
    }

    /// Lengthens `table` by `count` of the blocks that have been reserved.
    pub(super) fn name_reserved(&mut self, table: &mut Vec<BlockId>, count: u32) {
        let num_kept = self.spare_ids.len().saturating_sub(count as usize);
        let num_new = count as usize - (self.spare_ids.len() - num_kept);
        table.extend(self.spare_ids[num_kept..].iter().rev());
        self.spare_ids.truncate(num_kept);
        table.extend((0..num_new).map(|_| self.new_id()));
    }

    fn new_id(&mut self) -> BlockId {
        self.next_new_id += 1;
        BlockId(self.next_new_id - 1)
    }

    #[inline]
    pub(super) fn claim(&mut self, id: BlockId) {
        if let Some(claimed) = &mut self.claimed {
            claimed.push(id);
            self.track_held(id);
        }
    }

    /// Begins to count the references to a held block, if nobody does.
    fn track_held(&mut self, id: BlockId) {
        let index = id.0 as usize;
        if self.blocks.len() <= index {
            self.blocks.resize(index + 1, KvCacheBlock::UNUSED);
        }
        let block = &mut self.blocks[index];
        block.ref_count = block.ref_count.max(1);
    }

    /// The claims since this was last called, but for those that have been given up.
    pub(super) fn take_claimed(&mut self) -> Vec<BlockId> {
        let mut claimed = self.claimed.replace(Vec::new()).unwrap_or_default();
        claimed.retain(|&id| !self.is_free(id));
        claimed
    }

    /// Evicts `count` blocks, whose ids become spare.
    fn evict(&mut self, count: u32) {
        let mut lacking = u64::from(count);
        loop {
            let num_dead = self.num_dead_at_front().min(lacking);
            self.num_dead_evicted += num_dead;
            lacking -= num_dead;
            if lacking == 0 {
                return;
            }
            self.evict_one_with_content();
            lacking -= 1;
        }
    }

    /// The dead blocks that are ahead of every other in the free queue.
    fn num_dead_at_front(&self) -> u64 {
        let dead_before = match self.block(NULL_BLOCK).next_free {
            NULL_BLOCK => self.num_dead_queued,
            oldest => self.block(oldest).dead_before,
        };
        dead_before.saturating_sub(self.num_dead_evicted)
    }

    fn evict_one_with_content(&mut self) {
        let lowest_scored = self.scored.as_mut().and_then(|scored| scored.pop());
        let victim = lowest_scored.unwrap_or_else(|| {
            let oldest = self.block(NULL_BLOCK).next_free;
            self.remove_from_free_queue(oldest);
            oldest
        });
        self.num_free_states -= u32::from(self.block(victim).is_state());
        self.uncache(victim);
        self.spare_ids.push(victim);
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
        self.num_changes += 1;
        let was_scored = self.scored.as_mut().is_some_and(|scored| scored.hit(id));
        if self.is_free(id) {
            if !was_scored {
                self.remove_from_free_queue(id);
            }
            self.num_free -= 1;
            let block = &self.blocks[id.0 as usize];
            self.num_free_states -= u32::from(block.is_state());
            if self.watched.has(id, block.entry) {
                self.watched.replace(block.entry, id, false);
            }
        }
        self.block_mut(id).ref_count += 1;
    }

    /// Drops a reference to a block.
    #[inline]
    pub(super) fn free(&mut self, id: BlockId) {
        self.num_changes += 1;
        match self.blocks.get_mut(id.0 as usize) {
            Some(block) if block.is_cached() => return self.free_cached(id),
            // It was shared when it left the prefix cache.
            Some(block) if block.ref_count > 1 => {
                block.ref_count -= 1;
                return;
            }
            Some(block) => block.ref_count = 0,
            None => {}
        }
        self.spare_ids.push(id);
        self.num_uncached += 1;
        self.num_free += 1;
    }

    fn free_cached(&mut self, id: BlockId) {
        let block = &mut self.blocks[id.0 as usize];
        block.ref_count -= 1;
        if block.ref_count > 0 {
            return;
        }
        block.dead_before = self.num_dead_queued;
        self.num_free_states += u32::from(block.is_state());
        if self.watched.has(id, block.entry) {
            self.watched.replace(block.entry, id, true);
        }
        let newest = self.block(NULL_BLOCK).prev_free;
        self.insert_in_free_queue(id, newest);
        self.num_free += 1;
    }

    /// Frees full blocks that are not in the prefix cache, and counts them as dead.
    pub(super) fn free_as_dead(&mut self, ids: &[BlockId]) {
        self.num_changes += 1;
        self.spare_ids.extend_from_slice(ids);
        self.num_dead_queued += ids.len() as u64;
        self.num_free += ids.len() as u32;
    }

    /// Makes a cached block the least recently used, if nobody holds it.
    pub(super) fn evict_next(&mut self, id: BlockId) {
        let was_scored = self.scored.as_mut().is_some_and(|scored| scored.demote(id));
        if self.is_free(id) && !was_scored {
            self.remove_from_free_queue(id);
            self.insert_in_free_queue(id, NULL_BLOCK);
            self.block_mut(id).dead_before = 0;
        }
    }

    /// Treats a held block as cached when it is freed, without the cost of a map entry that nobody
    /// would look for.
    pub(super) fn mark_private(&mut self, id: BlockId, label: BlockLabel) {
        self.label(id, label);
        self.block_mut(id).is_private = true;
    }

    #[inline]
    fn label(&mut self, id: BlockId, label: BlockLabel) {
        self.track_held(id);
        let block = self.block_mut(id);
        block.kind = label.kind;
        block.entry = label.entry;
        if let Some(scored) = &mut self.scored {
            scored.begin_history(id, label);
        }
    }

    pub(super) fn is_private(&self, id: BlockId) -> bool {
        let block = self.blocks.get(id.0 as usize);
        block.is_some_and(|block| block.is_private)
    }

    /// Puts a held block in the prefix cache, unless it is there already. As in vLLM, blocks with
    /// the same hash are not merged.
    pub(super) fn cache(&mut self, id: BlockId, hash: BlockHash, label: BlockLabel) {
        if self.hash_of(id).is_some() {
            return;
        }
        self.label(id, label);
        self.num_changes += 1;
        self.num_resume_changes += u64::from(label.kind != BlockKind::Attention);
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

    /// Lengthens the watched prefix by the blocks that are cached under `hashes`, up to the first that is not.
    pub(super) fn extend_watched(&mut self, hashes: impl Iterator<Item = BlockHash>) {
        for hash in hashes {
            match self.cached_block(hash) {
                Some(id) if self.block(id).entry == self.watched.len() => {
                    self.watched.push(hash, id, self.is_free(id));
                }
                _ => return,
            }
        }
    }

    /// Takes a block out of the prefix cache. The block must not be in the free queue.
    pub(super) fn uncache(&mut self, id: BlockId) {
        let Some(block) = self.blocks.get_mut(id.0 as usize) else {
            return;
        };
        block.is_private = false;
        let Some(hash) = block.hash.take() else {
            return;
        };
        let prev = block.prev_duplicate;
        let next = block.next_duplicate;
        self.num_changes += 1;
        self.num_resume_changes += u64::from(block.kind != BlockKind::Attention);
        let entry = block.entry;
        if self.watched.has(id, entry) {
            let duplicate = (next != id && self.block(next).entry == entry).then_some(next);
            match duplicate {
                Some(duplicate) => self
                    .watched
                    .replace(entry, duplicate, self.is_free(duplicate)),
                None => self.watched.truncate(entry),
            }
        }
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

    /// Checks the pool against `held`, which lists every block once per holder. `num_reserved` more
    /// are held, and have no id yet.
    pub(super) fn audit(
        &self,
        held: impl Iterator<Item = BlockId>,
        num_reserved: u32,
    ) -> Result<(), String> {
        if self.next_new_id > self.num_blocks {
            return Err(format!("block {} is not in the pool", self.next_new_id - 1));
        }
        let mut holders = vec![0; self.next_new_id as usize];
        for id in held {
            holders[id.0 as usize] += 1;
        }
        let mut times_spare = vec![0; holders.len()];
        for id in &self.spare_ids {
            times_spare[id.0 as usize] += 1;
        }
        for (id, (&count, &spare)) in holders.iter().zip(&times_spare).enumerate() {
            let is_right = match self.blocks.get(id) {
                _ if id == NULL_BLOCK.0 as usize => count + spare == 0,
                Some(block) if block.hash.is_some() => block.ref_count == count && spare == 0,
                Some(block) if block.is_private => block.ref_count == count && count + spare <= 1,
                _ => count + spare == 1,
            };
            if !is_right {
                return Err(format!(
                    "block {id} has {count} holders and is spare {spare} times, unlike the pool's count"
                ));
            }
        }

        let num_scored = self.scored.as_ref().map_or(0, |scored| scored.len());
        let num_dead = (self.num_dead_queued - self.num_dead_evicted) as usize;
        let listed = self.free_queue_len() + num_scored + num_dead + self.num_uncached as usize;
        let num_held = holders.iter().filter(|&&count| count > 0).count();
        let unheld = (self.num_usable() - num_reserved) as usize - num_held;
        if listed != unheld || listed != self.num_free as usize {
            return Err(format!(
                "{unheld} blocks have no holder, {listed} are listed and {} counted",
                self.num_free
            ));
        }
        self.watched.audit(|hash| {
            let id = self.cached_block(hash)?;
            Some((id, self.is_free(id)))
        })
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
        assert!(pool.audit([id].into_iter(), 0).is_ok());
        assert!(pool.audit([].into_iter(), 0).is_err());
    }

    #[test]
    fn a_shared_block_that_leaves_the_cache_is_free_only_once_both_holders_let_go() {
        let mut pool = BlockPool::new(2);
        let id = pool.allocate();
        pool.cache(id, BlockHash(1), BlockLabel::attention(0));
        pool.touch(id);
        pool.uncache(id);
        pool.free(id);
        assert_eq!(pool.num_free(), 0);
        pool.free(id);
        assert_eq!(pool.num_free(), 1);
    }

    #[test]
    fn dead_blocks_wait_their_turn_in_the_free_queue() {
        let mut pool = BlockPool::new(5);
        let [older, dead, also_dead, newer] = std::array::from_fn(|_| pool.allocate());
        pool.cache(older, BlockHash(1), BlockLabel::attention(0));
        pool.cache(newer, BlockHash(2), BlockLabel::attention(0));
        pool.free(older);
        pool.free_as_dead(&[dead, also_dead]);
        pool.free(newer);
        assert_eq!(pool.num_evictable(), 4);

        let mut table = vec![pool.allocate()];
        assert_eq!(pool.cached_block(BlockHash(1)), None);
        pool.allocate_into(&mut table, 2);
        assert_eq!(pool.cached_block(BlockHash(2)), Some(newer));
        pool.allocate_into(&mut table, 1);
        assert_eq!(pool.cached_block(BlockHash(2)), None);
        assert_eq!(pool.audit(table.into_iter(), 0), Ok(()));
    }
}

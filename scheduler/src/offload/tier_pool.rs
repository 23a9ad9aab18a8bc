//! The blocks of a tier below the GPU.

use rustc_hash::FxHashMap;

use crate::block_label::BlockLabel;
use crate::config::Config;
use crate::copy::{BlockKind, Tier};
use crate::eviction::{BlockHistory, EvictionQueue, Evictor, Recency};
use crate::request::Request;
use crate::units::{BlockHash, BlockId, Nanos};

#[derive(Clone, Copy)]
struct TierBlock {
    /// `None` for a block of a swapped request, which nobody looks up.
    hash: Option<BlockHash>,
    /// The room that it takes, in blocks of KV.
    size: u32,
    /// Whether the copy that fills it has ended.
    is_written: bool,
    /// The copies and the swapped request that need it. Without any, it can be evicted.
    holders: u32,
    history: BlockHistory,
}

/// Every count here is of room, in blocks of KV.
pub(crate) struct TierPool {
    tier: Tier,
    capacity: u32,
    blocks_per_state_slot: u32,
    /// Whether a new block breaks a pin rather than be turned away. Blocks reach storage only through
    /// the host, so a host in front of it takes them all.
    breaks_pins: bool,
    num_used: u32,
    num_evictable: u32,
    num_swapped: u32,
    /// Grows as blocks are first used, so a huge tier costs nothing until it fills.
    blocks: Vec<TierBlock>,
    unused_ids: Vec<BlockId>,
    by_hash: FxHashMap<BlockHash, BlockId>,
    queue: EvictionQueue,
    num_uses: i64,
    pub(super) num_evicted: u64,
}

impl TierPool {
    pub(crate) fn new(tier: Tier, capacity: u32, config: &Config) -> Self {
        Self {
            tier,
            capacity,
            blocks_per_state_slot: config.blocks_per_state_slot,
            breaks_pins: tier == Tier::Host && config.storage_blocks > 0,
            num_used: 0,
            num_evictable: 0,
            num_swapped: 0,
            blocks: Vec::new(),
            unused_ids: Vec::new(),
            by_hash: FxHashMap::default(),
            queue: EvictionQueue::default(),
            num_uses: 0,
            num_evicted: 0,
        }
    }

    pub(crate) fn num_used(&self) -> u32 {
        self.num_used
    }

    pub(crate) fn num_swapped(&self) -> u32 {
        self.num_swapped
    }

    /// Whether blocks of these `kinds` would fit if all that can be were evicted.
    pub(crate) fn could_fit(&self, kinds: impl Iterator<Item = BlockKind>) -> bool {
        let needed: u64 = kinds.map(|kind| u64::from(self.size_of(kind))).sum();
        needed <= (self.capacity - self.num_used + self.num_evictable).into()
    }

    /// Whether there is no room for the prefix cache, and none can be made.
    pub(super) fn is_full(&self, now: Nanos) -> bool {
        let can_evict = if self.breaks_pins {
            self.num_evictable > 0
        } else {
            self.queue.has_unpinned(now)
        };
        self.num_used == self.capacity && !can_evict
    }

    pub(super) fn find(&self, hash: BlockHash) -> Option<BlockId> {
        #[cfg(test)]
        crate::lookup_counts::count_lookup();
        self.by_hash.get(&hash).copied()
    }

    pub(super) fn hash_of(&self, id: BlockId) -> Option<BlockHash> {
        self.block(id).hash
    }

    pub(crate) fn is_written(&self, id: BlockId) -> bool {
        self.block(id).is_written
    }

    /// The number of a use that is later than all before it.
    pub(super) fn next_use(&mut self) -> i64 {
        self.num_uses += 1;
        self.num_uses
    }

    /// Takes a block for the prefix cache, held once, if room can be made for it.
    pub(super) fn allocate_cached(
        &mut self,
        request: &Request,
        label: BlockLabel,
        recency: Recency,
        evictor: &mut Evictor,
    ) -> Option<BlockId> {
        if !self.could_fit(std::iter::once(label.kind)) {
            return None;
        }
        let size = self.size_of(label.kind);
        while self.capacity - self.num_used < size {
            let victim = if self.breaks_pins {
                self.queue.pop(evictor.now)?
            } else {
                self.queue.pop_unpinned(evictor.now)?
            };
            self.evict(victim, evictor);
        }
        let hash = label.hash(request);
        let id = self.insert(Some(hash), size);
        self.by_hash.insert(hash, id);
        self.mark_used(id, request, label, recency, evictor);
        Some(id)
    }

    /// Takes a block for a swapped request, held once. The caller has checked that it could fit.
    pub(crate) fn allocate_swapped(&mut self, kind: BlockKind, evictor: &mut Evictor) -> BlockId {
        let size = self.size_of(kind);
        while self.capacity - self.num_used < size {
            let victim = self.queue.pop(evictor.now).expect("the block could fit");
            self.evict(victim, evictor);
        }
        self.num_swapped += size;
        self.insert(None, size)
    }

    /// Asks the policy about a block again. Its recency is raised to `recency`, and never lowered.
    pub(super) fn mark_used(
        &mut self,
        id: BlockId,
        request: &Request,
        label: BlockLabel,
        recency: Recency,
        evictor: &mut Evictor,
    ) {
        self.hold(id);
        let history = self.block(id).history;
        let recency = history
            .place
            .map_or(recency, |place| place.recency.max(recency));
        let place = evictor.place(self.tier, &self.queue, request, label, history, recency);
        self.block_mut(id).history.place = Some(place);
        self.release(id);
    }

    pub(super) fn count_hit(&mut self, id: BlockId) {
        self.block_mut(id).history.hits += 1;
    }

    pub(crate) fn hold(&mut self, id: BlockId) {
        let block = *self.block(id);
        if block.holders == 0 {
            self.queue
                .remove(id, block.history.place.unwrap_or_default());
            self.num_evictable -= block.size;
        }
        self.block_mut(id).holders += 1;
    }

    pub(crate) fn release(&mut self, id: BlockId) {
        self.block_mut(id).holders -= 1;
        let block = *self.block(id);
        if block.holders > 0 {
            return;
        }
        if block.hash.is_some() {
            self.queue
                .insert(id, block.history.place.unwrap_or_default());
            self.num_evictable += block.size;
        } else {
            self.num_swapped -= block.size;
            self.remove(id);
        }
    }

    /// The copy that fills a block has ended, and lets go of it.
    pub(super) fn finish_writing(&mut self, id: BlockId) {
        self.block_mut(id).is_written = true;
        self.release(id);
    }

    /// Checks the tier against `held`, which lists every block once per holder.
    pub(crate) fn audit(&self, held: impl Iterator<Item = BlockId>) -> Result<(), String> {
        let mut holders = vec![0; self.blocks.len()];
        for id in held {
            holders[id.0 as usize] += 1;
        }
        let mut num_evictable = 0;
        let mut room_taken = 0;
        for (id, (block, &count)) in self.blocks.iter().zip(&holders).enumerate() {
            if block.holders != count {
                return Err(format!(
                    "block {id} of {:?} has {count} holders, and the tier counts {}",
                    self.tier, block.holders
                ));
            }
            if block.hash.is_some() || count > 0 {
                room_taken += block.size;
            }
            if block.hash.is_some() && count == 0 {
                num_evictable += 1;
            }
        }
        if room_taken != self.num_used || num_evictable != self.queue.len() {
            return Err(format!(
                "{:?} has {room_taken} blocks in use and {num_evictable} to evict, and counts {} and {}",
                self.tier,
                self.num_used,
                self.queue.len()
            ));
        }
        Ok(())
    }

    fn size_of(&self, kind: BlockKind) -> u32 {
        match kind {
            BlockKind::State => self.blocks_per_state_slot,
            BlockKind::Window | BlockKind::Attention => 1,
        }
    }

    fn insert(&mut self, hash: Option<BlockHash>, size: u32) -> BlockId {
        self.num_used += size;
        let block = TierBlock {
            hash,
            size,
            is_written: false,
            holders: 1,
            history: BlockHistory::default(),
        };
        if let Some(id) = self.unused_ids.pop() {
            *self.block_mut(id) = block;
            return id;
        }
        self.blocks.push(block);
        BlockId(self.blocks.len() as u32 - 1)
    }

    /// The block has been taken from the queue.
    fn evict(&mut self, id: BlockId, evictor: &mut Evictor) {
        self.num_evicted += 1;
        self.num_evictable -= self.block(id).size;
        if let Some(hash) = self.block_mut(id).hash.take() {
            self.by_hash.remove(&hash);
            evictor.on_evict(self.tier, hash);
        }
        self.remove(id);
    }

    fn remove(&mut self, id: BlockId) {
        self.num_used -= self.block(id).size;
        self.unused_ids.push(id);
    }

    fn block(&self, id: BlockId) -> &TierBlock {
        &self.blocks[id.0 as usize]
    }

    fn block_mut(&mut self, id: BlockId) -> &mut TierBlock {
        &mut self.blocks[id.0 as usize]
    }
}

//! The cached prefix of a request that waits for memory. Each step asks for it again, so the pool
//! keeps it up to date, and a lookup starts from its end.

use crate::units::{BlockHash, BlockId};

/// Cached attention blocks, from a request's first on. Each is the one that a lookup of its hash finds.
#[derive(Default)]
pub(super) struct WatchedPrefix {
    blocks: Vec<WatchedBlock>,
    /// Those of them that nobody holds.
    num_free: u32,
}

#[derive(Clone, Copy)]
struct WatchedBlock {
    hash: BlockHash,
    id: BlockId,
    is_free: bool,
}

fn count_free(blocks: &[WatchedBlock]) -> u32 {
    blocks.iter().filter(|block| block.is_free).count() as u32
}

impl WatchedPrefix {
    pub(super) fn len(&self) -> u32 {
        self.blocks.len() as u32
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = BlockId> {
        self.blocks.iter().map(|block| block.id)
    }

    /// How many of these blocks, `limit` at most, a request with these hashes begins with. A hash covers
    /// all that is before its block, so the first difference can be found by bisection.
    #[inline]
    pub(super) fn common_len(&self, limit: u32, hash_of: impl Fn(u32) -> BlockHash) -> u32 {
        let is_common = |entry: u32| self.blocks[entry as usize].hash == hash_of(entry);
        let mut at_most = self.len().min(limit);
        if at_most == 0 || is_common(at_most - 1) {
            return at_most;
        }
        let mut at_least = 0;
        while at_least < at_most {
            let middle = at_least.midpoint(at_most);
            if is_common(middle) {
                at_least = middle + 1;
            } else {
                at_most = middle;
            }
        }
        at_least
    }

    /// How many of the first `len` blocks nobody holds.
    pub(super) fn num_free_among(&self, len: u32) -> u32 {
        let (among, beyond) = self.blocks.split_at(len as usize);
        if among.len() < beyond.len() {
            count_free(among)
        } else {
            self.num_free - count_free(beyond)
        }
    }

    pub(super) fn push(&mut self, hash: BlockHash, id: BlockId, is_free: bool) {
        self.blocks.push(WatchedBlock { hash, id, is_free });
        self.num_free += u32::from(is_free);
    }

    pub(super) fn truncate(&mut self, len: u32) {
        self.num_free = self.num_free_among(len);
        self.blocks.truncate(len as usize);
    }

    #[inline]
    pub(super) fn has(&self, id: BlockId, entry: u32) -> bool {
        let block = self.blocks.get(entry as usize);
        block.is_some_and(|block| block.id == id)
    }

    /// Says which block a lookup now finds at `entry`, and whether that is free.
    pub(super) fn replace(&mut self, entry: u32, id: BlockId, is_free: bool) {
        let block = &mut self.blocks[entry as usize];
        self.num_free -= u32::from(block.is_free);
        self.num_free += u32::from(is_free);
        block.id = id;
        block.is_free = is_free;
    }

    /// Checks each block against what the pool finds for its hash: a block, and whether that is free.
    pub(super) fn audit(
        &self,
        look_up: impl Fn(BlockHash) -> Option<(BlockId, bool)>,
    ) -> Result<(), String> {
        let is_right =
            |block: &WatchedBlock| look_up(block.hash) == Some((block.id, block.is_free));
        if self.blocks.iter().all(is_right) && self.num_free == count_free(&self.blocks) {
            return Ok(());
        }
        Err("the watched prefix is out of date".into())
    }
}

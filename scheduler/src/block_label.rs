//! Which part of a request's cache a block holds.

use serde::{Deserialize, Serialize};

use crate::copy::BlockKind;
use crate::request::Request;
use crate::units::BlockHash;

/// Labels are ordered by position, and then as vLLM orders groups of layers: full attention last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct BlockLabel {
    /// The entry of the block table, counted from the request's start.
    pub(crate) entry: u32,
    pub(crate) kind: BlockKind,
    /// Which group of GDN or window layers.
    pub(crate) group: u32,
}

impl BlockLabel {
    pub(crate) fn new(kind: BlockKind, group: usize, entry: u32) -> Self {
        let group = group as u32;
        Self { entry, kind, group }
    }

    pub(crate) fn attention(entry: u32) -> Self {
        Self::new(BlockKind::Attention, 0, entry)
    }

    /// The hash under which every tier keeps this block of `request`.
    pub(crate) fn hash(self, request: &Request) -> BlockHash {
        let hash = request.block_hash(self.entry);
        match self.kind {
            BlockKind::Attention => hash,
            BlockKind::State | BlockKind::Window => group_hash(hash, self.group as usize),
        }
    }
}

/// Groups hold different layers, so the same prefix has a different hash in each.
pub(crate) fn group_hash(hash: BlockHash, group: usize) -> BlockHash {
    hash.then(group as u64)
}

//! The requests of a workload, as a driver draws them.

use std::sync::Arc;

use crate::new_request::NewRequest;
use crate::units::{BlockHash, Nanos};

/// The part of a prompt that other requests may have too: pieces of equal length, each named by a
/// number.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SharedPrefix {
    pieces: Arc<[u64]>,
    piece_len: u32,
    len: u32,
}

impl SharedPrefix {
    /// The first `len` tokens of `pieces`, which hold `piece_len` tokens each.
    pub fn new(pieces: Arc<[u64]>, piece_len: u32, len: u32) -> Self {
        let covered = (pieces.len() as u64).saturating_mul(piece_len.into());
        Self {
            pieces,
            piece_len,
            len: covered.min(len.into()) as u32,
        }
    }

    /// The piece that holds the token at `position`, or `None` past the shared part.
    pub fn piece_at(&self, position: u32) -> Option<u64> {
        if position >= self.len {
            return None;
        }
        Some(self.pieces[(position / self.piece_len) as usize])
    }

    /// A hash for each block that lies wholly within the shared part.
    pub fn block_hashes(&self, block_size: u32) -> Vec<BlockHash> {
        let num_blocks = self.len / block_size;
        let mut hashes = Vec::with_capacity(num_blocks as usize);
        let mut prefix_hash = BlockHash::default();
        let mut pieces_hashed = 0;
        for block in 0..num_blocks {
            let block_end = (block + 1) * block_size;
            let pieces_needed = block_end.div_ceil(self.piece_len) as usize;
            for &piece in &self.pieces[pieces_hashed..pieces_needed] {
                prefix_hash = prefix_hash.then(piece);
            }
            pieces_hashed = pieces_needed;
            // One piece can span several blocks, so a block's position is part of its hash.
            hashes.push(prefix_hash.then(block.into()));
        }
        hashes
    }
}

/// A request of a workload, with what the scheduler must not see.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Arrival {
    /// What the scheduler is told. The driver fills in the hashes.
    pub request: NewRequest,
    /// Where it really stops; at most `max_tokens`.
    pub output_len: u32,
    /// What it shares with other requests.
    pub prefix: Option<SharedPrefix>,
}

impl Arrival {
    /// A request that runs to its `max_tokens` and shares nothing.
    pub fn new(request: NewRequest) -> Self {
        Self {
            output_len: request.max_tokens,
            request,
            prefix: None,
        }
    }
}

/// The clients of a run. Both twins draw their requests from it.
pub trait Arrivals {
    /// When the next request is sent. `None` if there are no more, or none until a request ends.
    fn next_time(&self) -> Option<Nanos>;

    /// Takes the next request, if it has been sent by `now`.
    fn take(&mut self, now: Nanos) -> Option<Arrival>;

    /// A request ended at `now`, which lets a closed loop send another.
    fn one_ended(&mut self, now: Nanos);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_shared_only_if_every_piece_up_to_its_end_is() {
        let hashes = |pieces: &[u64]| SharedPrefix::new(pieces.into(), 512, 1500).block_hashes(400);
        let original = hashes(&[1, 2, 3]);
        let other_end = hashes(&[1, 2, 4]);
        let other_start = hashes(&[9, 2, 3]);
        assert_eq!(original.len(), 3);
        assert_eq!(original[..2], other_end[..2]);
        assert_ne!(original[2], other_end[2]);
        assert!(original.iter().all(|hash| !other_start.contains(hash)));
    }
}

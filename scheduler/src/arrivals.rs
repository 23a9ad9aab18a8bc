use std::sync::Arc;

use crate::{BlockHash, Nanos, NewRequest};

/// The part of a prompt that other requests may have too: pieces of equal length, each named by a number.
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
        (position < self.len).then(|| self.pieces[(position / self.piece_len) as usize])
    }

    /// A hash for each block that lies wholly within the shared part.
    pub fn block_hashes(&self, block_size: u32) -> Vec<BlockHash> {
        let (mut chain, mut chained) = (BlockHash::default(), 0);
        let hash = |block: u32| {
            let needed = ((block + 1) * block_size).div_ceil(self.piece_len) as usize;
            chain = self.pieces[chained..needed]
                .iter()
                .fold(chain, |chain, &piece| chain.then(piece));
            chained = needed;
            chain.then(block.into())
        };
        (0..self.len / block_size).map(hash).collect()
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
        let (a, b, c) = (hashes(&[1, 2, 3]), hashes(&[1, 2, 4]), hashes(&[9, 2, 3]));
        assert_eq!(a.len(), 3);
        assert_eq!(a[..2], b[..2]);
        assert_ne!(a[2], b[2]);
        assert!(a.iter().all(|hash| !c.contains(hash)));
    }
}

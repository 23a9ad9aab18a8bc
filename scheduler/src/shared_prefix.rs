//! What a workload's request has in common with others, without any token ids.

use std::sync::Arc;

use crate::config::Config;
use crate::units::BlockHash;

/// The leading tokens of a request that other requests may have too: a row of pieces, each named by
/// a number. Two requests agree as far as they have the same pieces at the same places.
///
/// It may go on past the prompt. It then names what the request generates, for a later turn of its
/// conversation to begin with.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SharedPrefix {
    /// The first pieces, which have `piece_len` tokens each.
    even_pieces: Arc<[u64]>,
    piece_len: u32,
    /// The pieces after those, each of which lasts until the next one starts.
    later_pieces: Arc<[PlacedPiece]>,
    len: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct PlacedPiece {
    start: u32,
    piece: u64,
}

impl SharedPrefix {
    /// The first `len` tokens of `pieces`, which hold `piece_len` tokens each.
    pub fn new(pieces: Arc<[u64]>, piece_len: u32, len: u32) -> Self {
        let covered = (pieces.len() as u64).saturating_mul(piece_len.into());
        Self {
            even_pieces: pieces,
            piece_len,
            later_pieces: Arc::default(),
            len: covered.min(len.into()) as u32,
        }
    }

    /// How many tokens it covers.
    pub fn num_tokens(&self) -> u32 {
        self.len
    }

    /// Its first `len` tokens.
    #[must_use]
    pub fn first(&self, len: u32) -> Self {
        Self {
            len: self.len.min(len),
            ..self.clone()
        }
    }

    /// This prefix, and then `tokens` of `piece`. If it ends with that piece, the piece grows.
    #[must_use]
    pub fn followed_by(&self, piece: u64, tokens: u32) -> Self {
        let mut longer = self.clone();
        longer.len = self.len.saturating_add(tokens);
        let last = self.later_pieces.last();
        if !last.is_some_and(|last| last.piece == piece && last.start <= self.len) {
            let start = self.len;
            let earlier = self.later_pieces.iter().filter(|each| each.start < start);
            let new = PlacedPiece { start, piece };
            longer.later_pieces = earlier.copied().chain([new]).collect();
        }
        longer
    }

    /// The piece that holds the token at `position`, or `None` past the shared part.
    pub fn piece_at(&self, position: u32) -> Option<u64> {
        if position >= self.len {
            return None;
        }
        let started = self
            .later_pieces
            .partition_point(|each| each.start <= position);
        Some(match started.checked_sub(1) {
            Some(last) => self.later_pieces[last].piece,
            None => self.even_pieces[(position / self.piece_len) as usize],
        })
    }

    /// Each piece with its number of tokens. Collected, these give the same prefix again.
    pub fn pieces(&self) -> impl Iterator<Item = (u64, u32)> {
        let ends = self.placed().skip(1).map(|next| next.start);
        self.placed()
            .zip(ends.chain([self.len]))
            .map(|(placed, end)| (placed.piece, end - placed.start))
    }

    /// A hash for each block that lies wholly within the shared part.
    pub fn block_hashes(&self, block_size: u32) -> Vec<BlockHash> {
        self.hashes_with_lookahead(block_size, 0)
    }

    /// The hashes that a scheduler with this `config` needs, which may
    /// [cover a token more](Config::hash_lookahead) than their blocks.
    pub fn block_hashes_for(&self, config: &Config) -> Vec<BlockHash> {
        self.hashes_with_lookahead(config.block_size, config.hash_lookahead())
    }

    fn hashes_with_lookahead(&self, block_size: u32, lookahead: u32) -> Vec<BlockHash> {
        let num_blocks = self.len / block_size;
        let mut hashes = Vec::with_capacity(num_blocks as usize);
        let mut prefix_hash = BlockHash::default();
        let mut end: u32 = 0;
        for (piece, tokens) in self.pieces() {
            prefix_hash = prefix_hash.then(piece).then(end.into());
            end += tokens;
            // One piece can span several blocks, so a block's position is part of its hash.
            let num_covered = end.saturating_sub(lookahead) / block_size;
            let blocks_that_end_here = hashes.len() as u64..u64::from(num_covered);
            hashes.extend(blocks_that_end_here.map(|block| prefix_hash.then(block)));
        }
        hashes
    }

    fn placed(&self) -> impl Iterator<Item = PlacedPiece> {
        let even_end = self
            .later_pieces
            .first()
            .map_or(self.len, |each| each.start);
        let starts = (0..even_end).step_by(self.piece_len.max(1) as usize);
        let even = starts
            .zip(self.even_pieces.iter())
            .map(|(start, &piece)| PlacedPiece { start, piece });
        even.chain(self.later_pieces.iter().copied())
            .take_while(|placed| placed.start < self.len)
    }
}

/// From each piece and its number of tokens.
impl FromIterator<(u64, u32)> for SharedPrefix {
    fn from_iter<I: IntoIterator<Item = (u64, u32)>>(pieces: I) -> Self {
        let mut placed = Vec::new();
        let mut len: u32 = 0;
        for (piece, tokens) in pieces.into_iter().filter(|&(_, tokens)| tokens > 0) {
            placed.push(PlacedPiece { start: len, piece });
            len = len.saturating_add(tokens);
        }
        Self {
            later_pieces: placed.into(),
            len,
            ..Self::default()
        }
    }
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

    #[test]
    fn two_branches_agree_up_to_where_they_part() {
        let trunk = SharedPrefix::new([7].into(), 10, 10).followed_by(1, 90);
        let branch = trunk.first(55).followed_by(2, 45);
        assert_eq!(Vec::from_iter(branch.pieces()), [(7, 10), (1, 45), (2, 45)]);
        assert_eq!(trunk.block_hashes(10)[..5], branch.block_hashes(10)[..5]);
        assert_ne!(trunk.block_hashes(10)[5], branch.block_hashes(10)[5]);
        let pieces_at = [9, 10, 54, 55, 100].map(|position| branch.piece_at(position));
        assert_eq!(pieces_at, [Some(7), Some(1), Some(1), Some(2), None]);

        let collected: SharedPrefix = branch.pieces().collect();
        assert_eq!(collected.block_hashes(4), branch.block_hashes(4));
    }
}

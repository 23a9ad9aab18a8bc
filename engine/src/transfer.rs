//! Moves a request's cache between workers, through the host. It travels head by head, so the two may differ in their
//! ranks, their block size and the layout of their pools.

use std::ops::Range;

use rustc_hash::FxHashMap;
use twinfer_model::backend::{Buffer, KvCache, States};
use twinfer_scheduler::Held;

use crate::pool::LayerCache;
use crate::scheduler_output::block_numbers as numbers;
use crate::{Result, Runner};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Keys,
    Values,
    State,
    /// The convolution's latest queries, keys or values.
    Window(usize),
}

/// A layer, a kind and a head, as the whole model counts them.
type Name = (usize, Kind, usize);
pub(crate) type Cache = FxHashMap<Name, Vec<u8>>;

/// Where one side keeps the cache, and the tokens that move.
pub(crate) struct Place {
    kv: Vec<u32>,
    state: Vec<u32>,
    tokens: Range<u32>,
}

impl Place {
    pub(crate) fn new(held: Held, tokens: Range<u32>) -> Self {
        Self {
            kv: numbers(held.kv),
            state: numbers(held.state),
            tokens,
        }
    }
}

/// What one rank holds under a name: the offset and the length of each run of bytes.
struct Piece(Name, Buffer, Vec<(usize, usize)>);

fn attention_pieces(
    layer: usize,
    cache: KvCache,
    heads: Range<usize>,
    place: &Place,
) -> Vec<Piece> {
    let ([first, end], size) = (
        [place.tokens.start, place.tokens.end].map(|token| token as usize),
        cache.block_size,
    );
    let piece = |(own, head): (usize, usize), kind, offset: usize| {
        let run = |block: usize| {
            let tokens = first.max(block * size)..end.min((block + 1) * size);
            (
                cache.key_at(&place.kv, tokens.start, own) + offset,
                tokens.len() * cache.heads.dim * cache.dtype.width(),
            )
        };
        Piece(
            (layer, kind, head),
            cache.buffer,
            (first / size..end.div_ceil(size)).map(run).collect(),
        )
    };
    heads
        .enumerate()
        .flat_map(|head| {
            [
                piece(head, Kind::Keys, 0),
                piece(head, Kind::Values, cache.value_offset()),
            ]
        })
        .collect()
}

fn gdn_pieces(
    layer: usize,
    states @ States { gdn, buffer, .. }: States,
    rank: usize,
    place: &Place,
) -> Vec<Piece> {
    let (page, state) = (
        place.state[states.group] as usize * states.page_bytes,
        states.window_offset() / gdn.value_heads,
    );
    let own_state = |own: usize| {
        Piece(
            (layer, Kind::State, rank * gdn.value_heads + own),
            buffer,
            vec![(page + own * state, state)],
        )
    };
    let mut pieces: Vec<Piece> = (0..gdn.value_heads).map(own_state).collect();
    let (mut at, width) = (page + states.window_offset(), states.window_dtype.width());
    let parts = [
        (gdn.key_heads, gdn.key_dim),
        (gdn.key_heads, gdn.key_dim),
        (gdn.value_heads, gdn.value_dim),
    ];
    for (part, (heads, dim)) in parts.into_iter().enumerate() {
        for head in rank * heads..(rank + 1) * heads {
            let runs = (0..gdn.conv_kernel - 1)
                .map(|age| (at + age * gdn.channels() * width, dim * width));
            pieces.push(Piece(
                (layer, Kind::Window(part), head),
                buffer,
                runs.collect(),
            ));
            at += dim * width;
        }
    }
    pieces
}

impl Runner {
    fn pieces(&self, place: &Place) -> Vec<Piece> {
        let pieces = |(layer, cache): (usize, &LayerCache)| match *cache {
            LayerCache::Attention(cache) => {
                attention_pieces(layer, cache, self.shard.kv_heads_of(self.rank), place)
            }
            LayerCache::Gdn(states) => gdn_pieces(layer, states, self.rank, place),
        };
        self.pool
            .layers
            .iter()
            .enumerate()
            .flat_map(pieces)
            .collect()
    }

    pub(crate) fn export(&mut self, place: &Place) -> Result<Cache> {
        let mut cache = Cache::default();
        for Piece(name, buffer, runs) in self.pieces(place) {
            let bytes = cache.entry(name).or_default();
            for (offset, length) in runs {
                let start = bytes.len();
                bytes.resize(start + length, 0);
                self.backend.read(buffer, offset, &mut bytes[start..])?;
            }
        }
        Ok(cache)
    }

    /// A sender that does not draft has nothing for the MTP head, whose cache is then zeros.
    pub(crate) fn import(&mut self, place: &Place, cache: &Cache) -> Result<()> {
        for Piece(name, buffer, runs) in self.pieces(place) {
            let mut rest = cache.get(&name).map_or(&[][..], Vec::as_slice);
            for (offset, length) in runs {
                match rest.split_off(..length) {
                    Some(bytes) => self.backend.write_at(buffer, offset, bytes)?,
                    None => self.backend.write_at(buffer, offset, &vec![0; length])?,
                }
            }
        }
        Ok(())
    }
}

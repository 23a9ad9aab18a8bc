//! The KV cache, and attention over it.

use cubecl::prelude::*;
use twinfer_model::{Dtype, Heads};

use super::common::*;

/// Queries in a cube of the attention kernel, and keys in a tile. It has a unit for each pair.
pub const QUERIES: usize = 8;
pub const KEYS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Paging {
    pub heads: Heads,
    pub dtype: Dtype,
    pub block_size: usize,
    pub page_words: usize,
}

impl Paging {
    fn vector_words(self) -> usize {
        self.heads.dim / per_word(self.dtype)
    }
}

/// The word at which a token's key (`part` 0) or value (1) begins.
#[cube]
fn vector_at(
    blocks: &Array<u32>,
    table: usize,
    position: usize,
    head: usize,
    part: usize,
    #[comptime] paging: Paging,
) -> usize {
    let within = (2 * head + part) * paging.block_size + position % paging.block_size;
    blocks[table + position / paging.block_size] as usize * paging.page_words
        + within * comptime!(paging.vector_words())
}

/// A cube has one head (`CUBE_POS_Y`) of one row: the queries come first, then the keys, then the values.
#[cube(launch)]
pub fn rotary(
    x: &Rows,
    keys: usize,
    norms: &Array<f32>,
    eps: f32,
    angles: &Rows,
    half: usize,
    out: &mut Rows,
    cache: &mut Array<u32>,
    step: &Step,
    blocks: &Array<u32>,
    #[comptime] paging: Paging,
    #[comptime] normalized: bool,
) {
    let dim = comptime!(paging.heads.dim);
    let queries = comptime!(paging.heads.query);
    let kv = comptime!(paging.heads.kv);
    let mut head_values = SharedMemory::<f32>::new(dim);
    let row = step.first_row + CUBE_POS_X as usize;
    let head = CUBE_POS_Y as usize;
    let first = select(
        head < queries,
        head * dim,
        keys + head * dim - queries * dim,
    );
    let rotates = head < queries + kv;
    let mut squares = 0.0f32;
    for i in range_stepped(UNIT_POS as usize, dim, CUBE_DIM as usize) {
        squares += x.get(row, first + i) * x.get(row, first + i);
    }
    let factor = 1.0 / (cube_reduce(squares, false) / dim as f32 + eps).sqrt();
    for i in range_stepped(UNIT_POS as usize, dim, CUBE_DIM as usize) {
        let mut value = x.get(row, first + i);
        if comptime!(normalized) {
            value *= select(
                rotates,
                factor * norms[select(head < queries, i, dim + i)],
                1.0,
            );
        }
        head_values[i] = value;
    }
    sync_cube();
    for pair in range_stepped(
        UNIT_POS as usize,
        select(rotates, half, 0usize),
        CUBE_DIM as usize,
    ) {
        let a = head_values[pair];
        let b = head_values[half + pair];
        head_values[pair] = a * angles.get(row, pair) - b * angles.get(row, half + pair);
        head_values[half + pair] = b * angles.get(row, pair) + a * angles.get(row, half + pair);
    }
    sync_cube();
    if head < queries {
        for i in range_stepped(UNIT_POS as usize, dim, CUBE_DIM as usize) {
            out.set(row, first + i, head_values[i]);
        }
    } else {
        let count = comptime!(per_word(paging.dtype));
        let cached = head - queries;
        let to = vector_at(
            blocks,
            step.table_of(step.sequence_at(row)),
            step.position_at(row),
            cached % kv,
            cached / kv,
            paging,
        );
        for word in range_stepped(UNIT_POS as usize, dim / count, CUBE_DIM as usize) {
            let mut bits = 0u32;
            #[unroll]
            for place in 0..count {
                bits |= pack(head_values[word * count + place], place, paging.dtype);
            }
            cache[to + word] = bits;
        }
    }
}

/// Widens the keys or values from position `first` on. Past the context it repeats the last, since the page holds
/// anything there.
#[cube]
fn stage(
    cache: &Array<u32>,
    blocks: &Array<u32>,
    table: usize,
    first: usize,
    context: usize,
    part: usize,
    tile: &mut SharedMemory<f32>,
    #[comptime] paging: Paging,
) {
    let count = comptime!(per_word(paging.dtype));
    let key = UNIT_POS as usize / QUERIES;
    let from = vector_at(
        blocks,
        table,
        (first + key).min(context - 1),
        CUBE_POS_Y as usize,
        part,
        paging,
    );
    sync_cube();
    for word in range_stepped(
        UNIT_POS as usize % QUERIES,
        comptime!(paging.vector_words()),
        QUERIES,
    ) {
        let bits = cache[from + word];
        #[unroll]
        for place in 0..count {
            tile[key * comptime!(paging.heads.dim + 1) + word * count + place] =
                unpack(bits, place, paging.dtype);
        }
    }
    sync_cube();
}

/// Flash attention. The queries that share a KV head (`CUBE_POS_Y`) are numbered token by token. Sixteen units share a
/// query: each scores one key of a tile, and sums a sixteenth of the output.
///
/// A prefill's cube has eight queries (`CUBE_POS_X`) of one sequence (`CUBE_POS_Z`). A decode's has those of one row, and a
/// split of its context (`CUBE_POS_Z`); its row of `out` is the sum, the largest score and the total weight.
#[cube(launch)]
pub fn attention(
    queries: &Rows,
    cache: &Array<u32>,
    step: &Step,
    blocks: &Array<u32>,
    out: &mut Rows,
    #[comptime] paging: Paging,
    #[comptime] decode: bool,
) {
    let dim = comptime!(paging.heads.dim);
    let group = comptime!(paging.heads.query / paging.heads.kv);
    let pitch = comptime!(dim + 1);
    let share = comptime!(dim.div_ceil(KEYS));
    let mut own_queries = SharedMemory::<f32>::new(comptime!(QUERIES * pitch));
    let mut tile = SharedMemory::<f32>::new(comptime!(KEYS * pitch));
    let mut scores = SharedMemory::<f32>::new(comptime!(QUERIES * KEYS));

    let per_row = comptime!(group.div_ceil(QUERIES));
    let mut first_row = step.first_row + CUBE_POS_X as usize / per_row;
    let mut first_query = CUBE_POS_X as usize % per_row * QUERIES;
    let mut count = group.runtime();
    if comptime!(!decode) {
        first_row = step.row_of(step.first_sequence + CUBE_POS_Z as usize);
        first_query = CUBE_POS_X as usize * QUERIES;
        count = step.count_of(step.first_sequence + CUBE_POS_Z as usize) * group;
    }
    if first_query >= count {
        terminate!();
    }
    let table = step.table_of(step.sequence_at(first_row));
    let context =
        step.position_at(first_row) + (first_query + QUERIES - 1).min(count - 1) / group + 1;
    let mut begin = 0usize;
    let mut end = (context + KEYS - 1) / KEYS;
    if comptime!(decode) {
        begin = CUBE_POS_Z as usize * end / CUBE_COUNT_Z as usize;
        end = (CUBE_POS_Z as usize + 1) * end / CUBE_COUNT_Z as usize;
    }

    let local = UNIT_POS as usize / KEYS;
    let lane = UNIT_POS as usize % KEYS;
    let exists = first_query + local < count;
    let query = (first_query + local).min(count - 1);
    let row = first_row + query / group;
    let head = CUBE_POS_Y as usize * group + query % group;
    for i in range_stepped(lane, dim, KEYS) {
        own_queries[local * pitch + i] =
            queries.get(row, head * dim + i) * comptime!(1.0 / (dim as f32).sqrt());
    }
    let mut mixed = Array::<f32>::new(share);
    #[unroll]
    for i in 0..share {
        mixed[i] = 0.0;
    }
    let mut largest = f32::new(LOWEST);
    let mut total = 0.0f32;
    let position = step.position_at(row);
    for index in begin..end {
        stage(
            cache,
            blocks,
            table,
            index * KEYS,
            context,
            0usize,
            &mut tile,
            paging,
        );
        let mut score = f32::new(LOWEST);
        if exists && index * KEYS + lane <= position {
            score = 0.0;
            for i in 0..dim {
                score += own_queries[local * pitch + i] * tile[lane * pitch + i];
            }
        }
        scores[UNIT_POS as usize] = score;
        stage(
            cache,
            blocks,
            table,
            index * KEYS,
            context,
            1usize,
            &mut tile,
            paging,
        );
        if exists {
            let mut raised = largest;
            for key in 0..KEYS {
                raised = raised.max(scores[local * KEYS + key]);
            }
            let rescale = (largest - raised).max(-100.0).exp();
            largest = raised;
            total *= rescale;
            #[unroll]
            for i in 0..share {
                mixed[i] *= rescale;
            }
            for key in 0..KEYS.runtime().min(context - index * KEYS) {
                let next = scores[local * KEYS + key];
                let weight = select(next > LOWEST, (next - raised).max(-100.0).exp(), 0.0);
                total += weight;
                #[unroll]
                for i in 0..share {
                    mixed[i] += weight * tile[key * pitch + (i * KEYS + lane).min(dim - 1)];
                }
            }
        }
    }

    let share_of_one = 1.0 / total;
    let part = ((row - step.first_row) * comptime!(paging.heads.query) + head)
        * CUBE_COUNT_Z as usize
        + CUBE_POS_Z as usize;
    #[unroll]
    for i in 0..share {
        if exists && i * KEYS + lane < dim {
            if comptime!(decode) {
                out.set(part, i * KEYS + lane, mixed[i]);
            } else {
                out.set(row, head * dim + i * KEYS + lane, mixed[i] * share_of_one);
            }
        }
    }
    if decode && exists && lane < 2 {
        out.set(part, dim + lane, select(lane == 0, largest, total));
    }
}

/// Joins the `splits` of one row (`CUBE_POS_X`) and head (`CUBE_POS_Y`).
#[cube(launch)]
pub fn merge(partials: &Rows, splits: usize, dim: usize, first_row: usize, out: &mut Rows) {
    let first = (CUBE_POS_X * CUBE_COUNT_Y + CUBE_POS_Y) as usize * splits;
    let mut largest = f32::new(LOWEST);
    for part in first..first + splits {
        largest = largest.max(partials.get(part, dim));
    }
    for i in range_stepped(UNIT_POS as usize, dim, CUBE_DIM as usize) {
        let mut sum = 0.0f32;
        let mut total = 0.0f32;
        for part in first..first + splits {
            let factor = (partials.get(part, dim) - largest).max(-100.0).exp();
            sum += factor * partials.get(part, i);
            total += factor * partials.get(part, dim + 1);
        }
        out.set(
            first_row + CUBE_POS_X as usize,
            CUBE_POS_Y as usize * dim + i,
            sum / total,
        );
    }
}

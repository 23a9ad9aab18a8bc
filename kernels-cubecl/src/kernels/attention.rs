//! Flash attention over the paged KV cache.
//!
//! The queries that share a KV head (`CUBE_POS_Y`) are numbered token by token. Sixteen units, or lanes, share a query:
//! each scores one key of a tile, and sums a sixteenth of the output.

use cubecl::prelude::*;

use super::common::*;
use super::kv_cache::{KEY_SECTION, KvLayout, VALUE_SECTION, vector_start};
use super::packing::unpack;

/// Queries in a cube, which has a unit for each pair of a query and a key.
pub const QUERIES: usize = 8;
/// Keys in a tile.
pub const KEYS: usize = 16;
/// What follows the sums in a decode's partial result: the largest score, and the total weight.
pub const SOFTMAX_WORDS: usize = 2;
/// A score this far below the largest has next to no weight, and the exponential is not asked for less.
const MIN_EXPONENT: f32 = -100.0;

/// Numbers from one query, key or value in shared memory to the next. The one extra puts a column in different banks.
fn pitch_of(layout: KvLayout) -> usize {
    layout.heads.dim + 1
}

/// Query heads that share a KV head.
fn group_of(layout: KvLayout) -> usize {
    layout.heads.query / layout.heads.kv
}

/// How many numbers of a query's output one lane sums.
fn share_of(layout: KvLayout) -> usize {
    layout.heads.dim.div_ceil(KEYS)
}

/// The queries of a cube, and the tiles of keys that it goes through.
#[derive(CubeType)]
struct CubeQueries {
    /// The row of query 0.
    first_row: usize,
    first_query: usize,
    /// Queries in the sequence for a prefill, or in the row for a decode.
    count: usize,
    block_table: usize,
    /// The keys that the cube's last query sees.
    context: usize,
    first_tile: usize,
    end_tile: usize,
}

#[cube]
impl CubeQueries {
    /// Ends the cube if it has no queries.
    fn find(step: &StepTables, #[comptime] layout: KvLayout, #[comptime] is_decode: bool) -> Self {
        let group = comptime!(group_of(layout));
        let cubes_per_row = comptime!(group.div_ceil(QUERIES));
        let mut first_row = step.first_row + CUBE_POS_X as usize / cubes_per_row;
        let mut first_query = CUBE_POS_X as usize % cubes_per_row * QUERIES;
        let mut count = group.runtime();
        if comptime!(!is_decode) {
            first_row = step.first_row_of(step.first_sequence + CUBE_POS_Z as usize);
            first_query = CUBE_POS_X as usize * QUERIES;
            count = step.row_count_of(step.first_sequence + CUBE_POS_Z as usize) * group;
        }
        if first_query >= count {
            terminate!();
        }
        let block_table = step.block_table_of(step.sequence_at(first_row));
        let context =
            step.position_at(first_row) + (first_query + QUERIES - 1).min(count - 1) / group + 1;
        let mut first_tile = 0usize;
        let mut end_tile = (context + KEYS - 1) / KEYS;
        if comptime!(is_decode) {
            first_tile = CUBE_POS_Z as usize * end_tile / CUBE_COUNT_Z as usize;
            end_tile = (CUBE_POS_Z as usize + 1) * end_tile / CUBE_COUNT_Z as usize;
        }
        CubeQueries {
            first_row,
            first_query,
            count,
            block_table,
            context,
            first_tile,
            end_tile,
        }
    }

    /// Widens the keys or the values of tile `index` into `tile`. Past the context it repeats the last, since the page
    /// holds anything there.
    fn load_tile(
        &self,
        cache: &Array<u32>,
        blocks: &Array<u32>,
        index: usize,
        section: usize,
        tile: &mut SharedMemory<f32>,
        #[comptime] layout: KvLayout,
    ) {
        let per_word = comptime!(layout.packing.per_word());
        let pitch = comptime!(pitch_of(layout));
        let first = index * KEYS;
        let key = UNIT_POS as usize / QUERIES;
        let position = (first + key).min(self.context - 1);
        let from = vector_start(
            blocks,
            self.block_table,
            position,
            CUBE_POS_Y as usize,
            section,
            layout,
        );
        sync_cube();
        for word in range_stepped(
            UNIT_POS as usize % QUERIES,
            comptime!(layout.vector_words()),
            QUERIES,
        ) {
            let bits = cache[from + word];
            #[unroll]
            for place in 0..per_word {
                tile[key * pitch + word * per_word + place] = unpack(bits, place, layout.packing);
            }
        }
        sync_cube();
    }
}

/// One lane's share of a query's softmax over the keys so far.
#[derive(CubeType)]
struct OnlineSoftmax {
    /// The weighted sums of the values, at every sixteenth dimension.
    sums: Array<f32>,
    /// The largest score, which has weight 1.
    largest: f32,
    /// The sum of the weights.
    total: f32,
}

#[cube]
impl OnlineSoftmax {
    fn new(#[comptime] layout: KvLayout) -> Self {
        let share = comptime!(share_of(layout));
        let mut sums = Array::<f32>::new(share);
        #[unroll]
        for i in 0..share {
            sums[i] = 0.0;
        }
        OnlineSoftmax {
            sums,
            largest: f32::new(LOWEST),
            total: f32::new(0.0),
        }
    }

    /// Adds the `values` of tile `index` under the scores of the cube's query `local`, up to the end of the `context`.
    fn add_tile(
        &mut self,
        scores: &SharedMemory<f32>,
        values: &SharedMemory<f32>,
        local: usize,
        lane: usize,
        index: usize,
        context: usize,
        #[comptime] layout: KvLayout,
    ) {
        let dim = comptime!(layout.heads.dim);
        let pitch = comptime!(pitch_of(layout));
        let share = comptime!(share_of(layout));
        let mut largest = self.largest;
        for key in 0..KEYS {
            largest = largest.max(scores[local * KEYS + key]);
        }
        let rescale = (self.largest - largest).max(MIN_EXPONENT).exp();
        self.largest = largest;
        self.total *= rescale;
        #[unroll]
        for i in 0..share {
            self.sums[i] *= rescale;
        }
        for key in 0..KEYS.runtime().min(context - index * KEYS) {
            let score = scores[local * KEYS + key];
            let weight = select(
                score > LOWEST,
                (score - largest).max(MIN_EXPONENT).exp(),
                0.0,
            );
            self.total += weight;
            #[unroll]
            for i in 0..share {
                self.sums[i] += weight * values[key * pitch + (i * KEYS + lane).min(dim - 1)];
            }
        }
    }
}

/// A prefill's cube has eight queries (`CUBE_POS_X`) of one sequence (`CUBE_POS_Z`). A decode's has those of one row, and a
/// split of its context (`CUBE_POS_Z`); its row of `out` is the sums, the largest score and the total weight.
#[cube(launch)]
pub fn attention(
    queries: &FloatRows,
    cache: &Array<u32>,
    step: &StepTables,
    blocks: &Array<u32>,
    out: &mut FloatRows,
    #[comptime] layout: KvLayout,
    #[comptime] is_decode: bool,
) {
    let dim = comptime!(layout.heads.dim);
    let group = comptime!(group_of(layout));
    let pitch = comptime!(pitch_of(layout));
    let mut scaled_queries = SharedMemory::<f32>::new(comptime!(QUERIES * pitch));
    let mut tile = SharedMemory::<f32>::new(comptime!(KEYS * pitch));
    let mut scores = SharedMemory::<f32>::new(comptime!(QUERIES * KEYS));
    let cube = CubeQueries::find(step, layout, is_decode);

    // Units past the last query repeat it, so that they still load tiles, but write nothing.
    let local = UNIT_POS as usize / KEYS;
    let lane = UNIT_POS as usize % KEYS;
    let exists = cube.first_query + local < cube.count;
    let query = (cube.first_query + local).min(cube.count - 1);
    let row = cube.first_row + query / group;
    let head = CUBE_POS_Y as usize * group + query % group;
    for i in range_stepped(lane, dim, KEYS) {
        scaled_queries[local * pitch + i] =
            queries.get(row, head * dim + i) * comptime!(1.0 / (dim as f32).sqrt());
    }

    let mut softmax = OnlineSoftmax::new(layout);
    let position = step.position_at(row);
    for index in cube.first_tile..cube.end_tile {
        cube.load_tile(cache, blocks, index, KEY_SECTION, &mut tile, layout);
        let mut score = f32::new(LOWEST);
        if exists && index * KEYS + lane <= position {
            score = 0.0;
            for i in 0..dim {
                score += scaled_queries[local * pitch + i] * tile[lane * pitch + i];
            }
        }
        scores[UNIT_POS as usize] = score;
        cube.load_tile(cache, blocks, index, VALUE_SECTION, &mut tile, layout);
        if exists {
            softmax.add_tile(&scores, &tile, local, lane, index, cube.context, layout);
        }
    }
    write_result(
        &softmax, out, step, row, head, lane, exists, layout, is_decode,
    );
}

/// Writes a prefill's output, or a decode's partial result, if the lane's query `exists`.
#[cube]
fn write_result(
    softmax: &OnlineSoftmax,
    out: &mut FloatRows,
    step: &StepTables,
    row: usize,
    head: usize,
    lane: usize,
    exists: bool,
    #[comptime] layout: KvLayout,
    #[comptime] is_decode: bool,
) {
    let dim = comptime!(layout.heads.dim);
    let normalizer = 1.0 / softmax.total;
    let query = (row - step.first_row) * comptime!(layout.heads.query) + head;
    let partial = query * CUBE_COUNT_Z as usize + CUBE_POS_Z as usize;
    #[unroll]
    for i in 0..comptime!(share_of(layout)) {
        if exists && i * KEYS + lane < dim {
            if comptime!(is_decode) {
                out.set(partial, i * KEYS + lane, softmax.sums[i]);
            } else {
                out.set(
                    row,
                    head * dim + i * KEYS + lane,
                    softmax.sums[i] * normalizer,
                );
            }
        }
    }
    if is_decode && exists && lane < SOFTMAX_WORDS {
        out.set(
            partial,
            dim + lane,
            select(lane == 0, softmax.largest, softmax.total),
        );
    }
}

/// Joins the `splits` of one row (`CUBE_POS_X`) and head (`CUBE_POS_Y`).
#[cube(launch)]
pub fn merge(
    partials: &FloatRows,
    splits: usize,
    dim: usize,
    first_row: usize,
    out: &mut FloatRows,
) {
    let first = (CUBE_POS_X * CUBE_COUNT_Y + CUBE_POS_Y) as usize * splits;
    let mut largest = f32::new(LOWEST);
    for partial in first..first + splits {
        largest = largest.max(partials.get(partial, dim));
    }
    for i in range_stepped(UNIT_POS as usize, dim, CUBE_DIM as usize) {
        let mut sum = 0.0f32;
        let mut total = 0.0f32;
        for partial in first..first + splits {
            let factor = (partials.get(partial, dim) - largest)
                .max(MIN_EXPONENT)
                .exp();
            sum += factor * partials.get(partial, i);
            total += factor * partials.get(partial, dim + 1);
        }
        let row = first_row + CUBE_POS_X as usize;
        out.set(row, CUBE_POS_Y as usize * dim + i, sum / total);
    }
}

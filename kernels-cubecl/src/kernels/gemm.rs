//! Dense and grouped products without tensor cores. A cube of 128 units has a tile of tokens (`CUBE_POS_X`) and 64 weight
//! rows (`CUBE_POS_Y`), which it widens and scales into shared memory 32 columns at a time. A unit has four rows of a few
//! tokens.

use cubecl::prelude::*;

use super::blocks::{band_of, weight_at};
use super::common::*;
use super::packing::unpack;
use super::rows::Rows;
use super::tiles::{GemmConfig, PADDED_COLUMNS, TiledTokens, WeightStack};

/// Units in a cube.
pub const UNITS: usize = 128;
/// Weight rows in a cube.
pub const ROWS: usize = 64;
/// Columns in one step.
const DEPTH: usize = 32;
/// Numbers from one row of a step in shared memory to the next. The one extra puts a column in different banks.
const PITCH: usize = DEPTH + 1;
/// A unit has this many weight rows, [`ROW_STRIDE`] apart.
const ROWS_PER_UNIT: usize = 4;
const ROW_STRIDE: usize = ROWS / ROWS_PER_UNIT;

/// Columns of the output in a cube.
fn outputs_of(config: GemmConfig) -> usize {
    if config.is_gated { ROWS / 2 } else { ROWS }
}

#[cube]
fn tile() -> usize {
    CUBE_POS_X as usize
}

/// `width` is that of `out`.
#[cube(launch)]
pub fn gemm(
    x: &Rows,
    tokens: &TiledTokens,
    words: &Array<u32>,
    weights: &WeightStack,
    out: &mut Rows,
    width: usize,
    #[comptime] config: GemmConfig,
) {
    let mut results = SharedMemory::<f32>::new(comptime!(config.tile_tokens * ROWS));
    if tokens.count(tile(), config) == 0 {
        terminate!();
    }
    multiply(x, tokens, words, weights, width, &mut results, config);
    sync_cube();
    let outputs = comptime!(outputs_of(config));
    for piece in range_stepped(
        UNIT_POS as usize,
        tokens.count(tile(), config) * outputs,
        UNITS,
    ) {
        let place = piece / outputs * ROWS + piece % outputs;
        let column = CUBE_POS_Y as usize * outputs + piece % outputs;
        if column < width {
            let value = if comptime!(config.is_gated) {
                silu(results[place]) * results[place + outputs]
            } else {
                results[place]
            };
            out.set(
                tokens.output_row(tile(), piece / outputs, config),
                column,
                value,
            );
        }
    }
}

/// Widens and scales one step of the weights, from column `first` on. A gated cube has
/// 32 gate rows and then their up rows.
#[cube]
fn load_weights(
    tokens: &TiledTokens,
    words: &Array<u32>,
    weights: &WeightStack,
    width: usize,
    first: usize,
    factors: &mut SharedMemory<f32>,
    #[comptime] config: GemmConfig,
) {
    let per_word = comptime!(config.packing.per_word());
    let step_words = comptime!(DEPTH / per_word);
    let outputs = comptime!(outputs_of(config));
    for piece in range_stepped(UNIT_POS as usize, ROWS * step_words, UNITS) {
        let local = piece / step_words;
        let column = piece % step_words * per_word;
        let output = (CUBE_POS_Y as usize * outputs + local % outputs).min(width - 1);
        let row = tokens.matrix(tile(), config) * weights.rows + local / outputs * width + output;
        let row_words = weights.steps(PADDED_COLUMNS) * comptime!(PADDED_COLUMNS / per_word);
        let word = words[row * row_words + (first + column) / per_word];
        let mut scale = 1.0f32;
        if comptime!(config.packing.is_fp8()) {
            let block = (first + column).min(weights.columns - 1) / weights.block_columns;
            scale = weights.scales[weights.first_scale_of(row) + block];
        }
        #[unroll]
        for place in 0..per_word {
            factors[local * PITCH + column + place] = scale * unpack(word, place, config.packing);
        }
    }
}

/// The same for quantised weights. A unit has one row, so that neighbours read neighbouring words.
#[cube]
fn load_quantized_weights(
    tokens: &TiledTokens,
    words: &Array<u32>,
    weights: &WeightStack,
    width: usize,
    first: usize,
    factors: &mut SharedMemory<f32>,
    #[comptime] config: GemmConfig,
) {
    let outputs = comptime!(outputs_of(config));
    let local = UNIT_POS as usize % ROWS;
    let output = (CUBE_POS_Y as usize * outputs + local % outputs).min(width - 1);
    let row = local / outputs * width + output;
    let band = band_of(&weights.scales, tokens.matrix(tile(), config), row);
    for column in range_stepped(UNIT_POS as usize / ROWS, DEPTH, UNITS / ROWS) {
        let mut weight = 0.0f32;
        if first + column < weights.columns {
            weight = weight_at(words, &weights.scales, band, row, first + column);
        }
        factors[local * PITCH + column] = weight;
    }
}

/// Copies one step of the tile's tokens, from column `first` on. Past the last token or
/// the last of the `columns` they are zeros.
#[cube]
fn load_inputs(
    x: &Rows,
    tokens: &TiledTokens,
    columns: usize,
    first: usize,
    inputs: &mut SharedMemory<f32>,
    #[comptime] config: GemmConfig,
) {
    for piece in range_stepped(UNIT_POS as usize, config.tile_tokens * DEPTH, UNITS) {
        let mut value = 0.0f32;
        if piece / DEPTH < tokens.count(tile(), config) && first + piece % DEPTH < columns {
            let row = tokens.input_row(tile(), piece / DEPTH, config);
            value = x.get(row, first + piece % DEPTH);
        }
        inputs[piece / DEPTH * PITCH + piece % DEPTH] = value;
    }
}

#[cube]
fn multiply(
    x: &Rows,
    tokens: &TiledTokens,
    words: &Array<u32>,
    weights: &WeightStack,
    width: usize,
    results: &mut SharedMemory<f32>,
    #[comptime] config: GemmConfig,
) {
    let tokens_per_unit = comptime!(config.tile_tokens / (UNITS / ROW_STRIDE));
    let sum_count = comptime!(ROWS_PER_UNIT * tokens_per_unit);
    let mut inputs = SharedMemory::<f32>::new(comptime!(config.tile_tokens * PITCH));
    let mut factors = SharedMemory::<f32>::new(comptime!(ROWS * PITCH));
    let first_row = UNIT_POS as usize % ROW_STRIDE;
    let first_token = UNIT_POS as usize / ROW_STRIDE * tokens_per_unit;
    let mut sums = Array::<f32>::new(sum_count);
    #[unroll]
    for i in 0..sum_count {
        sums[i] = 0.0;
    }
    for first in range_stepped(0usize, weights.columns, DEPTH) {
        if comptime!(config.is_quantized) {
            load_quantized_weights(tokens, words, weights, width, first, &mut factors, config);
        } else {
            load_weights(tokens, words, weights, width, first, &mut factors, config);
        }
        load_inputs(x, tokens, weights.columns, first, &mut inputs, config);
        sync_cube();
        if first_token < tokens.count(tile(), config) {
            for k in 0..DEPTH {
                #[unroll]
                for i in 0..sum_count {
                    let input = inputs[(first_token + i / ROWS_PER_UNIT) * PITCH + k];
                    let row = first_row + ROW_STRIDE * (i % ROWS_PER_UNIT);
                    sums[i] += input * factors[row * PITCH + k];
                }
            }
        }
        sync_cube();
    }
    #[unroll]
    for i in 0..sum_count {
        let token = first_token + i / ROWS_PER_UNIT;
        results[token * ROWS + first_row + ROW_STRIDE * (i % ROWS_PER_UNIT)] = sums[i];
    }
}

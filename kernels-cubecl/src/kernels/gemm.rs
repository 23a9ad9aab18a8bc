//! Dense and grouped products. A cube of 128 units has a tile of tokens (`CUBE_POS_X`) and 64 weight rows
//! (`CUBE_POS_Y`), which it widens and scales into shared memory 32 columns at a time. On tensor cores each of its four
//! planes takes 16 of the rows; otherwise a unit has four rows of a few tokens.

use cmma::{Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::bf16;

use super::common::*;
use super::packing::{Packing, unpack};
use super::routing::{TILE_COUNT, TILE_EXPERT, TILE_FIRST, TILE_WORDS};

/// Units in a cube.
pub const UNITS: usize = 128;
/// Weight rows in a cube.
pub const ROWS: usize = 64;
/// Columns in one step. Rows of weights are padded with zeros to a multiple of this.
pub const DEPTH: usize = 32;

/// Without tensor cores, a unit has this many weight rows, [`ROW_STRIDE`] apart.
const ROWS_PER_UNIT: usize = 4;
const ROW_STRIDE: usize = ROWS / ROWS_PER_UNIT;

/// Each side of the tile that tensor cores multiply.
pub const MMA_TILE: usize = 16;
/// Tokens in a cube that uses tensor cores: two of their tiles.
pub const MMA_TOKENS: usize = 2 * MMA_TILE;
/// The planes that the tensor-core path is written for.
pub const MMA_PLANE_UNITS: usize = 32;
/// Bytes that shared memory is aligned to, where tensor cores load or store it.
const MMA_ALIGNMENT: usize = 32;

/// What the kernel is specialised for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GemmConfig {
    /// That of the weights.
    pub packing: Packing,
    /// Tokens in a tile: 8, 16, or [`MMA_TOKENS`], which tensor cores need.
    pub tile_tokens: usize,
    pub uses_tensor_cores: bool,
    /// Whether the weights hold gate rows and then up rows, and the output is `silu(gate) * up`.
    pub is_gated: bool,
    /// Whether tiles come from the routing kernels.
    pub is_grouped: bool,
}

impl GemmConfig {
    /// Columns of the output in a cube.
    fn outputs(self) -> usize {
        if self.is_gated { ROWS / 2 } else { ROWS }
    }
}

/// A stack of matrices, with a scale for each block if they are FP8.
#[derive(CubeLaunch, CubeType)]
pub struct WeightStack {
    pub words: Array<u32>,
    pub scales: Array<f32>,
    pub rows: usize,
    pub columns: usize,
    pub block_rows: usize,
    pub block_columns: usize,
}

/// Dense: `rows` tokens in order. Grouped: the choices in `order`; choice c reads row `c / fan_out` and writes row c.
#[derive(CubeLaunch, CubeType)]
pub struct TiledTokens {
    pub tiles: Array<u32>,
    pub order: Array<u32>,
    pub rows: usize,
    pub fan_out: usize,
}

#[cube]
impl TiledTokens {
    /// Tokens in the cube's tile.
    fn count(&self, #[comptime] config: GemmConfig) -> usize {
        let tile = CUBE_POS_X as usize;
        if comptime!(config.is_grouped) {
            self.tiles[TILE_WORDS * tile + TILE_COUNT] as usize
        } else {
            (self.rows - tile * config.tile_tokens).min(config.tile_tokens)
        }
    }

    /// The matrix of the stack that the cube's tile is multiplied by.
    fn matrix(&self, #[comptime] config: GemmConfig) -> usize {
        if comptime!(config.is_grouped) {
            self.tiles[TILE_WORDS * CUBE_POS_X as usize + TILE_EXPERT] as usize
        } else {
            0usize.runtime()
        }
    }

    fn output_row(&self, token: usize, #[comptime] config: GemmConfig) -> usize {
        let tile = CUBE_POS_X as usize;
        if comptime!(config.is_grouped) {
            self.order[self.tiles[TILE_WORDS * tile + TILE_FIRST] as usize + token] as usize
        } else {
            tile * config.tile_tokens + token
        }
    }
}

/// `width` is that of `out`.
#[cube(launch)]
pub fn gemm(
    x: &FloatRows,
    tokens: &TiledTokens,
    weights: &WeightStack,
    out: &mut FloatRows,
    width: usize,
    #[comptime] config: GemmConfig,
) {
    let mut results =
        SharedMemory::<f32>::new_aligned(comptime!(config.tile_tokens * ROWS), MMA_ALIGNMENT);
    if tokens.count(config) == 0 {
        terminate!();
    }
    if comptime!(config.uses_tensor_cores) {
        multiply_on_tensor_cores(x, tokens, weights, width, &mut results, config);
    } else {
        multiply_plain(x, tokens, weights, width, &mut results, config);
    }
    sync_cube();
    let outputs = comptime!(config.outputs());
    for piece in range_stepped(UNIT_POS as usize, tokens.count(config) * outputs, UNITS) {
        let place = piece / outputs * ROWS + piece % outputs;
        let column = CUBE_POS_Y as usize * outputs + piece % outputs;
        if column < width {
            let value = if comptime!(config.is_gated) {
                silu(results[place]) * results[place + outputs]
            } else {
                results[place]
            };
            out.set(tokens.output_row(piece / outputs, config), column, value);
        }
    }
}

/// Widens and scales one step of the weights, from column `first` on, into rows of `pitch` numbers. A gated cube has
/// 32 gate rows and then their up rows.
#[cube]
fn load_weights<F: Float>(
    tokens: &TiledTokens,
    weights: &WeightStack,
    width: usize,
    first: usize,
    factors: &mut SharedMemory<F>,
    #[comptime] pitch: usize,
    #[comptime] config: GemmConfig,
) {
    let per_word = comptime!(config.packing.per_word());
    let step_words = comptime!(DEPTH / per_word);
    let outputs = comptime!(config.outputs());
    for piece in range_stepped(UNIT_POS as usize, ROWS * step_words, UNITS) {
        let local = piece / step_words;
        let column = piece % step_words * per_word;
        let output = (CUBE_POS_Y as usize * outputs + local % outputs).min(width - 1);
        let row = tokens.matrix(config) * weights.rows + local / outputs * width + output;
        let row_words = (weights.columns + DEPTH - 1) / DEPTH * step_words;
        let word = weights.words[row * row_words + (first + column) / per_word];
        let mut scale = 1.0f32;
        if comptime!(config.packing.is_fp8()) {
            let scales_per_row =
                (weights.columns + weights.block_columns - 1) / weights.block_columns;
            let first_scale = row / weights.block_rows * scales_per_row;
            let block = (first + column).min(weights.columns - 1) / weights.block_columns;
            scale = weights.scales[first_scale + block];
        }
        #[unroll]
        for place in 0..per_word {
            factors[local * pitch + column + place] =
                F::cast_from(scale * unpack(word, place, config.packing));
        }
    }
}

/// Copies one step of the tile's tokens, from column `first` on, into rows of `pitch` numbers. Past the last token or
/// the last of the `columns` they are zeros.
#[cube]
fn load_inputs<F: Float>(
    x: &FloatRows,
    tokens: &TiledTokens,
    columns: usize,
    first: usize,
    inputs: &mut SharedMemory<F>,
    #[comptime] pitch: usize,
    #[comptime] config: GemmConfig,
) {
    for piece in range_stepped(UNIT_POS as usize, config.tile_tokens * DEPTH, UNITS) {
        let mut value = 0.0f32;
        if piece / DEPTH < tokens.count(config) && first + piece % DEPTH < columns {
            let row = tokens.output_row(piece / DEPTH, config) / tokens.fan_out;
            value = x.get(row, first + piece % DEPTH);
        }
        inputs[piece / DEPTH * pitch + piece % DEPTH] = F::cast_from(value);
    }
}

#[cube]
fn multiply_plain(
    x: &FloatRows,
    tokens: &TiledTokens,
    weights: &WeightStack,
    width: usize,
    results: &mut SharedMemory<f32>,
    #[comptime] config: GemmConfig,
) {
    let pitch = comptime!(DEPTH + 1);
    let tokens_per_unit = comptime!(config.tile_tokens / (UNITS / ROW_STRIDE));
    let sum_count = comptime!(ROWS_PER_UNIT * tokens_per_unit);
    let mut inputs = SharedMemory::<f32>::new(comptime!(config.tile_tokens * pitch));
    let mut factors = SharedMemory::<f32>::new(comptime!(ROWS * pitch));
    let first_row = UNIT_POS as usize % ROW_STRIDE;
    let first_token = UNIT_POS as usize / ROW_STRIDE * tokens_per_unit;
    let mut sums = Array::<f32>::new(sum_count);
    #[unroll]
    for i in 0..sum_count {
        sums[i] = 0.0;
    }
    for first in range_stepped(0usize, weights.columns, DEPTH) {
        load_weights::<f32>(tokens, weights, width, first, &mut factors, pitch, config);
        load_inputs::<f32>(
            x,
            tokens,
            weights.columns,
            first,
            &mut inputs,
            pitch,
            config,
        );
        sync_cube();
        if first_token < tokens.count(config) {
            for k in 0..DEPTH {
                #[unroll]
                for i in 0..sum_count {
                    let input = inputs[(first_token + i / ROWS_PER_UNIT) * pitch + k];
                    let row = first_row + ROW_STRIDE * (i % ROWS_PER_UNIT);
                    sums[i] += input * factors[row * pitch + k];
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

#[cube]
fn multiply_on_tensor_cores(
    x: &FloatRows,
    tokens: &TiledTokens,
    weights: &WeightStack,
    width: usize,
    results: &mut SharedMemory<f32>,
    #[comptime] config: GemmConfig,
) {
    let pitch = comptime!(DEPTH + MMA_TILE);
    let stride = comptime!(pitch as u32);
    let input_count = comptime!(MMA_TOKENS * pitch);
    let mut inputs = SharedMemory::<bf16>::new_aligned(input_count, MMA_ALIGNMENT);
    let mut factors = SharedMemory::<bf16>::new_aligned(comptime!(ROWS * pitch), MMA_ALIGNMENT);
    let row = UNIT_POS as usize / MMA_PLANE_UNITS * MMA_TILE;
    // The sums of the first 16 tokens, and of the other 16.
    let early = zero_tile();
    let late = zero_tile();
    for first in range_stepped(0usize, weights.columns, DEPTH) {
        load_weights::<bf16>(tokens, weights, width, first, &mut factors, pitch, config);
        load_inputs::<bf16>(
            x,
            tokens,
            weights.columns,
            first,
            &mut inputs,
            pitch,
            config,
        );
        sync_cube();
        #[unroll]
        for half in 0..2usize {
            let own_factors = factors.slice(row * pitch + MMA_TILE * half, ROWS * pitch);
            let b = load_tile(MatrixIdent::B, MatrixLayout::ColMajor, &own_factors, stride);
            let early_inputs = inputs.slice(MMA_TILE * half, input_count);
            let a = load_tile(
                MatrixIdent::A,
                MatrixLayout::RowMajor,
                &early_inputs,
                stride,
            );
            cmma::execute::<bf16, bf16, f32, f32>(&a, &b, &early, &early);
            let late_inputs = inputs.slice(MMA_TILE * pitch + MMA_TILE * half, input_count);
            cmma::load(&a, &late_inputs, stride);
            cmma::execute::<bf16, bf16, f32, f32>(&a, &b, &late, &late);
        }
        sync_cube();
    }
    store_tile(&early, results, row);
    store_tile(&late, results, MMA_TILE * ROWS + row);
}

#[cube]
fn zero_tile() -> Matrix<f32> {
    Matrix::<f32>::from_value(
        MatrixIdent::Accumulator,
        MMA_TILE,
        MMA_TILE,
        MMA_TILE,
        MatrixLayout::Undefined,
        0.0,
    )
}

#[cube]
fn load_tile(
    #[comptime] role: MatrixIdent,
    #[comptime] layout: MatrixLayout,
    numbers: &Slice<bf16>,
    #[comptime] stride: u32,
) -> Matrix<bf16> {
    Matrix::<bf16>::from_slice(role, MMA_TILE, MMA_TILE, MMA_TILE, layout, numbers, stride)
}

/// Stores a tile of sums in `results`, from number `first` on.
#[cube]
fn store_tile(sums: &Matrix<f32>, results: &mut SharedMemory<f32>, first: usize) {
    let mut to = results.slice_mut(first, MMA_TOKENS * ROWS);
    cmma::store(
        &mut to,
        sums,
        comptime!(ROWS as u32),
        MatrixLayout::RowMajor,
    );
}

//! Dense and grouped products. A cube of 128 units has a tile of tokens (`CUBE_POS_X`) and 64 weight rows
//! (`CUBE_POS_Y`), which it widens and scales into shared memory 32 columns at a time. On tensor cores each of its four
//! planes takes 16 of the rows; otherwise a unit has four rows of a few tokens.

use cubecl::prelude::*;
use half::bf16;
use twinfer_model::Dtype;

use super::common::*;

pub const ROWS: usize = 64;
/// Rows of weights are padded with zeros to a multiple of this.
pub const DEPTH: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub dtype: Dtype,
    /// Tokens in a tile: 8, 16, or 32, which tensor cores need.
    pub tokens: usize,
    pub tensor_cores: bool,
    /// Whether the weights hold gate rows and then up rows, and the output is `silu(gate) * up`.
    pub gated: bool,
    /// Whether tiles come from the routing kernels.
    pub grouped: bool,
}

/// A stack of matrices, with a scale for each block if they are FP8.
#[derive(CubeLaunch, CubeType)]
pub struct Weights {
    pub words: Array<u32>,
    pub scales: Array<f32>,
    pub rows: usize,
    pub columns: usize,
    pub block_rows: usize,
    pub block_columns: usize,
}

/// Dense: `rows` tokens in order. Grouped: the choices in `order`; choice c reads row `c / fan_out` and writes row c.
#[derive(CubeLaunch, CubeType)]
pub struct Tokens {
    pub tiles: Array<u32>,
    pub order: Array<u32>,
    pub rows: usize,
    pub fan_out: usize,
}

#[cube]
impl Tokens {
    fn count(&self, #[comptime] product: Product) -> usize {
        let tile = CUBE_POS_X as usize;
        if comptime!(product.grouped) {
            self.tiles[3 * tile + 2] as usize
        } else {
            (self.rows - tile * product.tokens).min(product.tokens)
        }
    }

    fn matrix(&self, #[comptime] product: Product) -> usize {
        if comptime!(product.grouped) {
            self.tiles[3 * CUBE_POS_X as usize] as usize
        } else {
            0usize.runtime()
        }
    }

    fn output_row(&self, token: usize, #[comptime] product: Product) -> usize {
        let tile = CUBE_POS_X as usize;
        if comptime!(product.grouped) {
            self.order[self.tiles[3 * tile + 1] as usize + token] as usize
        } else {
            tile * product.tokens + token
        }
    }
}

/// Copies the columns from `first` on into rows of `pitch` numbers. A gated tile has 32 gate rows and then their up rows.
#[cube]
fn stage<F: Float>(
    x: &Rows,
    tokens: &Tokens,
    weights: &Weights,
    width: usize,
    first: usize,
    inputs: &mut SharedMemory<F>,
    factors: &mut SharedMemory<F>,
    #[comptime] pitch: usize,
    #[comptime] product: Product,
) {
    let count = comptime!(per_word(product.dtype));
    let words = comptime!(DEPTH / count);
    let outputs = comptime!(if product.gated { ROWS / 2 } else { ROWS });
    for piece in range_stepped(UNIT_POS as usize, ROWS * words, 128usize) {
        let local = piece / words;
        let column = piece % words * count;
        let output = (CUBE_POS_Y as usize * outputs + local % outputs).min(width - 1);
        let row = tokens.matrix(product) * weights.rows + local / outputs * width + output;
        let word = weights.words
            [row * ((weights.columns + DEPTH - 1) / DEPTH * words) + (first + column) / count];
        let mut scale = 1.0f32;
        if comptime!(product.dtype != Dtype::Bf16) {
            let across = (weights.columns + weights.block_columns - 1) / weights.block_columns;
            scale = weights.scales[row / weights.block_rows * across
                + (first + column).min(weights.columns - 1) / weights.block_columns];
        }
        #[unroll]
        for place in 0..count {
            factors[local * pitch + column + place] =
                F::cast_from(scale * unpack(word, place, product.dtype));
        }
    }
    for piece in range_stepped(UNIT_POS as usize, product.tokens * DEPTH, 128usize) {
        let mut value = 0.0f32;
        if piece / DEPTH < tokens.count(product) && first + piece % DEPTH < weights.columns {
            value = x.get(
                tokens.output_row(piece / DEPTH, product) / tokens.fan_out,
                first + piece % DEPTH,
            );
        }
        inputs[piece / DEPTH * pitch + piece % DEPTH] = F::cast_from(value);
    }
}

#[cube]
fn multiply_plain(
    x: &Rows,
    tokens: &Tokens,
    weights: &Weights,
    width: usize,
    results: &mut SharedMemory<f32>,
    #[comptime] product: Product,
) {
    let pitch = comptime!(DEPTH + 1);
    let own = comptime!(product.tokens / 8);
    let mut inputs = SharedMemory::<f32>::new(comptime!(product.tokens * pitch));
    let mut factors = SharedMemory::<f32>::new(comptime!(ROWS * pitch));
    let row = UNIT_POS as usize % 16;
    let token = UNIT_POS as usize / 16 * own;
    let mut sums = Array::<f32>::new(comptime!(4 * own));
    #[unroll]
    for index in 0..comptime!(4 * own) {
        sums[index] = 0.0;
    }
    for first in range_stepped(0usize, weights.columns, DEPTH) {
        stage::<f32>(
            x,
            tokens,
            weights,
            width,
            first,
            &mut inputs,
            &mut factors,
            pitch,
            product,
        );
        sync_cube();
        if token < tokens.count(product) {
            for k in 0..DEPTH {
                #[unroll]
                for index in 0..comptime!(4 * own) {
                    sums[index] += inputs[(token + index / 4) * pitch + k]
                        * factors[(row + 16 * (index % 4)) * pitch + k];
                }
            }
        }
        sync_cube();
    }
    #[unroll]
    for index in 0..comptime!(4 * own) {
        results[(token + index / 4) * ROWS + row + 16 * (index % 4)] = sums[index];
    }
}

#[cube]
fn multiply_on_tensor_cores(
    x: &Rows,
    tokens: &Tokens,
    weights: &Weights,
    width: usize,
    results: &mut SharedMemory<f32>,
    #[comptime] product: Product,
) {
    use cmma::{Matrix, MatrixIdent, MatrixLayout};
    let pitch = comptime!(DEPTH + 16);
    let mut inputs = SharedMemory::<bf16>::new_aligned(comptime!(32 * pitch), 32usize);
    let mut factors = SharedMemory::<bf16>::new_aligned(comptime!(ROWS * pitch), 32usize);
    let row = UNIT_POS as usize / 32 * 16;
    let early = Matrix::<f32>::from_value(
        MatrixIdent::Accumulator,
        16usize,
        16usize,
        16usize,
        MatrixLayout::Undefined,
        0.0,
    );
    let late = Matrix::<f32>::from_value(
        MatrixIdent::Accumulator,
        16usize,
        16usize,
        16usize,
        MatrixLayout::Undefined,
        0.0,
    );
    for first in range_stepped(0usize, weights.columns, DEPTH) {
        stage::<bf16>(
            x,
            tokens,
            weights,
            width,
            first,
            &mut inputs,
            &mut factors,
            pitch,
            product,
        );
        sync_cube();
        #[unroll]
        for half in 0..2usize {
            let stride = comptime!(pitch as u32);
            let own = factors.slice(row * pitch + 16 * half, ROWS * pitch);
            let b = Matrix::<bf16>::from_slice(
                MatrixIdent::B,
                16usize,
                16usize,
                16usize,
                MatrixLayout::ColMajor,
                &own,
                stride,
            );
            let upper = inputs.slice(16 * half, 32 * pitch);
            let a = Matrix::<bf16>::from_slice(
                MatrixIdent::A,
                16usize,
                16usize,
                16usize,
                MatrixLayout::RowMajor,
                &upper,
                stride,
            );
            cmma::execute::<bf16, bf16, f32, f32>(&a, &b, &early, &early);
            cmma::load(
                &a,
                &inputs.slice(16 * pitch + 16 * half, 32 * pitch),
                stride,
            );
            cmma::execute::<bf16, bf16, f32, f32>(&a, &b, &late, &late);
        }
        sync_cube();
    }
    cmma::store(
        &mut results.slice_mut(row, 32 * ROWS),
        &early,
        comptime!(ROWS as u32),
        MatrixLayout::RowMajor,
    );
    cmma::store(
        &mut results.slice_mut(16 * ROWS + row, 32 * ROWS),
        &late,
        comptime!(ROWS as u32),
        MatrixLayout::RowMajor,
    );
}

#[cube(launch)]
pub fn gemm(
    x: &Rows,
    tokens: &Tokens,
    weights: &Weights,
    out: &mut Rows,
    width: usize,
    #[comptime] product: Product,
) {
    let mut results = SharedMemory::<f32>::new_aligned(comptime!(product.tokens * ROWS), 32usize);
    if tokens.count(product) == 0 {
        terminate!();
    }
    if comptime!(product.tensor_cores) {
        multiply_on_tensor_cores(x, tokens, weights, width, &mut results, product);
    } else {
        multiply_plain(x, tokens, weights, width, &mut results, product);
    }
    sync_cube();
    let outputs = comptime!(if product.gated { ROWS / 2 } else { ROWS });
    for piece in range_stepped(UNIT_POS as usize, tokens.count(product) * outputs, 128usize) {
        let place = piece / outputs * ROWS + piece % outputs;
        let column = CUBE_POS_Y as usize * outputs + piece % outputs;
        if column < width {
            let value = if comptime!(product.gated) {
                silu(results[place]) * results[place + outputs]
            } else {
                results[place]
            };
            out.set(tokens.output_row(piece / outputs, product), column, value);
        }
    }
}

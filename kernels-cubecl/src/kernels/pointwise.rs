//! The operations that pass over each row once. `CUBE_POS_X` is the row, and unless a kernel says otherwise
//! `CUBE_POS_Y` and the units cover its columns.

use cubecl::prelude::*;
use twinfer_model::backend::Gating;

use super::common::*;
use super::packing::{Packing, load};
use super::rows::Rows;

/// Words that one unit of [`copy`] has.
pub const COPIED_WORDS: usize = 16;

/// Copies `count` words to word `first` on, or zeros them if `clear`.
#[cube(launch)]
pub fn copy(
    from: &Array<u32>,
    to: &mut Array<u32>,
    first: usize,
    count: usize,
    #[comptime] clear: bool,
) {
    let cube_words = CUBE_DIM as usize * COPIED_WORDS;
    let start = (CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X) as usize * cube_words;
    let end = count.min(start + cube_words);
    for index in range_stepped(start + UNIT_POS as usize, end, CUBE_DIM as usize) {
        to[first + index] = if comptime!(clear) {
            0u32.runtime()
        } else {
            from[index]
        };
    }
}

/// Embedding and selection: rows of `pitch` numbers from number `first` on, picked by every `stride`-th index. One
/// past the `count` rows gives zeros.
#[cube(launch)]
pub fn gather(
    words: &Array<u32>,
    first: usize,
    pitch: usize,
    count: usize,
    indices: &Array<u32>,
    offset: usize,
    stride: usize,
    out: &mut Rows,
    width: usize,
    #[comptime] packing: Packing,
) {
    let row = CUBE_POS_X as usize;
    if column() < width {
        let index = indices[offset + row * stride] as usize;
        let mut value = 0.0f32;
        if index < count {
            value = load(words, 0usize, first + index * pitch + column(), packing);
        }
        out.set(row, column(), value);
    }
}

/// Multiplies by a gate, as [`Gating`] says.
#[cube(launch)]
pub fn gate(x: &Rows, gates: &Rows, out: &mut Rows, width: usize, #[comptime] gating: Gating) {
    let row = CUBE_POS_X as usize;
    if column() < width {
        let value = x.get(row, column());
        let result = if comptime!(gating == Gating::AddScaled) {
            out.get(row, column()) + value * sigmoid(gates.get(row, 0usize))
        } else if comptime!(gating == Gating::Silu) {
            value * silu(gates.get(row, column()))
        } else {
            value * sigmoid(gates.get(row, column()))
        };
        out.set(row, column(), result);
    }
}

/// The weighted sum of each token's `parts` rows. A row of weight 0 may never have been written.
#[cube(launch)]
pub fn combine(x: &Rows, weights: &Array<f32>, parts: usize, out: &mut Rows, width: usize) {
    let row = CUBE_POS_X as usize;
    if column() < width {
        let mut sum = 0.0f32;
        for part in row * parts..(row + 1) * parts {
            if weights[part] != 0.0 {
                sum += weights[part] * x.get(part, column());
            }
        }
        out.set(row, column(), sum);
    }
}

/// Adds up the `splits` of a product, each of which has a row for every row of the grid. If `is_gated`, a row of
/// `partials` has the gates and then the ups.
#[cube(launch)]
pub fn sum_splits(
    partials: &Rows,
    splits: usize,
    out: &mut Rows,
    width: usize,
    #[comptime] is_gated: bool,
) {
    let row = CUBE_POS_X as usize;
    if column() < width {
        let mut sum = 0.0f32;
        let mut up = 0.0f32;
        for split in 0..splits {
            let partial = split * CUBE_COUNT_X as usize + row;
            sum += partials.get(partial, column());
            if comptime!(is_gated) {
                up += partials.get(partial, width + column());
            }
        }
        if comptime!(is_gated) {
            sum = silu(sum) * up;
        }
        out.set(row, column(), sum);
    }
}

/// Adds `x` to the residual, and normalises that by its root mean square. A cube has a row.
#[cube(launch)]
pub fn add_norm(
    x: &Rows,
    residual: &mut Rows,
    weight: &Array<f32>,
    eps: f32,
    out: &mut Rows,
    width: usize,
    #[comptime] is_first: bool,
) {
    let row = CUBE_POS_X as usize;
    let mut squares = 0.0f32;
    for column in range_stepped(UNIT_POS as usize, width, CUBE_DIM as usize) {
        let mut sum = x.get(row, column);
        if comptime!(!is_first) {
            sum += residual.get(row, column);
        }
        residual.set(row, column, sum);
        squares += sum * sum;
    }
    let factor = 1.0 / (cube_sum(squares) / width as f32 + eps).sqrt();
    for column in range_stepped(UNIT_POS as usize, width, CUBE_DIM as usize) {
        let normalized = residual.get(row, column) * factor * weight[column];
        out.set(row, column, normalized);
    }
}

/// The RMS norm of each head, times `silu` of its gates. A cube has one head (`CUBE_POS_Y`).
#[cube(launch)]
pub fn gated_norm(
    x: &Rows,
    gates: &Rows,
    weight: &Array<f32>,
    eps: f32,
    out: &mut Rows,
    dim: usize,
) {
    let row = CUBE_POS_X as usize;
    let first = CUBE_POS_Y as usize * dim;
    let mut squares = 0.0f32;
    for column in range_stepped(first + UNIT_POS as usize, first + dim, CUBE_DIM as usize) {
        squares += x.get(row, column) * x.get(row, column);
    }
    let factor = 1.0 / (cube_sum(squares) / dim as f32 + eps).sqrt();
    for column in range_stepped(first + UNIT_POS as usize, first + dim, CUBE_DIM as usize) {
        let normalized = x.get(row, column) * factor * weight[column - first];
        out.set(row, column, normalized * silu(gates.get(row, column)));
    }
}

/// The first column with the largest logit. A cube has a row.
#[cube(launch)]
pub fn argmax(logits: &Rows, out: &mut Array<u32>, width: usize) {
    let row = CUBE_POS_X as usize;
    let mut best = f32::new(LOWEST);
    let mut index = 0usize;
    for column in range_stepped(UNIT_POS as usize, width, CUBE_DIM as usize) {
        if logits.get(row, column) > best {
            best = logits.get(row, column);
            index = column;
        }
    }
    let winner = lowest_index_with(best, cube_max(best), index);
    if UNIT_POS == 0 {
        out[row] = winner as u32;
    }
}

//! The operations that pass over each row once. `CUBE_POS_X` is the row, and unless a kernel says otherwise
//! `CUBE_POS_Y` and the units cover its columns.

use cubecl::prelude::*;
use twinfer_model::Dtype;
use twinfer_model::backend::Gating;

use super::common::*;

/// Copies `count` words to word `first` on, or zeros them if `clear`.
#[cube(launch)]
pub fn copy(
    from: &Array<u32>,
    to: &mut Array<u32>,
    first: usize,
    count: usize,
    #[comptime] clear: bool,
) {
    let index = (CUBE_POS_Y * CUBE_COUNT_X * CUBE_DIM + ABSOLUTE_POS_X) as usize;
    if index < count {
        to[first + index] = if comptime!(clear) {
            0u32.runtime()
        } else {
            from[index]
        };
    }
}

#[cube]
fn column() -> usize {
    (CUBE_POS_Y * CUBE_DIM + UNIT_POS) as usize
}

/// Embedding and selection: rows of `pitch` words from word `first` on, picked by every `stride`-th index. One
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
    #[comptime] dtype: Dtype,
) {
    let row = CUBE_POS_X as usize;
    if column() < width {
        let index = indices[offset + row * stride] as usize;
        let mut value = 0.0f32;
        if index < count {
            value = load(words, first + index * pitch, column(), dtype);
        }
        out.set(row, column(), value);
    }
}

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

/// A cube has a row.
#[cube(launch)]
pub fn add_norm(
    x: &Rows,
    residual: &mut Rows,
    weight: &Array<f32>,
    eps: f32,
    out: &mut Rows,
    width: usize,
    #[comptime] first: bool,
) {
    let row = CUBE_POS_X as usize;
    let mut squares = 0.0f32;
    for column in range_stepped(UNIT_POS as usize, width, CUBE_DIM as usize) {
        let mut sum = x.get(row, column);
        if comptime!(!first) {
            sum += residual.get(row, column);
        }
        residual.set(row, column, sum);
        squares += sum * sum;
    }
    let factor = 1.0 / (cube_reduce(squares, false) / width as f32 + eps).sqrt();
    for column in range_stepped(UNIT_POS as usize, width, CUBE_DIM as usize) {
        out.set(
            row,
            column,
            residual.get(row, column) * factor * weight[column],
        );
    }
}

/// A cube has one head (`CUBE_POS_Y`).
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
    let factor = 1.0 / (cube_reduce(squares, false) / dim as f32 + eps).sqrt();
    for column in range_stepped(first + UNIT_POS as usize, first + dim, CUBE_DIM as usize) {
        out.set(
            row,
            column,
            x.get(row, column) * factor * weight[column - first] * silu(gates.get(row, column)),
        );
    }
}

/// A cube has a row.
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
    let winner = first_with(best, cube_reduce(best, true), index);
    if UNIT_POS == 0 {
        out[row] = winner as u32;
    }
}

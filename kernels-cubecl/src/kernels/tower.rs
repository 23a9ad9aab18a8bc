//! The vision tower's operations besides its products. Unless a kernel says otherwise, `CUBE_POS_X` is the row and a unit
//! has one column.

use cubecl::prelude::*;
use twinfer_model::backend::AfterBias;

use super::common::*;
use super::rows::Rows;

const GELU_LINEAR: f32 = AfterBias::GELU_LINEAR;
const GELU_CUBIC: f32 = AfterBias::GELU_CUBIC;
const SQRT_HALF: f32 = std::f32::consts::FRAC_1_SQRT_2;

#[cube(launch)]
pub fn add_bias(
    x: &Rows,
    bias: &Array<f32>,
    out: &mut Rows,
    width: usize,
    #[comptime] then: AfterBias,
) {
    let row = CUBE_POS_X as usize;
    if column() < width {
        let mut sum = x.get(row, column()) + bias[column()];
        if comptime!(then == AfterBias::Accumulate) {
            sum += out.get(row, column());
        } else if comptime!(then == AfterBias::Gelu) {
            sum *= 0.5 * (1.0 + <f32 as Erf>::erf(sum * SQRT_HALF));
        } else if comptime!(then == AfterBias::GeluTanh) {
            sum *= sigmoid(sum * (GELU_LINEAR + GELU_CUBIC * sum * sum));
        }
        out.set(row, column(), sum);
    }
}

/// One cube has the row.
#[cube(launch)]
pub fn layer_norm(x: &Rows, weight_and_bias: &Array<f32>, eps: f32, out: &mut Rows, width: usize) {
    let row = CUBE_POS_X as usize;
    let mut sum = 0.0f32;
    for index in range_stepped(UNIT_POS as usize, width, CUBE_DIM as usize) {
        sum += x.get(row, index);
    }
    let mean = cube_sum(sum) / width as f32;
    let mut squares = 0.0f32;
    for index in range_stepped(UNIT_POS as usize, width, CUBE_DIM as usize) {
        let centred = x.get(row, index) - mean;
        squares += centred * centred;
    }
    let deviation = (cube_sum(squares) / width as f32 + eps).sqrt();
    for index in range_stepped(UNIT_POS as usize, width, CUBE_DIM as usize) {
        let normed = (x.get(row, index) - mean) / deviation;
        out.set(
            row,
            index,
            normed * weight_and_bias[index] + weight_and_bias[width + index],
        );
    }
}

/// A unit has one of the row's `count` pairs, of which a head has `pairs`.
#[cube(launch)]
pub fn rotate_heads(x: &mut Rows, angles: &Rows, pairs: usize, count: usize) {
    let row = CUBE_POS_X as usize;
    if column() < count {
        let pair = column() % pairs;
        let index = 2 * (column() - pair) + pair;
        let cosine = angles.get(row, pair);
        let sine = angles.get(row, pairs + pair);
        let first = x.get(row, index);
        let second = x.get(row, index + pairs);
        x.set(row, index, first * cosine - second * sine);
        x.set(row, index + pairs, second * cosine + first * sine);
    }
}

/// A unit has one query of head `CUBE_POS_Y`, and keeps a running softmax. All units read the same key at a time.
/// `width` is that of `out`.
#[cube(launch)]
pub fn tower_attention(
    qkv: &Rows,
    rows: usize,
    out: &mut Rows,
    width: usize,
    #[comptime] dim: usize,
) {
    let row = (CUBE_POS_X * CUBE_DIM + UNIT_POS) as usize;
    if row >= rows {
        terminate!();
    }
    let head = CUBE_POS_Y as usize * dim;
    let mut query = Array::<f32>::new(dim);
    let mut mixed = Array::<f32>::new(dim);
    for i in 0..dim {
        query[i] = qkv.get(row, head + i) * comptime!(1.0 / (dim as f32).sqrt());
        mixed[i] = 0.0;
    }
    let mut largest = LOWEST.runtime();
    let mut total = 0.0f32;
    for key in 0..rows {
        let mut score = 0.0f32;
        for i in 0..dim {
            score += query[i] * qkv.get(key, width + head + i);
        }
        let raised = largest.max(score);
        let rescale = (largest - raised).exp();
        let weight = (score - raised).exp();
        largest = raised;
        total = total * rescale + weight;
        for i in 0..dim {
            mixed[i] = mixed[i] * rescale + weight * qkv.get(key, 2 * width + head + i);
        }
    }
    for i in 0..dim {
        out.set(row, head + i, mixed[i] / total);
    }
}

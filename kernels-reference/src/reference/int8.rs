//! How far a product's results may move if its inputs are rounded to 8 bits, as the fast mode may do with quantised
//! weights. Each number is taken to have the largest step that it can get: that of its row's largest.

use ndarray::{Array2, Axis, Zip, s};

use super::math::{sigmoid, silu};

/// The largest code of an input.
const MAX_CODE: f32 = 127.0;
/// The variance of a rounding error, over the square of the step.
const ROUNDING_VARIANCE: f32 = 1.0 / 12.0;

/// The variance that rounding adds to each number of `x`.
fn rounding_variances(x: &Array2<f32>) -> Array2<f32> {
    let largest = x.fold_axis(Axis(1), 0.0f32, |largest, value| largest.max(value.abs()));
    let of_rows = (largest / MAX_CODE).pow2() * ROUNDING_VARIANCE;
    Array2::from_shape_fn(x.dim(), |(row, _)| of_rows[row])
}

/// The variance of each result of `x weightsᵀ`.
pub(super) fn variances_of_product(x: &Array2<f32>, weights: &Array2<f32>) -> Array2<f32> {
    rounding_variances(x).dot(&weights.pow2().t())
}

/// The same for `down(silu(gate x) * up x)`, whose second product's inputs are rounded too.
pub(super) fn variances_of_mlp(
    x: &Array2<f32>,
    gate_up: &Array2<f32>,
    down: &Array2<f32>,
) -> Array2<f32> {
    let width = down.ncols();
    let projected = x.dot(&gate_up.t());
    let variances = variances_of_product(x, gate_up);
    let gate = projected.slice(s![.., ..width]);
    let up = projected.slice(s![.., width..]);
    let carried = Zip::from(gate)
        .and(up)
        .and(variances.slice(s![.., ..width]))
        .and(variances.slice(s![.., width..]))
        .map_collect(|&gate, &up, &of_gate, &of_up| {
            let silu_slope = sigmoid(gate) + silu(gate) * (1.0 - sigmoid(gate));
            (silu_slope * up).powi(2) * of_gate + silu(gate).powi(2) * of_up
        });
    let activated = gate.mapv(silu) * up;
    (carried + rounding_variances(&activated)).dot(&down.pow2().t())
}

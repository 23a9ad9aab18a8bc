//! The functions that several operations share.

use ndarray::{Array1, ArrayView1};

pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub(super) fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

/// `ln(1 + e^x)`, in a form that cannot overflow.
pub(super) fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

pub(super) fn rms_normalized(x: ArrayView1<f32>, eps: f32) -> Array1<f32> {
    let mean_square = x.dot(&x) / x.len() as f32;
    &x / (mean_square + eps).sqrt()
}

pub(super) fn softmax(x: ArrayView1<f32>) -> Array1<f32> {
    let largest = x.fold(f32::NEG_INFINITY, |largest, &value| largest.max(value));
    let weights = x.mapv(|value| (value - largest).exp());
    &weights / weights.sum()
}

//! What the vision tower computes on the host, in float32: norms, activations and attention.

use ndarray::{Array1, Array2, ArrayView2, Axis, concatenate, s};
use rayon::prelude::*;

const LAYER_NORM_EPS: f32 = 1e-6;
const ROPE_THETA: f32 = 10_000.0;
/// The cubic term of GELU's tanh approximation (Hendrycks and Gimpel, 2016).
const GELU_CUBIC: f32 = 0.044715;
/// Queries that attend at once, which bounds the memory of their scores.
const QUERY_CHUNK: usize = 256;

/// A patch's row and column in its picture.
pub(super) type PatchPlace = [usize; 2];

pub(super) struct LayerNorm {
    pub(super) weight: Array1<f32>,
    pub(super) bias: Array1<f32>,
}

impl LayerNorm {
    pub(super) fn apply(&self, x: &Array2<f32>) -> Array2<f32> {
        let mean = |x: &Array2<f32>| (x.sum_axis(Axis(1)) / x.ncols() as f32).insert_axis(Axis(1));
        let centred = x - mean(x);
        let deviation = (mean(&centred.pow2()) + LAYER_NORM_EPS).sqrt();
        &centred / deviation * &self.weight + &self.bias
    }
}

pub(super) fn gelu(x: f32) -> f32 {
    0.5 * x * (1.0 + libm::erff(x / std::f32::consts::SQRT_2))
}

pub(super) fn gelu_tanh(x: f32) -> f32 {
    let inner = std::f32::consts::FRAC_2_PI.sqrt() * (x + GELU_CUBIC * x.powi(3));
    0.5 * x * (1.0 + inner.tanh())
}

/// Every patch attends to every other. `qkv` has all queries, all keys and all values.
pub(super) fn attention(qkv: &Array2<f32>, heads: usize, places: &[PatchPlace]) -> Array2<f32> {
    let dim = qkv.ncols() / (3 * heads);
    let attend_head = |head: usize| {
        let [queries, keys, values] = [0, 1, 2].map(|part| {
            let first = (part * heads + head) * dim;
            qkv.slice(s![.., first..first + dim])
        });
        let queries = rotated(queries, places) / (dim as f32).sqrt();
        attend(&queries, &rotated(keys, places), values)
    };
    let outputs: Vec<Array2<f32>> = (0..heads).into_par_iter().map(attend_head).collect();
    let outputs: Vec<_> = outputs.iter().map(|head| head.view()).collect();
    concatenate(Axis(1), &outputs).expect("heads have the same rows")
}

fn attend(queries: &Array2<f32>, keys: &Array2<f32>, values: ArrayView2<f32>) -> Array2<f32> {
    let mut out = Array2::zeros(values.dim());
    let query_chunks = queries.axis_chunks_iter(Axis(0), QUERY_CHUNK);
    let out_chunks = out.axis_chunks_iter_mut(Axis(0), QUERY_CHUNK);
    for (queries, mut out) in query_chunks.zip(out_chunks) {
        let mut weights = queries.dot(&keys.t());
        softmax_rows(&mut weights);
        out.assign(&weights.dot(&values));
    }
    out
}

fn softmax_rows(scores: &mut Array2<f32>) {
    for mut row in scores.rows_mut() {
        let largest = row.fold(f32::NEG_INFINITY, |largest, &score| largest.max(score));
        row.mapv_inplace(|score| (score - largest).exp());
        row /= row.sum();
    }
}

/// Turns the pairs `(j, j + dim / 2)`: the first half of them with a patch's row, the others with its column.
fn rotated(head: ArrayView2<f32>, places: &[PatchPlace]) -> Array2<f32> {
    let half = head.ncols() / 2;
    let quarter = head.ncols() / 4;
    Array2::from_shape_fn(head.dim(), |(patch, column)| {
        let pair = column % half;
        let frequency = ROPE_THETA.powf(-((pair % quarter) as f32) / quarter as f32);
        let (sin, cos) = (places[patch][pair / quarter] as f32 * frequency).sin_cos();
        let partner = if column < half {
            -head[[patch, column + half]]
        } else {
            head[[patch, pair]]
        };
        head[[patch, column]] * cos + partner * sin
    })
}

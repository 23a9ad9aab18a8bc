//! Matrix products: a dense projection, and routed experts.

use ndarray::{Array2, s};
use twinfer_model::Dtype;
use twinfer_model::backend::{Experts, Gemm};

use super::math::{silu, softmax};
use super::memory::ReferenceMemory;

/// The numbers of a row that share a scale, when activations are rounded to FP8.
const FP8_GROUP: usize = 128;

/// A group's scale is the power of two that gives its largest number this exponent, which puts it in [128, 256).
const FP8_LARGEST_EXPONENT: f32 = 7.0;

/// Stands in for the largest number of a group of zeros, which has no exponent.
const MIN_LARGEST: f32 = 1e-30;

/// What happens to activations before they are multiplied by weights.
#[derive(Clone, Copy, Default)]
pub(super) enum ProductInputs {
    #[default]
    Exact,
    /// They are rounded to bfloat16, and then to e4m3 with a scale for each [`FP8_GROUP`].
    Fp8,
}

impl ProductInputs {
    fn prepare(self, x: Array2<f32>) -> Array2<f32> {
        match self {
            Self::Exact => x,
            Self::Fp8 => rounded_to_fp8(x),
        }
    }
}

fn rounded_to_fp8(mut x: Array2<f32>) -> Array2<f32> {
    let round = |dtype: Dtype, value: f32| dtype.decode(&dtype.encode(&[value]))[0];
    for mut group in x.exact_chunks_mut((1, FP8_GROUP)) {
        group.mapv_inplace(|value| round(Dtype::Bf16, value));
        let largest = group.fold(MIN_LARGEST, |largest, value| largest.max(value.abs()));
        let scale = (largest.log2().floor() - FP8_LARGEST_EXPONENT).exp2();
        group.mapv_inplace(|value| round(Dtype::E4m3, value / scale) * scale);
    }
    x
}

pub(super) fn gemm(memory: &mut ReferenceMemory, call: &Gemm, inputs: ProductInputs) {
    let x = inputs.prepare(memory.rows(call.x, 0..call.rows));
    let weights = memory.weights(call.weights, 0, call.weights.shape.rows);
    memory.set_rows(call.out, x.dot(&weights.t()).view());
}

/// A row that goes to an expert, and the expert's weight in that row's sum.
#[derive(Clone)]
struct RoutedRow {
    row: usize,
    weight: f32,
}

/// The rows of each expert, those of other ranks included.
fn route(memory: &ReferenceMemory, call: &Experts) -> Vec<Vec<RoutedRow>> {
    let expert_count = call.logits.width;
    let mut routed = vec![Vec::new(); expert_count];
    for row in 0..call.rows {
        let logits = memory.row(call.logits, row);
        let probability = softmax(logits.view());
        let mut chosen = Vec::from_iter(0..expert_count);
        chosen.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        chosen.truncate(call.top_k);
        let total = if call.renormalize {
            chosen.iter().map(|&expert| probability[expert]).sum()
        } else {
            1.0
        };
        for expert in chosen {
            let weight = probability[expert] / total;
            routed[expert].push(RoutedRow { row, weight });
        }
    }
    routed
}

pub(super) fn experts(memory: &mut ReferenceMemory, call: &Experts, inputs: ProductInputs) {
    let hidden = call.down.shape.rows;
    let width = call.down.shape.columns;
    let routed = route(memory, call);
    let held = &routed[call.first_expert..][..call.down.shape.stack];
    let mut sum = Array2::zeros((call.rows, hidden));
    for (expert, rows) in held.iter().enumerate() {
        if rows.is_empty() {
            continue;
        }
        let gate_up = memory.weights(call.gate_up, expert * 2 * width, 2 * width);
        let down = memory.weights(call.down, expert * hidden, hidden);
        let x = memory.rows(call.x, rows.iter().map(|routed| routed.row));
        let projected = inputs.prepare(x).dot(&gate_up.t());
        let gate = projected.slice(s![.., ..width]);
        let up = projected.slice(s![.., width..]);
        let outputs = inputs.prepare(gate.mapv(silu) * up).dot(&down.t());
        for (routed, output) in rows.iter().zip(outputs.rows()) {
            sum.row_mut(routed.row).scaled_add(routed.weight, &output);
        }
    }
    memory.set_rows(call.out, sum.view());
}

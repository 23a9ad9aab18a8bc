//! Matrix products: a dense projection, and routed experts.

use ndarray::{Array2, s};
use twinfer_model::backend::{Call, Experts, Gemm, Matrix};

use super::fp8::{rounded_to_fp8, squared_rounding_steps};
use super::int8::{variances_of_mlp, variances_of_product};
use super::math::{silu, softmax};
use super::memory::ReferenceMemory;

/// What happens to activations before they are multiplied by FP8 weights.
#[derive(Clone, Copy, Default)]
pub(super) enum ProductInputs {
    #[default]
    Exact,
    /// They are rounded to FP8 too.
    Fp8,
}

impl ProductInputs {
    fn prepare(self, x: Array2<f32>, weights: Matrix) -> Array2<f32> {
        match self {
            Self::Fp8 if is_fp8(weights) => rounded_to_fp8(&x),
            Self::Fp8 | Self::Exact => x,
        }
    }
}

fn is_fp8(weights: Matrix) -> bool {
    weights.shape.block.is_some()
}

/// One matrix of a stack, multiplied by its scales.
fn nth_matrix(memory: &ReferenceMemory, stack: Matrix, index: usize) -> Array2<f32> {
    memory.weights(stack, index * stack.shape.rows, stack.shape.rows)
}

pub(super) fn gemm(memory: &mut ReferenceMemory, call: &Gemm, inputs: ProductInputs) {
    let x = inputs.prepare(memory.rows(call.x, 0..call.rows), call.weights);
    let weights = nth_matrix(memory, call.weights, 0);
    memory.set_rows(call.out, x.dot(&weights.t()).view());
}

/// A row that goes to an expert, and the expert's weight in that row's sum.
#[derive(Clone)]
struct RoutedRow {
    row: usize,
    weight: f32,
}

/// The rows of each expert in the call's stacks.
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
        .drain(call.first_expert..)
        .take(call.down.shape.stack)
        .collect()
}

pub(super) fn experts(memory: &mut ReferenceMemory, call: &Experts, inputs: ProductInputs) {
    let hidden = call.down.shape.rows;
    let width = call.down.shape.columns;
    let mut sum = Array2::zeros((call.rows, hidden));
    for (expert, rows) in route(memory, call).iter().enumerate() {
        if rows.is_empty() {
            continue;
        }
        let gate_up = nth_matrix(memory, call.gate_up, expert);
        let down = nth_matrix(memory, call.down, expert);
        let x = memory.rows(call.x, rows.iter().map(|routed| routed.row));
        let projected = inputs.prepare(x, call.gate_up).dot(&gate_up.t());
        let gate = projected.slice(s![.., ..width]);
        let up = projected.slice(s![.., width..]);
        let activated = inputs.prepare(gate.mapv(silu) * up, call.down);
        let outputs = activated.dot(&down.t());
        for (routed, output) in rows.iter().zip(outputs.rows()) {
            sum.row_mut(routed.row).scaled_add(routed.weight, &output);
        }
    }
    memory.set_rows(call.out, sum.view());
}

/// [`squared_rounding_steps`] of the FP8 experts or the FP8 gated MLP that `calls` begin with, if they do.
pub(super) fn squared_steps_at_start(
    memory: &ReferenceMemory,
    calls: &[Call],
) -> Option<Array2<f32>> {
    match calls {
        [Call::Experts(call), ..] if is_fp8(call.down) => {
            Some(squares_of_experts(memory, call, squared_rounding_steps))
        }
        [Call::Gemm(gate_up), Call::Gate(_), Call::Gemm(down), ..] if is_fp8(down.weights) => {
            Some(squared_rounding_steps(
                &memory.rows(gate_up.x, 0..gate_up.rows),
                &nth_matrix(memory, gate_up.weights, 0),
                &nth_matrix(memory, down.weights, 0),
            ))
        }
        _ => None,
    }
}

/// The variance of each result of a call with quantised weights, if the inputs of its products are rounded to 8 bits.
pub(super) fn int8_variances(memory: &ReferenceMemory, call: &Call) -> Option<Array2<f32>> {
    match call {
        Call::Gemm(call) => Some(variances_of_product(
            &memory.rows(call.x, 0..call.rows),
            &nth_matrix(memory, call.weights, 0),
        )),
        Call::Experts(call) => Some(squares_of_experts(memory, call, variances_of_mlp)),
        _ => None,
    }
}

/// Sums what `of_mlp` gives for each expert's rows, its `gate_up` and its `down`, by the squares of the rows' weights.
fn squares_of_experts(
    memory: &ReferenceMemory,
    call: &Experts,
    of_mlp: impl Fn(&Array2<f32>, &Array2<f32>, &Array2<f32>) -> Array2<f32>,
) -> Array2<f32> {
    let mut sum = Array2::zeros((call.rows, call.out.width));
    for (expert, rows) in route(memory, call).iter().enumerate() {
        let squares = of_mlp(
            &memory.rows(call.x, rows.iter().map(|routed| routed.row)),
            &nth_matrix(memory, call.gate_up, expert),
            &nth_matrix(memory, call.down, expert),
        );
        for (routed, squares) in rows.iter().zip(squares.rows()) {
            sum.row_mut(routed.row)
                .scaled_add(routed.weight.powi(2), &squares);
        }
    }
    sum
}

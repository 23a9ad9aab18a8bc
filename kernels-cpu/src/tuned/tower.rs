//! The vision tower's operations besides its products. Attention has its queries along the vector lanes, as in
//! [`attention`](super::attention).

use std::ops::Range;

use twinfer_kernels_reference::arena::Arena;
use twinfer_model::backend::{AddBias, AfterBias, FullAttention, LayerNorm, Rotate, gelu};

use super::attention::{RunningSoftmax, scale_lanes};
use super::kernels::CpuKernels;
use super::math::{Strided, add_product, inverse_rms, read_column, sigmoid, write_column};
use super::simd::{LANES, Lanes, vectorized};
use super::tasks::{SharedSlice, each_row, row_of, spread};

/// Keys between updates of the softmax.
const KEYS_PER_UPDATE: usize = 32;
/// Queries in a task.
const TASK_QUERIES: usize = 64;

impl CpuKernels {
    pub(super) fn add_bias(&self, arena: &mut Arena, call: &AddBias) {
        each_row(arena, call.out, call.rows, |arena, row, out| {
            let terms = row_of(arena, call.x, row)
                .iter()
                .zip(arena.get::<f32>(call.bias));
            vectorized!(
                self.isa,
                for (out, (x, bias)) in out.iter_mut().zip(terms) {
                    let sum = x + bias;
                    *out = match call.then {
                        AfterBias::Store => sum,
                        AfterBias::Accumulate => *out + sum,
                        AfterBias::Gelu => gelu(sum),
                        AfterBias::GeluTanh => gelu_tanh(sum),
                        other => unreachable!("no kernel does {other:?}"),
                    };
                }
            )
        });
    }

    pub(super) fn layer_norm(&self, arena: &mut Arena, call: &LayerNorm) {
        each_row(arena, call.out, call.rows, |arena, row, out| {
            let x = row_of(arena, call.x, row);
            let (weights, biases) = arena.get::<f32>(call.weight_and_bias).split_at(x.len());
            vectorized!(self.isa, L => {
                let mean = x.iter().sum::<f32>() / x.len() as f32;
                for (out, x) in out.iter_mut().zip(x) {
                    *out = x - mean;
                }
                let factor = inverse_rms::<L>(out, call.eps);
                for ((out, weight), bias) in out.iter_mut().zip(weights).zip(biases) {
                    *out = *out * factor * weight + bias;
                }
            })
        });
    }

    pub(super) fn rotate(&self, arena: &mut Arena, call: &Rotate) {
        let pairs = call.angles.width / 2;
        each_row(arena, call.x, call.rows, |arena, row, x| {
            let (cosines, sines) = row_of(arena, call.angles, row).split_at(pairs);
            vectorized!(
                self.isa,
                for head in x.chunks_mut(2 * pairs) {
                    let (firsts, seconds) = head.split_at_mut(pairs);
                    let angles = cosines.iter().zip(sines);
                    for ((first, second), (cos, sin)) in firsts.iter_mut().zip(seconds).zip(angles)
                    {
                        [*first, *second] =
                            [*first * cos - *second * sin, *second * cos + *first * sin];
                    }
                }
            )
        });
    }

    pub(super) fn full_attention(&self, arena: &mut Arena, call: &FullAttention) {
        let FullAttention { dim, rows, .. } = *call;
        let tasks_per_head = rows.div_ceil(TASK_QUERIES);
        arena.writing([call.out.buffer], |arena, [memory]| {
            let memory = SharedSlice::<f32>::new(memory);
            spread(call.heads() * tasks_per_head, TASK_QUERIES * rows * dim, |task| {
                let head = task / tasks_per_head;
                let first = task % tasks_per_head * TASK_QUERIES;
                let own = first..rows.min(first + TASK_QUERIES);
                let by_lane = vectorized!(self.isa, L => attend_to_all::<L>(arena, call, own.clone(), head));
                let out = call.out.columns(head * dim, dim);
                for (lane, row) in own.enumerate() {
                    // SAFETY: no other task has both this row and this head.
                    let out = unsafe { memory.part(out.row(row)) };
                    read_column(&by_lane[lane..], by_lane.len() / dim, out);
                }
            });
        });
    }
}

#[inline(always)]
fn gelu_tanh(x: f32) -> f32 {
    x * sigmoid(x * (AfterBias::GELU_LINEAR + AfterBias::GELU_CUBIC * x * x))
}

/// One head's outputs for `rows`, as `[dim][row]`.
#[inline(always)]
fn attend_to_all<L: Lanes>(
    arena: &Arena,
    call: &FullAttention,
    rows: Range<usize>,
    head: usize,
) -> Vec<f32> {
    let dim = call.dim;
    let [query_view, key_view, value_view] = call.head(head);
    let width = rows.len().next_multiple_of(LANES);
    let scale = 1.0 / (dim as f32).sqrt();
    let mut queries = vec![0.0; dim * width];
    for (lane, row) in rows.enumerate() {
        let scaled = row_of(arena, query_view, row)
            .iter()
            .map(|value| value * scale);
        write_column(&mut queries[lane..], width, scaled);
    }

    let qkv = arena.get::<f32>(call.qkv.buffer);
    let mut outputs = vec![0.0; dim * width];
    let mut scores = vec![0.0; KEYS_PER_UPDATE * width];
    let mut softmax = RunningSoftmax::new(width);
    for first in (0..call.rows).step_by(KEYS_PER_UPDATE) {
        let scores = &mut scores[..KEYS_PER_UPDATE.min(call.rows - first) * width];
        scores.fill(0.0);
        let keys = Strided::rows(&qkv[key_view.row(first).start..], key_view.stride);
        add_product::<L>(scores, keys, &queries, width);
        softmax.weigh(scores);
        scale_lanes::<L>(&mut outputs, &softmax.rescale);
        let values = Strided::transposed(&qkv[value_view.row(first).start..], value_view.stride);
        add_product::<L>(&mut outputs, values, scores, width);
    }
    scale_lanes::<L>(&mut outputs, &softmax.into_inverse_totals());
    outputs
}

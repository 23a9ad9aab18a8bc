//! The operations that pass over each row once.

use twinfer_kernels_reference::arena::Arena;
use twinfer_model::Dtype;
use twinfer_model::backend::{Argmax, Embed, Gate, GatedNorm, Gating, Norm, Select, View};

use super::kernels::{CpuKernels, CpuMatrix};
use super::math::{inverse_rms, sigmoid, silu};
use super::simd::{LANES, vectorized};
use super::tasks::{SharedSlice, each_row, row_of, spread};

pub(super) fn select(arena: &mut Arena, call: &Select) {
    each_row(arena, call.out, call.rows, |arena, row, out| {
        let index = arena.index(call.indices, row);
        out.copy_from_slice(row_of(arena, call.x, index));
    });
}

impl CpuKernels {
    pub(super) fn embed(&self, arena: &mut Arena, call: &Embed) {
        let table = &self.matrices[call.table.id];
        each_row(arena, call.out, call.rows, |arena, row, out| {
            let token = arena.index(call.tokens, row);
            match table {
                _ if token >= call.table.shape.rows => out.fill(0.0),
                CpuMatrix::Packed(table) => table.row_into(token, out),
                CpuMatrix::Quantized(table) => table.row_into(token, out),
            }
        });
    }

    pub(super) fn norm(&self, arena: &mut Arena, call: &Norm) {
        let &Norm {
            x,
            residual,
            first,
            eps,
            out,
            ..
        } = call;
        arena.writing([residual.buffer, out.buffer], |arena, memory| {
            let [sums, outputs] = memory.map(SharedSlice::<f32>::new);
            let weights = arena.get::<f32>(call.weight);
            spread(call.rows, x.width, |row| {
                // SAFETY: a task has one row.
                let sum = unsafe { sums.part(residual.row(row)) };
                // SAFETY: a task has one row.
                let out = unsafe { outputs.part(out.row(row)) };
                vectorized!(self.isa, L => {
                    for (sum, &x) in sum.iter_mut().zip(row_of(arena, x, row)) {
                        *sum = if first { x } else { *sum + x };
                    }
                    let factor = inverse_rms::<L>(sum, eps);
                    for ((out, sum), weight) in out.iter_mut().zip(&*sum).zip(weights) {
                        *out = sum * factor * weight;
                    }
                })
            });
        });
    }

    pub(super) fn gated_norm(&self, arena: &mut Arena, call: &GatedNorm) {
        let &GatedNorm { dim, eps, .. } = call;
        each_row(arena, call.out, call.rows, |arena, row, out| {
            let weights = arena.get::<f32>(call.weight);
            let inputs = row_of(arena, call.x, row).chunks(dim);
            let gates = row_of(arena, call.gate, row).chunks(dim);
            vectorized!(self.isa, L => {
                for ((out, x), gate) in out.chunks_mut(dim).zip(inputs).zip(gates) {
                    let factor = inverse_rms::<L>(x, eps);
                    for (((out, x), &gate), weight) in out.iter_mut().zip(x).zip(gate).zip(weights) {
                        *out = x * factor * weight * silu(gate);
                    }
                }
            })
        });
    }

    pub(super) fn gate(&self, arena: &mut Arena, call: &Gate) {
        let gating = call.gating;
        each_row(arena, call.out, call.rows, |arena, row, out| {
            let pairs = out.iter_mut().zip(row_of(arena, call.x, row));
            let gate = row_of(arena, call.gate, row);
            vectorized!(
                self.isa,
                match gating {
                    Gating::Sigmoid => {
                        for ((out, x), &gate) in pairs.zip(gate) {
                            *out = x * sigmoid(gate);
                        }
                    }
                    Gating::Silu => {
                        for ((out, x), &gate) in pairs.zip(gate) {
                            *out = x * sigmoid(gate) * gate;
                        }
                    }
                    Gating::AddScaled => {
                        let share = sigmoid(gate[0]);
                        for (out, x) in pairs {
                            *out += x * share;
                        }
                    }
                }
            )
        });
    }

    pub(super) fn argmax(&self, arena: &mut Arena, call: &Argmax) {
        // An index is as wide as a float, so it is written as a float's bits.
        let out = View::new(call.out, Dtype::F32, 1);
        each_row(arena, out, call.rows, |arena, row, out| {
            let logits = row_of(arena, call.logits, row);
            let best = vectorized!(self.isa, first_largest(logits));
            out[0] = f32::from_bits(best as u32);
        });
    }
}

/// Finds the largest value and then its place, since each of those passes vectorises.
#[inline(always)]
fn first_largest(values: &[f32]) -> usize {
    let (vectors, rest) = values.as_chunks::<LANES>();
    let mut of_lanes = [f32::NEG_INFINITY; LANES];
    for vector in vectors {
        for (largest, &value) in of_lanes.iter_mut().zip(vector) {
            *largest = if value > *largest { value } else { *largest };
        }
    }
    let largest = of_lanes
        .iter()
        .chain(rest)
        .fold(f32::NEG_INFINITY, |a, &b| a.max(b));
    let vectors_before = vectors
        .iter()
        .take_while(|vector| !vector.contains(&largest))
        .count();
    let first = vectors_before * LANES;
    let place = values[first..].iter().position(|&value| value == largest);
    place.map_or(0, |place| first + place)
}

//! The operations that pass over each row once.

use twinfer_model::backend::{Argmax, Embed, Gate, GatedNorm, Gating, Norm, Select, View};

use super::Kernels;
use super::math::{inverse_rms, sigmoid, silu};
use super::simd::{LANES, vectorized};
use super::tasks::{Shared, spread};
use twinfer_kernels_reference::arena::Arena;

#[inline(always)]
pub(super) fn row_of(arena: &Arena, view: View, row: usize) -> &[f32] {
    &arena.get(view.buffer)[view.row(row)]
}

impl Kernels {
    pub(super) fn each_row(
        &self,
        arena: &mut Arena,
        out: View,
        rows: usize,
        work: impl Fn(&Arena, usize, &mut [f32]) + Sync,
    ) {
        arena.writing([out.buffer], |arena, [memory]| {
            let memory = Shared::new(memory);
            // SAFETY: a task has one row.
            spread(rows, out.width, |row| {
                work(arena, row, unsafe { memory.part(out.row(row)) })
            });
        });
    }

    pub(super) fn embed(
        &self,
        arena: &mut Arena,
        &Embed {
            table,
            tokens,
            out,
            rows,
        }: &Embed,
    ) {
        self.each_row(arena, out, rows, |arena, row, out| {
            match arena.index(tokens, row) {
                token if token < table.shape.rows => self.matrices[table.id].row_into(token, out),
                _ => out.fill(0.0),
            }
        });
    }

    pub(super) fn select(
        &self,
        arena: &mut Arena,
        &Select {
            x,
            indices,
            out,
            rows,
        }: &Select,
    ) {
        self.each_row(arena, out, rows, |arena, row, out| {
            out.copy_from_slice(row_of(arena, x, arena.index(indices, row)))
        });
    }

    pub(super) fn norm(
        &self,
        arena: &mut Arena,
        &Norm {
            x,
            residual,
            first,
            weight,
            eps,
            out,
            rows,
        }: &Norm,
    ) {
        arena.writing([residual.buffer, out.buffer], |arena, memory| {
            let [sums, outputs] = memory.map(Shared::<f32>::new);
            spread(rows, x.width, |row| {
                // SAFETY: a task has one row.
                let (sum, out) = unsafe { (sums.part(residual.row(row)), outputs.part(out.row(row))) };
                vectorized!(self.isa, L => {
                    for (sum, &x) in sum.iter_mut().zip(row_of(arena, x, row)) {
                        *sum = if first { x } else { *sum + x };
                    }
                    let factor = inverse_rms::<L>(sum, eps);
                    for ((out, sum), weight) in out.iter_mut().zip(&*sum).zip(arena.get::<f32>(weight)) {
                        *out = sum * factor * weight;
                    }
                })
            });
        });
    }

    pub(super) fn gated_norm(
        &self,
        arena: &mut Arena,
        &GatedNorm {
            x,
            gate,
            weight,
            dim,
            eps,
            out,
            rows,
        }: &GatedNorm,
    ) {
        self.each_row(arena, out, rows, |arena, row, out| {
            let heads = row_of(arena, x, row).chunks(dim).zip(row_of(arena, gate, row).chunks(dim));
            vectorized!(self.isa, L => for (out, (x, gate)) in out.chunks_mut(dim).zip(heads) {
                let factor = inverse_rms::<L>(x, eps);
                for (((out, x), &gate), weight) in out.iter_mut().zip(x).zip(gate).zip(arena.get::<f32>(weight)) {
                    *out = x * factor * weight * silu(gate);
                }
            })
        });
    }

    pub(super) fn gate(
        &self,
        arena: &mut Arena,
        &Gate {
            gating,
            x,
            gate,
            out,
            rows,
        }: &Gate,
    ) {
        self.each_row(arena, out, rows, |arena, row, out| {
            let (pairs, gate) = (
                out.iter_mut().zip(row_of(arena, x, row)),
                row_of(arena, gate, row),
            );
            vectorized!(
                self.isa,
                if gating == Gating::AddScaled {
                    let share = sigmoid(gate[0]);
                    pairs.for_each(|(out, x)| *out += x * share);
                } else {
                    for ((out, x), &gate) in pairs.zip(gate) {
                        *out = x * sigmoid(gate) * if gating == Gating::Silu { gate } else { 1.0 };
                    }
                }
            )
        });
    }

    pub(super) fn argmax(&self, arena: &mut Arena, &Argmax { logits, out, rows }: &Argmax) {
        self.each_row(
            arena,
            View::new(out, logits.dtype, 1),
            rows,
            |arena, row, out| {
                let logits = row_of(arena, logits, row);
                let best = vectorized!(self.isa, {
                    let ((vectors, rest), mut largest) =
                        (logits.as_chunks::<LANES>(), [f32::NEG_INFINITY; LANES]);
                    for vector in vectors {
                        for (largest, &value) in largest.iter_mut().zip(vector) {
                            *largest = if value > *largest { value } else { *largest };
                        }
                    }
                    let largest = largest
                        .iter()
                        .chain(rest)
                        .fold(f32::NEG_INFINITY, |a, &b| a.max(b));
                    let first = LANES
                        * vectors
                            .iter()
                            .take_while(|vector| !vector.contains(&largest))
                            .count();
                    logits[first..]
                        .iter()
                        .position(|&value| value == largest)
                        .map_or(0, |at| first + at)
                });
                out[0] = f32::from_bits(best as u32);
            },
        );
    }
}

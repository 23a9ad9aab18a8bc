//! Rotary embedding, and the write of keys and values to the paged cache. A task has one row.

use twinfer_kernels_reference::arena::Arena;
use twinfer_model::Heads;
use twinfer_model::backend::Rotary;

use super::kernels::CpuKernels;
use super::math::inverse_rms;
use super::simd::{Lanes, vectorized};
use super::tasks::{SharedSlice, row_of, spread};

/// The order of the two norms in [`Rotary::norms`].
const QUERY_NORM: usize = 0;
const KEY_NORM: usize = 1;

impl CpuKernels {
    pub(super) fn rotary(&self, arena: &mut Arena, call: &Rotary) {
        let &Rotary {
            x,
            out,
            cache,
            part,
            ..
        } = call;
        let Heads { query, kv, dim } = cache.heads;
        arena.writing([out.buffer, cache.buffer], |arena, [queries, pages]| {
            let queries = SharedSlice::<f32>::new(queries);
            let pages = SharedSlice::<u8>::new(pages);
            let tables = arena.tables(&part.tables);
            spread(part.rows().len(), x.width, |index| {
                let row = part.first_row + index;
                let input = row_of(arena, x, row);
                let (keys, values) = input[call.keys()..].split_at(kv * dim);
                let sequence = tables.sequence_of(row);
                let mut key = vec![0.0; dim];
                // SAFETY: a task has one row.
                let queries = unsafe { queries.part(out.row(row)) };
                // SAFETY: no other row has this row's slot of the cache.
                let slot = |at: usize| unsafe { pages.part(at..at + dim * cache.dtype.width()) };
                vectorized!(self.isa, L => {
                    for head in 0..query {
                        let out = &mut queries[head * dim..][..dim];
                        rotate::<L>(arena, call, row, QUERY_NORM, &input[head * dim..], out);
                    }
                    for head in 0..kv {
                        let key_at = cache.key_at(sequence.blocks, sequence.position(row), head);
                        let value_at = key_at + cache.value_offset();
                        rotate::<L>(arena, call, row, KEY_NORM, &keys[head * dim..], &mut key);
                        cache.dtype.encode_into(&key, slot(key_at));
                        cache.dtype.encode_into(&values[head * dim..], slot(value_at));
                    }
                })
            });
        });
    }
}

/// Normalises and rotates the head at the start of `input`.
#[inline(always)]
fn rotate<L: Lanes>(
    arena: &Arena,
    call: &Rotary,
    row: usize,
    norm: usize,
    input: &[f32],
    out: &mut [f32],
) {
    out.copy_from_slice(&input[..out.len()]);
    if let Some(norms) = call.norms {
        let factor = inverse_rms::<L>(out, call.eps);
        let weights = &arena.get::<f32>(norms)[norm * out.len()..];
        for (out, weight) in out.iter_mut().zip(weights) {
            *out *= factor * weight;
        }
    }
    let (cos, sin) = row_of(arena, call.angles, row).split_at(call.angles.width / 2);
    let (first, second) = out.split_at_mut(cos.len());
    for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cos).zip(sin) {
        let rotated_a = *a * cos - *b * sin;
        *b = *b * cos + *a * sin;
        *a = rotated_a;
    }
}

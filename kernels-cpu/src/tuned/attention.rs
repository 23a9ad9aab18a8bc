//! Attention over the paged cache. A task has one KV head and the queries of a few rows, which lie along the vector
//! lanes: the running softmax then needs no sums across lanes, and keys and values are used as they are stored.

use std::ops::Range;

use twinfer_model::Heads;
use twinfer_model::backend::{Attend, Rotary, SequenceEntry};

use super::Kernels;
use super::math::{Strided, add_product, exp, inverse_rms};
use super::pointwise::row_of;
use super::simd::{LANES, Lanes, vectorized};
use super::tasks::{Shared, spread};
use twinfer_kernels_reference::arena::Arena;

/// Queries in a task, roughly, and keys between updates of the softmax.
const QUERIES: usize = 128;
const KEYS: usize = 32;

impl Kernels {
    pub(super) fn rotary(
        &self,
        arena: &mut Arena,
        call @ &Rotary {
            x,
            out,
            cache,
            part,
            ..
        }: &Rotary,
    ) {
        let Heads { query, kv, dim } = cache.heads;
        arena.writing([out.buffer, cache.buffer], |arena, [queries, pages]| {
            let (queries, pages, tables) = (Shared::<f32>::new(queries), Shared::<u8>::new(pages), arena.tables(&part.tables));
            spread(part.rows().len(), x.width, |index| {
                let (row, mut key) = (part.first_row + index, vec![0.0; dim]);
                let (input, sequence) = (row_of(arena, x, row), tables.sequence_of(row));
                // SAFETY: a task has one row.
                let queries = unsafe { queries.part(out.row(row)) };
                // SAFETY: it also has that row's place in the cache.
                let stored = |at: usize| unsafe { pages.part(at..at + dim * cache.dtype.width()) };
                vectorized!(self.isa, L => {
                    for head in 0..query {
                        rotate::<L>(arena, call, row, 0, &input[head * dim..], &mut queries[head * dim..][..dim]);
                    }
                    for head in 0..kv {
                        let at = cache.key_at(sequence.blocks, sequence.position(row), head);
                        rotate::<L>(arena, call, row, 1, &input[call.keys() + head * dim..], &mut key);
                        cache.dtype.encode_into(&key, stored(at));
                        cache.dtype.encode_into(&input[call.keys() + (kv + head) * dim..], stored(at + cache.value_offset()));
                    }
                })
            });
        });
    }

    pub(super) fn attend(
        &self,
        arena: &mut Arena,
        call @ &Attend {
            cache, out, part, ..
        }: &Attend,
    ) {
        let Heads { query, kv, dim } = cache.heads;
        let (group, height) = (
            query / kv,
            QUERIES.div_ceil(query / kv).next_multiple_of(LANES),
        );
        arena.writing([out.buffer], |arena, [memory]| {
            let (memory, tables) = (Shared::<f32>::new(memory), arena.tables(&part.tables));
            let firsts: Vec<usize> =
                part.sequences().flat_map(|index| tables.sequence(index).rows.step_by(height)).collect();
            let work = (part.batch.pairs as usize * query * dim).div_ceil(firsts.len() * kv);
            // Later rows see more keys. With the head as the outer index, each half of the tasks has its share of them.
            spread(firsts.len() * kv, work, |task| {
                let (head, first) = (task / firsts.len(), firsts[task % firsts.len()]);
                let sequence = tables.sequence_of(first);
                let rows = first..sequence.rows.end.min(first + height);
                let mixed = vectorized!(self.isa, L => mix::<L>(arena, call, &sequence, rows.clone(), head));
                let width = mixed.len() / dim;
                for (index, row) in rows.enumerate() {
                    // SAFETY: no other task has both this row and this head.
                    let out = unsafe { memory.part(out.columns(head * group * dim, group * dim).row(row)) };
                    for (lane, out) in (index * group..).zip(out.chunks_mut(dim)) {
                        out.iter_mut().zip(mixed[lane..].iter().step_by(width)).for_each(|(out, &value)| *out = value);
                    }
                }
            });
        });
    }
}

/// The head at the start of `input`, under the query's norm (0) or the key's (1).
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
        let (factor, weight) = (
            inverse_rms::<L>(out, call.eps),
            &arena.get::<f32>(norms)[norm * out.len()..],
        );
        out.iter_mut()
            .zip(weight)
            .for_each(|(out, weight)| *out *= factor * weight);
    }
    let (cos, sin) = row_of(arena, call.angles, row).split_at(call.angles.width / 2);
    let (first, second) = out.split_at_mut(cos.len());
    for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cos).zip(sin) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}

/// The outputs of the queries of `rows` that share KV head `head`, as `[dim][query]`.
#[inline(always)]
fn mix<L: Lanes>(
    arena: &Arena,
    call: &Attend,
    sequence: &SequenceEntry,
    rows: Range<usize>,
    head: usize,
) -> Vec<f32> {
    let (cache, pages) = (call.cache, arena.get::<u8>(call.cache.buffer));
    let (group, dim) = (cache.heads.query / cache.heads.kv, cache.heads.dim);
    let (width, start) = (
        (rows.len() * group).next_multiple_of(LANES),
        sequence.position(rows.start),
    );
    let (mut queries, scale) = (vec![0.0; dim * width], 1.0 / (dim as f32).sqrt());
    for (index, row) in rows.clone().enumerate() {
        let heads = row_of(
            arena,
            call.queries.columns(head * group * dim, group * dim),
            row,
        )
        .chunks(dim);
        for (lane, query) in (index * group..).zip(heads) {
            queries[lane..]
                .iter_mut()
                .step_by(width)
                .zip(query)
                .for_each(|(out, value)| *out = value * scale);
        }
    }

    let (mut mixed, mut scores, mut cached) = (
        vec![0.0; dim * width],
        vec![0.0; KEYS * width],
        vec![0.0; KEYS * dim],
    );
    let (mut largest, mut total, mut rescale) =
        (vec![f32::MIN; width], vec![0.0; width], vec![0.0; width]);
    let mut first = 0;
    while first < start + rows.len() {
        let count = KEYS
            .min(start + rows.len() - first)
            .min(cache.block_size - first % cache.block_size);
        let (at, scores, cached) = (
            cache.key_at(sequence.blocks, first, head),
            &mut scores[..count * width],
            &mut cached[..count * dim],
        );
        cache.dtype.decode_into(&pages[at..], cached);
        scores.fill(0.0);
        add_product::<L>(scores, Strided::rows(cached, dim), &queries, width);
        rescale.copy_from_slice(&largest);
        for (position, scores) in (first..).zip(scores.chunks_exact_mut(width)) {
            scores[..position.saturating_sub(start) * group].fill(f32::NEG_INFINITY);
            for (largest, &score) in largest.iter_mut().zip(&*scores) {
                *largest = if score > *largest { score } else { *largest };
            }
        }
        for ((rescale, largest), total) in rescale.iter_mut().zip(&largest).zip(&mut total) {
            *rescale = exp(*rescale - largest);
            *total *= *rescale;
        }
        for scores in scores.chunks_exact_mut(width) {
            for ((score, largest), total) in scores
                .as_chunks_mut::<LANES>()
                .0
                .iter_mut()
                .zip(largest.as_chunks::<LANES>().0)
                .zip(total.as_chunks_mut::<LANES>().0)
            {
                for lane in 0..LANES {
                    score[lane] = exp(score[lane] - largest[lane]);
                    total[lane] += score[lane];
                }
            }
        }
        scale_lanes::<L>(&mut mixed, &rescale);
        cache
            .dtype
            .decode_into(&pages[at + cache.value_offset()..], cached);
        add_product::<L>(&mut mixed, Strided::transposed(cached, dim), scores, width);
        first += count;
    }
    total.iter_mut().for_each(|total| *total = 1.0 / *total);
    scale_lanes::<L>(&mut mixed, &total);
    mixed
}

#[inline(always)]
fn scale_lanes<L: Lanes>(rows: &mut [f32], factors: &[f32]) {
    for row in rows.chunks_exact_mut(factors.len()) {
        for (values, factors) in row.as_chunks_mut().0.iter_mut().zip(factors.as_chunks().0) {
            *values = L::splat(0.0)
                .add_product(L::load(values), L::load(factors))
                .to_array();
        }
    }
}

//! Attention over the paged cache. A task has one KV head and the queries of a few rows, which lie along the vector
//! lanes: the running softmax then needs no sums across lanes, and keys and values are used as they are stored.
//! Decodes have [a kernel of their own](super::decode_attention).

use std::ops::Range;

use twinfer_kernels_reference::arena::Arena;
use twinfer_model::backend::{Attend, SequenceEntry};
use twinfer_model::{Chunk, Heads, Ragged};

use super::decode_attention::is_decode;
use super::kernels::CpuKernels;
use super::key_runs::{MAX_RUN_KEYS, key_runs};
use super::math::{Strided, add_product, exp, read_column, write_column};
use super::simd::{LANES, Lanes, vectorized};
use super::tasks::{SharedSlice, row_of, spread};

/// Queries in a task, roughly.
const TASK_QUERIES: usize = 128;

impl CpuKernels {
    pub(super) fn attend(&self, arena: &mut Arena, call: &Attend) {
        arena.writing([call.out.buffer], |arena, [memory]| {
            let memory = SharedSlice::<f32>::new(memory);
            let tables = arena.tables(&call.part.tables);
            let sequences = call.part.sequences().map(|index| tables.sequence(index));
            let (decodes, others): (Vec<_>, Vec<_>) =
                sequences.partition(|sequence| is_decode(call, sequence));
            self.attend_decodes(arena, call, &decodes, &memory);
            self.attend_by_lane(arena, call, &others, &memory);
        });
    }

    fn attend_by_lane(
        &self,
        arena: &Arena,
        call: &Attend,
        sequences: &[SequenceEntry],
        memory: &SharedSlice<f32>,
    ) {
        let Heads { query, kv, dim } = call.cache.heads;
        let group = query / kv;
        let task_rows = TASK_QUERIES.div_ceil(group).next_multiple_of(LANES);
        let mut bands = Vec::new();
        for sequence in sequences {
            for first in sequence.rows.clone().step_by(task_rows) {
                bands.push((sequence, first..sequence.rows.end.min(first + task_rows)));
            }
        }
        let tasks = bands.len() * kv;
        let chunks = sequences.iter().map(|sequence| Chunk {
            start: sequence.start as u32,
            tokens: sequence.rows.len() as u32,
        });
        let pairs = Ragged::of(chunks).pairs as usize;
        let work = pairs.saturating_mul(query * dim);
        // Later rows see more keys. With the head as the outer index, each half of the tasks has its share of them.
        spread(tasks, work.div_ceil(tasks.max(1)), |task| {
            let head = task / bands.len();
            let (sequence, rows) = &bands[task % bands.len()];
            let by_lane = vectorized!(self.isa, L => {
                attend_rows::<L>(arena, call, sequence, rows.clone(), head)
            });
            let width = by_lane.len() / dim;
            let out = call.out.columns(head * group * dim, group * dim);
            for (index, row) in rows.clone().enumerate() {
                // SAFETY: no other task has both this row and this head.
                let out = unsafe { memory.part(out.row(row)) };
                for (lane, out) in (index * group..).zip(out.chunks_mut(dim)) {
                    read_column(&by_lane[lane..], width, out);
                }
            }
        });
    }
}

/// The outputs of the queries of `rows` that share KV head `head`, as `[dim][query]`.
#[inline(always)]
fn attend_rows<L: Lanes>(
    arena: &Arena,
    call: &Attend,
    sequence: &SequenceEntry,
    rows: Range<usize>,
    head: usize,
) -> Vec<f32> {
    let cache = call.cache;
    let pages = arena.get::<u8>(cache.buffer);
    let group = cache.heads.query / cache.heads.kv;
    let dim = cache.heads.dim;
    let width = (rows.len() * group).next_multiple_of(LANES);
    let first_position = sequence.position(rows.start);
    let context = first_position + rows.len();
    let queries = queries_by_lane(arena, call, rows, head, width);

    let mut outputs = vec![0.0; dim * width];
    let mut scores = vec![0.0; MAX_RUN_KEYS * width];
    let mut cached = vec![0.0; MAX_RUN_KEYS * dim];
    let mut softmax = RunningSoftmax::new(width);
    for run in key_runs(&cache, 0..context) {
        let at = cache.key_at(sequence.blocks, run.start, head);
        let scores = &mut scores[..run.len() * width];
        let cached = &mut cached[..run.len() * dim];

        cache.dtype.decode_into(&pages[at..], cached);
        scores.fill(0.0);
        add_product::<L>(scores, Strided::rows(cached, dim), &queries, width);
        for (position, scores) in run.zip(scores.chunks_exact_mut(width)) {
            let earlier_rows = position.saturating_sub(first_position);
            scores[..earlier_rows * group].fill(f32::NEG_INFINITY);
        }
        softmax.weigh(scores);
        scale_lanes::<L>(&mut outputs, &softmax.rescale);
        cache
            .dtype
            .decode_into(&pages[at + cache.value_offset()..], cached);
        add_product::<L>(
            &mut outputs,
            Strided::transposed(cached, dim),
            scores,
            width,
        );
    }
    scale_lanes::<L>(&mut outputs, &softmax.into_inverse_totals());
    outputs
}

/// The queries of `rows` that share KV head `head`, scaled, as `[dim][query]` with `width` lanes.
#[inline(always)]
fn queries_by_lane(
    arena: &Arena,
    call: &Attend,
    rows: Range<usize>,
    head: usize,
    width: usize,
) -> Vec<f32> {
    let Heads { query, kv, dim } = call.cache.heads;
    let group = query / kv;
    let scale = 1.0 / (dim as f32).sqrt();
    let of_head = call.queries.columns(head * group * dim, group * dim);
    let mut by_lane = vec![0.0; dim * width];
    for (index, row) in rows.enumerate() {
        for (lane, query) in (index * group..).zip(row_of(arena, of_head, row).chunks(dim)) {
            let scaled = query.iter().map(|value| value * scale);
            write_column(&mut by_lane[lane..], width, scaled);
        }
    }
    by_lane
}

/// An online softmax, as in FlashAttention, with one query in each lane.
pub(super) struct RunningSoftmax {
    /// The largest score so far.
    largest: Vec<f32>,
    /// The sum of the weights so far, which are relative to `largest`.
    total: Vec<f32>,
    /// What the last update multiplied the earlier weights by.
    pub(super) rescale: Vec<f32>,
}

impl RunningSoftmax {
    #[inline(always)]
    pub(super) fn new(width: usize) -> Self {
        Self {
            largest: vec![f32::MIN; width],
            total: vec![0.0; width],
            rescale: vec![0.0; width],
        }
    }

    /// Turns the scores of some more keys, as `[key][query]`, into weights.
    #[inline(always)]
    pub(super) fn weigh(&mut self, scores: &mut [f32]) {
        let largest = &mut self.largest[..];
        let total = &mut self.total[..];
        let rescale = &mut self.rescale[..];
        let width = largest.len();
        rescale.copy_from_slice(largest);
        for scores in scores.chunks_exact(width) {
            for (largest, &score) in largest.iter_mut().zip(scores) {
                *largest = if score > *largest { score } else { *largest };
            }
        }
        for ((rescale, largest), total) in rescale.iter_mut().zip(&*largest).zip(&mut *total) {
            *rescale = exp(*rescale - largest);
            *total *= *rescale;
        }
        let (largest, _) = largest.as_chunks::<LANES>();
        let (total, _) = total.as_chunks_mut::<LANES>();
        for scores in scores.chunks_exact_mut(width) {
            let (scores, _) = scores.as_chunks_mut::<LANES>();
            for ((score, largest), total) in scores.iter_mut().zip(largest).zip(&mut *total) {
                for lane in 0..LANES {
                    score[lane] = exp(score[lane] - largest[lane]);
                    total[lane] += score[lane];
                }
            }
        }
    }

    #[inline(always)]
    pub(super) fn into_inverse_totals(mut self) -> Vec<f32> {
        for total in &mut self.total {
            *total = 1.0 / *total;
        }
        self.total
    }
}

#[inline(always)]
pub(super) fn scale_lanes<L: Lanes>(rows: &mut [f32], factors: &[f32]) {
    for row in rows.chunks_exact_mut(factors.len()) {
        for (values, factors) in row.as_chunks_mut().0.iter_mut().zip(factors.as_chunks().0) {
            *values = L::splat(0.0)
                .add_product(L::load(values), L::load(factors))
                .to_array();
        }
    }
}

//! Attention for sequences with one new token, whose queries are too few to fill the vector lanes. Here a head's
//! numbers lie along the lanes. As in FlashDecoding, a task has a span of one KV head's keys, so that all threads share
//! a long context, and the spans' results are then merged.

use std::ops::Range;

use twinfer_kernels_reference::arena::Arena;
use twinfer_model::Heads;
use twinfer_model::backend::{Attend, SequenceEntry};

use super::kernels::CpuKernels;
use super::key_runs::{MAX_RUN_KEYS, key_runs};
use super::math::{Strided, add_product, exp, scale};
use super::simd::{LANES, LINE_BYTES, Lanes, prefetch, vectorized};
use super::tasks::{SharedSlice, row_of, spread, spread_and_collect};

/// Keys in a task. It does not follow the number of threads, so that results do not either.
const SPAN_KEYS: usize = 256;
/// Keys whose products with a query are summed side by side. It divides [`MAX_RUN_KEYS`].
const KEYS_AT_ONCE: usize = 4;

/// What a span of keys gives the queries of one KV head.
struct SpanSums {
    /// Each query's largest score.
    largest: Vec<f32>,
    /// The sum of each query's weights, which are relative to `largest`.
    totals: Vec<f32>,
    /// The weighted sums of the values, as `[query][dim]`.
    outputs: Vec<f32>,
}

/// One KV head of a sequence that decodes.
struct DecodedHead<'a> {
    sequence: &'a SequenceEntry<'a>,
    head: usize,
    /// Its places in the list of all spans.
    spans: Range<usize>,
}

/// Whether [`CpuKernels::attend_decodes`] takes the sequence.
pub(super) fn is_decode(call: &Attend, sequence: &SequenceEntry) -> bool {
    sequence.rows.len() == 1 && call.cache.heads.dim.is_multiple_of(LANES)
}

impl CpuKernels {
    pub(super) fn attend_decodes(
        &self,
        arena: &Arena,
        call: &Attend,
        sequences: &[SequenceEntry],
        memory: &SharedSlice<f32>,
    ) {
        let Heads { query, kv, dim } = call.cache.heads;
        let head_width = query / kv * dim;
        let (heads, spans) = cut_into_spans(sequences, kv);
        let key_count: usize = spans.iter().map(|(_, keys)| keys.len()).sum();
        let span_work = (key_count * head_width).div_ceil(spans.len().max(1));
        let sums = spread_and_collect(spans.len(), span_work, |index| {
            let (head, keys) = &spans[index];
            vectorized!(self.isa, L => sum_span::<L>(arena, call, &heads[*head], keys.clone()))
        });
        let merge_work = (spans.len() * head_width).div_ceil(heads.len().max(1));
        spread(heads.len(), merge_work, |index| {
            let head = &heads[index];
            let out = call.out.columns(head.head * head_width, head_width);
            // SAFETY: no other task has both this row and this head.
            let out = unsafe { memory.part(out.row(head.sequence.rows.start)) };
            vectorized!(self.isa, merge(&sums[head.spans.clone()], dim, out));
        });
    }
}

/// Every KV head of `sequences`, and every span as the index of its head and the positions of its keys.
fn cut_into_spans<'a>(
    sequences: &'a [SequenceEntry<'a>],
    kv_heads: usize,
) -> (Vec<DecodedHead<'a>>, Vec<(usize, Range<usize>)>) {
    let mut heads = Vec::new();
    let mut spans = Vec::new();
    for sequence in sequences {
        let context = sequence.start + 1;
        for head in 0..kv_heads {
            let first_span = spans.len();
            for first_key in (0..context).step_by(SPAN_KEYS) {
                spans.push((heads.len(), first_key..context.min(first_key + SPAN_KEYS)));
            }
            heads.push(DecodedHead {
                sequence,
                head,
                spans: first_span..spans.len(),
            });
        }
    }
    (heads, spans)
}

#[inline(always)]
fn sum_span<L: Lanes>(
    arena: &Arena,
    call: &Attend,
    &DecodedHead { sequence, head, .. }: &DecodedHead,
    keys: Range<usize>,
) -> SpanSums {
    let cache = call.cache;
    let pages = arena.get::<u8>(cache.buffer);
    let Heads { query, kv, dim } = cache.heads;
    let group = query / kv;
    let queries = call.queries.columns(head * group * dim, group * dim);
    let mut queries = row_of(arena, queries, sequence.rows.start).to_vec();
    scale(&mut queries, 1.0 / (dim as f32).sqrt());
    let last_position = sequence.start;
    let vector_bytes = dim * cache.dtype.width();
    let mut cached = vec![0.0; MAX_RUN_KEYS * dim];

    // The scores, and then the weights, as `[query][key]`.
    let mut weights = vec![0.0; group * keys.len()];
    for run in key_runs(&cache, keys.clone()) {
        let first_at = cache.key_at(sequence.blocks, run.start, head);
        let next_keys_at = cache.key_at(sequence.blocks, run.end.min(last_position), head);
        let values_at = first_at + cache.value_offset();
        let widened = &mut cached[..run.len() * dim];
        cache.dtype.decode_into(&pages[first_at..], widened);
        for first in (0..run.len()).step_by(KEYS_AT_ONCE) {
            let count = KEYS_AT_ONCE.min(run.len() - first);
            let offset = first * vector_bytes;
            // Pages lie anywhere, so the processor cannot guess what is read next.
            for ahead in [next_keys_at, values_at] {
                prefetch_bytes(pages, ahead + offset, count * vector_bytes);
            }
            let column = run.start - keys.start + first;
            for (row, query) in queries.chunks_exact(dim).enumerate() {
                // Past the run's end `cached` holds earlier keys, whose scores are dropped.
                let scores = dots::<L>(query, &cached[first * dim..]);
                let places = &mut weights[row * keys.len() + column..][..count];
                for (place, score) in places.iter_mut().zip(scores) {
                    *place = score;
                }
            }
        }
    }

    let mut largest = Vec::with_capacity(group);
    let mut totals = Vec::with_capacity(group);
    for scores in weights.chunks_exact_mut(keys.len()) {
        let top = scores.iter().copied().fold(f32::MIN, f32::max);
        for score in &mut *scores {
            *score = exp(*score - top);
        }
        largest.push(top);
        totals.push(scores.iter().sum());
    }

    let mut outputs = vec![0.0; group * dim];
    for run in key_runs(&cache, keys.clone()) {
        let first_at = cache.key_at(sequence.blocks, run.start, head) + cache.value_offset();
        let widened = &mut cached[..run.len() * dim];
        cache.dtype.decode_into(&pages[first_at..], widened);
        let weights = Strided::rows(&weights[run.start - keys.start..], keys.len());
        add_product::<L>(&mut outputs, weights, widened, dim);
    }
    SpanSums {
        largest,
        totals,
        outputs,
    }
}

/// The products of `query` with the first rows of `keys`.
#[inline(always)]
fn dots<L: Lanes>(query: &[f32], keys: &[f32]) -> [f32; KEYS_AT_ONCE] {
    let (query, _) = query.as_chunks();
    let (keys, _) = keys.as_chunks();
    let keys: [_; KEYS_AT_ONCE] =
        std::array::from_fn(|key| &keys[key * query.len()..][..query.len()]);
    let mut sums = [L::splat(0.0); KEYS_AT_ONCE];
    for (index, numbers) in query.iter().enumerate() {
        for (sum, key) in sums.iter_mut().zip(keys) {
            *sum = sum.add_product(L::load(numbers), L::load(&key[index]));
        }
    }
    let mut products = [0.0; KEYS_AT_ONCE];
    for (product, sum) in products.iter_mut().zip(sums) {
        *product = sum.sum();
    }
    products
}

#[inline(always)]
fn prefetch_bytes(pages: &[u8], first: usize, count: usize) {
    for at in (first..first + count).step_by(LINE_BYTES) {
        prefetch(pages.as_ptr().wrapping_add(at));
    }
}

/// Writes the outputs of one KV head's queries, as `[query][dim]`.
#[inline(always)]
fn merge(spans: &[SpanSums], dim: usize, out: &mut [f32]) {
    for (query, out) in out.chunks_exact_mut(dim).enumerate() {
        let largest_of_spans = spans.iter().map(|span| span.largest[query]);
        let largest = largest_of_spans.fold(f32::MIN, f32::max);
        let mut total = 0.0;
        out.fill(0.0);
        for span in spans {
            let rescale = exp(span.largest[query] - largest);
            total += rescale * span.totals[query];
            for (out, sum) in out.iter_mut().zip(&span.outputs[query * dim..]) {
                *out += rescale * sum;
            }
        }
        scale(out, 1.0 / total);
    }
}

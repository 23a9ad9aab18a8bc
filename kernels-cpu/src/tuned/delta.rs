//! The gated delta rule. A task has one sequence and one value head. Decodes go token by token, and prefills by chunks.

use std::ops::Range;

use twinfer_kernels_reference::arena::Arena;
use twinfer_model::Gdn;
use twinfer_model::backend::{Delta, GDN_CHUNK, Phase};

use super::kernels::CpuKernels;
use super::math::{Strided, add_product, dot, exp, scale, sigmoid, write_column};
use super::simd::{LANES, Lanes, vectorized};
use super::tasks::{SharedSlice, row_of, spread};

/// Keeps a query or a key of zeros finite when it is scaled to unit length.
const UNIT_LENGTH_EPS: f32 = 1e-6;

/// The least logarithm of one token's decay. Below this nothing is left of the state, and a larger sum would only cost
/// the neighbouring tokens their digits.
const MIN_LOG_DECAY: f32 = -20.0;

/// One value head of one sequence.
struct DeltaTask<'a> {
    call: &'a Delta,
    arena: &'a Arena,
    outputs: &'a SharedSlice<'a, f32>,
    pages: &'a SharedSlice<'a, u8>,
    sequence: usize,
    head: usize,
}

impl CpuKernels {
    pub(super) fn delta(&self, arena: &mut Arena, call: &Delta) {
        let &Delta {
            states, out, part, ..
        } = call;
        let Gdn {
            value_heads,
            key_dim,
            value_dim,
            ..
        } = states.gdn;
        let work = (key_dim * value_dim).saturating_mul(part.batch.longest_chunk as usize);
        arena.writing([out.buffer, states.buffer], |arena, [outputs, pages]| {
            let outputs = &SharedSlice::new(outputs);
            let pages = &SharedSlice::new(pages);
            spread(part.sequences().len() * value_heads, work, |task| {
                let task = DeltaTask {
                    call,
                    arena,
                    outputs,
                    pages,
                    sequence: part.first_sequence + task / value_heads,
                    head: task % value_heads,
                };
                vectorized!(self.isa, L => task.run::<L>())
            });
        });
    }
}

impl DeltaTask<'_> {
    /// Where a page keeps the head's state.
    #[inline(always)]
    fn stored(&self, page: usize) -> Range<usize> {
        let states = &self.call.states;
        let head_bytes = states.gdn.key_dim * states.gdn.value_dim * states.dtype.width();
        let at = page * states.page_bytes + self.head * head_bytes;
        at..at + head_bytes
    }

    #[inline(always)]
    fn run<L: Lanes>(&self) {
        let &Delta { phase, states, .. } = self.call;
        let Gdn {
            key_dim, value_dim, ..
        } = states.gdn;
        let tables = self.arena.tables(&self.call.part.tables);
        let sequence = tables.sequence(self.sequence);
        let out = self.call.out.columns(self.head * value_dim, value_dim);
        let mut state = vec![0.0; value_dim * key_dim];
        if let Some(page) = sequence.read(states.group) {
            // SAFETY: no other sequence saves to this page, and no other task of this one has this head.
            let stored = unsafe { self.pages.view(self.stored(page)) };
            states.dtype.decode_into(stored, &mut state);
        }
        let step = match phase {
            Phase::Decode => 1,
            Phase::Prefill => GDN_CHUNK,
        };
        for first in sequence.rows.clone().step_by(step) {
            let rows = first..sequence.rows.end.min(first + step);
            let inputs = HeadInputs::gather::<L>(self.arena, self.call, self.head, rows.clone());
            let results = match phase {
                Phase::Decode => inputs.apply_token::<L>(&mut state),
                Phase::Prefill => inputs.apply_chunk::<L>(&mut state),
            };
            for (row, result) in rows.clone().zip(results.chunks(value_dim)) {
                // SAFETY: no other task has both this row and this head.
                unsafe { self.outputs.part(out.row(row)) }.copy_from_slice(result);
            }
            if let Some(page) = tables.save(rows.end - 1, states.group) {
                // SAFETY: no other sequence uses this page, and no other task of this one has this head.
                let stored = unsafe { self.pages.part(self.stored(page)) };
                states.dtype.encode_into(&state, stored);
            }
        }
    }
}

/// One head's inputs for some consecutive tokens.
struct HeadInputs {
    key_dim: usize,
    value_dim: usize,
    /// Of length `1 / sqrt(key_dim)`.
    queries: Vec<f32>,
    /// Of unit length.
    keys: Vec<f32>,
    values: Vec<f32>,
    beta: Vec<f32>,
    /// The logarithm of the decay from before the first token to after each.
    log_decay: Vec<f32>,
}

/// Matrix products need rows that are whole vectors.
#[inline(always)]
fn padded(width: usize) -> usize {
    width.next_multiple_of(LANES)
}

/// The transpose of rows of `width`, with [`padded`] rows.
#[inline(always)]
fn transposed(rows: &[f32], width: usize) -> Vec<f32> {
    let height = padded(rows.len() / width);
    let mut columns = vec![0.0; width * height];
    for (index, row) in rows.chunks(width).enumerate() {
        write_column(&mut columns[index..], height, row.iter().copied());
    }
    columns
}

/// `a bᵀ`, with [`padded`] rows. The rows of both are `width` long.
#[inline(always)]
fn times_transposed<L: Lanes>(a: &[f32], b: &[f32], width: usize) -> Vec<f32> {
    let stride = padded(b.len() / width);
    let mut product = vec![0.0; a.len() / width * stride];
    add_product::<L>(
        &mut product,
        Strided::rows(a, width),
        &transposed(b, width),
        stride,
    );
    product
}

/// Appends `raw`, scaled to a length of `1 / sqrt(divisor)`.
#[inline(always)]
fn extend_normalized<L: Lanes>(out: &mut Vec<f32>, raw: &[f32], divisor: f32) {
    let factor = 1.0 / ((dot::<L>(raw, raw) + UNIT_LENGTH_EPS) * divisor).sqrt();
    out.extend(raw.iter().map(|value| value * factor));
}

impl HeadInputs {
    #[inline(always)]
    fn gather<L: Lanes>(arena: &Arena, call: &Delta, head: usize, rows: Range<usize>) -> Self {
        let Gdn {
            key_heads,
            value_heads,
            key_dim,
            value_dim,
            ..
        } = call.states.gdn;
        let key_head = head / (value_heads / key_heads);
        let constants = arena.get::<f32>(call.decay);
        let mut inputs = Self {
            key_dim,
            value_dim,
            queries: Vec::with_capacity(rows.len() * key_dim),
            keys: Vec::with_capacity(rows.len() * key_dim),
            values: Vec::with_capacity(rows.len() * value_dim),
            beta: Vec::with_capacity(rows.len()),
            log_decay: Vec::with_capacity(rows.len()),
        };
        let mut log_decay = 0.0;
        for row in rows {
            let x = row_of(arena, call.x, row);
            let query = &x[key_head * key_dim..][..key_dim];
            let key = &x[(key_heads + key_head) * key_dim..][..key_dim];
            let value = &x[2 * key_heads * key_dim + head * value_dim..][..value_dim];
            extend_normalized::<L>(&mut inputs.queries, query, key_dim as f32);
            extend_normalized::<L>(&mut inputs.keys, key, 1.0);
            inputs.values.extend(value);

            let gates = row_of(arena, call.gates, row);
            inputs.beta.push(sigmoid(gates[head]));
            let step = gates[value_heads + head] + constants[value_heads + head];
            let softplus = step.max(0.0) + exp(-step.abs()).ln_1p();
            log_decay += (constants[head] * softplus).max(MIN_LOG_DECAY);
            inputs.log_decay.push(log_decay);
        }
        inputs
    }

    /// Returns the output of one token. Each row of the state is read and written once.
    #[inline(always)]
    fn apply_token<L: Lanes>(mut self, state: &mut [f32]) -> Vec<f32> {
        let alpha = exp(self.log_decay[0]);
        let overlap = dot::<L>(&self.keys, &self.queries);
        for (row, value) in state.chunks_exact_mut(self.key_dim).zip(&mut self.values) {
            let correction = self.beta[0] * (*value - alpha * dot::<L>(row, &self.keys));
            *value = alpha * dot::<L>(row, &self.queries) + correction * overlap;
            for (state, key) in row.iter_mut().zip(&self.keys) {
                *state = alpha * *state + correction * key;
            }
        }
        self.values
    }

    /// Returns the outputs of a chunk, from matrix products. Only the corrections depend on each other, through a
    /// triangular system.
    #[inline(always)]
    fn apply_chunk<L: Lanes>(mut self, state: &mut [f32]) -> Vec<f32> {
        let count = self.beta.len();
        let token_stride = padded(count);
        let value_stride = padded(self.value_dim);
        let keys_and_queries = [&self.keys[..], &self.queries].concat();
        let mut overlaps = times_transposed::<L>(&keys_and_queries, &self.keys, self.key_dim);
        let mut recalled = times_transposed::<L>(&keys_and_queries, state, self.key_dim);
        let (key_key, query_key) = overlaps.split_at_mut(count * token_stride);
        // What the state recalls for each key becomes its correction, and for each query its output.
        let (corrections, outputs) = recalled.split_at_mut(count * value_stride);

        for token in 0..count {
            let key_key = &mut key_key[token * token_stride..][..count];
            let query_key = &mut query_key[token * token_stride..][..count];
            let kept = exp(self.log_decay[token]);
            self.decay_overlaps(token, key_key, query_key);
            self.solve_correction::<L>(token, kept, key_key, corrections);
            scale(&mut outputs[token * value_stride..][..value_stride], kept);
        }
        add_product::<L>(
            outputs,
            Strided::rows(query_key, token_stride),
            corrections,
            value_stride,
        );
        self.update_state::<L>(state, corrections);

        for (out, row) in self
            .values
            .chunks_mut(self.value_dim)
            .zip(outputs.chunks(value_stride))
        {
            out.copy_from_slice(&row[..self.value_dim]);
        }
        self.values
    }

    /// Scales one token's overlaps with each key by the decay between the two, and hides later keys from its query.
    #[inline(always)]
    fn decay_overlaps(&self, token: usize, key_key: &mut [f32], query_key: &mut [f32]) {
        let log_decay = self.log_decay[token];
        let beta = self.beta[token];
        let overlaps = key_key.iter_mut().zip(query_key.iter_mut());
        for ((key_key, query_key), earlier) in overlaps.zip(&self.log_decay) {
            let between = exp((log_decay - earlier).min(0.0));
            *key_key *= -beta * between;
            *query_key *= between;
        }
        query_key[token + 1..].fill(0.0);
    }

    /// One row of the triangular system: the token's correction, from those before it. `kept` is the share of the
    /// chunk's first state that is left after the token.
    #[inline(always)]
    fn solve_correction<L: Lanes>(
        &self,
        token: usize,
        kept: f32,
        key_key: &[f32],
        corrections: &mut [f32],
    ) {
        let stride = padded(self.value_dim);
        let beta = self.beta[token];
        let values = &self.values[token * self.value_dim..][..self.value_dim];
        let (earlier, correction) =
            corrections[..(token + 1) * stride].split_at_mut(token * stride);
        for (correction, value) in correction.iter_mut().zip(values) {
            *correction = beta * (value - kept * *correction);
        }
        add_product::<L>(
            correction,
            Strided::rows(key_key, key_key.len()),
            earlier,
            stride,
        );
    }

    /// Decays the state over the whole chunk, and adds each correction along its decayed key.
    #[inline(always)]
    fn update_state<L: Lanes>(&self, state: &mut [f32], corrections: &[f32]) {
        let Self {
            key_dim, value_dim, ..
        } = *self;
        let count = self.beta.len();
        let key_stride = padded(key_dim);
        let last = self.log_decay[count - 1];
        let mut decayed_keys = vec![0.0; count * key_stride];
        let keys = decayed_keys
            .chunks_mut(key_stride)
            .zip(self.keys.chunks(key_dim));
        for ((out, key), log_decay) in keys.zip(&self.log_decay) {
            out[..key_dim].copy_from_slice(key);
            scale(out, exp(last - log_decay));
        }
        let mut change = vec![0.0; value_dim * key_stride];
        let corrections = Strided::transposed(corrections, padded(value_dim));
        add_product::<L>(&mut change, corrections, &decayed_keys, key_stride);
        let kept = exp(last);
        for (row, change) in state.chunks_mut(key_dim).zip(change.chunks(key_stride)) {
            for (state, change) in row.iter_mut().zip(change) {
                *state = kept * *state + change;
            }
        }
    }
}

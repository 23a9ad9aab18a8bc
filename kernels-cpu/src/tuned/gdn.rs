//! Gated DeltaNet. A task has one sequence and one head, or some channels of the convolution, and so one part of the
//! pages that the sequence reads and writes. No sequence writes to a page that another reads.

use std::ops::Range;

use twinfer_model::Gdn;
use twinfer_model::backend::{Conv, Delta, GDN_CHUNK, States};

use super::Kernels;
use super::math::{Strided, add_product, dot, exp, scale, sigmoid, silu};
use super::pointwise::row_of;
use super::simd::{LANES, Lanes, vectorized};
use super::tasks::{Shared, spread};
use twinfer_kernels_reference::arena::Arena;

/// Channels in a task of the convolution.
const CHANNELS: usize = 512;

impl Kernels {
    pub(super) fn conv(
        &self,
        arena: &mut Arena,
        &Conv {
            x,
            weight,
            states,
            out,
            part,
        }: &Conv,
    ) {
        let (past, runs, dtype) = (
            states.gdn.conv_kernel - 1,
            x.width.div_ceil(CHANNELS),
            states.window_dtype,
        );
        arena.writing([out.buffer, states.buffer], |arena, [outputs, pages]| {
            let (outputs, pages, tables) = (
                Shared::<f32>::new(outputs),
                Shared::<u8>::new(pages),
                arena.tables(&part.tables),
            );
            let work = 4 * CHANNELS * part.rows().len() / part.sequences().len();
            spread(part.sequences().len() * runs, work, |task| {
                let (sequence, first) = (
                    tables.sequence(part.first_sequence + task / runs),
                    task % runs * CHANNELS,
                );
                let width = CHANNELS.min(x.width - first);
                let stored = |page: usize, age: usize| {
                    let at = page * states.page_bytes
                        + states.window_offset()
                        + (age * x.width + first) * dtype.width();
                    at..at + width * dtype.width()
                };
                let mut window = vec![0.0; past * width];
                for (page, (age, out)) in sequence
                    .read(states.group)
                    .into_iter()
                    .cycle()
                    .zip(window.chunks_mut(width).enumerate())
                {
                    // SAFETY: see the module.
                    dtype.decode_into(unsafe { pages.view(stored(page, age)) }, out);
                }
                let input = |index: usize| match index.checked_sub(past) {
                    Some(index) => {
                        row_of(arena, x.columns(first, width), sequence.rows.start + index)
                    }
                    None => &window[index * width..][..width],
                };
                vectorized!(
                    self.isa,
                    for (index, row) in sequence.rows.clone().enumerate() {
                        // SAFETY: no other task has both this row and these channels.
                        let out = unsafe { outputs.part(out.columns(first, width).row(row)) };
                        out.fill(0.0);
                        for tap in 0..=past {
                            let weights = &arena.get::<f32>(weight)[tap * x.width + first..];
                            for ((out, input), weight) in
                                out.iter_mut().zip(input(index + tap)).zip(weights)
                            {
                                *out += input * weight;
                            }
                        }
                        for out in out {
                            *out = silu(*out);
                        }
                        for (page, age) in tables
                            .save(row, states.group)
                            .into_iter()
                            .cycle()
                            .zip(0..past)
                        {
                            // SAFETY: see the module.
                            dtype.encode_into(input(index + 1 + age), unsafe {
                                pages.part(stored(page, age))
                            });
                        }
                    }
                )
            });
        });
    }

    pub(super) fn delta(
        &self,
        arena: &mut Arena,
        call @ &Delta {
            states, out, part, ..
        }: &Delta,
        chunked: bool,
    ) {
        let States {
            gdn:
                Gdn {
                    value_heads,
                    key_dim,
                    value_dim,
                    ..
                },
            dtype,
            ..
        } = states;
        let head_bytes = key_dim * value_dim * dtype.width();
        arena.writing([out.buffer, states.buffer], |arena, [outputs, pages]| {
            let (outputs, pages, tables) = (Shared::<f32>::new(outputs), Shared::<u8>::new(pages), arena.tables(&part.tables));
            spread(part.sequences().len() * value_heads, key_dim * value_dim * part.batch.longest_chunk as usize, |task| {
                let (sequence, head) = (tables.sequence(part.first_sequence + task / value_heads), task % value_heads);
                let stored = |page: usize| page * states.page_bytes + head * head_bytes..page * states.page_bytes + (head + 1) * head_bytes;
                let (mut state, step) = (vec![0.0; value_dim * key_dim], if chunked { GDN_CHUNK } else { 1 });
                vectorized!(self.isa, L => {
                    if let Some(page) = sequence.read(states.group) {
                        // SAFETY: see the module.
                        dtype.decode_into(unsafe { pages.view(stored(page)) }, &mut state);
                    }
                    for first in sequence.rows.clone().step_by(step) {
                        let rows = first..sequence.rows.end.min(first + step);
                        let tokens = Tokens::gather::<L>(arena, call, head, rows.clone());
                        let result = if chunked { tokens.chunk::<L>(&mut state) } else { tokens.single::<L>(&mut state) };
                        for (row, result) in rows.clone().zip(result.chunks(value_dim)) {
                            // SAFETY: no other task has both this row and this head.
                            unsafe { outputs.part(out.columns(head * value_dim, value_dim).row(row)) }.copy_from_slice(result);
                        }
                        if let Some(page) = tables.save(rows.end - 1, states.group) {
                            // SAFETY: see the module.
                            dtype.encode_into(&state, unsafe { pages.part(stored(page)) });
                        }
                    }
                })
            });
        });
    }
}

/// One head's inputs for some consecutive tokens.
struct Tokens {
    key_dim: usize,
    /// Normalised, and the queries scaled.
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
    beta: Vec<f32>,
    /// The logarithm of the decay from before the first token to after each.
    decay: Vec<f32>,
}

#[inline(always)]
fn transposed(rows: &[f32], width: usize, padded_height: usize) -> Vec<f32> {
    let mut columns = vec![0.0; width * padded_height];
    for (index, row) in rows.chunks(width).enumerate() {
        columns[index..]
            .iter_mut()
            .step_by(padded_height)
            .zip(row)
            .for_each(|(out, &value)| *out = value);
    }
    columns
}

impl Tokens {
    #[inline(always)]
    fn gather<L: Lanes>(arena: &Arena, call: &Delta, head: usize, rows: Range<usize>) -> Self {
        let (
            Gdn {
                key_heads,
                value_heads,
                key_dim,
                value_dim,
                ..
            },
            constants,
        ) = (call.states.gdn, arena.get::<f32>(call.decay));
        let [queries, keys, values, beta, decay] =
            [key_dim, key_dim, value_dim, 1, 1].map(|width| Vec::with_capacity(rows.len() * width));
        let (mut tokens, key_head) = (
            Self {
                key_dim,
                queries,
                keys,
                values,
                beta,
                decay,
            },
            head / (value_heads / key_heads),
        );
        for row in rows {
            let (x, gates) = (row_of(arena, call.x, row), row_of(arena, call.gates, row));
            for (out, place, factor) in [
                (&mut tokens.queries, key_head, key_dim as f32),
                (&mut tokens.keys, key_heads + key_head, 1.0),
            ] {
                let raw = &x[place * key_dim..][..key_dim];
                let factor = 1.0 / ((dot::<L>(raw, raw) + 1e-6) * factor).sqrt();
                out.extend(raw.iter().map(|value| value * factor));
            }
            tokens
                .values
                .extend(&x[2 * key_heads * key_dim + head * value_dim..][..value_dim]);
            tokens.beta.push(sigmoid(gates[head]));
            let step = gates[value_heads + head] + constants[value_heads + head];
            let softplus = step.max(0.0) + exp(-step.abs()).ln_1p();
            // Below this, nothing is left of the state, and a larger sum would only cost its neighbours their digits.
            tokens.decay.push(
                tokens.decay.last().unwrap_or(&0.0) + (constants[head] * softplus).max(-20.0),
            );
        }
        tokens
    }

    /// One token: each row of the state is read and written once.
    #[inline(always)]
    fn single<L: Lanes>(mut self, state: &mut [f32]) -> Vec<f32> {
        let (alpha, overlap) = (exp(self.decay[0]), dot::<L>(&self.keys, &self.queries));
        for (row, value) in state.chunks_exact_mut(self.key_dim).zip(&mut self.values) {
            let correction = self.beta[0] * (*value - alpha * dot::<L>(row, &self.keys));
            *value = alpha * dot::<L>(row, &self.queries) + correction * overlap;
            for (state, key) in row.iter_mut().zip(&self.keys) {
                *state = alpha * *state + correction * key;
            }
        }
        self.values
    }

    /// A chunk, as matrix products. Only the corrections depend on each other, through a triangular system.
    #[inline(always)]
    fn chunk<L: Lanes>(mut self, state: &mut [f32]) -> Vec<f32> {
        let (count, key_dim) = (self.beta.len(), self.key_dim);
        let value_dim = self.values.len() / count;
        let [tokens, keys_wide, values_wide] =
            [count, key_dim, value_dim].map(|size| size.next_multiple_of(LANES));
        let (mut across, mut recalled) = (
            vec![0.0; 2 * count * tokens],
            vec![0.0; 2 * count * value_dim.next_multiple_of(LANES)],
        );
        let both = [&self.keys[..], &self.queries].concat();
        add_product::<L>(
            &mut across,
            Strided::rows(&both, key_dim),
            &transposed(&self.keys, key_dim, tokens),
            tokens,
        );
        add_product::<L>(
            &mut recalled,
            Strided::rows(&both, key_dim),
            &transposed(state, key_dim, values_wide),
            values_wide,
        );
        let ((key_key, query_key), (corrections, outputs)) = (
            across.split_at_mut(count * tokens),
            recalled.split_at_mut(count * values_wide),
        );

        for token in 0..count {
            let (decay, beta, kept) = (self.decay[token], self.beta[token], exp(self.decay[token]));
            let (key_key, query_key) = (
                &mut key_key[token * tokens..][..count],
                &mut query_key[token * tokens..][..count],
            );
            for ((key_key, query_key), earlier) in key_key
                .iter_mut()
                .zip(query_key.iter_mut())
                .zip(&self.decay)
            {
                let between = exp((decay - earlier).min(0.0));
                (*key_key, *query_key) = (-beta * between * *key_key, between * *query_key);
            }
            query_key[token + 1..].fill(0.0);
            let (earlier, correction) =
                corrections[..(token + 1) * values_wide].split_at_mut(token * values_wide);
            for (correction, value) in correction
                .iter_mut()
                .zip(&self.values[token * value_dim..][..value_dim])
            {
                *correction = beta * (value - kept * *correction);
            }
            add_product::<L>(
                correction,
                Strided::rows(key_key, tokens),
                earlier,
                values_wide,
            );
            scale(&mut outputs[token * values_wide..][..values_wide], kept);
        }
        add_product::<L>(
            outputs,
            Strided::rows(query_key, tokens),
            corrections,
            values_wide,
        );

        let (last, mut keys, mut change) = (
            self.decay[count - 1],
            vec![0.0; count * keys_wide],
            vec![0.0; value_dim * keys_wide],
        );
        for ((out, key), decay) in keys
            .chunks_mut(keys_wide)
            .zip(self.keys.chunks(key_dim))
            .zip(&self.decay)
        {
            out[..key_dim].copy_from_slice(key);
            scale(out, exp(last - decay));
        }
        add_product::<L>(
            &mut change,
            Strided::transposed(corrections, values_wide),
            &keys,
            keys_wide,
        );
        let kept = exp(last);
        for (row, change) in state.chunks_mut(key_dim).zip(change.chunks(keys_wide)) {
            row.iter_mut()
                .zip(change)
                .for_each(|(state, change)| *state = kept * *state + change);
        }
        self.values
            .chunks_mut(value_dim)
            .zip(outputs.chunks(values_wide))
            .for_each(|(out, row)| out.copy_from_slice(&row[..value_dim]));
        self.values
    }
}

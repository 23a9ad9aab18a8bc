//! Gated DeltaNet. Units store numbers two at a time, so that each owns whole words.

use cubecl::prelude::*;
use twinfer_model::{Dtype, Gdn};

use super::common::*;

/// Rows in a run of the convolution.
pub const RUN: usize = 64;
/// Tokens in a chunk of the prefill kernel, and the rows of the state in one of its cubes.
pub const CHUNK: usize = 16;

/// Where a layer's states, or its convolution's windows, lie in their pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub gdn: Gdn,
    pub dtype: Dtype,
    pub page_words: usize,
    pub first_word: usize,
}

#[cube]
fn page(block: usize, #[comptime] layout: Layout) -> usize {
    block * layout.page_words + layout.first_word
}

/// A unit has two channels (`CUBE_POS_Y`) of a run of rows (`CUBE_POS_Z`) of one sequence (`CUBE_POS_X`). Only the first
/// run needs the stored window, so it also saves the new ones, and a state can be updated in place.
#[cube(launch)]
pub fn conv(
    x: &Rows,
    weights: &Array<f32>,
    pages: &mut Array<u32>,
    step: &Step,
    out: &mut Rows,
    #[comptime] layout: Layout,
) {
    let past = comptime!(layout.gdn.conv_kernel - 1);
    let width = comptime!(layout.gdn.channels());
    let sequence = step.first_sequence + CUBE_POS_X as usize;
    let channel = 2 * (CUBE_POS_Y * CUBE_DIM + UNIT_POS) as usize;
    let first = step.row_of(sequence) + CUBE_POS_Z as usize * RUN;
    let end = step.row_of(sequence) + step.count_of(sequence);
    if channel >= width || first >= end {
        terminate!();
    }
    let mut window = Array::<f32>::new(comptime!(2 * past + 2));
    #[unroll]
    for i in 0..comptime!(2 * past) {
        let mut value = 0.0f32;
        if CUBE_POS_Z > 0 {
            value = x.get(first - past + i / 2, channel + i % 2);
        } else if step.state_of(sequence) > 0 {
            value = load(
                pages,
                page(step.state_of(sequence), layout),
                i / 2 * width + channel + i % 2,
                layout.dtype,
            );
        }
        window[i] = value;
    }
    for row in first..end.min(first + RUN) {
        #[unroll]
        for side in 0..2usize {
            window[2 * past + side] = x.get(row, channel + side);
            let mut sum = 0.0f32;
            #[unroll]
            for tap in 0..comptime!(past + 1) {
                sum += weights[tap * width + channel + side] * window[2 * tap + side];
            }
            out.set(row, channel + side, silu(sum));
        }
        #[unroll]
        for i in 0..comptime!(2 * past) {
            window[i] = window[i + 2];
        }
        if CUBE_POS_Z == 0 && step.save_at(row) > 0 {
            #[unroll]
            for age in 0..past {
                store_pair(
                    pages,
                    page(step.save_at(row), layout),
                    age * width + channel,
                    window[2 * age],
                    window[2 * age + 1],
                    layout.dtype,
                );
            }
        }
    }
    for later in range_stepped(first + RUN, select(CUBE_POS_Z == 0, end, 0usize), RUN) {
        let row = end.min(later + RUN) - 1;
        for age in 0..select(step.save_at(row) > 0, past.runtime(), 0usize) {
            let from = row + 1 + age - past;
            store_pair(
                pages,
                page(step.save_at(row), layout),
                age * width + channel,
                x.get(from, channel),
                x.get(from, channel + 1),
                layout.dtype,
            );
        }
    }
}

/// A layer's inputs, as `twinfer_model::backend::Delta` describes them, for the head `CUBE_POS_Y`.
#[derive(CubeLaunch, CubeType)]
pub struct Inputs {
    pub x: Rows,
    pub gates: Rows,
    pub decay: Array<f32>,
}

#[cube]
impl Inputs {
    /// A number of the query (`part` 0) or the key (1).
    fn key(&self, row: usize, part: usize, index: usize, #[comptime] gdn: Gdn) -> f32 {
        let head = CUBE_POS_Y as usize / comptime!(gdn.value_heads / gdn.key_heads);
        self.x
            .get(row, (part * gdn.key_heads + head) * gdn.key_dim + index)
    }

    fn value(&self, row: usize, index: usize, #[comptime] gdn: Gdn) -> f32 {
        self.x.get(
            row,
            comptime!(2 * gdn.key_heads * gdn.key_dim)
                + CUBE_POS_Y as usize * gdn.value_dim
                + index,
        )
    }

    fn beta(&self, row: usize) -> f32 {
        sigmoid(self.gates.get(row, CUBE_POS_Y as usize))
    }

    /// Below -20 nothing is left of the state, and a larger sum would only cost its neighbours their digits.
    fn log_decay(&self, row: usize) -> f32 {
        let second = (CUBE_COUNT_Y + CUBE_POS_Y) as usize;
        let step = self.gates.get(row, second) + self.decay[second];
        (self.decay[CUBE_POS_Y as usize] * (step.max(0.0) + (1.0 + (-step.abs()).exp()).ln()))
            .max(-20.0)
    }
}

#[cube]
fn sum_of_eight(value: f32) -> f32 {
    let pairs = value + plane_shuffle_xor(value, 1u32);
    let fours = pairs + plane_shuffle_xor(pairs, 2u32);
    fours + plane_shuffle_xor(fours, 4u32)
}

/// The delta rule token by token. Eight units hold one row of the state in registers, and a cube of 64 has eight rows
/// (`CUBE_POS_Z`) of one head (`CUBE_POS_Y`) of one sequence (`CUBE_POS_X`).
#[cube(launch)]
pub fn decode(
    inputs: &Inputs,
    pages: &mut Array<u32>,
    step: &Step,
    out: &mut Rows,
    #[comptime] layout: Layout,
) {
    let gdn = comptime!(layout.gdn);
    let held = comptime!(2 * gdn.key_dim.div_ceil(16));
    let sequence = step.first_sequence + CUBE_POS_X as usize;
    let lane = 2 * (UNIT_POS as usize % 8);
    let wanted = (8 * CUBE_POS_Z + UNIT_POS / 8) as usize;
    let value = wanted.min(gdn.value_dim - 1);
    let first = (CUBE_POS_Y as usize * gdn.value_dim + value) * gdn.key_dim;
    let mut state = Array::<f32>::new(held);
    let mut query = Array::<f32>::new(held);
    let mut key = Array::<f32>::new(held);
    #[unroll]
    for i in 0..held {
        state[i] = 0.0;
        query[i] = 0.0;
        key[i] = 0.0;
        if step.state_of(sequence) > 0 && wanted == value && i / 2 * 16 + lane < gdn.key_dim {
            state[i] = load(
                pages,
                page(step.state_of(sequence), layout),
                first + i / 2 * 16 + lane + i % 2,
                layout.dtype,
            );
        }
    }
    for row in step.row_of(sequence)..step.row_of(sequence) + step.count_of(sequence) {
        let mut query_squares = 0.0f32;
        let mut key_squares = 0.0f32;
        let mut recalled = 0.0f32;
        #[unroll]
        for i in 0..held {
            if i / 2 * 16 + lane < gdn.key_dim {
                query[i] = inputs.key(row, 0usize, i / 2 * 16 + lane + i % 2, gdn);
                key[i] = inputs.key(row, 1usize, i / 2 * 16 + lane + i % 2, gdn);
            }
            query_squares += query[i] * query[i];
            key_squares += key[i] * key[i];
            recalled += state[i] * key[i];
        }
        let alpha = inputs.log_decay(row).exp();
        let key_scale = 1.0 / (sum_of_eight(key_squares) + 1e-6).sqrt();
        let correction = inputs.beta(row)
            * key_scale
            * (inputs.value(row, value, gdn) - alpha * key_scale * sum_of_eight(recalled));
        let mut output = 0.0f32;
        #[unroll]
        for i in 0..held {
            state[i] = alpha * state[i] + correction * key[i];
            output += state[i] * query[i];
        }
        output = sum_of_eight(output)
            / ((sum_of_eight(query_squares) + 1e-6) * comptime!(gdn.key_dim as f32)).sqrt();
        if wanted == value && lane == 0 {
            out.set(row, CUBE_POS_Y as usize * gdn.value_dim + value, output);
        }
        #[unroll]
        for pair in 0..comptime!(held / 2) {
            if step.save_at(row) > 0 && wanted == value && pair * 16 + lane < gdn.key_dim {
                store_pair(
                    pages,
                    page(step.save_at(row), layout),
                    first + pair * 16 + lane,
                    state[2 * pair],
                    state[2 * pair + 1],
                    layout.dtype,
                );
            }
        }
    }
}

/// A long sequence may be cut into segments, each of which turns a state S into S M + N.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    /// It is not cut.
    Whole,
    /// Finds N from a state of zeros, and M from the identity with no values.
    Summarize,
    /// Gives the outputs, from the states that [`join`] has found.
    Segment,
}

/// Each head of each sequence has `count` segments of `span` tokens. A segment's numbers are N and then M of the one
/// before it, until its own first state takes the place of N.
#[derive(CubeLaunch, CubeType)]
pub struct Segments {
    pub numbers: Array<f32>,
    pub count: usize,
    pub span: usize,
    /// 0 while the kernel is only being timed, and must leave the states alone.
    pub saves: usize,
}

#[cube]
impl Segments {
    fn row_at(&self, segment: usize, row: usize, #[comptime] gdn: Gdn) -> usize {
        let own = (CUBE_POS_X * CUBE_COUNT_Y + CUBE_POS_Y) as usize * self.count + segment;
        (own * comptime!(gdn.value_dim + gdn.key_dim) + row) * gdn.key_dim
    }
}

/// Chains the segments for one row of the state (`CUBE_POS_Z`), with a unit to each key.
#[cube(launch)]
pub fn join(pages: &Array<u32>, step: &Step, segments: &mut Segments, #[comptime] layout: Layout) {
    let gdn = comptime!(layout.gdn);
    let mut state = SharedMemory::<f32>::new(gdn.key_dim);
    let sequence = step.first_sequence + CUBE_POS_X as usize;
    let row = CUBE_POS_Z as usize;
    let key = UNIT_POS as usize;
    let mut number = 0.0f32;
    if step.state_of(sequence) > 0 {
        let place = (CUBE_POS_Y as usize * gdn.value_dim + row) * gdn.key_dim + key;
        number = load(
            pages,
            page(step.state_of(sequence), layout),
            place,
            layout.dtype,
        );
    }
    for segment in 0..(step.count_of(sequence) + segments.span - 1) / segments.span {
        let own = segments.row_at(segment, row, gdn) + key;
        if segment > 0 {
            number = segments.numbers[own];
            for k in 0..gdn.key_dim {
                number += state[k]
                    * segments.numbers[segments.row_at(segment, gdn.value_dim + k, gdn) + key];
            }
        }
        sync_cube();
        state[key] = number;
        segments.numbers[own] = number;
        sync_cube();
    }
}

/// The delta rule over chunks. A cube of 16 x 16 units keeps 16 rows of the state, for one segment (both from
/// `CUBE_POS_Z`) of one head (`CUBE_POS_Y`) of one sequence (`CUBE_POS_X`), in shared memory. Unit (t, u) has token t,
/// and both token u and row u. Only a chunk's corrections depend on each other, through a triangular system.
#[cube(launch)]
pub fn prefill(
    inputs: &Inputs,
    pages: &mut Array<u32>,
    step: &Step,
    segments: &mut Segments,
    out: &mut Rows,
    #[comptime] layout: Layout,
    #[comptime] pass: Pass,
) {
    let summarizes = comptime!(pass == Pass::Summarize);
    let gdn = comptime!(layout.gdn);
    let pitch = comptime!(gdn.key_dim + 1);
    let mut queries = SharedMemory::<f32>::new(comptime!(CHUNK * pitch));
    let mut keys = SharedMemory::<f32>::new(comptime!(CHUNK * pitch));
    let mut state = SharedMemory::<f32>::new(comptime!(CHUNK * pitch));
    let mut coupling = SharedMemory::<f32>::new(comptime!(CHUNK * CHUNK));
    let mut mix = SharedMemory::<f32>::new(comptime!(CHUNK * CHUNK));
    let mut corrections = SharedMemory::<f32>::new(comptime!(CHUNK * CHUNK));
    // The logarithm of the decay from before the chunk to after each token.
    let mut decays = SharedMemory::<f32>::new(CHUNK);

    let sequence = step.first_sequence + CUBE_POS_X as usize;
    let t = UNIT_POS as usize / CHUNK;
    let u = UNIT_POS as usize % CHUNK;
    let cubes =
        comptime!((gdn.value_dim + if summarizes { gdn.key_dim } else { 0 }).div_ceil(CHUNK));
    let top = CUBE_POS_Z as usize % cubes * CHUNK;
    let segment = CUBE_POS_Z as usize / cubes;
    if (segment + comptime!(usize::from(summarizes))) * segments.span >= step.count_of(sequence) {
        terminate!();
    }
    let stored = (CUBE_POS_Y as usize * gdn.value_dim + top + t) * gdn.key_dim;
    for i in range_stepped(u, gdn.key_dim, CHUNK) {
        let mut number = 0.0f32;
        if summarizes {
            number = select(top + t == gdn.value_dim + i, 1.0, 0.0);
        } else if comptime!(pass == Pass::Segment) {
            number = segments.numbers[segments.row_at(segment, top + t, gdn) + i];
        } else if step.state_of(sequence) > 0 && top + t < gdn.value_dim {
            number = load(
                pages,
                page(step.state_of(sequence), layout),
                stored + i,
                layout.dtype,
            );
        }
        state[t * pitch + i] = number;
    }
    let end = step.row_of(sequence) + step.count_of(sequence).min((segment + 1) * segments.span);
    for first in range_stepped(step.row_of(sequence) + segment * segments.span, end, CHUNK) {
        // Tokens past the end repeat the last, and neither write nor decay.
        let row = (first + t).min(end - 1);
        let beta = select(first + t < end, inputs.beta(row), 0.0);
        let mut query_squares = 0.0f32;
        let mut key_squares = 0.0f32;
        for i in range_stepped(u % 8, gdn.key_dim, 8usize) {
            query_squares += inputs.key(row, 0usize, i, gdn) * inputs.key(row, 0usize, i, gdn);
            key_squares += inputs.key(row, 1usize, i, gdn) * inputs.key(row, 1usize, i, gdn);
        }
        let query_scale =
            1.0 / ((sum_of_eight(query_squares) + 1e-6) * comptime!(gdn.key_dim as f32)).sqrt();
        let key_scale = 1.0 / (sum_of_eight(key_squares) + 1e-6).sqrt();
        for i in range_stepped(u, gdn.key_dim, CHUNK) {
            queries[t * pitch + i] = query_scale * inputs.key(row, 0usize, i, gdn);
            keys[t * pitch + i] = key_scale * inputs.key(row, 1usize, i, gdn);
        }
        if t == 0 {
            let mut sum = 0.0f32;
            for earlier in first..end.min(first + u + 1) {
                sum += inputs.log_decay(earlier);
            }
            decays[u] = sum;
        }
        sync_cube();

        let mut key_key = 0.0f32;
        let mut query_key = 0.0f32;
        let mut recalled = 0.0f32;
        let mut output = 0.0f32;
        for i in 0..gdn.key_dim {
            let key = keys[t * pitch + i];
            let query = queries[t * pitch + i];
            let other = keys[u * pitch + i];
            let number = state[u * pitch + i];
            key_key += key * other;
            query_key += query * other;
            recalled += key * number;
            output += query * number;
        }
        let between = select(u <= t, (decays[t] - decays[u]).min(0.0).exp(), 0.0);
        coupling[t * CHUNK + u] = beta * between * key_key;
        mix[t * CHUNK + u] = between * query_key;
        let value = select(
            top < gdn.value_dim,
            inputs.value(row, (top + u).min(gdn.value_dim - 1), gdn),
            0.0,
        );
        corrections[t * CHUNK + u] = beta * (value - decays[t].exp() * recalled);
        output *= decays[t].exp();
        sync_cube();
        if t == 0 {
            for token in 1..CHUNK {
                let mut correction = corrections[token * CHUNK + u];
                for earlier in 0..token {
                    correction -=
                        coupling[token * CHUNK + earlier] * corrections[earlier * CHUNK + u];
                }
                corrections[token * CHUNK + u] = correction;
            }
        }
        sync_cube();

        // From here on t also stands for a row of the state.
        let mut weights = Array::<f32>::new(CHUNK);
        #[unroll]
        for token in 0..CHUNK {
            output += mix[t * CHUNK + token] * corrections[token * CHUNK + u];
            weights[token] =
                corrections[token * CHUNK + t] * (decays[CHUNK - 1] - decays[token]).exp();
        }
        if comptime!(!summarizes) && first + t < end && top + u < gdn.value_dim {
            out.set(row, CUBE_POS_Y as usize * gdn.value_dim + top + u, output);
        }
        let to = segments.saves * step.save_at(end.min(first + CHUNK) - 1);
        for i in range_stepped(2 * u, gdn.key_dim, comptime!(2 * CHUNK)) {
            let mut low = state[t * pitch + i] * decays[CHUNK - 1].exp();
            let mut high = state[t * pitch + i + 1] * decays[CHUNK - 1].exp();
            #[unroll]
            for token in 0..CHUNK {
                low += weights[token] * keys[token * pitch + i];
                high += weights[token] * keys[token * pitch + i + 1];
            }
            state[t * pitch + i] = low;
            state[t * pitch + i + 1] = high;
            if to > 0 && top + t < gdn.value_dim {
                store_pair(pages, page(to, layout), stored + i, low, high, layout.dtype);
            }
        }
        sync_cube();
    }
    if summarizes {
        for i in range_stepped(u, gdn.key_dim, CHUNK) {
            let place = segments.row_at(segment + 1, top + t, gdn) + i;
            segments.numbers[place] = state[t * pitch + i];
        }
    }
}

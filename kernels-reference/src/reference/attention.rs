//! Rotary embedding into the paged KV cache, and attention over that cache.

use ndarray::{Array1, Array2, s};
use twinfer_model::Heads;
use twinfer_model::backend::{Attend, KvCache, Rotary, SequenceEntry};

use super::math::{rms_normalized, softmax};
use super::memory::ReferenceMemory;

/// The order of the two norms in [`Rotary::norms`].
const QUERY_NORM: usize = 0;
const KEY_NORM: usize = 1;

pub(super) fn rotary(memory: &mut ReferenceMemory, call: &Rotary) {
    let cache = call.cache;
    let Heads { query, kv, dim } = cache.heads;
    for row in call.part.rows() {
        for head in 0..query {
            let rotated = rotated_head(memory, call, row, head * dim, QUERY_NORM);
            memory.set_row(call.out.columns(head * dim, dim), row, &rotated);
        }
        for head in 0..kv {
            let key = rotated_head(memory, call, row, call.keys() + head * dim, KEY_NORM);
            let value = memory.row(call.x.columns(call.keys() + (kv + head) * dim, dim), row);
            let sequence = memory.arena.tables(&call.part.tables).sequence_of(row);
            let at = cache.key_at(sequence.blocks, sequence.position(row), head);
            memory.set_numbers(cache.buffer, cache.dtype, at, &key);
            memory.set_numbers(cache.buffer, cache.dtype, at + cache.value_offset(), &value);
        }
    }
}

/// The head that begins at `column`, normalised and rotated.
fn rotated_head(
    memory: &ReferenceMemory,
    call: &Rotary,
    row: usize,
    column: usize,
    norm: usize,
) -> Array1<f32> {
    let dim = call.cache.heads.dim;
    let mut head = memory.row(call.x.columns(column, dim), row);
    if let Some(norms) = call.norms {
        let both_weights = memory.vector(norms, 2 * dim);
        let weight = both_weights.slice(s![norm * dim..(norm + 1) * dim]);
        head = rms_normalized(head.view(), call.eps) * weight;
    }
    let angles = memory.row(call.angles, row);
    let pairs = call.angles.width / 2;
    for pair in 0..pairs {
        let cos = angles[pair];
        let sin = angles[pairs + pair];
        let first = head[pair];
        let second = head[pairs + pair];
        head[pair] = first * cos - second * sin;
        head[pairs + pair] = second * cos + first * sin;
    }
    head
}

pub(super) fn attend(memory: &mut ReferenceMemory, call: &Attend) {
    let cache = &call.cache;
    let Heads { query, kv, dim } = cache.heads;
    for index in call.part.sequences() {
        for head in 0..query {
            let kv_head = head / (query / kv);
            let sequence = memory.arena.tables(&call.part.tables).sequence(index);
            let keys = context(memory, cache, &sequence, kv_head, 0);
            let values = context(memory, cache, &sequence, kv_head, cache.value_offset());
            for (position, row) in (sequence.start..).zip(sequence.rows) {
                let query = memory.row(call.queries.columns(head * dim, dim), row);
                let scores = keys.slice(s![..=position, ..]).dot(&query) / (dim as f32).sqrt();
                let output = softmax(scores.view()).dot(&values.slice(s![..=position, ..]));
                memory.set_row(call.out.columns(head * dim, dim), row, &output);
            }
        }
    }
}

/// For each position of a sequence, the vector that lies `offset` bytes after the key.
fn context(
    memory: &ReferenceMemory,
    cache: &KvCache,
    sequence: &SequenceEntry,
    kv_head: usize,
    offset: usize,
) -> Array2<f32> {
    let dim = cache.heads.dim;
    let mut vectors = Array2::zeros((sequence.start + sequence.rows.len(), dim));
    for (position, mut vector) in vectors.outer_iter_mut().enumerate() {
        let at = cache.key_at(sequence.blocks, position, kv_head) + offset;
        vector.assign(&memory.numbers(cache.buffer, cache.dtype, at, dim));
    }
    vectors
}

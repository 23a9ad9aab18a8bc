use ndarray::{Array1, Array2, s};
use twinfer_model::Heads;
use twinfer_model::backend::{Attend, Rotary};

use super::{Reference, rms_normalized, softmax};

impl Reference {
    pub(super) fn rotary(
        &mut self,
        call @ Rotary {
            x,
            out,
            cache,
            part,
            ..
        }: Rotary,
    ) {
        let Heads { query, kv, dim } = cache.heads;
        for row in part.rows() {
            for head in 0..query {
                self.set_row(
                    out.columns(head * dim, dim),
                    row,
                    &self.rotated(call, row, head * dim, 0),
                );
            }
            for head in 0..kv {
                let sequence = self.arena.tables(&part.tables).sequence_of(row);
                let at = cache.key_at(sequence.blocks, sequence.position(row), head);
                let value = self.row(x.columns(call.keys() + (kv + head) * dim, dim), row);
                self.set_numbers(
                    cache.buffer,
                    cache.dtype,
                    at,
                    &self.rotated(call, row, call.keys() + head * dim, 1),
                );
                self.set_numbers(cache.buffer, cache.dtype, at + cache.value_offset(), &value);
            }
        }
    }

    /// The head at `column`, under the query's norm (0) or the key's (1).
    fn rotated(
        &self,
        Rotary {
            x,
            norms,
            eps,
            angles,
            cache,
            ..
        }: Rotary,
        row: usize,
        column: usize,
        norm: usize,
    ) -> Array1<f32> {
        let (dim, half, angles) = (cache.heads.dim, angles.width / 2, self.row(angles, row));
        let mut head = self.row(x.columns(column, dim), row);
        if let Some(norms) = norms {
            head = rms_normalized(head.view(), eps)
                * self
                    .vector(norms, 2 * dim)
                    .slice(s![norm * dim..(norm + 1) * dim]);
        }
        for pair in 0..half {
            let (a, b, cos, sin) = (
                head[pair],
                head[half + pair],
                angles[pair],
                angles[half + pair],
            );
            (head[pair], head[half + pair]) = (a * cos - b * sin, b * cos + a * sin);
        }
        head
    }

    pub(super) fn attend(
        &mut self,
        Attend {
            queries,
            cache,
            out,
            part,
            ..
        }: Attend,
    ) {
        let Heads { query, kv, dim } = cache.heads;
        for (index, head) in part
            .sequences()
            .flat_map(|index| (0..query).map(move |head| (index, head)))
        {
            let sequence = self.arena.tables(&part.tables).sequence(index);
            let (rows, start) = (sequence.rows.clone(), sequence.start);
            let [keys, values] = [0, cache.value_offset()].map(|offset| {
                let mut cached = Array2::zeros((start + rows.len(), dim));
                for (position, mut row) in cached.outer_iter_mut().enumerate() {
                    let at = cache.key_at(sequence.blocks, position, head / (query / kv)) + offset;
                    row.assign(&self.numbers(cache.buffer, cache.dtype, at, dim));
                }
                cached
            });
            for (position, row) in (start..).zip(rows) {
                let scores = keys
                    .slice(s![..=position, ..])
                    .dot(&self.row(queries.columns(head * dim, dim), row));
                let weights = softmax((scores / (dim as f32).sqrt()).view());
                self.set_row(
                    out.columns(head * dim, dim),
                    row,
                    &weights.dot(&values.slice(s![..=position, ..])),
                );
            }
        }
    }
}

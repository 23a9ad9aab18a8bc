use ndarray::{Array2, Axis, s};
use twinfer_model::backend::{Conv, Delta, States};
use twinfer_model::{Dtype, Gdn};

use super::{Reference, sigmoid, silu};

impl Reference {
    /// A matrix from byte `at` of a page of states, or zeros.
    fn stored(
        &self,
        states: States,
        dtype: Dtype,
        page: Option<usize>,
        at: usize,
        shape: (usize, usize),
    ) -> Array2<f32> {
        let Some(page) = page else {
            return Array2::zeros(shape);
        };
        let numbers = self.numbers(
            states.buffer,
            dtype,
            page * states.page_bytes + at,
            shape.0 * shape.1,
        );
        numbers
            .into_shape_with_order(shape)
            .expect("the count follows from the shape")
    }

    pub(super) fn conv(
        &mut self,
        Conv {
            x,
            weight,
            states,
            out,
            part,
        }: Conv,
    ) {
        let (taps, at) = (states.gdn.conv_kernel, states.window_offset());
        let weight = self
            .vector(weight, taps * x.width)
            .into_shape_with_order((taps, x.width))
            .expect("one row per tap");
        for index in part.sequences() {
            let sequence = self.arena.tables(&part.tables).sequence(index);
            let mut inputs = self.stored(
                states,
                states.window_dtype,
                sequence.read(states.group),
                at,
                (taps - 1, x.width),
            );
            for (seen, row) in sequence.rows.enumerate() {
                inputs
                    .push_row(self.row(x, row).view())
                    .expect("rows are equally wide");
                self.set_row(
                    out,
                    row,
                    &(&inputs.slice(s![seen.., ..]) * &weight)
                        .sum_axis(Axis(0))
                        .mapv(silu),
                );
                if let Some(page) = self.arena.tables(&part.tables).save(row, states.group) {
                    self.set_numbers(
                        states.buffer,
                        states.window_dtype,
                        page * states.page_bytes + at,
                        inputs.slice(s![seen + 1.., ..]),
                    );
                }
            }
        }
    }

    pub(super) fn delta(
        &mut self,
        Delta {
            x,
            gates,
            decay,
            states,
            out,
            part,
            ..
        }: Delta,
    ) {
        let Gdn {
            key_heads,
            value_heads,
            key_dim,
            value_dim,
            ..
        } = states.gdn;
        let decay = self.vector(decay, 2 * value_heads);
        for (index, head) in part
            .sequences()
            .flat_map(|index| (0..value_heads).map(move |head| (index, head)))
        {
            let (key_head, at) = (
                head / (value_heads / key_heads),
                head * value_dim * key_dim * states.dtype.width(),
            );
            let sequence = self.arena.tables(&part.tables).sequence(index);
            let mut state = self.stored(
                states,
                states.dtype,
                sequence.read(states.group),
                at,
                (value_dim, key_dim),
            );
            for row in sequence.rows {
                let [query, key] = [key_head, key_heads + key_head].map(|place| {
                    let raw = self.row(x.columns(place * key_dim, key_dim), row);
                    &raw / (raw.dot(&raw) + 1e-6).sqrt()
                });
                let value = self.row(
                    x.columns(2 * key_heads * key_dim + head * value_dim, value_dim),
                    row,
                );
                let gates = self.row(gates, row);
                let step = gates[value_heads + head] + decay[value_heads + head];
                let softplus = step.max(0.0) + (-step.abs()).exp().ln_1p();

                state *= (decay[head] * softplus).exp();
                let correction = (value - state.dot(&key)) * sigmoid(gates[head]);
                state
                    .outer_iter_mut()
                    .zip(&correction)
                    .for_each(|(mut row, &amount)| row.scaled_add(amount, &key));
                self.set_row(
                    out.columns(head * value_dim, value_dim),
                    row,
                    &(state.dot(&query) / (key_dim as f32).sqrt()),
                );
                if let Some(page) = self.arena.tables(&part.tables).save(row, states.group) {
                    self.set_numbers(
                        states.buffer,
                        states.dtype,
                        page * states.page_bytes + at,
                        &state,
                    );
                }
            }
        }
    }
}

//! Gated DeltaNet: the causal convolution, and the gated delta rule.

use ndarray::{Array1, Array2, Axis, s};
use twinfer_model::backend::{Conv, Delta, States};
use twinfer_model::{Dtype, Gdn};

use super::math::{sigmoid, silu, softplus};
use super::memory::ReferenceMemory;

/// Keeps a query or a key of zeros finite when it is scaled to unit length.
const UNIT_LENGTH_EPS: f32 = 1e-6;

/// A matrix that lies at the same place in every page of states.
struct PagedMatrix<'a> {
    states: &'a States,
    dtype: Dtype,
    /// Bytes before the matrix in a page.
    offset: usize,
    rows: usize,
    columns: usize,
}

impl PagedMatrix<'_> {
    /// With no page, zeros.
    fn read(&self, memory: &ReferenceMemory, page: Option<usize>) -> Array2<f32> {
        let shape = (self.rows, self.columns);
        let Some(page) = page else {
            return Array2::zeros(shape);
        };
        let count = self.rows * self.columns;
        let numbers = memory.numbers(self.states.buffer, self.dtype, self.at(page), count);
        numbers
            .into_shape_with_order(shape)
            .expect("the count follows from the shape")
    }

    fn save<'v>(
        &self,
        memory: &mut ReferenceMemory,
        page: usize,
        values: impl IntoIterator<Item = &'v f32>,
    ) {
        memory.set_numbers(self.states.buffer, self.dtype, self.at(page), values);
    }

    fn at(&self, page: usize) -> usize {
        page * self.states.page_bytes + self.offset
    }
}

pub(super) fn conv(memory: &mut ReferenceMemory, call: &Conv) {
    let Conv {
        x, states, part, ..
    } = call;
    let taps = states.gdn.conv_kernel;
    let weight = memory.vector(call.weight, taps * x.width);
    let weight = weight
        .into_shape_with_order((taps, x.width))
        .expect("one row per tap");
    let window = PagedMatrix {
        states,
        dtype: states.window_dtype,
        offset: states.window_offset(),
        rows: taps - 1,
        columns: x.width,
    };
    for index in part.sequences() {
        let sequence = memory.arena.tables(&part.tables).sequence(index);
        let mut inputs = window.read(memory, sequence.read(states.group));
        for (seen, row) in sequence.rows.enumerate() {
            inputs
                .push_row(memory.row(*x, row).view())
                .expect("rows are equally wide");
            let convolved = (&inputs.slice(s![seen.., ..]) * &weight).sum_axis(Axis(0));
            memory.set_row(call.out, row, &convolved.mapv(silu));
            if let Some(page) = memory.arena.tables(&part.tables).save(row, states.group) {
                window.save(memory, page, inputs.slice(s![seen + 1.., ..]));
            }
        }
    }
}

pub(super) fn delta(memory: &mut ReferenceMemory, call: &Delta) {
    for sequence in call.part.sequences() {
        for head in 0..call.states.gdn.value_heads {
            delta_of_head(memory, call, sequence, head);
        }
    }
}

fn delta_of_head(memory: &mut ReferenceMemory, call: &Delta, sequence: usize, head: usize) {
    let Delta { states, part, .. } = call;
    let Gdn {
        key_dim, value_dim, ..
    } = states.gdn;
    let stored = PagedMatrix {
        states,
        dtype: states.dtype,
        offset: head * value_dim * key_dim * states.dtype.width(),
        rows: value_dim,
        columns: key_dim,
    };
    let sequence = memory.arena.tables(&part.tables).sequence(sequence);
    let mut state = stored.read(memory, sequence.read(states.group));
    for row in sequence.rows {
        let token = DeltaInputs::of(memory, call, row, head);
        state *= token.alpha;
        let correction = (token.value - state.dot(&token.key)) * token.beta;
        for (mut state_row, &amount) in state.outer_iter_mut().zip(&correction) {
            state_row.scaled_add(amount, &token.key);
        }
        let output = state.dot(&token.query) / (key_dim as f32).sqrt();
        memory.set_row(call.out.columns(head * value_dim, value_dim), row, &output);
        if let Some(page) = memory.arena.tables(&part.tables).save(row, states.group) {
            stored.save(memory, page, &state);
        }
    }
}

/// What one token brings to one value head. [`Delta`] defines each.
struct DeltaInputs {
    query: Array1<f32>,
    key: Array1<f32>,
    value: Array1<f32>,
    alpha: f32,
    beta: f32,
}

impl DeltaInputs {
    fn of(memory: &ReferenceMemory, call: &Delta, row: usize, head: usize) -> Self {
        let Gdn {
            key_heads,
            value_heads,
            key_dim,
            value_dim,
            ..
        } = call.states.gdn;
        let key_head = head / (value_heads / key_heads);
        let columns = |first: usize, width: usize| memory.row(call.x.columns(first, width), row);
        let gates = memory.row(call.gates, row);
        let decay = memory.vector(call.decay, 2 * value_heads);
        let time_step = softplus(gates[value_heads + head] + decay[value_heads + head]);
        Self {
            query: unit_length(columns(key_head * key_dim, key_dim)),
            key: unit_length(columns((key_heads + key_head) * key_dim, key_dim)),
            value: columns(2 * key_heads * key_dim + head * value_dim, value_dim),
            alpha: (decay[head] * time_step).exp(),
            beta: sigmoid(gates[head]),
        }
    }
}

fn unit_length(x: Array1<f32>) -> Array1<f32> {
    &x / (x.dot(&x) + UNIT_LENGTH_EPS).sqrt()
}

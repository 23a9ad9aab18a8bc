//! The shapes and formats that each kind of call must have.

use super::allocations::AllocatedSizes;
use super::fault::{Checked, ensure, product};
use super::operands;
use crate::backend::call::{
    AllReduce, Argmax, Attend, Call, Conv, Delta, Embed, Experts, Gate, GatedNorm, Gating, Gemm,
    KvCache, Norm, Rotary, Select, States,
};
use crate::backend::tables::{SequenceRange, row_words, sequence_words};
use crate::backend::tensor::{Matrix, View};
use crate::{Dtype, Gdn, Heads};

pub(super) fn check(memory: &AllocatedSizes, call: &Call) -> Checked {
    operands::check_apart(call)?;
    match call {
        Call::Embed(call) => embed(memory, call),
        Call::Norm(call) => norm(memory, call),
        Call::Gemm(call) => gemm(memory, call),
        Call::Rotary(call) => rotary(memory, call),
        Call::Attend(call) => attend(memory, call),
        Call::Conv(call) => conv(memory, call),
        Call::Delta(call) => delta(memory, call),
        Call::GatedNorm(call) => gated_norm(memory, call),
        Call::Gate(call) => gate(memory, call),
        Call::Experts(call) => experts(memory, call),
        Call::Select(call) => select(memory, call),
        Call::Argmax(call) => argmax(memory, call),
        Call::AllReduce(call) => all_reduce(memory, call),
    }
}

fn embed(memory: &AllocatedSizes, call: &Embed) -> Checked {
    single_matrix(memory, "table", call.table)?;
    let table = call.table.shape;
    ensure!(
        table.dtype() == Dtype::Bf16,
        "`table` is {}, but must be {}",
        table.dtype(),
        Dtype::Bf16
    );
    memory.column("tokens", call.tokens, call.rows)?;
    memory.activations("out", call.out, call.rows, table.columns)
}

fn norm(memory: &AllocatedSizes, call: &Norm) -> Checked {
    let width = nonzero_width("x", call.x)?;
    memory.activations("x", call.x, call.rows, width)?;
    memory.floats("residual", call.residual, call.rows, width)?;
    memory.holds_words("weight", call.weight, width)?;
    memory.activations("out", call.out, call.rows, width)
}

fn gemm(memory: &AllocatedSizes, call: &Gemm) -> Checked {
    single_matrix(memory, "weights", call.weights)?;
    let weights = call.weights.shape;
    memory.activations("x", call.x, call.rows, weights.columns)?;
    memory.activations_or_floats("out", call.out, call.rows, weights.rows)
}

fn rotary(memory: &AllocatedSizes, call: &Rotary) -> Checked {
    let rows = sequence_range(memory, &call.part)?;
    kv_cache(memory, &call.cache)?;
    let Heads { query, kv, dim } = call.cache.heads;
    let queries = product([query, dim]);
    let ungated = queries.saturating_add(product([2, kv, dim]));
    let gated = ungated.saturating_add(queries);
    let x_width = if call.x.width == gated {
        gated
    } else {
        ungated
    };
    memory.activations("x", call.x, rows, x_width)?;
    if let Some(norms) = call.norms {
        memory.holds_words("norms", norms, product([2, dim]))?;
    }
    let rotated = call.angles.width;
    ensure!(
        rotated.is_multiple_of(2) && rotated <= dim,
        "`angles` is {rotated} wide, but must be even and at most the head's {dim}"
    );
    memory.floats("angles", call.angles, rows, rotated)?;
    memory.activations("out", call.out, rows, queries)
}

fn attend(memory: &AllocatedSizes, call: &Attend) -> Checked {
    let rows = sequence_range(memory, &call.part)?;
    kv_cache(memory, &call.cache)?;
    let width = product([call.cache.heads.query, call.cache.heads.dim]);
    memory.activations("queries", call.queries, rows, width)?;
    memory.activations("out", call.out, rows, width)
}

fn conv(memory: &AllocatedSizes, call: &Conv) -> Checked {
    let rows = sequence_range(memory, &call.part)?;
    states(memory, &call.states, &call.part)?;
    let gdn = call.states.gdn;
    memory.activations("x", call.x, rows, gdn.channels())?;
    memory.holds_words(
        "weight",
        call.weight,
        product([gdn.conv_kernel, gdn.channels()]),
    )?;
    memory.activations("out", call.out, rows, gdn.channels())
}

fn delta(memory: &AllocatedSizes, call: &Delta) -> Checked {
    let rows = sequence_range(memory, &call.part)?;
    states(memory, &call.states, &call.part)?;
    let gdn = call.states.gdn;
    let two_per_head = product([2, gdn.value_heads]);
    memory.activations("x", call.x, rows, gdn.channels())?;
    memory.floats("gates", call.gates, rows, two_per_head)?;
    memory.holds_words("decay", call.decay, two_per_head)?;
    memory.activations("out", call.out, rows, gdn.values())
}

fn gated_norm(memory: &AllocatedSizes, call: &GatedNorm) -> Checked {
    let width = nonzero_width("x", call.x)?;
    ensure!(
        width.is_multiple_of(call.dim),
        "`dim` is {}, which does not divide the width of {width}",
        call.dim
    );
    memory.activations("x", call.x, call.rows, width)?;
    memory.activations("gate", call.gate, call.rows, width)?;
    memory.holds_words("weight", call.weight, call.dim)?;
    memory.activations("out", call.out, call.rows, width)
}

fn gate(memory: &AllocatedSizes, call: &Gate) -> Checked {
    let width = nonzero_width("x", call.x)?;
    let gate_width = match call.gating {
        Gating::Sigmoid | Gating::Silu => width,
        Gating::AddScaled => 1,
    };
    memory.activations("x", call.x, call.rows, width)?;
    memory.activations("gate", call.gate, call.rows, gate_width)?;
    memory.activations("out", call.out, call.rows, width)
}

fn experts(memory: &AllocatedSizes, call: &Experts) -> Checked {
    memory.matrix("gate_up", call.gate_up)?;
    memory.matrix("down", call.down)?;
    let gate_up = call.gate_up.shape;
    let down = call.down.shape;
    let hidden = down.rows;
    ensure!(
        gate_up.stack == down.stack
            && gate_up.rows == 2 * down.columns
            && gate_up.columns == hidden,
        "`gate_up` has {gate_up:?}, which does not go with `down`'s {down:?}"
    );
    let experts = nonzero_width("logits", call.logits)?;
    ensure!(
        call.top_k <= experts,
        "`top_k` is {}, but there are {experts} experts",
        call.top_k
    );
    ensure!(
        call.first_expert.saturating_add(down.stack) <= experts,
        "`first_expert` is {}, so the {} in the stacks reach past the {experts} experts",
        call.first_expert,
        down.stack
    );
    memory.activations("x", call.x, call.rows, hidden)?;
    memory.floats("logits", call.logits, call.rows, experts)?;
    memory.activations("out", call.out, call.rows, hidden)
}

fn select(memory: &AllocatedSizes, call: &Select) -> Checked {
    let width = nonzero_width("x", call.x)?;
    // How many rows of `x` are read depends on the indices. Any index needs the first.
    memory.activations("x", call.x, call.rows.min(1), width)?;
    memory.column("indices", call.indices, call.rows)?;
    memory.activations("out", call.out, call.rows, width)
}

fn argmax(memory: &AllocatedSizes, call: &Argmax) -> Checked {
    let width = nonzero_width("logits", call.logits)?;
    memory.floats("logits", call.logits, call.rows, width)?;
    memory.holds_words("out", call.out, call.rows)
}

fn all_reduce(memory: &AllocatedSizes, call: &AllReduce) -> Checked {
    let width = nonzero_width("x", call.x)?;
    memory.activations_or_floats("x", call.x, call.rows, width)?;
    memory.view("out", call.out, call.x.dtype, call.rows, width)?;
    for (name, view) in [("x", call.x), ("out", call.out)] {
        ensure!(view.stride == width, "`{name}` has gaps between its rows");
    }
    Ok(())
}

/// With a width of zero, no buffer would bound the number of rows.
pub(super) fn nonzero_width(name: &str, view: View) -> Checked<usize> {
    ensure!(view.width > 0, "`{name}` has no columns");
    Ok(view.width)
}

fn single_matrix(memory: &AllocatedSizes, name: &str, matrix: Matrix) -> Checked {
    memory.matrix(name, matrix)?;
    let stack = matrix.shape.stack;
    ensure!(
        stack == 1,
        "`{name}` is a stack of {stack}, but must be one matrix"
    );
    Ok(())
}

/// The tables have a record for each row and sequence. Returns the rows that the call's views must have, which
/// include those before the range.
fn sequence_range(memory: &AllocatedSizes, part: &SequenceRange) -> Checked<usize> {
    let tables = part.tables;
    let rows = part.rows().end;
    let sequences = part.sequences().end;
    memory.holds_words(
        "tables.rows",
        tables.rows,
        product([rows, row_words(tables.groups)]),
    )?;
    memory.holds_words(
        "tables.sequences",
        tables.sequences,
        product([sequences, sequence_words(tables.groups)]),
    )?;
    memory.holds_words("tables.blocks", tables.blocks, 0)?;
    Ok(rows)
}

fn kv_cache(memory: &AllocatedSizes, cache: &KvCache) -> Checked {
    let Heads { query, kv, dim } = cache.heads;
    ensure!(
        query > 0 && dim > 0 && query.is_multiple_of(kv),
        "`cache.heads` is {:?}, but none may be zero and `kv` must divide `query`",
        cache.heads
    );
    ensure!(cache.block_size > 0, "`cache.block_size` is zero");
    let content = product([2, kv, cache.block_size, dim, cache.dtype.width()]);
    page("cache", cache.page_bytes, content, cache.dtype.width())?;
    memory.holds("cache", cache.buffer, cache.page_bytes)
}

/// Once this has passed, the sizes that [`Gdn`] computes cannot overflow.
fn states(memory: &AllocatedSizes, states: &States, part: &SequenceRange) -> Checked {
    let Gdn {
        key_heads,
        value_heads,
        key_dim,
        value_dim,
        conv_kernel,
    } = states.gdn;
    let sizes = [key_heads, value_heads, key_dim, value_dim, conv_kernel];
    ensure!(
        !sizes.contains(&0) && value_heads.is_multiple_of(key_heads),
        "`states.gdn` is {:?}, but none may be zero and `key_heads` must divide `value_heads`",
        states.gdn
    );
    let groups = part.tables.groups;
    ensure!(
        states.group < groups,
        "`states.group` is {}, but the tables have {groups} groups",
        states.group
    );

    let values = product([value_heads, value_dim]);
    let channels = product([2, key_heads, key_dim]).saturating_add(values);
    let state_bytes = product([values, key_dim, states.dtype.width()]);
    let window_bytes = product([conv_kernel - 1, channels, states.window_dtype.width()]);
    let content = state_bytes.saturating_add(window_bytes);
    let alignment = states.dtype.width().max(states.window_dtype.width());
    page("states", states.page_bytes, content, alignment)?;
    memory.holds("states", states.buffer, states.page_bytes)
}

/// A page holds its content, so pages do not overlap, and each begins on a whole number.
fn page(name: &str, page_bytes: usize, content_bytes: usize, alignment: usize) -> Checked {
    ensure!(
        content_bytes <= page_bytes,
        "`{name}.page_bytes` is {page_bytes}, but a page's content takes {content_bytes}"
    );
    ensure!(
        page_bytes.is_multiple_of(alignment),
        "`{name}.page_bytes` is {page_bytes}, which is no multiple of a number's {alignment} bytes"
    );
    Ok(())
}

//! Grouped-query attention, with whatever the model has of biases, norms on queries and keys, a sliding window, sinks
//! and a gate on the output.

use super::block::{Block, BlockRole, CacheKind, RowCount};
use super::builder::{BlockBuilder, ShardRank};
use super::node::{Activation, Node};
use super::tensors::{MatrixWeight, RowRuns, TensorSlice, VectorWeight, span};
use crate::WeightFormat;
use crate::architectures::{Biases, QkNorm};
use crate::backend::Gating;

pub(super) fn attention(rank: ShardRank, window: Option<u32>, format: WeightFormat) -> Block {
    let family = rank.family();
    let attention = &rank.shard.attention;
    let heads = attention.heads;
    let width = heads.query * heads.dim;
    let mut block = BlockBuilder::new(rank, BlockRole::Attention, RowCount::Tokens);
    block.cache(CacheKind::Kv(heads));

    let input = block.input();
    let projection = qkv_projection(rank, format);
    let bias = qkv_bias(&projection);
    let projected = block.linear(input, projection);
    if family.biases != Biases::None {
        block.add_bias(projected, bias);
    }
    if family.qk_norm == QkNorm::AllHeads {
        norm_over_all_heads(&mut block, rank, projected);
    }
    let mut qk_norms = None;
    if attention.qk_norm {
        let weights = rank.norm_weights(&["q_norm.weight", "k_norm.weight"], heads.dim);
        qk_norms = Some(block.vector(weights));
    }
    let queries = block.temporary(width);
    block.push(Node::Rotary {
        x: projected,
        qk_norms,
        queries,
    });
    let mut attended = block.temporary(width);
    let mut sinks = None;
    if family.has_sinks {
        let shape = [rank.shard.model.attention.heads.query];
        let own = TensorSlice::new("sinks", &shape, rank.own(heads.query));
        sinks = Some(block.vector(VectorWeight::plain([own])));
    }
    block.push(Node::Attention {
        heads,
        window,
        sinks,
        queries,
        out: attended,
    });
    if attention.gated {
        let gated = block.activation(queries.slot, width);
        block.push(Node::Gate {
            gating: Gating::Sigmoid,
            x: attended,
            gate: projected.columns(width, width),
            out: gated,
        });
        attended = gated;
    }
    block.project_out(attended, "o_proj.weight", format);
    if family.biases == Biases::All {
        let out = block.output();
        let bias = TensorSlice::whole("o_proj.bias", &[rank.hidden()]);
        block.add_bias(out, VectorWeight::plain([bias]));
    }
    block.finish()
}

/// The entries of the three biases that go with the rows of `projection`.
fn qkv_bias(projection: &MatrixWeight) -> VectorWeight {
    let bias_of = |weight: &TensorSlice| {
        let name = match weight.name {
            "q_proj.weight" => "q_proj.bias",
            "k_proj.weight" => "k_proj.bias",
            _ => "v_proj.bias",
        };
        TensorSlice::new(name, &weight.shape[..1], weight.rows)
    };
    VectorWeight::plain(projection.slices.iter().map(bias_of))
}

/// One norm for all queries and one for all keys. Ranks have only some heads each, so they sum their squares.
fn norm_over_all_heads(block: &mut BlockBuilder, rank: ShardRank, projected: Activation) {
    const SUMS_PER_TOKEN: usize = 2;
    let heads = rank.shard.attention.heads;
    if rank.shard.ranks > 1 {
        let x = block.float_temporary(SUMS_PER_TOKEN);
        let out = block.float_temporary(SUMS_PER_TOKEN);
        block.push(Node::AllReduce { x, out });
    }
    let queries = projected.columns(0, heads.query * heads.dim);
    let keys = projected.columns(queries.width, heads.kv * heads.dim);
    for (name, part) in [("q_norm.weight", queries), ("k_norm.weight", keys)] {
        block.norm_into(part, rank.norm_weights(&[name], part.width), part);
    }
}

/// Gives this rank's queries, their gates if there are any, its keys and its values.
fn qkv_projection(rank: ShardRank, format: WeightFormat) -> MatrixWeight {
    let own = rank.shard.attention.heads;
    let whole = rank.shard.model.attention.heads;
    let dim = own.dim;

    // A gated `q_proj` has each head's query and then that head's gate.
    let parts_per_head = if rank.shard.attention.gated { 2 } else { 1 };
    let rows_per_head = parts_per_head * dim;
    let query_shape = [whole.query * rows_per_head, rank.hidden()];
    let mut slices = Vec::new();
    for part in 0..parts_per_head {
        let rows = RowRuns {
            start: rank.own(own.query).start * rows_per_head + part * dim,
            len: dim,
            stride: rows_per_head,
            count: own.query,
        };
        slices.push(TensorSlice::new("q_proj.weight", &query_shape, rows));
    }

    let kv_shape = [whole.kv * dim, rank.hidden()];
    let first_kv_head = rank.shard.kv_heads_of(rank.index).start;
    for name in ["k_proj.weight", "v_proj.weight"] {
        let rows = span(first_kv_head * dim, own.kv * dim);
        slices.push(TensorSlice::new(name, &kv_shape, rows));
    }
    MatrixWeight::of_rows(slices, format)
}

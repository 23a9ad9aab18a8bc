//! Grouped-query attention, with a norm on queries and keys and a gate on the output if the model has them.

use super::block::{Block, BlockRole, CacheKind, RowCount};
use super::builder::{BlockBuilder, ShardRank};
use super::node::Node;
use super::tensors::{MatrixWeight, RowRuns, TensorSlice, span};
use crate::WeightFormat;
use crate::backend::Gating;

pub(super) fn attention(rank: ShardRank, format: WeightFormat) -> Block {
    let attention = &rank.shard.attention;
    let heads = attention.heads;
    let width = heads.query * heads.dim;
    let mut block = BlockBuilder::new(rank, BlockRole::Attention, RowCount::Tokens);
    block.cache(CacheKind::Kv(heads));

    let input = block.input();
    let projected = block.linear(input, qkv_projection(rank, format));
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
    block.push(Node::Attention {
        heads,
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
    block.finish()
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

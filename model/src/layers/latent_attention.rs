//! Multi-head latent attention (MLA). A token's cache is one latent that all heads share, so every tensor-parallel rank
//! computes and keeps all of it.

use super::block::{Block, BlockRole, CacheKind, RowCount};
use super::builder::{BlockBuilder, ShardRank};
use super::node::{Activation, Node};
use super::tensors::{MatrixWeight, TensorSlice};
use crate::{Latent, WeightFormat};

pub(super) fn latent_attention(rank: ShardRank, latent: Latent, format: WeightFormat) -> Block {
    let heads = rank.shard.attention.heads.query;
    let mut block = BlockBuilder::new(rank, BlockRole::Attention, RowCount::Tokens);
    block.cache(CacheKind::Latent(latent));

    let query_width = heads * latent.key_dim();
    let whole = |name, outputs| TensorSlice::whole(name, &[outputs, rank.hidden()]);
    let kv_down = whole("kv_a_proj_with_mqa.weight", latent.cached_width());
    let input = block.input();
    let (queries, compressed) = match latent.query_rank {
        Some(query_rank) => {
            let both = vec![whole("q_a_proj.weight", query_rank), kv_down];
            let down = block.linear(input, MatrixWeight::of_rows(both, format));
            let normed = norm(
                &mut block,
                rank,
                down.columns(0, query_rank),
                "q_a_layernorm.weight",
            );
            let up = rank.column_parallel("q_b_proj.weight", query_width, query_rank, format);
            let queries = block.linear(normed, up);
            (queries, down.columns(query_rank, latent.cached_width()))
        }
        None => {
            let projection =
                rank.column_parallel("q_proj.weight", query_width, rank.hidden(), format);
            let queries = block.linear(input, projection);
            let compressed = block.linear(input, MatrixWeight::of_rows(vec![kv_down], format));
            (queries, compressed)
        }
    };
    let kv_latent = compressed.columns(0, latent.kv_rank);
    let normed = norm(&mut block, rank, kv_latent, "kv_a_layernorm.weight");

    let kv_width = heads * (latent.nope_dim + latent.value_dim);
    let kv_up =
        block.matrix(rank.column_parallel("kv_b_proj.weight", kv_width, latent.kv_rank, format));
    block.push(Node::LatentRotary {
        queries,
        latent: normed,
        rope_key: compressed.columns(latent.kv_rank, latent.rope_dim),
        rotated: (heads + 1) * latent.rope_dim,
    });
    let attended = block.temporary(heads * latent.value_dim);
    block.push(Node::LatentAttention {
        heads,
        latent,
        kv_up,
        queries,
        out: attended,
    });
    block.project_out(attended, "o_proj.weight", format);
    block.finish()
}

fn norm(
    block: &mut BlockBuilder,
    rank: ShardRank,
    x: Activation,
    name: &'static str,
) -> Activation {
    let out = block.temporary(x.width);
    block.norm_into(x, rank.norm_weights(&[name], x.width), out);
    out
}

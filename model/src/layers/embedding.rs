//! The embedding and the head, which the ranks split by vocabulary.

use super::block::{Block, BlockRole, RowCount};
use super::builder::{BlockBuilder, ShardRank};
use super::node::{Node, Slot};
use super::tensors::{MatrixWeight, TensorSlice};
use crate::WeightFormat;

/// A rank gives zeros for the tokens of other ranks, so an all-reduce must follow.
pub(super) fn embedding(rank: ShardRank) -> Block {
    let mut block = BlockBuilder::new(rank, BlockRole::Embedding, RowCount::Tokens);
    let table = block.matrix(vocabulary_table(rank));
    let out = block.output();
    block.push(Node::Embed { table, out });
    block.finish()
}

/// From the normalised hidden states to the logits and the best token, for the positions that are sampled.
pub(super) fn head(rank: ShardRank) -> Block {
    let shard = rank.shard;
    let mut table = vocabulary_table(rank);
    // The last stage of a pipeline needs a copy of its own.
    table.is_tied = shard.model.tied_embeddings && shard.is_first;

    let mut block = BlockBuilder::new(rank, BlockRole::Head, RowCount::Samples);
    let x = block.input();
    let selected = block.hidden_states(Slot::Selected);
    block.push(Node::Select { x, out: selected });
    let logits = block.activation(Slot::Logits, shard.model.vocab);
    if shard.ranks == 1 {
        block.linear_into(selected, table, logits);
    } else {
        let own = shard.vocabulary_of(rank.index);
        let partial = block.activation(Slot::PartialLogits, shard.model.vocab);
        block.linear_into(selected, table, partial.columns(own.start, own.len()));
        block.push(Node::AllGather {
            x: partial,
            out: logits,
        });
    }
    block.push(Node::Argmax { logits });
    block.finish()
}

fn vocabulary_table(rank: ShardRank) -> MatrixWeight {
    let shape = [rank.shard.model.vocab, rank.hidden()];
    let own = TensorSlice::new("weight", &shape, rank.shard.vocabulary_of(rank.index));
    MatrixWeight::of_rows(vec![own], WeightFormat::Bf16)
}

//! The blocks on either side of each mixer and MLP, which read and update the residual stream.

use super::block::{Block, BlockRole, RowCount};
use super::builder::{BlockBuilder, ShardRank};
use super::node::{Node, Slot};

/// Adds the last update to the residual stream, and normalises the stream for the next block.
pub(super) fn norm(rank: ShardRank) -> Block {
    let mut block = BlockBuilder::new(rank, BlockRole::Norm, RowCount::Tokens);
    let node = Node::AddNorm {
        x: block.hidden_states(Slot::Update),
        weight: block.vector(rank.norm_weights(&["weight"], rank.hidden())),
        out: block.hidden_states(Slot::Normed),
    };
    block.push(node);
    block.finish()
}

/// Normalises the update itself, before it joins the residual stream.
pub(super) fn output_norm(rank: ShardRank) -> Block {
    let mut block = BlockBuilder::new(rank, BlockRole::Norm, RowCount::Tokens);
    let update = block.hidden_states(Slot::Update);
    block.norm_into(
        update,
        rank.norm_weights(&["weight"], rank.hidden()),
        update,
    );
    block.finish()
}

/// Makes the update, when each rank has computed a term of it for every token.
pub(super) fn all_reduce(rank: ShardRank) -> Block {
    let mut block = BlockBuilder::new(rank, BlockRole::Reduce, RowCount::Tokens);
    block.all_reduce_output();
    block.finish()
}

/// Makes the update, when each rank has computed all of it for some of the tokens.
pub(super) fn all_gather(rank: ShardRank) -> Block {
    let mut block = BlockBuilder::new(rank, BlockRole::Reduce, RowCount::Tokens);
    if rank.shard.ranks > 1 {
        let x = block.output();
        let out = block.hidden_states(Slot::Update);
        block.push(Node::AllGather { x, out });
    }
    block.finish()
}

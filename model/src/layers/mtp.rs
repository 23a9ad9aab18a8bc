//! What the multi-token prediction (MTP) head does before its layer.

use super::block::{Block, BlockRole, RowCount};
use super::builder::{BlockBuilder, ShardRank};
use super::node::{Node, Slot};
use crate::WeightFormat;

/// Normalises each token's embedding and the hidden state before it, and projects the two to one row.
pub(super) fn input(rank: ShardRank) -> Block {
    let hidden = rank.hidden();
    let mut block = BlockBuilder::new(rank, BlockRole::MtpInput, RowCount::Tokens);
    let joined = block.temporary(2 * hidden);
    let scratch = block.float_temporary(hidden);
    let halves = [
        (Slot::Update, "pre_fc_norm_embedding.weight", 0),
        (Slot::PreviousHidden, "pre_fc_norm_hidden.weight", hidden),
    ];
    for (slot, name, first_column) in halves {
        let node = Node::Norm {
            x: block.hidden_states(slot),
            weight: block.vector(rank.norm_weights(&[name], hidden)),
            scratch,
            out: joined.columns(first_column, hidden),
        };
        block.push(node);
    }
    let own = rank.own(joined.width / rank.shard.ranks);
    let own = joined.columns(own.start, own.len());
    block.project_out(own, "fc.weight", WeightFormat::Bf16);
    block.all_reduce_output();
    block.finish()
}

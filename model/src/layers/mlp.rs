//! The gated MLP, `down(silu(gate x) * up x)`: as a dense layer's block, and as the form that experts have too.

use std::ops::Range;

use super::block::{Block, BlockRole, RowCount};
use super::builder::{BlockBuilder, ShardRank};
use super::node::{Activation, Node};
use super::tensors::{MatrixWeight, TensorSlice};
use crate::WeightFormat;
use crate::backend::Gating;

pub(super) fn dense(rank: ShardRank, format: WeightFormat) -> Block {
    let shard = rank.shard;
    let mlp = GatedMlp {
        gate: "gate_proj.weight",
        up: "up_proj.weight",
        down: "down_proj.weight",
        hidden: rank.hidden(),
        whole_width: shard.mlp_width * shard.ranks,
        own: rank.own(shard.mlp_width),
        format,
    };
    let mut block = BlockBuilder::new(rank, BlockRole::DenseMlp, RowCount::Tokens);
    let activated = mlp.activate(&mut block);
    let out = block.output();
    block.linear_into(activated, mlp.down_projection(), out);

    // A model with experts offloads those instead.
    if shard.offloaded > 0.0 && shard.moe.is_none() {
        let all = format.size(3 * shard.mlp_width, rank.hidden());
        let bytes = all.scale(shard.offloaded);
        block.push(Node::HostRead { bytes });
    }
    block.finish()
}

/// A rank's slice of a gated MLP, with the names of its three tensors.
pub(super) struct GatedMlp {
    pub(super) gate: &'static str,
    pub(super) up: &'static str,
    pub(super) down: &'static str,
    pub(super) hidden: usize,
    /// The inner width in the checkpoint.
    pub(super) whole_width: usize,
    /// This rank's part of that width.
    pub(super) own: Range<usize>,
    pub(super) format: WeightFormat,
}

impl GatedMlp {
    /// The gate's rows, and then those of the up projection.
    pub(super) fn gate_up_projection(&self) -> MatrixWeight {
        let shape = [self.whole_width, self.hidden];
        let slice = |name| TensorSlice::new(name, &shape, self.own.clone());
        MatrixWeight::of_rows(vec![slice(self.gate), slice(self.up)], self.format)
    }

    pub(super) fn down_projection(&self) -> MatrixWeight {
        let tensor = TensorSlice::whole(self.down, &[self.hidden, self.whole_width]);
        MatrixWeight::of_columns(tensor, self.own.clone(), self.format)
    }

    /// Adds the nodes from the block's input to that of the down projection.
    pub(super) fn activate(&self, block: &mut BlockBuilder) -> Activation {
        let width = self.own.len();
        let input = block.input();
        let gate_up = block.linear(input, self.gate_up_projection());
        let activated = block.temporary(width);
        block.push(Node::Gate {
            gating: Gating::Silu,
            x: gate_up.columns(width, width),
            gate: gate_up.columns(0, width),
            out: activated,
        });
        activated
    }
}

//! A mixture of experts: one block for the router and the routed experts, and one for the shared expert.

use super::block::{Block, BlockRole, RowCount};
use super::builder::{BlockBuilder, ShardRank};
use super::mlp::GatedMlp;
use super::node::{ExpertsNode, Node};
use super::tensors::{ExpertStack, MatrixWeight, TensorSlice, VectorWeight, span};
use crate::architectures::Biases;
use crate::backend::Gating;
use crate::{Moe, WeightFormat};

/// Every rank has the whole router. `moe` has the widths of this rank's slices.
pub(super) fn routed_experts(rank: ShardRank, moe: Moe, format: WeightFormat) -> Block {
    let mut block = BlockBuilder::new(rank, BlockRole::Moe, rows(rank));
    let [gate_up, down] = expert_stacks(rank, moe, format).map(|stack| block.matrix(stack));
    let x = block.input();
    let logits = block.float_linear(x, replicated(rank, rank.family().moe.router, moe.experts));
    let (own_experts, _) = rank.shard.experts_of(rank.index);
    if rank.family().biases == Biases::All {
        let bias = TensorSlice::whole("router.bias", &[moe.experts]);
        block.add_bias(logits, VectorWeight::plain([bias]));
        // The experts' kernel adds these itself.
        let of_own_experts =
            |name, width| TensorSlice::new(name, &[moe.experts, width], own_experts.clone());
        block.vector(VectorWeight::plain([
            of_own_experts("experts.gate_up_proj_bias", gate_up.outputs),
            of_own_experts("experts.down_proj_bias", down.outputs),
        ]));
    }
    let experts = ExpertsNode {
        x,
        logits,
        top_k: moe.top_k,
        renormalize: moe.renormalize,
        first_expert: own_experts.start,
        gate_up,
        down,
        out: block.output(),
        is_on_host: false,
    };
    block.push(Node::Experts(experts));
    block.finish()
}

/// Adds the shared expert, scaled by a gate of its own if it has one, to the routed experts' output.
pub(super) fn shared_expert(rank: ShardRank, moe: Moe, format: WeightFormat) -> Block {
    let whole_width = rank.shard.model.moe.unwrap_or(moe).shared_width;
    let own = if moe.shared_width == whole_width {
        0..whole_width
    } else {
        rank.own(moe.shared_width)
    };
    let layout = rank.family().moe;
    let [gate, up, down] = layout.shared_expert;
    let expert = GatedMlp {
        gate,
        up,
        down,
        hidden: rank.hidden(),
        whole_width,
        own,
        format,
    };
    let mut block = BlockBuilder::new(rank, BlockRole::SharedExpert, rows(rank));
    let activated = expert.activate(&mut block);
    let x = block.linear(activated, expert.down_projection());
    let Some(gate_name) = layout.shared_gate else {
        let out = block.output();
        block.push(Node::Add { x, out });
        return block.finish();
    };
    let input = block.input();
    let gate = block.activation(activated.slot, 1);
    block.linear_into(input, replicated(rank, gate_name, 1), gate);
    let out = block.output();
    block.push(Node::Gate {
        gating: Gating::AddScaled,
        x,
        gate,
        out,
    });
    block.finish()
}

fn rows(rank: ShardRank) -> RowCount {
    if rank.shard.dispatches_tokens() {
        RowCount::TokensPerRank
    } else {
        RowCount::Tokens
    }
}

/// A small projection from the hidden state, which every rank has whole and no checkpoint quantises.
fn replicated(rank: ShardRank, name: &'static str, outputs: usize) -> MatrixWeight {
    let tensor = TensorSlice::whole(name, &[outputs, rank.hidden()]);
    MatrixWeight::of_rows(vec![tensor], WeightFormat::Bf16).never_quantized()
}

/// The gate and up projections of this rank's experts, and their down projections.
fn expert_stacks(rank: ShardRank, moe: Moe, format: WeightFormat) -> [MatrixWeight; 2] {
    let hidden = rank.hidden();
    let whole_width = rank.shard.model.moe.unwrap_or(moe).width;
    let (own_experts, slice) = rank.shard.experts_of(rank.index);
    let first_row = slice * moe.width;
    let [gate, up, down] = rank.family().moe.expert;
    let expert = GatedMlp {
        gate,
        up,
        down,
        hidden,
        whole_width,
        own: span(first_row, moe.width),
        format,
    };

    // A fused tensor has each expert's gate rows and then its up rows.
    let fused_gate_up = [first_row, whole_width + first_row].map(|start| {
        let shape = [2 * whole_width, hidden];
        TensorSlice::new("experts.gate_up_proj", &shape, span(start, moe.width))
    });
    let fused_down = TensorSlice::whole("experts.down_proj", &[hidden, whole_width]);
    let stacked = |matrix, fused| MatrixWeight {
        experts: Some(ExpertStack {
            own: own_experts.clone(),
            total: moe.experts,
            fused,
        }),
        ..matrix
    };
    [
        stacked(expert.gate_up_projection(), fused_gate_up.into()),
        stacked(expert.down_projection(), vec![fused_down]),
    ]
}

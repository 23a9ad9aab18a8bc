//! The kinds of computation that blocks are made of, and the activations that pass between them.

use crate::backend::Gating;
use crate::{Bytes, Gdn, Heads, Latent, WeightFormat};

/// A buffer of activations, with a row for each token. Blocks hand their results on in the named slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Slot {
    /// What the next norm adds to the residual stream.
    Update,
    /// This rank's term of the update, where several ranks each have one.
    PartialUpdate,
    /// The normalised residual stream, which is the input of a mixer, an MLP or the head.
    Normed,
    /// The rows of `Normed` that need logits.
    Selected,
    /// The hidden states that the MTP head goes on from: `Normed` after the trunk, and `Selected` after its own pass.
    PreviousHidden,
    /// The logits, in float32.
    Logits,
    /// Zeros but for this rank's part of the logits, where several ranks each have one.
    PartialLogits,
    /// Lives within one block. All blocks use the same temporaries, from the first on. Each number that a node writes
    /// there is read by at most one node, so that a backend may fuse the two.
    Temporary(usize),
    /// The same in float32.
    FloatTemporary(usize),
}

impl Slot {
    /// Whether it holds float32, whatever the format of other activations.
    pub fn is_float32(self) -> bool {
        matches!(
            self,
            Self::Logits | Self::PartialLogits | Self::FloatTemporary(_)
        )
    }
}

/// Some columns of a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Activation {
    pub slot: Slot,
    /// Numbers in a whole row.
    pub stride: usize,
    pub first_column: usize,
    pub width: usize,
}

impl Activation {
    #[must_use]
    pub(super) fn columns(self, first: usize, width: usize) -> Self {
        Self {
            first_column: self.first_column + first,
            width,
            ..self
        }
    }
}

/// One of a block's matrices, with what the cost of multiplying by it depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixRef {
    /// Its place in [`Block::matrices`](super::Block::matrices).
    pub index: usize,
    pub outputs: usize,
    pub inputs: usize,
    pub format: WeightFormat,
}

/// A place in [`Block::vectors`](super::Block::vectors).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VectorRef(pub usize);

/// One computation of a block. The [calls](crate::backend::Call) that nodes become define the arithmetic.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Node {
    /// Looks each token up in this rank's rows of a table.
    Embed { table: MatrixRef, out: Activation },
    /// Adds `x` to the residual stream, which the first such node of a pass begins, and takes the RMS norm of the sum.
    AddNorm {
        x: Activation,
        weight: VectorRef,
        out: Activation,
    },
    /// The RMS norm of `x` alone. The kernel leaves a float32 copy of `x` in `scratch`.
    Norm {
        x: Activation,
        weight: VectorRef,
        scratch: Activation,
        out: Activation,
    },
    /// `out = x weightᵀ`.
    Linear {
        x: Activation,
        weight: MatrixRef,
        out: Activation,
    },
    /// Adds one of [`Block::biases`](super::Block::biases) to each row of `out`, through a copy of it in each row of
    /// `scratch`. Serving engines do this within the product before it.
    AddBias {
        bias: usize,
        scratch: Activation,
        out: Activation,
    },
    /// `out += x`.
    Add { x: Activation, out: Activation },
    /// Normalises and rotates the queries and keys in `x`, and writes its keys and values to the block's cache.
    Rotary {
        x: Activation,
        qk_norms: Option<VectorRef>,
        queries: Activation,
    },
    /// Causal attention over the block's cache, or over its latest `window` tokens.
    Attention {
        heads: Heads,
        window: Option<u32>,
        /// For each head, a logit that takes part in the softmax and has no value.
        sinks: Option<VectorRef>,
        queries: Activation,
        out: Activation,
    },
    /// Rotates so many numbers of `queries` and `rope_key`, and writes the latter and `latent` to the block's cache.
    LatentRotary {
        queries: Activation,
        latent: Activation,
        rope_key: Activation,
        rotated: usize,
    },
    /// Causal attention over the block's cached latents, which `kv_up` turns into each head's keys and values.
    LatentAttention {
        heads: usize,
        latent: Latent,
        kv_up: MatrixRef,
        queries: Activation,
        out: Activation,
    },
    /// A causal convolution, which keeps its latest inputs in the block's cache.
    Conv {
        x: Activation,
        filters: VectorRef,
        out: Activation,
    },
    /// The gated delta rule, which keeps its state in the block's cache.
    DeltaRule {
        gdn: Gdn,
        x: Activation,
        gates: Activation,
        decay: VectorRef,
        out: Activation,
    },
    /// The RMS norm of each head of `x`, times the SiLU of `gate`.
    GatedNorm {
        x: Activation,
        gate: Activation,
        weight: VectorRef,
        head_dim: usize,
        out: Activation,
    },
    /// Multiplies `x` by a function of `gate`.
    Gate {
        gating: Gating,
        x: Activation,
        gate: Activation,
        out: Activation,
    },
    /// The routed experts, with whatever brings tokens and offloaded weights to them.
    Experts(ExpertsNode),
    /// Picks out the rows that need logits.
    Select { x: Activation, out: Activation },
    /// Finds each row's best token.
    Argmax { logits: Activation },
    /// Sums `x` over the tensor-parallel ranks.
    AllReduce { x: Activation, out: Activation },
    /// Gives every tensor-parallel rank all of `x`, of which each has a part, and zeros elsewhere.
    AllGather { x: Activation, out: Activation },
    /// Reads offloaded weights from host memory.
    HostRead { bytes: Bytes },
}

/// Sends each row of `x` to the `top_k` experts with the largest `logits`, and sums their weighted outputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertsNode {
    pub x: Activation,
    pub logits: Activation,
    pub top_k: usize,
    /// Whether the chosen experts' weights are scaled to sum to one.
    pub renormalize: bool,
    /// The first of the experts that this rank has.
    pub first_expert: usize,
    pub gate_up: MatrixRef,
    pub down: MatrixRef,
    pub out: Activation,
    /// Whether the host has their weights, and computes with them.
    pub is_on_host: bool,
}

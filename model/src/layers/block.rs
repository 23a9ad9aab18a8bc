//! A block: one rank's weights for a part of a layer, and what it computes with them.

use super::node::{Node, Slot};
use super::tensors::{MatrixWeight, VectorWeight};
use crate::{Bytes, Gdn, Heads, Latent, WeightFormat};

/// What a block is for, which says where the memory plan counts its weights. Operations are listed, and so their times
/// are added up, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BlockRole {
    Embedding,
    Norm,
    /// Joins the ranks' terms of an update.
    Reduce,
    Attention,
    Gdn,
    DenseMlp,
    /// The router and the routed experts.
    Moe,
    /// Serving engines may run it beside the routed experts, so its time is kept apart.
    SharedExpert,
    /// Joins the MTP head's two inputs.
    MtpInput,
    Head,
}

impl BlockRole {
    /// Whether its weight is a table with a row for each token of the vocabulary. The MTP head uses the trunk's.
    pub fn is_vocabulary_table(self) -> bool {
        matches!(self, Self::Embedding | Self::Head)
    }
}

/// Which rows a block works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowCount {
    /// Every token of the step.
    Tokens,
    /// An equal part of the tokens on each tensor-parallel rank.
    TokensPerRank,
    /// The positions that need logits.
    Samples,
}

/// What a block keeps of a request from one step to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheKind {
    /// Each token's keys and values.
    Kv(Heads),
    /// Each token's latent, from which all heads' keys and values follow.
    Latent(Latent),
    /// A recurrent state, and the convolution's latest inputs.
    State(Gdn),
}

/// One rank's share of a part of a layer. Blocks that compare equal cost the same, whichever layers they are in.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub role: BlockRole,
    pub rows: RowCount,
    pub cache: Option<CacheKind>,
    /// What it computes, in order.
    pub nodes: Vec<Node>,
    pub matrices: Vec<MatrixWeight>,
    pub vectors: Vec<VectorWeight>,
    /// What [`Node::AddBias`] adds.
    pub biases: Vec<VectorWeight>,
    /// The slots that it uses, each with the numbers in a row. A slot may come more than once.
    pub slots: Vec<(Slot, usize)>,
}

impl Block {
    pub(super) fn move_experts_to_host(&mut self) {
        for node in &mut self.nodes {
            if let Node::Experts(experts) = node {
                experts.is_on_host = true;
            }
        }
    }

    /// Whether the host has its routed experts, and computes with them.
    pub fn has_experts_on_host(&self) -> bool {
        let mut nodes = self.nodes.iter();
        nodes.any(|node| matches!(node, Node::Experts(experts) if experts.is_on_host))
    }

    /// The bytes of all its weights.
    pub(crate) fn weight_bytes(&self) -> Bytes {
        // Checkpoints store small weights in 16 bits, and serving engines keep them so.
        WeightFormat::Bf16.size(1, self.small_weights())
            + self.matrix_bytes(|matrix| !matrix.is_tied)
    }

    pub(crate) fn parameters(&self) -> usize {
        self.small_weights() + self.matrix_weights(|matrix| !matrix.is_tied)
    }

    /// The parameters of its routed experts alone. The only vectors beside those are their biases.
    pub(crate) fn expert_parameters(&self) -> usize {
        if self.role != BlockRole::Moe {
            return 0;
        }
        let biases: usize = self.vectors.iter().map(VectorWeight::numbers).sum();
        biases + self.matrix_weights(|matrix| matrix.experts.is_some())
    }

    fn small_weights(&self) -> usize {
        self.vectors
            .iter()
            .chain(&self.biases)
            .map(VectorWeight::numbers)
            .sum()
    }

    fn matrix_weights(&self, is_counted: impl Fn(&MatrixWeight) -> bool) -> usize {
        let counted = self.matrices.iter().filter(|matrix| is_counted(matrix));
        counted
            .map(|matrix| matrix.count() * matrix.weights())
            .sum()
    }

    /// The bytes of its routed experts alone.
    pub(crate) fn expert_bytes(&self) -> Bytes {
        self.matrix_bytes(|matrix| matrix.experts.is_some())
    }

    /// Scales make a weight a fraction of a byte long, so like matrices are added up before their size is rounded.
    fn matrix_bytes(&self, is_counted: impl Fn(&MatrixWeight) -> bool) -> Bytes {
        let mut groups: Vec<(&MatrixWeight, usize)> = Vec::new();
        for matrix in self.matrices.iter().filter(|matrix| is_counted(matrix)) {
            let weights = matrix.weights();
            let is_like = |other: &MatrixWeight| {
                other.storage == matrix.storage && other.count() == matrix.count()
            };
            match groups.iter_mut().find(|(first, _)| is_like(first)) {
                Some((_, total)) => *total += weights,
                None => groups.push((matrix, weights)),
            }
        }
        groups
            .into_iter()
            .map(|(first, weights)| first.storage.size(weights) * first.count())
            .sum()
    }
}

//! The means with which each block's file writes its description.

use std::ops::Range;

use super::block::{Block, BlockRole, CacheKind, RowCount};
use super::node::{Activation, MatrixRef, Node, Slot, VectorRef};
use super::tensors::{MatrixWeight, TensorSlice, Transform, VectorSlice, VectorWeight, span};
use crate::architectures::Family;
use crate::quantization::Exception;
use crate::{Shard, WeightFormat};

/// The tensor-parallel rank that a block is described for.
#[derive(Clone, Copy)]
pub(super) struct ShardRank<'a> {
    pub(super) shard: &'a Shard,
    pub(super) index: usize,
    /// The matrices of the layer at hand that are not stored as the others of their kind.
    pub(super) exceptions: &'a [Exception],
}

impl<'a> ShardRank<'a> {
    /// For the blocks outside the layers.
    pub(super) fn new(shard: &'a Shard, index: usize) -> Self {
        Self {
            shard,
            index,
            exceptions: &shard.model.exceptions.outside_layers,
        }
    }

    pub(super) fn family(self) -> &'static Family {
        self.shard.model.architecture.family()
    }

    pub(super) fn hidden(self) -> usize {
        self.shard.model.hidden
    }

    /// This rank's part of a dimension of which each rank has `len`.
    pub(super) fn own(self, len: usize) -> Range<usize> {
        span(self.index * len, len)
    }

    /// This rank's rows of a projection, of whose outputs each rank has `width`.
    pub(super) fn column_parallel(
        self,
        name: &'static str,
        width: usize,
        inputs: usize,
        format: WeightFormat,
    ) -> MatrixWeight {
        let tensor = TensorSlice::new(name, &[width * self.shard.ranks, inputs], self.own(width));
        MatrixWeight::of_rows(vec![tensor], format)
    }

    /// This rank's columns of a projection back to the hidden state, of whose inputs each rank has `width`.
    pub(super) fn row_parallel(
        self,
        name: &'static str,
        width: usize,
        format: WeightFormat,
    ) -> MatrixWeight {
        let tensor = TensorSlice::whole(name, &[self.hidden(), width * self.shard.ranks]);
        MatrixWeight::of_columns(tensor, self.own(width), format)
    }

    /// The weights of some RMS norms, one after another, as the factors that kernels multiply by.
    pub(super) fn norm_weights(self, names: &[&'static str], width: usize) -> VectorWeight {
        let (transform, typical) = if self.family().norm_adds_one {
            (Transform::AddOne, 0.0)
        } else {
            (Transform::Identity, 1.0)
        };
        VectorWeight::new(names.iter().map(|name| VectorSlice {
            tensor: TensorSlice::whole(name, &[width]),
            transform,
            typical,
        }))
    }
}

/// A block whose nodes are being listed.
pub(super) struct BlockBuilder<'a> {
    rank: ShardRank<'a>,
    block: Block,
    temporaries: usize,
    float_temporaries: usize,
}

impl<'a> BlockBuilder<'a> {
    pub(super) fn new(rank: ShardRank<'a>, role: BlockRole, rows: RowCount) -> Self {
        let block = Block {
            role,
            rows,
            cache: None,
            nodes: Vec::new(),
            matrices: Vec::new(),
            vectors: Vec::new(),
            biases: Vec::new(),
            slots: Vec::new(),
        };
        Self {
            rank,
            block,
            temporaries: 0,
            float_temporaries: 0,
        }
    }

    pub(super) fn finish(self) -> Block {
        self.block
    }

    pub(super) fn push(&mut self, node: Node) {
        self.block.nodes.push(node);
    }

    /// Gives the block a cache in the pool.
    pub(super) fn cache(&mut self, kind: CacheKind) {
        self.block.cache = Some(kind);
    }

    pub(super) fn matrix(&mut self, mut weight: MatrixWeight) -> MatrixRef {
        if let Some(storage) = Exception::find(self.rank.exceptions, self.block.role, &weight) {
            weight.storage = storage;
        }
        let matrix = MatrixRef {
            index: self.block.matrices.len(),
            outputs: weight.outputs(),
            inputs: weight.columns.len(),
            format: weight.storage.format,
        };
        self.block.matrices.push(weight);
        matrix
    }

    pub(super) fn vector(&mut self, weight: VectorWeight) -> VectorRef {
        let vector = VectorRef(self.block.vectors.len());
        self.block.vectors.push(weight);
        vector
    }

    /// Rows of `width` numbers in a slot. A temporary that is no longer read may be taken again, to save memory.
    pub(super) fn activation(&mut self, slot: Slot, width: usize) -> Activation {
        self.block.slots.push((slot, width));
        Activation {
            slot,
            stride: width,
            first_column: 0,
            width,
        }
    }

    /// Rows as wide as the residual stream.
    pub(super) fn hidden_states(&mut self, slot: Slot) -> Activation {
        self.activation(slot, self.rank.hidden())
    }

    /// What a mixer or an MLP reads.
    pub(super) fn input(&mut self) -> Activation {
        self.hidden_states(Slot::Normed)
    }

    /// Where a mixer or an MLP writes this rank's term of the update. A lone rank's term is the update itself.
    pub(super) fn output(&mut self) -> Activation {
        match self.rank.shard.ranks {
            1 => self.hidden_states(Slot::Update),
            _ => self.hidden_states(Slot::PartialUpdate),
        }
    }

    pub(super) fn temporary(&mut self, width: usize) -> Activation {
        let slot = Slot::Temporary(self.temporaries);
        self.temporaries += 1;
        self.activation(slot, width)
    }

    pub(super) fn float_temporary(&mut self, width: usize) -> Activation {
        let slot = Slot::FloatTemporary(self.float_temporaries);
        self.float_temporaries += 1;
        self.activation(slot, width)
    }

    pub(super) fn linear_into(&mut self, x: Activation, weight: MatrixWeight, out: Activation) {
        let weight = self.matrix(weight);
        self.push(Node::Linear { x, weight, out });
    }

    /// Multiplies into a new temporary.
    pub(super) fn linear(&mut self, x: Activation, weight: MatrixWeight) -> Activation {
        let out = self.temporary(weight.outputs());
        self.linear_into(x, weight, out);
        out
    }

    /// Multiplies into a new float32 temporary.
    pub(super) fn float_linear(&mut self, x: Activation, weight: MatrixWeight) -> Activation {
        let out = self.float_temporary(weight.outputs());
        self.linear_into(x, weight, out);
        out
    }

    /// Adds `bias` to each row of a projection's `output`.
    pub(super) fn add_bias(&mut self, output: Activation, bias: VectorWeight) {
        let node = Node::AddBias {
            bias: self.block.biases.len(),
            scratch: self.temporary(output.width),
            out: output,
        };
        self.block.biases.push(bias);
        self.push(node);
    }

    /// Takes the RMS norm of `x` alone.
    pub(super) fn norm_into(&mut self, x: Activation, weight: VectorWeight, out: Activation) {
        let node = Node::Norm {
            x,
            weight: self.vector(weight),
            scratch: self.float_temporary(x.width),
            out,
        };
        self.push(node);
    }

    /// Multiplies by a row-parallel projection, into the block's [output](Self::output).
    pub(super) fn project_out(&mut self, x: Activation, name: &'static str, format: WeightFormat) {
        let weight = self.rank.row_parallel(name, x.width, format);
        let out = self.output();
        self.linear_into(x, weight, out);
    }

    /// Sums the ranks' outputs into the update.
    pub(super) fn all_reduce_output(&mut self) {
        if self.rank.shard.ranks > 1 {
            let x = self.output();
            let out = self.hidden_states(Slot::Update);
            self.push(Node::AllReduce { x, out });
        }
    }
}

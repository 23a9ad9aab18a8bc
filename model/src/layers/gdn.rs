//! Gated DeltaNet: a causal convolution, the delta rule and a gated norm, between two projections.

use super::block::{Block, BlockRole, CacheKind, RowCount};
use super::builder::{BlockBuilder, ShardRank};
use super::node::Node;
use super::tensors::{
    MatrixWeight, RowRuns, TensorSlice, Transform, VectorSlice, VectorWeight, span,
};
use crate::architectures::GdnLayout;
use crate::{Gdn, WeightFormat};

// Where random weights lie: filters that keep activations near their size, and states that decay slowly.
const TYPICAL_FILTER: f32 = 0.3;
const TYPICAL_LOG_DECAY_RATE: f32 = -3.0;

/// `gdn` is this rank's heads.
pub(super) fn gdn(rank: ShardRank, gdn: Gdn, format: WeightFormat) -> Block {
    let weights = GdnWeights::new(rank, gdn);
    let channels = gdn.channels();
    let mut block = BlockBuilder::new(rank, BlockRole::Gdn, RowCount::Tokens);
    block.cache(CacheKind::State(gdn));

    let input = block.input();
    let projected = block.linear(input, weights.qkvz_projection(format));
    let gates = block.float_linear(input, weights.ba_projection());
    let filters = block.vector(weights.filters());
    let convolved = block.temporary(channels);
    block.push(Node::Conv {
        x: projected.columns(0, channels),
        filters,
        out: convolved,
    });
    let decay = block.vector(weights.decay());
    let mixed = block.temporary(gdn.values());
    block.push(Node::DeltaRule {
        gdn,
        x: convolved,
        gates,
        decay,
        out: mixed,
    });
    let norm = block.vector(weights.norm());
    let gated = block.activation(convolved.slot, gdn.values());
    block.push(Node::GatedNorm {
        x: mixed,
        gate: projected.columns(channels, gdn.values()),
        weight: norm,
        head_dim: gdn.value_dim,
        out: gated,
    });
    block.project_out(gated, "out_proj.weight", format);
    block.finish()
}

/// Finds a rank's heads in the checkpoint's tensors.
struct GdnWeights<'a> {
    rank: ShardRank<'a>,
    own: Gdn,
    whole: Gdn,
    layout: GdnLayout,
}

impl<'a> GdnWeights<'a> {
    fn new(rank: ShardRank<'a>, own: Gdn) -> Self {
        let whole = Gdn {
            key_heads: own.key_heads * rank.shard.ranks,
            value_heads: own.value_heads * rank.shard.ranks,
            ..own
        };
        Self {
            rank,
            own,
            whole,
            layout: rank.family().gdn_layout,
        }
    }

    /// Gives the queries, the keys, the values and the output's gate `z`.
    fn qkvz_projection(&self, format: WeightFormat) -> MatrixWeight {
        let hidden = self.rank.hidden();
        let slices = match self.layout {
            GdnLayout::Separate => {
                let qkv = self.own_channels("in_proj_qkv.weight", &[self.whole.channels(), hidden]);
                let z_rows = self.rank.own(self.own.values());
                let z =
                    TensorSlice::new("in_proj_z.weight", &[self.whole.values(), hidden], z_rows);
                qkv.into_iter().chain([z]).collect()
            }
            GdnLayout::ByKeyHead => {
                let keys = self.own.key_dim;
                let values = self.own.values() / self.own.key_heads;
                self.by_key_head("in_proj_qkvz.weight", &[keys, keys, values, values])
            }
        };
        MatrixWeight::of_rows(slices, format)
    }

    /// Gives the delta rule's gates: `b` for each value head, and then `a`.
    fn ba_projection(&self) -> MatrixWeight {
        let slices = match self.layout {
            GdnLayout::Separate => {
                let shape = [self.whole.value_heads, self.rank.hidden()];
                let slice =
                    |name| TensorSlice::new(name, &shape, self.rank.own(self.own.value_heads));
                vec![slice("in_proj_b.weight"), slice("in_proj_a.weight")]
            }
            GdnLayout::ByKeyHead => {
                let value_heads = self.own.value_heads / self.own.key_heads;
                self.by_key_head("in_proj_ba.weight", &[value_heads, value_heads])
            }
        };
        MatrixWeight::of_rows(slices, WeightFormat::Bf16).never_quantized()
    }

    /// The checkpoint has each channel's taps together, and kernels read each tap's channels together.
    fn filters(&self) -> VectorWeight {
        let shape = [self.whole.channels(), 1, self.own.conv_kernel];
        let slices = self.own_channels("conv1d.weight", &shape);
        let mut filters = VectorWeight::new(slices.map(|tensor| VectorSlice {
            tensor,
            transform: Transform::Identity,
            typical: TYPICAL_FILTER,
        }));
        filters.is_transposed = true;
        filters
    }

    /// `-exp(A_log)` for each value head, and then `dt_bias`.
    fn decay(&self) -> VectorWeight {
        let shape = [self.whole.value_heads];
        let own_heads = |name| TensorSlice::new(name, &shape, self.rank.own(self.own.value_heads));
        let rates = VectorSlice {
            tensor: own_heads("A_log"),
            transform: Transform::NegatedExp,
            typical: TYPICAL_LOG_DECAY_RATE,
        };
        let biases = VectorSlice {
            tensor: own_heads("dt_bias"),
            transform: Transform::Identity,
            typical: 0.0,
        };
        VectorWeight::new([rates, biases])
    }

    /// This norm multiplies by its weight as stored, even in a family whose other norms add one.
    fn norm(&self) -> VectorWeight {
        VectorWeight::new([VectorSlice {
            tensor: TensorSlice::whole("norm.weight", &[self.own.value_dim]),
            transform: Transform::Identity,
            typical: 1.0,
        }])
    }

    /// This rank's rows of a tensor that has all queries, all keys and all values.
    fn own_channels(&self, name: &'static str, shape: &[usize]) -> [TensorSlice; 3] {
        let all_keys = self.whole.key_heads * self.whole.key_dim;
        let keys = self.rank.own(self.own.key_heads * self.own.key_dim);
        let values = self.rank.own(self.own.values());
        let rows = [
            span(keys.start, keys.len()),
            span(all_keys + keys.start, keys.len()),
            span(2 * all_keys + values.start, values.len()),
        ];
        rows.map(|rows| TensorSlice::new(name, shape, rows))
    }

    /// This rank's rows, part by part, of a projection in which each key head has parts of these sizes together.
    fn by_key_head(&self, name: &'static str, part_sizes: &[usize]) -> Vec<TensorSlice> {
        let rows_per_head: usize = part_sizes.iter().sum();
        let shape = [self.whole.key_heads * rows_per_head, self.rank.hidden()];
        let mut start = self.rank.own(self.own.key_heads).start * rows_per_head;
        let mut slices = Vec::new();
        for &len in part_sizes {
            let rows = RowRuns {
                start,
                len,
                stride: rows_per_head,
                count: self.own.key_heads,
            };
            slices.push(TensorSlice::new(name, &shape, rows));
            start += len;
        }
        slices
    }
}

//! The vision tower's matrices, and the bytes and operations that follow from them.
//!
//! The tower is not made of blocks, since the engine runs all but these matrices on the host.

use twinfer_scheduler::Chunk;

use crate::{Bytes, Dtype, Heads, Op, Pointwise, Ragged, Shard, Vision, WeightFormat};

const COLOURS: usize = 3;

/// How a serving engine splits a projection over tensor-parallel ranks.
#[derive(Clone, Copy, Debug)]
enum Split {
    Replicated,
    ByOutputs,
    ByInputs,
}

/// A projection of the tower. It has a bias.
#[derive(Clone, Debug)]
pub struct TowerMatrix {
    /// Its module within the tower, or within one of the tower's layers.
    pub name: &'static str,
    /// The shape of its tensor, outputs first.
    pub shape: Vec<usize>,
    split: Split,
}

impl TowerMatrix {
    pub fn outputs(&self) -> usize {
        self.shape[0]
    }

    pub fn inputs(&self) -> usize {
        self.shape[1..].iter().product()
    }

    fn gemm(&self, rows: u32, ranks: usize) -> Op {
        let (n, k) = match self.split {
            Split::Replicated => (self.outputs(), self.inputs()),
            Split::ByOutputs => (self.outputs() / ranks, self.inputs()),
            Split::ByInputs => (self.outputs(), self.inputs() / ranks),
        };
        Op::Gemm {
            m: rows,
            n: n.max(1),
            k: k.max(1),
            weights: WeightFormat::Bf16,
        }
    }
}

/// Every projection of the tower. Each of its layers has its own of the middle four.
#[derive(Clone, Debug)]
pub struct TowerMatrices {
    pub patch_embedding: TowerMatrix,
    pub qkv: TowerMatrix,
    pub attention_out: TowerMatrix,
    pub mlp_up: TowerMatrix,
    pub mlp_down: TowerMatrix,
    pub merger_up: TowerMatrix,
    pub merger_down: TowerMatrix,
    /// A tower that pools its patches has no `merger_up`.
    pools_patches: bool,
}

impl TowerMatrices {
    /// `text_hidden` is the width of the language model that the tower feeds.
    pub fn new(tower: Vision, text_hidden: usize) -> Self {
        use Split::{ByInputs, ByOutputs, Replicated};
        let hidden = tower.hidden;
        let merged = if tower.pools_patches {
            hidden
        } else {
            hidden * tower.merge * tower.merge
        };
        let patches = [hidden, COLOURS, tower.frames, tower.patch, tower.patch];
        let matrix = |name, shape: &[usize], split| TowerMatrix {
            name,
            shape: shape.into(),
            split,
        };
        Self {
            patch_embedding: matrix("patch_embed.proj", &patches, Replicated),
            qkv: matrix("attn.qkv", &[3 * hidden, hidden], ByOutputs),
            attention_out: matrix("attn.proj", &[hidden, hidden], ByInputs),
            mlp_up: matrix("mlp.linear_fc1", &[tower.mlp_width, hidden], ByOutputs),
            mlp_down: matrix("mlp.linear_fc2", &[hidden, tower.mlp_width], ByInputs),
            merger_up: matrix("merger.linear_fc1", &[merged, merged], ByOutputs),
            merger_down: matrix("merger.linear_fc2", &[text_hidden, merged], ByInputs),
            pools_patches: tower.pools_patches,
        }
    }

    /// Those that each layer has.
    pub fn per_layer(&self) -> [&TowerMatrix; 4] {
        [&self.qkv, &self.attention_out, &self.mlp_up, &self.mlp_down]
    }

    /// Those before and after the layers.
    pub fn outside_layers(&self) -> Vec<&TowerMatrix> {
        let mut matrices = vec![&self.patch_embedding];
        matrices.extend(self.merger());
        matrices
    }

    fn merger(&self) -> Vec<&TowerMatrix> {
        if self.pools_patches {
            vec![&self.merger_down]
        } else {
            vec![&self.merger_up, &self.merger_down]
        }
    }
}

/// The bytes of a rank's matrices as the engine loads them, which splits each by its outputs.
pub(crate) fn tower_bytes(tower: Vision, shard: &Shard, rank: usize) -> Bytes {
    let matrices = TowerMatrices::new(tower, shard.model.hidden);
    let bytes = |matrix: &TowerMatrix| {
        let rows = shard.tower_rows_of(rank, matrix.outputs());
        WeightFormat::Bf16.size(rows.len(), matrix.inputs())
    };
    let layer: Bytes = matrices.per_layer().into_iter().map(bytes).sum();
    let others: Bytes = matrices.outside_layers().into_iter().map(bytes).sum();
    layer * tower.depth + others
}

/// What a serving engine runs for images of so many tokens each.
pub(crate) fn tower_operations(
    tower: Vision,
    shard: &Shard,
    images: &[u32],
    emit: &mut impl FnMut(Op, usize),
) {
    let Vision { hidden, depth, .. } = tower;
    let ranks = shard.ranks;
    let matrices = TowerMatrices::new(tower, shard.model.hidden);
    let tokens: u32 = images.iter().sum();
    let patches = patches(tower, tokens);
    let pointwise = |kind, width| Op::Pointwise {
        kind,
        rows: patches,
        width,
    };

    emit(matrices.patch_embedding.gemm(patches, ranks), 1);
    emit(matrices.qkv.gemm(patches, ranks), depth);
    emit(pointwise(Pointwise::Rotary, 3 * hidden / ranks), depth);
    emit(attention(tower, ranks, images), depth);
    emit(matrices.attention_out.gemm(patches, ranks), depth);
    emit(matrices.mlp_up.gemm(patches, ranks), depth);
    emit(pointwise(Pointwise::Swiglu, tower.mlp_width / ranks), depth);
    emit(matrices.mlp_down.gemm(patches, ranks), depth);
    emit(pointwise(Pointwise::Norm, hidden), 2 * depth + 1);
    if ranks > 1 {
        let bytes = Dtype::Bf16.size() * patches as usize * hidden;
        emit(Op::AllReduce { bytes, ranks }, 2 * depth);
    }
    for matrix in matrices.merger() {
        emit(matrix.gemm(tokens, ranks), 1);
    }
}

fn patches(tower: Vision, tokens: u32) -> u32 {
    tokens.saturating_mul((tower.merge * tower.merge) as u32)
}

fn attention(tower: Vision, ranks: usize, images: &[u32]) -> Op {
    let mut batch = Ragged::of(images.iter().map(|&tokens| Chunk {
        start: 0,
        tokens: patches(tower, tokens),
    }));
    // Every patch sees every other of its image, which is twice the pairs of causal attention.
    batch.pairs *= 2;
    let own_heads = tower.heads.div_ceil(ranks);
    Op::AttentionPrefill {
        heads: Heads {
            query: own_heads,
            kv: own_heads,
            dim: tower.hidden / tower.heads,
        },
        cache: Dtype::Bf16,
        batch,
    }
}

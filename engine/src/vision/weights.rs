//! Loads one rank's share of the vision tower.

use ndarray::{Array1, Array2};
use twinfer_model::layers::{TowerMatrices, TowerMatrix};
use twinfer_model::{Shard, TensorRows, Vision, WeightFormat};

use super::linear::TowerLinear;
use super::math::LayerNorm;
use crate::error::Result;
use crate::loader::Loader;

/// What the names of the tower's tensors begin with.
const ROOT: &str = "model.visual";

pub(super) struct TowerLayer {
    pub(super) attention_norm: LayerNorm,
    pub(super) qkv: TowerLinear,
    pub(super) attention_out: TowerLinear,
    pub(super) mlp_norm: LayerNorm,
    pub(super) mlp_up: TowerLinear,
    pub(super) mlp_down: TowerLinear,
}

pub(super) struct TowerWeights {
    pub(super) patch_embedding: TowerLinear,
    /// A row for each place in a square of patches.
    pub(super) positions: Array2<f32>,
    pub(super) layers: Vec<TowerLayer>,
    pub(super) merger_norm: LayerNorm,
    pub(super) merger_up: TowerLinear,
    pub(super) merger_down: TowerLinear,
}

pub(super) struct TowerLoader<'a, 'b> {
    pub(super) loader: &'a mut Loader<'b>,
    pub(super) shard: &'a Shard,
    pub(super) rank: usize,
    pub(super) spec: Vision,
    pub(super) matrices: &'a TowerMatrices,
}

impl TowerLoader<'_, '_> {
    pub(super) fn load(mut self) -> Result<TowerWeights> {
        let matrices = self.matrices;
        Ok(TowerWeights {
            patch_embedding: self.linear(ROOT, &matrices.patch_embedding)?,
            positions: self.positions()?,
            layers: (0..self.spec.depth)
                .map(|index| self.layer(&format!("{ROOT}.blocks.{index}")))
                .collect::<Result<_>>()?,
            merger_norm: self.norm(&format!("{ROOT}.merger.norm"))?,
            merger_up: self.linear(ROOT, &matrices.merger_up)?,
            merger_down: self.linear(ROOT, &matrices.merger_down)?,
        })
    }

    fn layer(&mut self, path: &str) -> Result<TowerLayer> {
        let matrices = self.matrices;
        Ok(TowerLayer {
            attention_norm: self.norm(&format!("{path}.norm1"))?,
            qkv: self.linear(path, &matrices.qkv)?,
            attention_out: self.linear(path, &matrices.attention_out)?,
            mlp_norm: self.norm(&format!("{path}.norm2"))?,
            mlp_up: self.linear(path, &matrices.mlp_up)?,
            mlp_down: self.linear(path, &matrices.mlp_down)?,
        })
    }

    fn positions(&mut self) -> Result<Array2<f32>> {
        let shape = [self.spec.table_side.pow(2), self.spec.hidden];
        let name = format!("{ROOT}.pos_embed.weight");
        let numbers = self.loader.floats(&name, &shape, 0.0)?;
        Ok(Array2::from_shape_vec(shape, numbers).expect("the loader has checked the shape"))
    }

    fn norm(&mut self, path: &str) -> Result<LayerNorm> {
        Ok(LayerNorm {
            weight: self.vector(&format!("{path}.weight"), self.spec.hidden, 1.0)?,
            bias: self.vector(&format!("{path}.bias"), self.spec.hidden, 0.0)?,
        })
    }

    fn linear(&mut self, parent: &str, matrix: &TowerMatrix) -> Result<TowerLinear> {
        let path = format!("{parent}.{}", matrix.name);
        let inputs = matrix.inputs();
        let own = TensorRows {
            name: format!("{path}.weight"),
            shape: matrix.shape.clone(),
            rows: self.shard.tower_rows_of(self.rank, matrix.outputs()),
            row_len: inputs,
        };
        Ok(TowerLinear {
            first_output: own.rows.start,
            matrix: self
                .loader
                .matrix(&[own], 0..inputs, 1, WeightFormat::Bf16)?,
            bias: self.vector(&format!("{path}.bias"), matrix.outputs(), 0.0)?,
        })
    }

    fn vector(&mut self, name: &str, len: usize, typical: f32) -> Result<Array1<f32>> {
        Ok(self.loader.floats(name, &[len], typical)?.into())
    }
}

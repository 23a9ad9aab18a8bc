//! Loads one rank's share of the vision tower.

use ndarray::Array2;
use twinfer_model::backend::Buffer;
use twinfer_model::layers::{TowerMatrices, TowerMatrix};
use twinfer_model::{Shard, TensorRows, Vision, WeightFormat};

use super::linear::TowerLinear;
use crate::error::Result;
use crate::loader::{Loader, Side};

/// What the names of the tower's tensors begin with.
const ROOT: &str = "model.visual";

/// Each norm has its weight and then its bias.
pub(super) struct TowerLayer {
    pub(super) attention_norm: Buffer,
    pub(super) qkv: TowerLinear,
    pub(super) attention_out: TowerLinear,
    pub(super) mlp_norm: Buffer,
    pub(super) mlp_up: TowerLinear,
    pub(super) mlp_down: TowerLinear,
}

pub(super) struct TowerWeights {
    pub(super) patch_embedding: TowerLinear,
    pub(super) layers: Vec<TowerLayer>,
    pub(super) merger_norm: Buffer,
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

    pub(super) fn positions(&mut self) -> Result<Array2<f32>> {
        let shape = [self.spec.table_side.pow(2), self.spec.hidden];
        let name = format!("{ROOT}.pos_embed.weight");
        let numbers = self.loader.floats(&name, &shape, 0.0)?;
        Ok(Array2::from_shape_vec(shape, numbers).expect("the loader has checked the shape"))
    }

    fn norm(&mut self, path: &str) -> Result<Buffer> {
        let shape = [self.spec.hidden];
        let weight = self.loader.floats(&format!("{path}.weight"), &shape, 1.0)?;
        let bias = self.loader.floats(&format!("{path}.bias"), &shape, 0.0)?;
        self.upload(&[weight, bias].concat())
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
        let outputs = matrix.outputs();
        let bias = self
            .loader
            .floats(&format!("{path}.bias"), &[outputs], 0.0)?;
        Ok(TowerLinear {
            outputs,
            first_output: own.rows.start,
            matrix: self
                .loader
                .matrix(&[own], 0..inputs, 1, WeightFormat::Bf16, Side::Device)?,
            bias: self.upload(&bias)?,
        })
    }

    /// The memory plan counts only the tower's matrices, so this does not count as loaded.
    fn upload(&mut self, numbers: &[f32]) -> Result<Buffer> {
        Ok(self.loader.backend.upload(bytemuck::cast_slice(numbers))?)
    }
}

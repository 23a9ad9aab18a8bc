//! The forward pass of Qwen3.5's vision tower. The host cuts a picture into [patches], and all else runs on the backend.

mod linear;
mod patches;
mod weights;

use twinfer_model::backend::{
    AfterBias, Backend, Buffer, Call, ExtendedCall, FullAttention, LayerNorm,
    Result as BackendResult, Rotate, View, read_rows,
};
use twinfer_model::layers::TowerMatrices;
use twinfer_model::{Dtype, Shard, Vision};

use self::linear::{CHUNK_ROWS, Projector, TowerLinear};
use self::patches::{PatchPlace, Patches};
use self::weights::{TowerLayer, TowerLoader, TowerWeights};
use crate::error::{EngineError, Result};
use crate::loader::Loader;
use crate::request::Picture;

const LAYER_NORM_EPS: f32 = 1e-6;

/// One rank's share of the tower.
pub(crate) struct Tower {
    spec: Vision,
    /// The format of activations.
    dtype: Dtype,
    patches: Patches,
    weights: TowerWeights,
    projector: Projector,
    /// A chunk on its way into a projection, and between the two of an MLP.
    input: Buffer,
    inner: Buffer,
    picture: PictureBuffers,
}

/// What has a row for each patch of a picture.
#[derive(Clone, Copy)]
struct PictureBuffers {
    capacity: usize,
    residual: View,
    angles: View,
    qkv: View,
    attended: View,
}

impl PictureBuffers {
    fn new(backend: &mut dyn Backend, spec: Vision, capacity: usize) -> BackendResult<Self> {
        let activations = backend.info().activations;
        let mut rows = |dtype: Dtype, width: usize| {
            let buffer = backend.alloc(capacity * width * dtype.width());
            buffer.map(|buffer| View::new(buffer, dtype, width))
        };
        Ok(Self {
            capacity,
            residual: rows(Dtype::F32, spec.hidden)?,
            angles: rows(Dtype::F32, spec.hidden / spec.heads)?,
            qkv: rows(Dtype::F32, 3 * spec.hidden)?,
            attended: rows(activations, spec.hidden)?,
        })
    }
}

/// Some consecutive rows.
#[derive(Clone, Copy)]
struct RowChunk {
    first: usize,
    rows: usize,
}

impl RowChunk {
    /// Cuts `rows` into chunks that are multiplied at once.
    fn all(rows: usize) -> impl Iterator<Item = Self> {
        (0..rows).step_by(CHUNK_ROWS).map(move |first| Self {
            first,
            rows: CHUNK_ROWS.min(rows - first),
        })
    }

    fn of(self, view: View) -> View {
        View {
            offset: view.row(self.first).start,
            ..view
        }
    }
}

impl Tower {
    pub(crate) fn load(
        loader: &mut Loader,
        shard: &Shard,
        rank: usize,
        spec: Vision,
        max_pixels: u32,
    ) -> Result<Self> {
        // Half of a head's pairs turn with the row and half with the column, so its size is a multiple of 4.
        if !spec.hidden.is_multiple_of(4 * spec.heads) || spec.hidden < shard.ranks {
            return Err(EngineError::Unsupported(format!(
                "a vision tower of {} in {} heads",
                spec.hidden, spec.heads
            )));
        }
        let matrices = &TowerMatrices::new(spec, shard.model.hidden);
        let all = matrices
            .per_layer()
            .into_iter()
            .chain(matrices.outside_layers());
        let widths = all.map(|matrix| matrix.inputs().max(matrix.outputs()));
        let max_width = widths.fold(0, usize::max);
        let mut tower_loader = TowerLoader {
            loader,
            shard,
            rank,
            spec,
            matrices,
        };
        let positions = tower_loader.positions()?;
        let weights = tower_loader.load()?;

        let backend = &mut *loader.backend;
        let chunk_bytes = CHUNK_ROWS * max_width * size_of::<f32>();
        // The pool takes all that a GPU has left, so the largest picture must have its room from the start.
        let patches = match backend.info().gpu_memory {
            Some(_) => max_pixels as usize / (spec.patch * spec.patch),
            None => CHUNK_ROWS,
        };
        Ok(Self {
            spec,
            dtype: backend.info().activations,
            patches: Patches { spec, positions },
            weights,
            projector: Projector::new(backend, shard.ranks, max_width)?,
            input: backend.alloc(chunk_bytes)?,
            inner: backend.alloc(chunk_bytes)?,
            picture: PictureBuffers::new(backend, spec, patches)?,
        })
    }

    /// The most rows of one product.
    pub(crate) fn max_rows(&self) -> usize {
        CHUNK_ROWS
    }

    /// One product of each shape that the tower has.
    pub(crate) fn products(&self, rows: usize) -> impl Iterator<Item = Call> {
        let weights = &self.weights;
        let mut linears = vec![
            &weights.patch_embedding,
            &weights.merger_up,
            &weights.merger_down,
        ];
        if let Some(layer) = weights.layers.first() {
            linears.extend([
                &layer.qkv,
                &layer.attention_out,
                &layer.mlp_up,
                &layer.mlp_down,
            ]);
        }
        let product = move |linear| self.projector.product(linear, self.input_of(linear), rows);
        linears.into_iter().map(product)
    }

    /// A row for each of the picture's tokens.
    pub(crate) fn encode(
        &mut self,
        backend: &mut dyn Backend,
        picture: &Picture,
    ) -> Result<Vec<f32>> {
        let [across, down] = picture.grid.map(|tokens| tokens as usize);
        let places = self.patches.places(across, down);
        // A backend frees nothing, so the buffers grow in few steps.
        if places.len() > self.picture.capacity {
            self.picture =
                PictureBuffers::new(backend, self.spec, places.len().next_power_of_two())?;
        }
        self.embed(backend, picture, &places)?;
        for layer in &self.weights.layers {
            self.run_layer(backend, layer, places.len())?;
        }
        Ok(self.merge(backend, across * down)?)
    }

    fn embed(
        &self,
        backend: &mut dyn Backend,
        picture: &Picture,
        places: &[PatchPlace],
    ) -> BackendResult<()> {
        let PictureBuffers {
            residual, angles, ..
        } = self.picture;
        backend.write(
            angles.buffer,
            bytemuck::cast_slice(&self.patches.angles(places)),
        )?;
        let positions = self.patches.embeddings(picture, places);
        backend.write(residual.buffer, bytemuck::cast_slice(&positions))?;

        let linear = &self.weights.patch_embedding;
        for chunk in RowChunk::all(places.len()) {
            let pixels = self
                .patches
                .pixels(picture, &places[chunk.first..][..chunk.rows]);
            backend.write(self.input, &self.dtype.encode(&Vec::from_iter(pixels)))?;
            self.add_to_residual(backend, linear, self.input_of(linear), chunk)?;
        }
        Ok(())
    }

    fn run_layer(
        &self,
        backend: &mut dyn Backend,
        layer: &TowerLayer,
        patches: usize,
    ) -> BackendResult<()> {
        let PictureBuffers {
            residual,
            angles,
            qkv,
            attended,
            ..
        } = self.picture;
        for chunk in RowChunk::all(patches) {
            let normed = self.norm(
                backend,
                layer.attention_norm,
                chunk.of(residual),
                chunk.rows,
            )?;
            self.projector.apply(
                backend,
                &layer.qkv,
                normed,
                AfterBias::Store,
                chunk.of(qkv),
                chunk.rows,
            )?;
        }
        let queries_and_keys = qkv.columns(0, 2 * self.spec.hidden);
        backend.run_extended(&ExtendedCall::Rotate(Rotate::new(
            queries_and_keys,
            angles,
            patches,
        )))?;
        let attention = FullAttention::new(qkv, angles.width, attended, patches);
        backend.run_extended(&ExtendedCall::FullAttention(attention))?;

        for chunk in RowChunk::all(patches) {
            self.add_to_residual(backend, &layer.attention_out, chunk.of(attended), chunk)?;
            let normed = self.norm(backend, layer.mlp_norm, chunk.of(residual), chunk.rows)?;
            let inner = View::new(self.inner, self.dtype, layer.mlp_up.outputs);
            self.projector.apply(
                backend,
                &layer.mlp_up,
                normed,
                AfterBias::GeluTanh,
                inner,
                chunk.rows,
            )?;
            self.add_to_residual(backend, &layer.mlp_down, inner, chunk)?;
        }
        Ok(())
    }

    /// From the patches to the tokens. Once they are normalised, the patches of a token lie side by side in one row.
    fn merge(&self, backend: &mut dyn Backend, tokens: usize) -> BackendResult<Vec<f32>> {
        let TowerWeights {
            merger_norm,
            merger_up,
            merger_down,
            ..
        } = &self.weights;
        let patches_per_token = self.spec.merge.pow(2);
        let merged = self.input_of(merger_up);
        let inner = View::new(self.inner, self.dtype, merger_up.outputs);
        let out = View::new(self.input, Dtype::F32, merger_down.outputs);
        let mut embeddings = Vec::new();
        for RowChunk { first, rows } in RowChunk::all(tokens) {
            let patches = RowChunk {
                first: first * patches_per_token,
                rows: rows * patches_per_token,
            };
            self.norm(
                backend,
                *merger_norm,
                patches.of(self.picture.residual),
                patches.rows,
            )?;
            self.projector
                .apply(backend, merger_up, merged, AfterBias::Gelu, inner, rows)?;
            self.projector
                .apply(backend, merger_down, inner, AfterBias::Store, out, rows)?;
            embeddings.extend(read_rows(backend, out, rows)?);
        }
        Ok(embeddings)
    }

    fn input_of(&self, linear: &TowerLinear) -> View {
        View::new(self.input, self.dtype, linear.inputs())
    }

    /// Returns where it has left the normalised rows.
    fn norm(
        &self,
        backend: &mut dyn Backend,
        weight_and_bias: Buffer,
        x: View,
        rows: usize,
    ) -> BackendResult<View> {
        let out = View::new(self.input, self.dtype, x.width);
        let norm = LayerNorm::new(x, weight_and_bias, LAYER_NORM_EPS, out, rows);
        backend.run_extended(&ExtendedCall::LayerNorm(norm))?;
        Ok(out)
    }

    fn add_to_residual(
        &self,
        backend: &mut dyn Backend,
        linear: &TowerLinear,
        x: View,
        chunk: RowChunk,
    ) -> BackendResult<()> {
        let residual = chunk.of(self.picture.residual);
        self.projector.apply(
            backend,
            linear,
            x,
            AfterBias::Accumulate,
            residual,
            chunk.rows,
        )
    }
}

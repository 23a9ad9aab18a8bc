//! Brings the forward pass's weights to a backend, from a checkpoint or made up.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use twinfer_model::backend::{
    Backend, BackendError, Buffer, HostMatrix, Matrix, MatrixShape, QuantizedMatrix,
};
use twinfer_model::layers::Storage;
use twinfer_model::quantized::{NoiseBand, NoiseFormat};
use twinfer_model::{
    Bytes, Checkpoint, Dtype, MatrixParts, Shard, StoredAs, TensorRows, WeightFormat,
};

use crate::error::{EngineError, Result};
use crate::host_experts::named_as_hosts;
use crate::non_finite::has_non_finite;
use crate::plain_tensors::{
    SCALE_BLOCK, Tensors, block_scales, common_dtype, is_kept_by_narrowing, joined, narrowed,
    read_scales, read_tensors, scale_block,
};

/// How far the numbers of a small random tensor lie from their typical value.
const RANDOM_SPREAD: f32 = 0.2;
/// The largest random FP8 number before scaling: well within e4m3's range, which ends at 448.
const RANDOM_FP8_RANGE: f32 = 256.0;

/// Where weights come from.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum WeightSource<'a> {
    /// A checkpoint.
    Checkpoint(&'a Checkpoint),
    /// Seeded noise, which takes as long to run as real weights do.
    Random,
    /// Zeros that the host never fills in, for a backend that reads no weights.
    Zeros,
}

/// Which of a rank's backends gets a matrix.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Device,
    Host,
}

/// Brings weights from their source to a backend.
pub(crate) struct Loader<'a> {
    pub(crate) source: WeightSource<'a>,
    pub(crate) shard: &'a Shard,
    pub(crate) backend: &'a mut dyn Backend,
    /// The backend for the experts that stay in host memory.
    pub(crate) host: Option<&'a mut dyn Backend>,
    /// Told the size of each matrix once it is loaded.
    pub(crate) progress: &'a dyn Fn(Bytes),
    /// The weights on the device so far, as the memory plan counts them.
    pub(crate) loaded: Bytes,
    /// The format that the simulator prices each matrix in, by its id.
    pub(crate) formats: HashMap<usize, WeightFormat>,
    /// The seed of the latest random tensor.
    pub(crate) seed: u64,
    /// Only the first tensor with a number that is not finite is named.
    pub(crate) has_found_damage: bool,
}

impl Loader<'_> {
    pub(crate) fn contains(&self, name: &str) -> bool {
        match self.source {
            WeightSource::Checkpoint(checkpoint) => checkpoint.contains(name),
            WeightSource::Random | WeightSource::Zeros => false,
        }
    }

    /// Whether the checkpoint has this tensor, with a number in it that is not zero.
    pub(crate) fn has_nonzero(&self, name: &str) -> Result<bool> {
        let WeightSource::Checkpoint(checkpoint) = self.source else {
            return Ok(false);
        };
        let Some(shape) = checkpoint.shape(name) else {
            return Ok(false);
        };
        let numbers = checkpoint.get(name, shape)?.to_f32();
        Ok(numbers.iter().any(|&number| number != 0.0))
    }

    /// A small tensor, in float32. Random ones lie around `typical`.
    pub(crate) fn floats(&mut self, name: &str, shape: &[usize], typical: f32) -> Result<Vec<f32>> {
        match self.source {
            WeightSource::Checkpoint(checkpoint) => {
                let tensor = checkpoint.get(name, shape)?;
                // Without their scales its numbers would be far too large.
                if tensor.dtype == StoredAs::Native(Dtype::E4m3) {
                    return Err(EngineError::Unsupported(format!(
                        "`{name}` in FP8; only projections may be quantised"
                    )));
                }
                let values = tensor.to_f32();
                if !values.iter().all(|value| value.is_finite()) {
                    self.warn_of_damage(name);
                }
                return Ok(values);
            }
            WeightSource::Zeros => return Ok(vec![0.0; shape.iter().product()]),
            WeightSource::Random => {}
        }
        self.seed += 1;
        let noise = Dtype::F32.noise(shape.iter().product(), RANDOM_SPREAD, self.seed);
        let noise = Dtype::F32.decode(&noise);
        Ok(noise.iter().map(|number| number + typical).collect())
    }

    pub(crate) fn upload(&mut self, values: &[f32]) -> Result<Buffer> {
        self.loaded = self.loaded + WeightFormat::Bf16.size(1, values.len());
        Ok(self.backend.upload(bytemuck::cast_slice(values))?)
    }

    /// `values` as a table that an embedding's call reads. The fast mode has them in bfloat16.
    pub(crate) fn table_of_one_row(&mut self, values: &[f32]) -> Result<Matrix> {
        let size = WeightFormat::Bf16.size(1, values.len());
        self.loaded = self.loaded + size;
        let narrow = Dtype::Bf16.encode(values);
        if !self.may_round() && Dtype::Bf16.decode(&narrow) != values {
            let exact =
                QuantizedMatrix::of_row(values).map_err(|error| out_of_memory(size, &error))?;
            return Ok(self.backend.load_quantized(&Arc::new(exact))?);
        }
        let table = HostMatrix {
            shape: MatrixShape {
                stack: 1,
                rows: 1,
                columns: values.len(),
                block: None,
            },
            data: &narrow,
            scales: &[],
        };
        Ok(self.backend.load(&table)?)
    }

    /// Whether float16 and float32 weights may become bfloat16.
    fn may_round(&self) -> bool {
        self.shard.precision.activations != Dtype::F32
    }

    /// Some `columns` of the pieces, one below the other, as a stack of equal matrices. Real weights keep the format
    /// that they are stored in, and made-up ones get that of `storage`, which the config states.
    pub(crate) fn matrix(
        &mut self,
        pieces: &[TensorRows],
        columns: Range<usize>,
        stack: usize,
        storage: impl Into<Storage>,
        side: Side,
    ) -> Result<Matrix> {
        let parts = MatrixParts {
            pieces,
            columns,
            stack,
            storage: storage.into(),
            formats: self.shard.model.formats,
        };
        let shape = shape_of(&parts);
        let format = parts.storage.format;
        let is_in_blocks = NoiseFormat::Quantized(format).layout().is_some();
        let (mut matrix, storage) = match self.source {
            WeightSource::Checkpoint(checkpoint) => self.stored(checkpoint, &parts, side)?,
            _ if is_in_blocks => (self.made_up_blocks(shape, format, side)?, parts.storage),
            _ => with_own_storage(self.made_up(shape, format, side)?),
        };
        let size = storage.size(stack * shape.rows * shape.columns);
        match side {
            Side::Device => self.loaded = self.loaded + size,
            Side::Host => matrix = named_as_hosts(matrix),
        }
        self.formats.insert(matrix.id, storage.format);
        (self.progress)(size);
        Ok(matrix)
    }

    fn backend_on(&mut self, side: Side) -> Result<&mut dyn Backend> {
        match (side, &mut self.host) {
            (Side::Device, _) => Ok(&mut *self.backend),
            (Side::Host, Some(host)) => Ok(&mut **host),
            (Side::Host, None) => Err(EngineError::Unsupported(
                "experts on the host without a backend for them; see `Worker::load_with_hosts`"
                    .into(),
            )),
        }
    }

    fn made_up_blocks(
        &mut self,
        shape: MatrixShape,
        format: WeightFormat,
        side: Side,
    ) -> Result<Matrix> {
        self.seed += 1;
        let seed = matches!(self.source, WeightSource::Random).then_some(self.seed);
        let band = NoiseBand {
            format: NoiseFormat::Quantized(format),
            rows: shape.rows,
            is_scattered: false,
        };
        let matrix = QuantizedMatrix::noise(shape.stack, shape.columns, &[band], seed);
        let size = format.size(shape.stack * shape.rows, shape.columns);
        let matrix = matrix.map_err(|error| out_of_memory(size, &error))?;
        Ok(self.backend_on(side)?.load_quantized(&Arc::new(matrix))?)
    }

    fn made_up(
        &mut self,
        mut shape: MatrixShape,
        format: WeightFormat,
        side: Side,
    ) -> Result<Matrix> {
        // Uniform weights within this bound have a variance of 1 / columns, which keeps activations at their size.
        let bound = (3.0 / shape.columns as f32).sqrt();
        let stored_bound = match format {
            WeightFormat::Bf16 => bound,
            WeightFormat::Fp8Block => {
                shape.block = Some([SCALE_BLOCK; 2]);
                RANDOM_FP8_RANGE
            }
            other => {
                return Err(EngineError::Unsupported(format!(
                    "{other} weights; it runs bf16, block FP8, INT4, NVFP4, MXFP4 and GGUF's formats"
                )));
            }
        };
        self.seed += 1;
        let count = shape.stack * shape.rows * shape.columns;
        let data = match self.source {
            WeightSource::Zeros => vec![0; count * shape.dtype().width()],
            _ => shape.dtype().noise(count, stored_bound, self.seed),
        };
        let matrix = HostMatrix {
            shape,
            data: &data,
            scales: &vec![bound / stored_bound; shape.scales().iter().product()],
        };
        Ok(self.backend_on(side)?.load(&matrix)?)
    }

    /// The matrix, and how the memory plan counts it.
    fn stored(
        &mut self,
        checkpoint: &Checkpoint,
        parts: &MatrixParts,
        side: Side,
    ) -> Result<(Matrix, Storage)> {
        let is_quantized = |piece: &TensorRows| checkpoint.is_quantized(&piece.name);
        if !parts.pieces.iter().any(is_quantized) {
            let tensors = read_tensors(checkpoint, parts.pieces)?;
            if self.may_round() || tensors.values().all(is_kept_by_narrowing) {
                let narrow = tensors
                    .into_iter()
                    .map(|(name, tensor)| (name, narrowed(tensor)));
                let matrix = self.plain(checkpoint, parts, &narrow.collect(), side)?;
                return Ok(with_own_storage(matrix));
            }
        }
        let joined = checkpoint.join(parts)?;
        if let Some(tensor) = &joined.damaged {
            self.warn_of_damage(tensor);
        }
        let matrix = self
            .backend_on(side)?
            .load_quantized(&Arc::new(joined.matrix))?;
        Ok((matrix, parts.storage))
    }

    /// A matrix in bfloat16 or in FP8.
    fn plain(
        &mut self,
        checkpoint: &Checkpoint,
        parts: &MatrixParts,
        tensors: &Tensors,
        side: Side,
    ) -> Result<Matrix> {
        let MatrixParts {
            pieces,
            columns,
            storage,
            ..
        } = parts;
        let mut shape = shape_of(parts);
        let mut scales = Vec::new();
        if common_dtype(tensors, pieces)? == StoredAs::Native(Dtype::E4m3) {
            let block = scale_block(pieces, columns);
            shape.block = Some(block);
            for piece in *pieces {
                let stored = read_scales(checkpoint, piece, *storage)?;
                scales.extend(block_scales(&stored, piece, columns, block));
            }
        }
        let matrix = HostMatrix {
            shape,
            data: &joined(tensors, pieces, columns, shape.dtype()),
            scales: &scales,
        };
        if has_non_finite(shape.dtype(), matrix.data) {
            let is_damaged = |piece: &&TensorRows| {
                has_non_finite(shape.dtype(), tensors[piece.name.as_str()].bytes())
            };
            let damaged = pieces.iter().find(is_damaged).unwrap_or(&pieces[0]);
            self.warn_of_damage(&damaged.name);
        }
        Ok(self.backend_on(side)?.load(&matrix)?)
    }

    fn warn_of_damage(&mut self, tensor: &str) {
        if !self.has_found_damage {
            tracing::warn!(
                "the tensor `{tensor}` has a number that is NaN or infinite, so answers may be wrong; fetch the checkpoint again"
            );
        }
        self.has_found_damage = true;
    }
}

fn out_of_memory(size: Bytes, cause: &std::io::Error) -> BackendError {
    let cause = cause.to_string();
    BackendError::OutOfMemory { size, cause }
}

/// In bfloat16.
fn shape_of(parts: &MatrixParts) -> MatrixShape {
    let all_rows: usize = parts.pieces.iter().map(|piece| piece.rows.len()).sum();
    MatrixShape {
        stack: parts.stack,
        rows: all_rows / parts.stack,
        columns: parts.columns.len(),
        block: None,
    }
}

fn with_own_storage(matrix: Matrix) -> (Matrix, Storage) {
    (matrix, matrix.shape.format().into())
}

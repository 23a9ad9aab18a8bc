//! Cuts and joins a checkpoint's tensors into the matrices that the forward pass multiplies by.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use twinfer_model::backend::{Backend, Buffer, HostMatrix, Matrix, MatrixShape};
use twinfer_model::layers::Storage;
use twinfer_model::{Bytes, Checkpoint, CheckpointError, Dtype, Stored, StoredAs, WeightFormat};

use crate::error::{EngineError, Result};
use crate::non_finite::has_non_finite;

/// Rows and columns that share a scale in an FP8 checkpoint.
const SCALE_BLOCK: usize = 128;
/// What follows a matrix's name in that of its scales: in the method `fp8`, and in compressed-tensors. Both are
/// what the weights are multiplied by.
const FP8_SCALE_SUFFIX: &str = "_scale_inv";
const COMPRESSED_TENSORS_SCALE_SUFFIX: &str = "_scale";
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

/// Some rows of a tensor, which is taken as rows of `row_len` numbers.
pub(crate) struct TensorRows {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) rows: Range<usize>,
    pub(crate) row_len: usize,
}

impl TensorRows {
    /// The rows of one matrix. A tensor of fused experts has one for each, with blocks of its own.
    fn rows_per_matrix(&self) -> usize {
        self.shape[self.shape.len().saturating_sub(2)]
    }
}

/// Brings weights from their source to a backend.
pub(crate) struct Loader<'a> {
    pub(crate) source: WeightSource<'a>,
    pub(crate) backend: &'a mut dyn Backend,
    /// Told the size of each matrix once it is loaded.
    pub(crate) progress: &'a dyn Fn(Bytes),
    /// The weights so far, as the memory plan counts them.
    pub(crate) loaded: Bytes,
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

    /// `values`, rounded to bfloat16, as a table that an embedding's call reads.
    pub(crate) fn table_of_one_row(&mut self, values: &[f32]) -> Result<Matrix> {
        self.loaded = self.loaded + WeightFormat::Bf16.size(1, values.len());
        let table = HostMatrix {
            shape: MatrixShape {
                stack: 1,
                rows: 1,
                columns: values.len(),
                block: None,
            },
            data: &Dtype::Bf16.encode(values),
            scales: &[],
        };
        Ok(self.backend.load(&table)?)
    }

    /// Some `columns` of the pieces, one below the other, as a stack of equal matrices. Real weights keep the format
    /// that they are stored in, and made-up ones get that of `storage`, which the config states.
    pub(crate) fn matrix(
        &mut self,
        pieces: &[TensorRows],
        columns: Range<usize>,
        stack: usize,
        storage: impl Into<Storage>,
    ) -> Result<Matrix> {
        let storage = storage.into();
        let all_rows: usize = pieces.iter().map(|piece| piece.rows.len()).sum();
        let shape = MatrixShape {
            stack,
            rows: all_rows / stack,
            columns: columns.len(),
            block: None,
        };
        let matrix = match self.source {
            WeightSource::Checkpoint(checkpoint) => {
                self.stored(checkpoint, pieces, columns, shape, storage)?
            }
            WeightSource::Random | WeightSource::Zeros => self.made_up(shape, storage.format)?,
        };
        let size = matrix.shape.format().size(all_rows, shape.columns);
        self.loaded = self.loaded + size;
        (self.progress)(size);
        Ok(matrix)
    }

    fn made_up(&mut self, mut shape: MatrixShape, format: WeightFormat) -> Result<Matrix> {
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
                    "{other} weights; it runs bf16 and block FP8"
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
        Ok(self.backend.load(&matrix)?)
    }

    fn stored(
        &mut self,
        checkpoint: &Checkpoint,
        pieces: &[TensorRows],
        columns: Range<usize>,
        mut shape: MatrixShape,
        storage: Storage,
    ) -> Result<Matrix> {
        let tensors = read_tensors(checkpoint, pieces)?;
        let mut scales = Vec::new();
        if common_dtype(&tensors, pieces)? == StoredAs::Native(Dtype::E4m3) {
            let block = scale_block(pieces, &columns);
            shape.block = Some(block);
            for piece in pieces {
                let stored = read_scales(checkpoint, piece, storage)?;
                scales.extend(block_scales(&stored, piece, &columns, block));
            }
        }
        let matrix = HostMatrix {
            shape,
            data: &joined(&tensors, pieces, &columns, shape.dtype()),
            scales: &scales,
        };
        if has_non_finite(shape.dtype(), matrix.data) {
            let is_damaged = |piece: &&TensorRows| {
                has_non_finite(shape.dtype(), tensors[piece.name.as_str()].bytes())
            };
            let damaged = pieces.iter().find(is_damaged).unwrap_or(&pieces[0]);
            self.warn_of_damage(&damaged.name);
        }
        Ok(self.backend.load(&matrix)?)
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

/// The tensors of a matrix, by name.
type Tensors<'a> = HashMap<&'a str, Stored>;

fn read_tensors<'a>(checkpoint: &Checkpoint, pieces: &'a [TensorRows]) -> Result<Tensors<'a>> {
    let mut tensors = Tensors::new();
    for TensorRows { name, shape, .. } in pieces {
        if !tensors.contains_key(name.as_str()) {
            tensors.insert(name, narrowed(checkpoint.get(name, shape)?));
        }
    }
    Ok(tensors)
}

/// Matrices in float16 or float32 are rounded to bfloat16.
fn narrowed(tensor: Stored) -> Stored {
    if let StoredAs::Native(Dtype::Bf16 | Dtype::E4m3) = tensor.dtype {
        return tensor;
    }
    let rounded = Dtype::Bf16.encode(&tensor.to_f32());
    Stored::new(Dtype::Bf16, &tensor.shape, rounded)
}

fn common_dtype(tensors: &Tensors, pieces: &[TensorRows]) -> Result<StoredAs> {
    let dtype_of = |piece: &TensorRows| tensors[piece.name.as_str()].dtype;
    let first = &pieces[0];
    let Some(odd) = pieces
        .iter()
        .find(|piece| dtype_of(piece) != dtype_of(first))
    else {
        return Ok(dtype_of(first));
    };
    let error = CheckpointError::Tensor {
        name: odd.name.clone(),
        problem: format!(
            "is not stored as `{}` is, and the two are multiplied as one matrix",
            first.name
        ),
    };
    Err(error.into())
}

/// The rows and columns that share a scale in the joined matrix. Where a cut or a join falls inside one of the
/// checkpoint's blocks, they are fewer than there.
fn scale_block(pieces: &[TensorRows], columns: &Range<usize>) -> [usize; 2] {
    let cuts = pieces
        .iter()
        .map(|piece| piece.rows.start % piece.rows_per_matrix());
    let all_but_last = &pieces[..pieces.len() - 1];
    let joins = all_but_last.iter().map(|piece| piece.rows.len());
    [
        common_block(cuts.chain(joins)),
        common_block([columns.start]),
    ]
}

/// The largest power of two, up to a checkpoint's block, that divides every edge.
fn common_block(edges: impl IntoIterator<Item = usize>) -> usize {
    let bits = edges
        .into_iter()
        .fold(SCALE_BLOCK, |bits, edge| bits | edge);
    1 << bits.trailing_zeros()
}

/// The scales of all blocks of a piece's tensor, which is in FP8. Any other form of FP8 is refused.
fn read_scales(checkpoint: &Checkpoint, piece: &TensorRows, storage: Storage) -> Result<Vec<f32>> {
    let mut grid = piece.shape.clone();
    for size in grid.iter_mut().rev().take(2) {
        *size = size.div_ceil(SCALE_BLOCK);
    }
    let suffixes = [FP8_SCALE_SUFFIX, COMPRESSED_TENSORS_SCALE_SUFFIX];
    let names = suffixes.map(|suffix| format!("{}{suffix}", piece.name));
    let found = names.iter().find(|name| checkpoint.contains(name));
    let name = found.unwrap_or(&names[0]);

    // Blocks of another size can have as many scales, so the shape alone does not tell.
    let is_stated_otherwise = match storage.format {
        WeightFormat::Fp8Block => storage != WeightFormat::Fp8Block.into(),
        WeightFormat::Fp8 | WeightFormat::Fp8A16 => !name.ends_with(FP8_SCALE_SUFFIX),
        _ => false,
    };
    let is_convolution = piece.shape.last() != Some(&piece.row_len);
    let has_other_shape =
        is_convolution || checkpoint.shape(name).is_some_and(|shape| shape != grid);
    if is_stated_otherwise || has_other_shape || has_zero_points(checkpoint, piece, &grid)? {
        return Err(EngineError::Unsupported(format!(
            "the form of FP8 that `{}` has; it runs bf16, and FP8 weights and activations with a scale for each \
             block of {SCALE_BLOCK} x {SCALE_BLOCK} weights and no zero points",
            piece.name
        )));
    }
    Ok(checkpoint.get(name, &grid)?.to_f32())
}

/// A symmetric checkpoint may have the tensor too, with nothing but zeros.
fn has_zero_points(checkpoint: &Checkpoint, piece: &TensorRows, grid: &[usize]) -> Result<bool> {
    let name = format!("{}_zero_point", piece.name);
    if !checkpoint.contains(&name) {
        return Ok(false);
    }
    let zero_points = checkpoint.get(&name, grid)?.to_f32();
    Ok(zero_points.iter().any(|&point| point != 0.0))
}

/// The scale of each block of a piece, row by row, out of those that are `stored` for its tensor.
fn block_scales(
    stored: &[f32],
    piece: &TensorRows,
    columns: &Range<usize>,
    [block_rows, block_columns]: [usize; 2],
) -> Vec<f32> {
    let rows = piece.rows_per_matrix();
    let blocks_down = rows.div_ceil(SCALE_BLOCK);
    let blocks_across = piece.row_len.div_ceil(SCALE_BLOCK);
    let mut scales = Vec::new();
    for row in piece.rows.clone().step_by(block_rows) {
        let matrix = row / rows;
        let row_of_blocks = matrix * blocks_down + row % rows / SCALE_BLOCK;
        for column in columns.clone().step_by(block_columns) {
            scales.push(stored[row_of_blocks * blocks_across + column / SCALE_BLOCK]);
        }
    }
    scales
}

/// The bytes of the pieces' `columns`, row by row. Whole rows of one tensor are not copied.
fn joined<'a>(
    tensors: &'a Tensors<'a>,
    pieces: &[TensorRows],
    columns: &Range<usize>,
    dtype: Dtype,
) -> Cow<'a, [u8]> {
    let row_bytes = pieces[0].row_len * dtype.width();
    let bytes_of = |piece: &TensorRows| -> &'a [u8] {
        let all = tensors[piece.name.as_str()].bytes();
        &all[piece.rows.start * row_bytes..piece.rows.end * row_bytes]
    };
    let kept = columns.start * dtype.width()..columns.end * dtype.width();
    if pieces.len() == 1 && kept.len() == row_bytes {
        return Cow::Borrowed(bytes_of(&pieces[0]));
    }
    let rows: usize = pieces.iter().map(|piece| piece.rows.len()).sum();
    let mut bytes = Vec::with_capacity(rows * kept.len());
    for piece in pieces {
        for row in bytes_of(piece).chunks(row_bytes) {
            bytes.extend_from_slice(&row[kept.clone()]);
        }
    }
    Cow::Owned(bytes)
}

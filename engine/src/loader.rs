//! Cuts and joins a checkpoint's tensors into the matrices that the forward pass multiplies by.

use std::collections::HashMap;
use std::ops::Range;

use twinfer_model::backend::{Backend, Buffer, HostMatrix, Matrix, MatrixShape};
use twinfer_model::{Bytes, Checkpoint, CheckpointError, Dtype, Stored, StoredAs, WeightFormat};

use crate::{EngineError, Result};

/// Rows and columns that share a scale in a checkpoint.
const BLOCK: usize = 128;

/// Where weights come from.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Source<'a> {
    /// A checkpoint.
    Checkpoint(&'a Checkpoint),
    /// Seeded noise, which takes as long to run as real weights do.
    Random,
}

/// Some rows of a tensor, which is taken as rows of `width` numbers.
pub(crate) struct Piece {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) rows: Range<usize>,
    pub(crate) width: usize,
}

pub(crate) struct Loader<'a> {
    pub(crate) source: Source<'a>,
    pub(crate) backend: &'a mut dyn Backend,
    /// Told the size of each matrix once it is loaded.
    pub(crate) progress: &'a dyn Fn(Bytes),
    /// As the memory plan counts.
    pub(crate) loaded: Bytes,
    pub(crate) seed: u64,
}

/// The largest power of two, up to a block, that divides every edge.
fn common_block(edges: impl Iterator<Item = usize>) -> usize {
    1 << edges.fold(BLOCK, |bits, edge| bits | edge).trailing_zeros()
}

impl Loader<'_> {
    pub(crate) fn contains(&self, name: &str) -> bool {
        matches!(self.source, Source::Checkpoint(checkpoint) if checkpoint.contains(name))
    }

    /// A small tensor, in float32. Random ones lie around `typical`.
    pub(crate) fn floats(&mut self, name: &str, shape: &[usize], typical: f32) -> Result<Vec<f32>> {
        self.seed += 1;
        Ok(match self.source {
            Source::Checkpoint(checkpoint) => checkpoint.get(name, shape)?.to_f32(),
            Source::Random => Dtype::F32
                .decode(&Dtype::F32.noise(shape.iter().product(), 0.2, self.seed))
                .iter()
                .map(|x| x + typical)
                .collect(),
        })
    }

    pub(crate) fn upload(&mut self, values: &[f32]) -> Result<Buffer> {
        self.loaded = self.loaded + WeightFormat::Bf16.size(1, values.len());
        Ok(self.backend.upload(bytemuck::cast_slice(values))?)
    }

    /// Some `columns` of the pieces, one below the other, as a stack of equal matrices. Real weights keep the format
    /// that they are stored in, and random ones get `format`.
    pub(crate) fn matrix(
        &mut self,
        pieces: &[Piece],
        columns: Range<usize>,
        stack: usize,
        format: WeightFormat,
    ) -> Result<Matrix> {
        let rows = pieces.iter().map(|piece| piece.rows.len()).sum::<usize>() / stack;
        let shape = MatrixShape {
            stack,
            rows,
            columns: columns.len(),
            block: None,
        };
        let matrix = match self.source {
            Source::Checkpoint(checkpoint) => self.stored(checkpoint, pieces, columns, shape)?,
            Source::Random => self.random(shape, format)?,
        };
        let size = matrix.shape.format().size(stack * rows, shape.columns);
        self.loaded = self.loaded + size;
        (self.progress)(size);
        Ok(matrix)
    }

    fn random(&mut self, mut shape: MatrixShape, format: WeightFormat) -> Result<Matrix> {
        shape.block = match format {
            WeightFormat::Bf16 => None,
            WeightFormat::Fp8Block => Some([BLOCK; 2]),
            other => {
                return Err(EngineError::Unsupported(format!(
                    "{other} weights; it runs bf16 and block FP8"
                )));
            }
        };
        self.seed += 1;
        let (gain, count) = (
            (3.0 / shape.columns as f32).sqrt(),
            shape.stack * shape.rows * shape.columns,
        );
        let data = shape.dtype().noise(
            count,
            if shape.block.is_some() { 256.0 } else { gain },
            self.seed,
        );
        Ok(self.backend.load(&HostMatrix {
            shape,
            data: &data,
            scales: &vec![gain / 256.0; shape.scales().iter().product()],
        })?)
    }

    fn stored(
        &mut self,
        checkpoint: &Checkpoint,
        pieces: &[Piece],
        columns: Range<usize>,
        mut shape: MatrixShape,
    ) -> Result<Matrix> {
        let mut tensors = HashMap::new();
        for Piece { name, shape, .. } in pieces {
            if !tensors.contains_key(name) {
                tensors.insert(name, narrowed(checkpoint.get(name, shape)?));
            }
        }
        let dtype = tensors[&pieces[0].name].dtype;
        if let Some(Piece { name, .. }) = pieces
            .iter()
            .find(|piece| tensors[&piece.name].dtype != dtype)
        {
            let problem = format!(
                "is not stored as `{}` is, and the two are multiplied as one matrix",
                pieces[0].name
            );
            return Err(CheckpointError::Tensor {
                name: name.clone(),
                problem,
            }
            .into());
        }
        let mut scales = Vec::new();
        if dtype == StoredAs::Native(Dtype::E4m3) {
            let heights = pieces[..pieces.len() - 1]
                .iter()
                .map(|piece| piece.rows.len());
            let block = [
                common_block(pieces.iter().map(|piece| piece.rows.start).chain(heights)),
                common_block([columns.start].into_iter()),
            ];
            shape.block = Some(block);
            for piece in pieces {
                let grid: Vec<usize> = piece
                    .shape
                    .iter()
                    .map(|size| size.div_ceil(BLOCK))
                    .collect();
                let stored = checkpoint
                    .get(&format!("{}_scale_inv", piece.name), &grid)?
                    .to_f32();
                for row in piece.rows.clone().step_by(block[0]) {
                    scales.extend(
                        columns
                            .clone()
                            .step_by(block[1])
                            .map(|column| stored[row / BLOCK * grid[1] + column / BLOCK]),
                    );
                }
            }
        }

        let (width, whole) = (shape.dtype().width(), pieces[0].width);
        let bytes = |piece: &Piece| {
            &tensors[&piece.name].bytes()
                [piece.rows.start * whole * width..piece.rows.end * whole * width]
        };
        let mut joined = Vec::new();
        let data = if pieces.len() == 1 && columns.len() == whole {
            bytes(&pieces[0])
        } else {
            joined.reserve_exact(shape.stack * shape.rows * shape.columns * width);
            let rows = pieces
                .iter()
                .flat_map(|piece| bytes(piece).chunks(whole * width));
            rows.for_each(|row| {
                joined.extend_from_slice(&row[columns.start * width..columns.end * width])
            });
            &joined
        };
        Ok(self.backend.load(&HostMatrix {
            shape,
            data,
            scales: &scales,
        })?)
    }
}

/// Matrices in float16 or float32 are rounded to bfloat16.
fn narrowed(tensor: Stored) -> Stored {
    match tensor.dtype {
        StoredAs::Native(Dtype::Bf16 | Dtype::E4m3) => tensor,
        _ => Stored::new(
            Dtype::Bf16,
            &tensor.shape,
            Dtype::Bf16.encode(&tensor.to_f32()),
        ),
    }
}

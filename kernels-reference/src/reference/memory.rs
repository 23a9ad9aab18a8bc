//! Reads and writes buffers and weights as float32 arrays, whatever format they are stored in.

use std::sync::Arc;

use ndarray::{Array1, Array2, ArrayView2};
use twinfer_model::Dtype;
use twinfer_model::backend::{Buffer, HostMatrix, Matrix, QuantizedMatrix, View};

use crate::arena::Arena;

/// A matrix as it was loaded.
pub(super) enum StoredMatrix {
    Plain { data: Vec<u8>, scales: Vec<f32> },
    Quantized(Arc<QuantizedMatrix>),
}

impl StoredMatrix {
    pub(super) fn copy_of(matrix: &HostMatrix) -> Self {
        Self::Plain {
            data: matrix.data.into(),
            scales: matrix.scales.into(),
        }
    }
}

/// All that an operation can read or write.
pub(super) struct ReferenceMemory<'a> {
    pub(super) arena: &'a mut Arena,
    pub(super) matrices: &'a [StoredMatrix],
}

impl ReferenceMemory<'_> {
    /// `count` numbers from byte `at` of a buffer.
    pub(super) fn numbers(
        &self,
        buffer: Buffer,
        dtype: Dtype,
        at: usize,
        count: usize,
    ) -> Array1<f32> {
        let bytes = &self.arena.get(buffer)[at..][..count * dtype.width()];
        dtype.decode(bytes).into()
    }

    pub(super) fn set_numbers<'a>(
        &mut self,
        buffer: Buffer,
        dtype: Dtype,
        at: usize,
        values: impl IntoIterator<Item = &'a f32>,
    ) {
        let values: Vec<f32> = values.into_iter().copied().collect();
        dtype.encode_into(&values, &mut self.arena.get_mut(buffer)[at..]);
    }

    /// The first `count` numbers of a float32 buffer.
    pub(super) fn vector(&self, buffer: Buffer, count: usize) -> Array1<f32> {
        self.numbers(buffer, Dtype::F32, 0, count)
    }

    pub(super) fn row(&self, view: View, row: usize) -> Array1<f32> {
        let at = view.row(row).start * view.dtype.width();
        self.numbers(view.buffer, view.dtype, at, view.width)
    }

    pub(super) fn set_row<'a>(
        &mut self,
        view: View,
        row: usize,
        values: impl IntoIterator<Item = &'a f32>,
    ) {
        let at = view.row(row).start * view.dtype.width();
        self.set_numbers(view.buffer, view.dtype, at, values);
    }

    pub(super) fn rows(&self, view: View, rows: impl IntoIterator<Item = usize>) -> Array2<f32> {
        let mut all = Array2::zeros((0, view.width));
        for row in rows {
            all.push_row(self.row(view, row).view())
                .expect("rows are equally wide");
        }
        all
    }

    pub(super) fn set_rows(&mut self, view: View, values: ArrayView2<f32>) {
        for (row, values) in values.outer_iter().enumerate() {
            self.set_row(view, row, values);
        }
    }

    /// `count` rows of a stack of weights from row `first` on, multiplied by their scales.
    pub(super) fn weights(&self, matrix: Matrix, first: usize, count: usize) -> Array2<f32> {
        let shape = matrix.shape;
        let mut weights = Array2::zeros((count, shape.columns));
        for (row, mut out) in (first..).zip(weights.rows_mut()) {
            let out = out.as_slice_mut().expect("rows are contiguous");
            match &self.matrices[matrix.id] {
                StoredMatrix::Plain { data, scales } => {
                    scaled_row_into(
                        HostMatrix {
                            shape,
                            data,
                            scales,
                        },
                        row,
                        out,
                    );
                }
                StoredMatrix::Quantized(quantized) => quantized.row_into(row, out),
            }
        }
        weights
    }
}

fn scaled_row_into(matrix: HostMatrix, row: usize, out: &mut [f32]) {
    matrix.shape.dtype().decode_into(matrix.row(row), out);
    let Some([_, block_columns]) = matrix.shape.block else {
        return;
    };
    for (block, out) in out.chunks_mut(block_columns).enumerate() {
        let scale = matrix.scale(row, block * block_columns);
        for weight in out {
            *weight *= scale;
        }
    }
}

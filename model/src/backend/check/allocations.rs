//! Checks one operand against what a backend has allocated. `name` is the operand's field, for the message.

use super::fault::{Checked, Fault, ensure, product};
use crate::Dtype;
use crate::backend::tensor::{Buffer, Column, Matrix, MatrixShape, View};

#[derive(Clone, Debug)]
pub(super) struct AllocatedSizes {
    /// The format of activations.
    pub(super) activations: Dtype,
    pub(super) buffer_bytes: Vec<usize>,
    pub(super) matrices: Vec<MatrixShape>,
}

impl AllocatedSizes {
    /// The buffer exists, and has at least `bytes`.
    pub(super) fn holds(&self, name: &str, buffer: Buffer, bytes: usize) -> Checked {
        let Buffer(id) = buffer;
        let Some(&size) = self.buffer_bytes.get(id) else {
            return Err(Fault(format!(
                "`{name}` names buffer {id}, which does not exist"
            )));
        };
        ensure!(
            bytes <= size,
            "`{name}` needs {bytes} bytes, but buffer {id} has {size}"
        );
        Ok(())
    }

    /// The buffer holds `count` numbers of 32 bits.
    pub(super) fn holds_words(&self, name: &str, buffer: Buffer, count: usize) -> Checked {
        self.holds(name, buffer, product([count, size_of::<u32>()]))
    }

    /// The view has the given format and width, and its first `rows` rows lie apart and within its buffer.
    pub(super) fn view(
        &self,
        name: &str,
        view: View,
        dtype: Dtype,
        rows: usize,
        width: usize,
    ) -> Checked {
        ensure!(
            view.dtype == dtype,
            "`{name}` is {}, but must be {dtype}",
            view.dtype
        );
        ensure!(
            view.width == width,
            "`{name}` is {} wide, but must be {width} wide",
            view.width
        );
        ensure!(
            view.stride >= width,
            "`{name}` has rows that overlap: its stride is {}, and its width {width}",
            view.stride
        );
        let end = end_of_rows(view.offset, view.stride, rows, width);
        self.holds(name, view.buffer, product([end, dtype.width()]))
    }

    /// A [view](Self::view) in the backend's format for activations.
    pub(super) fn activations(&self, name: &str, view: View, rows: usize, width: usize) -> Checked {
        self.view(name, view, self.activations, rows, width)
    }

    /// A [view](Self::view) in float32.
    pub(super) fn floats(&self, name: &str, view: View, rows: usize, width: usize) -> Checked {
        self.view(name, view, Dtype::F32, rows, width)
    }

    /// A [view](Self::view) in either of those formats.
    pub(super) fn activations_or_floats(
        &self,
        name: &str,
        view: View,
        rows: usize,
        width: usize,
    ) -> Checked {
        if view.dtype == Dtype::F32 {
            self.floats(name, view, rows, width)
        } else {
            self.activations(name, view, rows, width)
        }
    }

    /// The column's first `records` words lie within its buffer.
    pub(super) fn column(&self, name: &str, column: Column, records: usize) -> Checked {
        let end = end_of_rows(column.offset, column.stride, records, 1);
        self.holds_words(name, column.buffer, end)
    }

    /// The matrix was loaded, with the shape that it claims.
    pub(super) fn matrix(&self, name: &str, matrix: Matrix) -> Checked {
        let Matrix { id, shape } = matrix;
        let Some(&loaded) = self.matrices.get(id) else {
            return Err(Fault(format!(
                "`{name}` names matrix {id}, which was never loaded"
            )));
        };
        ensure!(
            shape == loaded,
            "`{name}` has {shape:?}, but matrix {id} was loaded with {loaded:?}"
        );
        Ok(())
    }
}

/// The index after the last number of the last row. Saturates.
fn end_of_rows(offset: usize, stride: usize, rows: usize, width: usize) -> usize {
    if rows == 0 {
        return offset;
    }
    let last_row = offset.saturating_add(product([rows - 1, stride]));
    last_row.saturating_add(width)
}

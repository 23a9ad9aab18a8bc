//! How a call names its activations and its weights.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Dtype, WeightFormat};

/// Names some memory of a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Buffer(pub usize);

/// Rows of numbers in a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    /// The buffer.
    pub buffer: Buffer,
    /// The backend's format for activations, unless a call says float32.
    pub dtype: Dtype,
    /// Numbers before the first row.
    pub offset: usize,
    /// Numbers from one row to the next.
    pub stride: usize,
    /// Numbers in a row.
    pub width: usize,
}

impl View {
    /// Rows that follow each other from the start of a buffer.
    pub fn new(buffer: Buffer, dtype: Dtype, width: usize) -> Self {
        Self {
            buffer,
            dtype,
            offset: 0,
            stride: width,
            width,
        }
    }

    /// Some of the view's columns.
    #[must_use]
    pub fn columns(self, first: usize, width: usize) -> Self {
        Self {
            offset: self.offset + first,
            width,
            ..self
        }
    }

    /// Where a row lies in the buffer, in numbers.
    #[inline]
    pub fn row(&self, row: usize) -> std::ops::Range<usize> {
        let start = self.offset + row * self.stride;
        start..start + self.width
    }
}

/// One `u32` of each record in a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Column {
    /// The buffer.
    pub buffer: Buffer,
    /// Words before the column in a record.
    pub offset: usize,
    /// Words in a record.
    pub stride: usize,
}

/// The shape of a weight matrix, or of a stack of them, one per expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixShape {
    /// Matrices in the stack.
    pub stack: usize,
    /// Outputs of each matrix.
    pub rows: usize,
    /// Inputs of each matrix.
    pub columns: usize,
    /// For e4m3 weights, the rows and columns that share a scale; `None` for bfloat16. Both are 128, or a smaller
    /// power of two where matrices were cut or joined inside a block. The rows count through the whole stack.
    pub block: Option<[usize; 2]>,
}

impl MatrixShape {
    /// The format that the cost model knows these weights by.
    pub fn format(&self) -> WeightFormat {
        if self.block.is_some() {
            WeightFormat::Fp8Block
        } else {
            WeightFormat::Bf16
        }
    }

    /// The format of the stored numbers.
    pub fn dtype(&self) -> Dtype {
        if self.block.is_some() {
            Dtype::E4m3
        } else {
            Dtype::Bf16
        }
    }

    /// Rows and columns of the grid of scales.
    pub fn scales(&self) -> [usize; 2] {
        let Some([block_rows, block_columns]) = self.block else {
            return [0, 0];
        };
        [
            (self.stack * self.rows).div_ceil(block_rows),
            self.columns.div_ceil(block_columns),
        ]
    }

    /// The size of the numbers and the scales together.
    pub fn size(&self) -> Bytes {
        let numbers = self.dtype().size() * self.stack * self.rows * self.columns;
        let scales = Dtype::F32.size() * self.scales().iter().product();
        numbers + scales
    }
}

/// Weights on their way to a backend.
#[derive(Clone, Copy, Debug)]
pub struct HostMatrix<'a> {
    /// The shape of the weights.
    pub shape: MatrixShape,
    /// The numbers, row by row.
    pub data: &'a [u8],
    /// What each block's numbers are multiplied by, row by row.
    pub scales: &'a [f32],
}

impl HostMatrix<'_> {
    /// The stored numbers of a row of the stack.
    #[inline]
    pub fn row(&self, row: usize) -> &[u8] {
        let length = self.shape.columns * self.shape.dtype().width();
        &self.data[row * length..][..length]
    }

    /// What a stored number is multiplied by.
    pub fn scale(&self, row: usize, column: usize) -> f32 {
        let Some([block_rows, block_columns]) = self.shape.block else {
            return 1.0;
        };
        let [_, scales_per_row] = self.shape.scales();
        self.scales[row / block_rows * scales_per_row + column / block_columns]
    }
}

/// Weights that a backend has loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    /// The backend's name for the weights.
    pub id: usize,
    /// The shape of the weights.
    pub shape: MatrixShape,
}

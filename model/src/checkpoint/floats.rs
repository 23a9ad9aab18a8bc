//! A tensor of plain numbers as a band, which keeps every bit of them.

use std::io;
use std::sync::Arc;

use super::error::CheckpointError;
use super::quantized::TensorRows;
use super::stored::Stored;
use crate::Dtype;
use crate::quantized::QuantizedMatrix;
use crate::quantized::layout::{BlockLayout, FloatType, RowBlock};
use crate::quantized::packing::{BandSource, BlockSource, ColumnPlan, SourceBlock};

struct FloatTensor {
    stored: Stored,
    float: FloatType,
    row_len: usize,
}

pub(super) fn open(
    stored: Stored,
    piece: &TensorRows,
) -> Result<Box<dyn BlockSource>, CheckpointError> {
    let Some(float) = stored.dtype.float_type() else {
        let problem = "is in FP8, and is multiplied as one matrix with a tensor that is not";
        return Err(CheckpointError::in_tensor(&piece.name, problem));
    };
    Ok(Box::new(FloatTensor {
        stored,
        float,
        row_len: piece.row_len,
    }))
}

impl QuantizedMatrix {
    /// One row of float32.
    #[doc(hidden)]
    pub fn of_row(values: &[f32]) -> io::Result<Self> {
        let row_len = values.len();
        let tensor = FloatTensor {
            stored: Stored::new(Dtype::F32, &[row_len], Dtype::F32.encode(values)),
            float: FloatType::F32,
            row_len,
        };
        let band = [BandSource {
            tensor: &tensor,
            rows: vec![0],
            plan: Arc::new(tensor.plan(&Vec::from_iter(0..row_len))),
        }];
        let mut matrix = Self::zeros(1, row_len, &band)?;
        matrix.fill(&band);
        Ok(matrix)
    }
}

impl BlockSource for FloatTensor {
    fn layout(&self) -> BlockLayout {
        BlockLayout::of_floats(self.float)
    }

    fn plan(&self, columns: &[usize]) -> ColumnPlan {
        ColumnPlan::of_groups(columns, |_| 0)
    }

    fn read(&self, row: usize, block: &SourceBlock) -> RowBlock {
        let mut out = RowBlock::default();
        for (place, column) in block.columns.iter().enumerate() {
            let index = row * self.row_len + column;
            out.set_float(
                self.float,
                place,
                self.float.bits_at(self.stored.bytes(), index),
            );
        }
        out
    }
}

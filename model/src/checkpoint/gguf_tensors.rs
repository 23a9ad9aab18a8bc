//! The tensors of a GGUF model, as a Hugging Face checkpoint has them.

use std::path::Path;

use super::error::CheckpointError;
use super::reading::Reading;
use super::samples::sample;
use super::stored::{Stored, StoredAs, TensorBytes};
use crate::gguf::{BlockType, Change, Gguf, Order, Renamer, TensorType, TensorView};
use crate::quantized::layout::{BLOCK_COLUMNS, BlockLayout, RowBlock};
use crate::quantized::packing::{BlockSource, ColumnPlan, SourceBlock};
use crate::{Dtype, ModelSpec};

pub(super) struct GgufTensors {
    renamer: Renamer,
    reading: Reading,
}

impl GgufTensors {
    pub(super) fn open(path: &Path, reading: Reading) -> Result<Self, CheckpointError> {
        let gguf = Gguf::open(path)?;
        let model = ModelSpec::from_gguf(&gguf, None)
            .map_err(|error| CheckpointError::unsupported(path, error.to_string()))?;
        let tensors = gguf.tensors;
        Ok(Self {
            renamer: Renamer { tensors, model },
            reading,
        })
    }

    pub(super) fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.renamer.find(name)?.tensor.shape)
    }

    pub(super) fn sample(&self) -> Result<Vec<u8>, CheckpointError> {
        sample(&self.renamer.tensors, |tensor| {
            tensor.read(self.reading, 0, tensor.row_len())
        })
    }

    pub(super) fn is_quantized(&self, name: &str) -> bool {
        let view = self.renamer.find(name);
        view.is_some_and(|view| matches!(view.tensor.tensor_type, TensorType::Blocks(_)))
    }

    /// A tensor of plain numbers. It is copied only if the converter has changed it.
    pub(super) fn get(&self, name: &str, shape: &[usize]) -> Result<Stored, CheckpointError> {
        let (view, bytes) = self.read(name, shape)?;
        let TensorType::Float(float) = view.tensor.tensor_type else {
            let problem = "is quantised, and only matrices may be";
            return Err(CheckpointError::in_tensor(&view.name, problem));
        };
        let mut stored = Stored {
            dtype: StoredAs::of(float),
            shape: shape.into(),
            bytes,
        };
        if (view.rows, view.columns) != (Order::Same, Order::Same) {
            stored.bytes = Box::new(reordered(&stored, &view, float.width()));
        }
        if view.change != Change::None {
            let numbers = stored.to_f32().into_iter();
            let original = Vec::from_iter(numbers.map(|number| view.change.undo(number)));
            stored = Stored::new(Dtype::F32, shape, Dtype::F32.encode(&original));
        }
        Ok(stored)
    }

    /// A matrix that [is quantised](Self::is_quantized).
    pub(super) fn blocks(
        &self,
        name: &str,
        shape: &[usize],
    ) -> Result<Box<dyn BlockSource>, CheckpointError> {
        let (view, bytes) = self.read(name, shape)?;
        let TensorType::Blocks(block_type) = view.tensor.tensor_type else {
            unreachable!("the tensor is quantised");
        };
        let row_len = view.tensor.row_len();
        Ok(Box::new(BlockTensor {
            bytes,
            block_type,
            row_len,
            row_bytes: view.tensor.tensor_type.bytes(row_len),
            rows: view.rows,
            columns: view.columns,
        }))
    }

    fn read(
        &self,
        name: &str,
        shape: &[usize],
    ) -> Result<(TensorView<'_>, TensorBytes), CheckpointError> {
        let Some(view) = self.renamer.find(name) else {
            let stored_name = self.renamer.stored_name(name);
            return Err(CheckpointError::in_tensor(
                stored_name.as_deref().unwrap_or(name),
                "is missing from the GGUF file",
            ));
        };
        // The converter drops dimensions of one.
        let innermost = shape.iter().rev().find(|&&size| size > 1);
        let numbers: usize = shape.iter().product();
        let tensor = view.tensor;
        if tensor.numbers() != numbers * view.parts || tensor.row_len() != *innermost.unwrap_or(&1)
        {
            let implied = match view.parts {
                1 => format!("{shape:?}"),
                parts => format!("{parts} times {shape:?}"),
            };
            let found = &tensor.shape;
            let problem = format!("has the shape {found:?}, but the metadata implies {implied}");
            return Err(CheckpointError::in_tensor(&view.name, problem));
        }
        let bytes = tensor.read(self.reading, view.part * numbers, numbers)?;
        Ok((view, bytes))
    }
}

/// The numbers of `stored`, which are `width` bytes each, in the order that they had before the converter.
fn reordered(stored: &Stored, view: &TensorView, width: usize) -> Vec<u8> {
    let rows = stored.shape[0];
    let row_bytes = stored.bytes().len() / rows;
    let mut bytes = Vec::with_capacity(stored.bytes().len());
    for row in 0..rows {
        let row = &stored.bytes()[view.rows.stored(row) * row_bytes..][..row_bytes];
        if view.columns == Order::Same {
            bytes.extend_from_slice(row);
            continue;
        }
        for column in 0..row_bytes / width {
            bytes.extend_from_slice(&row[view.columns.stored(column) * width..][..width]);
        }
    }
    bytes
}

struct BlockTensor {
    bytes: TensorBytes,
    block_type: BlockType,
    row_len: usize,
    row_bytes: usize,
    rows: Order,
    columns: Order,
}

impl BlockSource for BlockTensor {
    fn layout(&self) -> BlockLayout {
        self.block_type.layout()
    }

    fn plan(&self, columns: &[usize]) -> ColumnPlan {
        let stored = Vec::from_iter(columns.iter().map(|&column| self.columns.stored(column)));
        ColumnPlan::of_whole_blocks(&stored, self.row_len, self.block_type.weights())
    }

    fn read(&self, row: usize, block: &SourceBlock) -> RowBlock {
        let start = self.rows.stored(row) * self.row_bytes + block.group * self.block_type.bytes();
        let part = (block.columns[0] - block.group * self.block_type.weights()) / BLOCK_COLUMNS;
        self.block_type.read(&self.bytes[start..], part)
    }
}

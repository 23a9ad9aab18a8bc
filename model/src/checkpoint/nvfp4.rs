//! NVFP4 in safetensors: two E2M1 numbers to a byte, the even column in the low nibble, with an e4m3 scale for each 16
//! columns and a float32 one for the tensor. The scales of activations are not read, since those stay wider.
//!
//! | Tool | Codes | The tensor's scale |
//! |---|---|---|
//! | ModelOpt | `weight` | `weight_scale_2`, which multiplies |
//! | compressed-tensors | `weight_packed` | `weight_global_scale`, which divides |

use safetensors::Dtype::{F8_E4M3, U8};

use super::error::CheckpointError;
use super::quantized::{TensorRows, sibling};
use super::safetensors::SafetensorsFolder;
use super::stored::TensorBytes;
use crate::quantized::layout::{BLOCK_COLUMNS, BlockLayout, RowBlock};
use crate::quantized::packing::{BlockSource, ColumnPlan, SourceBlock};

/// Columns that share an e4m3 scale.
const SCALE_COLUMNS: usize = 16;
/// The layout's levels are twice the values of E2M1.
const LEVEL_VALUE: f32 = 0.5;

/// The name of the bytes that stand for `weight`, if there are any.
fn codes_name(folder: &SafetensorsFolder, weight: &str) -> Option<String> {
    let names = [weight.into(), sibling(weight, "weight_packed")];
    let is_bytes = |name: &String| folder.info(name).is_some_and(|info| info.dtype == U8);
    names.into_iter().find(is_bytes)
}

/// Whether `weight` stands for codes that are packed into bytes.
pub(super) fn has(folder: &SafetensorsFolder, weight: &str) -> bool {
    codes_name(folder, weight).is_some()
}

pub(super) fn open(
    folder: &SafetensorsFolder,
    piece: &TensorRows,
) -> Result<Box<dyn BlockSource>, CheckpointError> {
    let one_number = |name: &str| {
        let name = piece.sibling(name);
        let info = folder.info(&name)?;
        let is_one = info.shape.iter().all(|&size| size == 1);
        is_one.then(|| Ok(folder.get(&name, &info.shape)?.to_f32()[0]))
    };
    let refuse = |problem| Err(CheckpointError::in_tensor(&piece.name, problem));
    if folder.info(&piece.sibling("pre_quant_scale")).is_some() {
        return refuse("has AWQ's scaling of inputs, which is only simulated in NVFP4");
    }
    let tensor_scale = match (
        one_number("weight_scale_2"),
        one_number("weight_global_scale"),
    ) {
        (Some(factor), _) => factor?,
        (_, Some(divisor)) => 1.0 / divisor?,
        _ => {
            return refuse(
                "has two weights to a byte, but not NVFP4's one weight_scale_2 or weight_global_scale; \
                 other such formats are only simulated",
            );
        }
    };
    let rows = piece.all_rows();
    let columns = piece.row_len;
    if !columns.is_multiple_of(SCALE_COLUMNS) {
        let problem =
            format!("has {columns} columns, and NVFP4 needs a multiple of {SCALE_COLUMNS}");
        return Err(CheckpointError::in_tensor(&piece.name, problem));
    }
    let codes = codes_name(folder, &piece.name).expect("the tensor is in bytes");
    let scales = piece.sibling("weight_scale");
    Ok(Box::new(Nvfp4Tensor {
        codes: folder.bytes(&codes, &[rows, columns / 2], U8)?,
        scales: folder.bytes(&scales, &[rows, columns / SCALE_COLUMNS], F8_E4M3)?,
        tensor_scale,
        columns,
    }))
}

struct Nvfp4Tensor {
    codes: TensorBytes,
    scales: TensorBytes,
    tensor_scale: f32,
    columns: usize,
}

impl BlockSource for Nvfp4Tensor {
    fn layout(&self) -> BlockLayout {
        BlockLayout::NVFP4
    }

    fn plan(&self, columns: &[usize]) -> ColumnPlan {
        ColumnPlan::of_whole_blocks(columns, self.columns, self.columns)
    }

    fn read(&self, row: usize, block: &SourceBlock) -> RowBlock {
        let first = row * self.columns + block.columns[0];
        let count = block.columns.len();
        let mut codes = [[0; 2]; BLOCK_COLUMNS / 2];
        for (pair, byte) in codes.iter_mut().zip(&self.codes[first / 2..][..count / 2]) {
            *pair = [byte & 0x0f, byte >> 4];
        }
        let mut out = RowBlock::of_quads(bytemuck::cast(codes), 4);
        let scales = &self.scales[first / SCALE_COLUMNS..][..count / SCALE_COLUMNS];
        out.block_scales[..scales.len()].copy_from_slice(scales);
        out.span_scales[0] = (LEVEL_VALUE * self.tensor_scale).to_bits();
        out
    }
}

//! Four-bit integers in safetensors: `weight = (code - zero point) * scale`, with a scale and a zero point for each row
//! and group of columns. Eight codes, or eight zero points, share an int32. With `N` rows, `K` columns and `G` groups:
//!
//! | Tool | Codes | Zero points | Scales | Each column's group |
//! |---|---|---|---|---|
//! | GPTQ | `qweight [K/8, N]` | `qzeros [G, N/8]` | `scales [G, N]` | `g_idx` |
//! | AWQ | `qweight [K, N/8]` | `qzeros [G, N/8]` | `scales [G, N]` | |
//! | compressed-tensors | `weight_packed [N, K/8]` | `weight_zero_point [N/8, G]`, if any | `weight_scale [N, G]` | `weight_g_idx` |

use safetensors::Dtype::I32;

use super::error::CheckpointError;
use super::quantized::{MatrixParts, TensorRows, sibling};
use super::safetensors::SafetensorsFolder;
use super::stored::{Stored, TensorBytes};
use crate::WeightFormat;
use crate::quantization::Int4Packing;
use crate::quantized::layout::{BLOCK_COLUMNS, BlockLayout, Codes, FloatType, RowBlock, Scaling};
use crate::quantized::packing::{BlockSource, ColumnPlan, SourceBlock};

const CODES_PER_WORD: usize = 8;
/// The zero point of symmetric weights.
const MIDDLE_CODE: u8 = 8;
/// The nibble of its word in which AWQ has each of eight rows.
const AWQ_NIBBLES: [usize; CODES_PER_WORD] = [0, 4, 1, 5, 2, 6, 3, 7];

/// Whether `weight` stands for integers that are packed into int32.
pub(super) fn has(folder: &SafetensorsFolder, weight: &str) -> bool {
    let is_packed = |name: &str| {
        let info = folder.info(&sibling(weight, name));
        info.is_some_and(|info| info.dtype == I32)
    };
    is_packed("qweight") || is_packed("weight_packed")
}

pub(super) fn open(
    folder: &SafetensorsFolder,
    piece: &TensorRows,
    parts: &MatrixParts,
) -> Result<Box<dyn BlockSource>, CheckpointError> {
    let refuse = |problem| Err(CheckpointError::in_tensor(&piece.name, problem));
    if matches!(
        parts.storage.format,
        WeightFormat::Int8 | WeightFormat::Int8A16
    ) {
        return refuse("has 8-bit integers, which are only simulated");
    }
    let Some(packing) = parts.formats.int4_packing else {
        return refuse(
            "is packed, but the config does not say how; it needs its quantization_config",
        );
    };
    let module = PackedModule {
        folder,
        piece,
        packing,
    };
    let scales = module.scales()?;
    let Some(scale_type) = scales.dtype.float_type() else {
        return refuse("has scales in FP8");
    };
    let groups = scales.shape.iter().product::<usize>() / piece.all_rows();
    let zero_points = module.zero_points(groups)?;
    Ok(Box::new(Int4Tensor {
        codes: module.codes()?,
        group_of: module.group_of_each_column(groups, parts.storage.group_columns())?,
        is_symmetric: zero_points.iter().all(|&point| point == MIDDLE_CODE),
        zero_points,
        scales,
        scale_type,
        packing,
        rows: piece.all_rows(),
        groups,
    }))
}

/// A tensor of int32, each with eight nibbles.
struct Nibbles {
    bytes: TensorBytes,
    words_per_row: usize,
}

impl Nibbles {
    #[inline]
    fn at(&self, row: usize, word: usize, nibble: usize) -> u8 {
        let byte = (row * self.words_per_row + word) * size_of::<u32>() + nibble / 2;
        (self.bytes[byte] >> (4 * (nibble % 2))) & 0x0f
    }

    /// In a tensor that is packed along its rows.
    #[inline]
    fn across(&self, row: usize, index: usize) -> u8 {
        self.at(row, index / CODES_PER_WORD, index % CODES_PER_WORD)
    }

    /// The same in AWQ's order.
    #[inline]
    fn across_interleaved(&self, row: usize, index: usize) -> u8 {
        self.at(
            row,
            index / CODES_PER_WORD,
            AWQ_NIBBLES[index % CODES_PER_WORD],
        )
    }

    /// In a tensor that is packed along its columns.
    #[inline]
    fn down(&self, index: usize, column: usize) -> u8 {
        self.at(index / CODES_PER_WORD, column, index % CODES_PER_WORD)
    }
}

fn words(codes: usize) -> usize {
    codes.div_ceil(CODES_PER_WORD)
}

/// The tensors that stand for one matrix.
struct PackedModule<'a> {
    folder: &'a SafetensorsFolder,
    piece: &'a TensorRows,
    packing: Int4Packing,
}

impl PackedModule<'_> {
    fn nibbles(&self, name: &str, shape: [usize; 2]) -> Result<Nibbles, CheckpointError> {
        Ok(Nibbles {
            bytes: self.folder.bytes(&self.piece.sibling(name), &shape, I32)?,
            words_per_row: shape[1],
        })
    }

    fn contains(&self, name: &str) -> bool {
        self.folder.info(&self.piece.sibling(name)).is_some()
    }

    fn codes(&self) -> Result<Nibbles, CheckpointError> {
        let rows = self.piece.all_rows();
        let columns = self.piece.row_len;
        match self.packing {
            Int4Packing::Gptq { .. } => self.nibbles("qweight", [words(columns), rows]),
            Int4Packing::Awq => self.nibbles("qweight", [columns, words(rows)]),
            Int4Packing::CompressedTensors { .. } => {
                self.nibbles("weight_packed", [rows, words(columns)])
            }
        }
    }

    /// They tell how many groups there are.
    fn scales(&self) -> Result<Stored, CheckpointError> {
        let (name, group_axis) = match self.packing {
            Int4Packing::CompressedTensors { .. } => (self.piece.sibling("weight_scale"), 1),
            _ => (self.piece.sibling("scales"), 0),
        };
        let info = self.folder.info(&name);
        let groups = info.and_then(|info| info.shape.get(group_axis));
        let mut shape = [self.piece.all_rows(); 2];
        shape[group_axis] = groups.map_or(1, |&groups| groups.max(1));
        self.folder.get(&name, &shape)
    }

    /// As `[row][group]`.
    fn zero_points(&self, groups: usize) -> Result<Vec<u8>, CheckpointError> {
        let rows = self.piece.all_rows();
        let places = (0..rows).flat_map(|row| (0..groups).map(move |group| (row, group)));
        Ok(match self.packing {
            Int4Packing::Gptq {
                zero_point_bias, ..
            } => {
                let stored = self.nibbles("qzeros", [groups, words(rows)])?;
                let point = |(row, group)| stored.across(group, row) + zero_point_bias;
                places.map(point).collect()
            }
            Int4Packing::Awq => {
                let stored = self.nibbles("qzeros", [groups, words(rows)])?;
                let point = |(row, group)| stored.across_interleaved(group, row);
                places.map(point).collect()
            }
            Int4Packing::CompressedTensors {
                has_zero_points, ..
            } if has_zero_points || self.contains("weight_zero_point") => {
                let stored = self.nibbles("weight_zero_point", [words(rows), groups])?;
                places.map(|(row, group)| stored.down(row, group)).collect()
            }
            Int4Packing::CompressedTensors { .. } => vec![MIDDLE_CODE; rows * groups],
        })
    }

    /// From the tensor that lists them, or else in runs: of the `stated` size if that gives so many `groups`.
    fn group_of_each_column(
        &self,
        groups: usize,
        stated: usize,
    ) -> Result<Vec<usize>, CheckpointError> {
        let columns = self.piece.row_len;
        let Some(listed) = self.listed_groups()? else {
            let size = if columns.div_ceil(stated) == groups {
                stated
            } else {
                columns.div_ceil(groups)
            };
            return Ok((0..columns).map(|column| column / size).collect());
        };
        if listed.iter().any(|&group| group >= groups) {
            let problem =
                format!("has a column whose group is not among the {groups} that have scales");
            return Err(CheckpointError::in_tensor(&self.piece.name, problem));
        }
        Ok(listed)
    }

    /// Each column's group, if a tensor lists them.
    fn listed_groups(&self) -> Result<Option<Vec<usize>>, CheckpointError> {
        let (name, is_reordered) = match self.packing {
            Int4Packing::Gptq { is_reordered, .. } => ("g_idx", is_reordered),
            Int4Packing::CompressedTensors { is_reordered, .. } => ("weight_g_idx", is_reordered),
            Int4Packing::Awq => return Ok(None),
        };
        if !is_reordered && !self.contains(name) {
            return Ok(None);
        }
        let name = self.piece.sibling(name);
        let bytes = self.folder.bytes(&name, &[self.piece.row_len], I32)?;
        let listed = bytes.as_chunks().0.iter();
        // compressed-tensors leaves the list at -1 where the groups are runs.
        let group = |&word| usize::try_from(i32::from_le_bytes(word)).ok();
        Ok(listed.map(group).collect())
    }
}

struct Int4Tensor {
    packing: Int4Packing,
    rows: usize,
    groups: usize,
    codes: Nibbles,
    scales: Stored,
    scale_type: FloatType,
    /// As `[row][group]`.
    zero_points: Vec<u8>,
    /// Whether all are the middle code, and so need not be kept.
    is_symmetric: bool,
    /// For each column.
    group_of: Vec<usize>,
}

impl BlockSource for Int4Tensor {
    fn layout(&self) -> BlockLayout {
        BlockLayout {
            codes: Codes::Integer(4),
            scaling: if self.is_symmetric {
                Scaling::Span
            } else {
                Scaling::SpanWithZeroPoint
            },
            scale_type: self.scale_type,
            span: 1,
        }
    }

    fn plan(&self, columns: &[usize]) -> ColumnPlan {
        ColumnPlan::of_groups(columns, |column| self.group_of[column])
    }

    fn read(&self, row: usize, block: &SourceBlock) -> RowBlock {
        let mut codes = [0; BLOCK_COLUMNS];
        for (code, &column) in codes.iter_mut().zip(&block.columns) {
            *code = match self.packing {
                Int4Packing::Gptq { .. } => self.codes.down(column, row),
                Int4Packing::Awq => self.codes.across_interleaved(column, row),
                Int4Packing::CompressedTensors { .. } => self.codes.across(row, column),
            };
        }
        let by_row = row * self.groups + block.group;
        let scale_index = match self.packing {
            Int4Packing::CompressedTensors { .. } => by_row,
            _ => block.group * self.rows + row,
        };
        let mut out = RowBlock::of_quads(bytemuck::cast(codes), 4);
        out.span_scales = [
            self.scale_type.bits_at(self.scales.bytes(), scale_index),
            self.scale_type.bits_of(self.zero_points[by_row].into()),
        ];
        out
    }
}

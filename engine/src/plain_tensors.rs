//! Cuts and joins a checkpoint's tensors of bfloat16 or block FP8, with their scales, into one matrix.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use twinfer_model::layers::Storage;
use twinfer_model::{
    Checkpoint, CheckpointError, Dtype, Stored, StoredAs, TensorRows, WeightFormat,
};

use crate::error::{EngineError, Result};

/// Rows and columns that share a scale in an FP8 checkpoint.
pub(crate) const SCALE_BLOCK: usize = 128;
/// What follows a matrix's name in that of its scales: in the method `fp8`, and in compressed-tensors. Both are
/// what the weights are multiplied by.
const FP8_SCALE_SUFFIX: &str = "_scale_inv";
const COMPRESSED_TENSORS_SCALE_SUFFIX: &str = "_scale";

/// The tensors of a matrix, by name.
pub(crate) type Tensors<'a> = HashMap<&'a str, Stored>;

pub(crate) fn read_tensors<'a>(
    checkpoint: &Checkpoint,
    pieces: &'a [TensorRows],
) -> Result<Tensors<'a>> {
    let mut tensors = Tensors::new();
    for TensorRows { name, shape, .. } in pieces {
        if !tensors.contains_key(name.as_str()) {
            tensors.insert(name, checkpoint.get(name, shape)?);
        }
    }
    Ok(tensors)
}

fn is_narrow(tensor: &Stored) -> bool {
    matches!(tensor.dtype, StoredAs::Native(Dtype::Bf16 | Dtype::E4m3))
}

/// Matrices in float16 or float32 are rounded to bfloat16.
pub(crate) fn narrowed(tensor: Stored) -> Stored {
    if is_narrow(&tensor) {
        return tensor;
    }
    let mut rounded = Vec::new();
    for numbers in tensor.pieces_in_f32() {
        rounded.extend(Dtype::Bf16.encode(&numbers));
    }
    Stored::new(Dtype::Bf16, &tensor.shape, rounded)
}

/// Whether [`narrowed`] changes none of its numbers, as where they were widened from bfloat16.
pub(crate) fn is_kept_by_narrowing(tensor: &Stored) -> bool {
    let is_kept = |numbers: Vec<f32>| Dtype::Bf16.decode(&Dtype::Bf16.encode(&numbers)) == numbers;
    is_narrow(tensor) || tensor.pieces_in_f32().all(is_kept)
}

pub(crate) fn common_dtype(tensors: &Tensors, pieces: &[TensorRows]) -> Result<StoredAs> {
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
pub(crate) fn scale_block(pieces: &[TensorRows], columns: &Range<usize>) -> [usize; 2] {
    let cuts = pieces
        .iter()
        .map(|piece| piece.rows.start % rows_per_matrix(piece));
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
pub(crate) fn read_scales(
    checkpoint: &Checkpoint,
    piece: &TensorRows,
    storage: Storage,
) -> Result<Vec<f32>> {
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
pub(crate) fn block_scales(
    stored: &[f32],
    piece: &TensorRows,
    columns: &Range<usize>,
    [block_rows, block_columns]: [usize; 2],
) -> Vec<f32> {
    let rows = rows_per_matrix(piece);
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
pub(crate) fn joined<'a>(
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

/// The rows of one matrix. A tensor of fused experts has one for each, with blocks of its own.
fn rows_per_matrix(piece: &TensorRows) -> usize {
    piece.shape[piece.shape.len().saturating_sub(2)]
}

//! A matrix product, dense or grouped by expert, whatever the format of its weights.

use std::ops::Range;

use twinfer_kernels_reference::arena::Arena;
use twinfer_model::backend::{Gemm, Matrix};

use super::kernels::{CpuKernels, CpuMatrix};
use super::tasks::row_of;

/// Gives each row of a product's input.
pub(super) type RowSource<'a> = &'a (dyn Fn(usize) -> &'a [f32] + Sync);

/// Some rows, and the matrix of a stack that they are multiplied by.
pub(super) struct RowGroup {
    pub(super) rows: Range<usize>,
    pub(super) matrix: usize,
}

pub(super) struct Product<'a> {
    pub(super) x: RowSource<'a>,
    /// They follow each other from row 0 on.
    pub(super) groups: &'a [RowGroup],
    pub(super) out: &'a mut [f32],
    /// From one row of `out` to the next, which is at least their width.
    pub(super) stride: usize,
}

impl CpuKernels {
    pub(super) fn gemm(&self, arena: &mut Arena, call: &Gemm) {
        arena.writing([call.out.buffer], |arena, [memory]| {
            let all = RowGroup {
                rows: 0..call.rows,
                matrix: 0,
            };
            let product = Product {
                x: &|row| row_of(arena, call.x, row),
                groups: &[all],
                out: &mut bytemuck::cast_slice_mut(memory)[call.out.offset..],
                stride: call.out.stride,
            };
            self.multiply(product, call.weights);
        });
    }

    pub(super) fn multiply(&self, product: Product, weights: Matrix) {
        match &self.matrices[weights.id] {
            CpuMatrix::Packed(packed) => self.multiply_packed(product, packed),
            CpuMatrix::Quantized(quantized) => self.multiply_quantized(product, quantized),
        }
    }
}

/// Cuts the groups into blocks of at most `max_rows`.
pub(super) fn row_blocks(groups: &[RowGroup], max_rows: usize) -> Vec<RowGroup> {
    let mut blocks = Vec::new();
    for group in groups {
        for rows in even_parts(group.rows.clone(), max_rows) {
            blocks.push(RowGroup {
                rows,
                matrix: group.matrix,
            });
        }
    }
    blocks
}

/// The fewest parts of at most `max_len`, all about as long.
pub(super) fn even_parts(
    whole: Range<usize>,
    max_len: usize,
) -> impl Iterator<Item = Range<usize>> {
    let count = whole.len().div_ceil(max_len);
    let boundary = move |part: usize| whole.start + part * whole.len() / count;
    (0..count).map(move |part| boundary(part)..boundary(part + 1))
}

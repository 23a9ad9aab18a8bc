//! Matrix products. A task takes a block of rows through a run of panels, and fetches each panel while it works on
//! the one before. FP8 weights are widened a scale block at a time, into a scratch that stays in L1.

use std::ops::Range;

use twinfer_model::backend::{Gemm, Matrix};
use twinfer_model::numbers::{from_e4m3, to_bf16};

use super::Kernels;
use super::packed::{PANEL, Packed};
use super::simd::vectorized;
use super::tasks::{Shared, spread};
use super::tiles::{Sums, TILE, Tile};
use twinfer_kernels_reference::arena::Arena;

/// Rows whose activations stay in L2 while the weights pass.
const BLOCK: usize = 8 * TILE;
/// Weights in a task, roughly.
const TASK: usize = 1 << 17;

/// Activations as the tiles read them.
pub(super) struct Operand {
    words: Vec<u32>,
    stride: usize,
}

/// Some rows, and the matrix of a stack that they are multiplied by.
pub(super) type Group = (Range<usize>, usize);

impl Kernels {
    pub(super) fn gemm(
        &self,
        arena: &mut Arena,
        &Gemm {
            x,
            weights,
            out,
            rows,
        }: &Gemm,
    ) {
        arena.writing([out.buffer], |arena, [memory]| {
            let operand = self.operand(rows, x.width, |row| &arena.get(x.buffer)[x.row(row)]);
            self.multiply(
                &operand,
                weights,
                &[(0..rows, 0)],
                &mut bytemuck::cast_slice_mut(memory)[out.offset..],
                out.stride,
            );
        });
    }

    pub(super) fn operand<'a>(
        &self,
        rows: usize,
        width: usize,
        row: impl Fn(usize) -> &'a [f32] + Sync,
    ) -> Operand {
        // An odd number of cache lines keeps the rows of a tile out of each other's cache sets.
        let stride = 16
            * ((if self.narrow {
                width.div_ceil(32)
            } else {
                width.div_ceil(16)
            }) | 1);
        let mut words = vec![0; rows * stride];
        let shared = Shared::<u32>::new(&mut words);
        spread(rows, width / 4, |index| {
            // SAFETY: a task has one row.
            let (out, values) = (
                unsafe { shared.part(index * stride..(index + 1) * stride) },
                row(index),
            );
            if self.narrow {
                let out: &mut [u16] = bytemuck::cast_slice_mut(out);
                vectorized!(
                    self.isa,
                    for (out, &value) in out.iter_mut().zip(values) {
                        *out = to_bf16(value);
                    }
                )
            } else {
                out[..width].copy_from_slice(bytemuck::cast_slice(values));
            }
        });
        Operand { words, stride }
    }

    /// The groups have no row in common. Rows of `out` are `stride` apart.
    pub(super) fn multiply(
        &self,
        x: &Operand,
        weights: Matrix,
        groups: &[Group],
        out: &mut [f32],
        stride: usize,
    ) {
        let (packed, out) = (&self.matrices[weights.id], Shared::<f32>::new(out));
        let blocks = |(rows, matrix): &Group| {
            even_parts(rows.clone(), BLOCK)
                .map(|rows| (rows, *matrix))
                .collect::<Vec<_>>()
        };
        let blocks: Vec<Group> = groups.iter().flat_map(blocks).collect();
        let threads = rayon::current_num_threads();
        let runs = (packed.panels * packed.pairs * 2 * PANEL)
            .div_ceil(TASK)
            .next_multiple_of(threads)
            .min(packed.panels);
        spread(
            blocks.len() * runs,
            x.words.len().max(packed.panel_bytes()),
            |task| {
                let ((rows, matrix), run) = (&blocks[task / runs], task % runs);
                let mut sums = vec![[0.0; PANEL]; rows.len()];
                for panel in run * packed.panels / runs..(run + 1) * packed.panels / runs {
                    self.panel(
                        &x.words[rows.start * x.stride..],
                        x.stride,
                        packed,
                        [*matrix, panel],
                        &mut sums,
                    );
                    let width = PANEL.min(packed.shape.rows - panel * PANEL);
                    for (row, sums) in rows.clone().zip(&sums) {
                        let first = row * stride + panel * PANEL;
                        // SAFETY: no other task has both this row and this panel.
                        unsafe { out.part(first..first + width) }.copy_from_slice(&sums[..width]);
                    }
                }
            },
        );
    }

    fn panel(
        &self,
        x: &[u32],
        stride: usize,
        packed: &Packed,
        [matrix, panel]: [usize; 2],
        sums: &mut Sums,
    ) {
        let (data, next) = packed
            .panels_from(matrix, panel)
            .split_at(packed.panel_bytes());
        // Multiplies by `weights`, which begin at pair `first`. Each tile fetches its share of as much of `next`.
        let tiles = |weights: &[[u32; PANEL]], first: usize, sums: &mut Sums| {
            let (pair_bytes, count) = (data.len() / packed.pairs, sums.len().div_ceil(TILE));
            for (index, rows) in even_parts(0..sums.len(), TILE).enumerate() {
                let from = (first + index * weights.len() / count) * pair_bytes;
                let x = &x[rows.start * stride + first * if self.narrow { 1 } else { 2 }..];
                let ahead = (next.get(from..).unwrap_or(data), pair_bytes.div_ceil(count));
                self.tile(
                    &Tile {
                        x,
                        stride,
                        weights,
                        ahead,
                    },
                    &mut sums[rows],
                );
            }
        };
        let Some([_, block]) = packed.shape.block else {
            return tiles(bytemuck::cast_slice(data), 0, sums);
        };

        let (scales, mut widened, mut partial) = (
            packed.scale_rows(matrix, panel),
            [[0u32; PANEL]; 64],
            sums.to_vec(),
        );
        sums.fill([0.0; PANEL]);
        for (index, bytes) in data.chunks(block * PANEL).enumerate() {
            let widened = &mut widened[..bytes.len() / (2 * PANEL)];
            let halves: &mut [u16] = bytemuck::cast_slice_mut(widened);
            // Every e4m3 number is a bfloat16.
            vectorized!(
                self.isa,
                for (half, &byte) in halves.iter_mut().zip(bytes) {
                    *half = (from_e4m3(byte).to_bits() >> 16) as u16;
                }
            );
            tiles(widened, index * block / 2, &mut partial);
            let scales = scales.map(|row| row[index]);
            vectorized!(
                self.isa,
                for (sums, partial) in sums.iter_mut().zip(&partial) {
                    (0..PANEL).for_each(|lane| sums[lane] += scales[lane] * partial[lane]);
                }
            );
        }
    }
}

/// The fewest parts of at most `most`, all about as long.
fn even_parts(whole: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let count = whole.len().div_ceil(most);
    (0..count).map(move |part| {
        whole.start + part * whole.len() / count..whole.start + (part + 1) * whole.len() / count
    })
}

//! Products with bfloat16 or FP8 weights. A task takes a block of rows through a run of panels, and fetches each panel
//! while it works on the one before. FP8 weights are widened a scale block at a time, into a scratch that stays in L1.

use twinfer_model::numbers::{from_e4m3, to_bf16};

use super::kernels::CpuKernels;
use super::packed::{PANEL, PackedMatrix};
use super::product::{Product, RowGroup, RowSource, even_parts, row_blocks};
use super::simd::vectorized;
use super::tasks::{SharedSlice, spread};
use super::tiles::{PanelSums, TILE_ROWS, Tile};

/// Rows whose activations stay in L2 while the weights pass.
const BLOCK_ROWS: usize = 8 * TILE_ROWS;
/// Weights in a task, roughly.
const TASK_WEIGHTS: usize = 1 << 17;
/// 32-bit words in a cache line.
const LINE_WORDS: usize = 16;
/// Pairs of inputs in the widest block that shares a scale.
const MAX_BLOCK_PAIRS: usize = 64;

/// Activations as the tiles read them: rows of float32, or of bfloat16 pairs.
struct PackedInputs {
    words: Vec<u32>,
    stride: usize,
}

/// A block of rows times one panel.
struct PanelProduct<'a> {
    /// The rows, `stride` words apart.
    x: &'a [u32],
    stride: usize,
    panel: &'a [u8],
    /// The panels after this one, to prefetch.
    following: &'a [u8],
    /// The bytes that the panel has for each pair of inputs.
    pair_bytes: usize,
}

impl CpuKernels {
    fn pack_inputs(&self, rows: usize, width: usize, row: RowSource) -> PackedInputs {
        let lines = (width.div_ceil(2) * self.words_per_pair()).div_ceil(LINE_WORDS);
        // An odd number of cache lines keeps the rows of a tile out of each other's cache sets.
        let stride = (lines | 1) * LINE_WORDS;
        let mut words = vec![0; rows * stride];
        let shared = SharedSlice::<u32>::new(&mut words);
        // A copy is cheaper than the arithmetic that `spread` counts in.
        spread(rows, width / 4, |index| {
            // SAFETY: a task has one row.
            let out = unsafe { shared.part(index * stride..(index + 1) * stride) };
            let values = row(index);
            if self.bf16_inputs {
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
        PackedInputs { words, stride }
    }

    pub(super) fn multiply_packed(&self, product: Product, packed: &PackedMatrix) {
        let Product { groups, stride, .. } = product;
        let rows = groups.last().map_or(0, |group| group.rows.end);
        let x = &self.pack_inputs(rows, packed.shape.columns, product.x);
        let out = SharedSlice::<f32>::new(product.out);
        let blocks = row_blocks(groups, BLOCK_ROWS);
        let runs = panel_runs(packed);
        let work = x.words.len().max(packed.panel_bytes());
        spread(blocks.len() * runs, work, |task| {
            let block = &blocks[task / runs];
            let run = task % runs;
            let mut sums = vec![[0.0; PANEL]; block.rows.len()];
            for panel in run * packed.panels / runs..(run + 1) * packed.panels / runs {
                self.multiply_panel(x, block, packed, panel, &mut sums);
                let width = PANEL.min(packed.shape.rows - panel * PANEL);
                for (row, sums) in block.rows.clone().zip(&sums) {
                    let first = row * stride + panel * PANEL;
                    // SAFETY: no other task has both this row and this panel.
                    unsafe { out.part(first..first + width) }.copy_from_slice(&sums[..width]);
                }
            }
        });
    }

    /// Overwrites `sums`, which has a row for each of the block's.
    fn multiply_panel(
        &self,
        x: &PackedInputs,
        block: &RowGroup,
        packed: &PackedMatrix,
        index: usize,
        sums: &mut PanelSums,
    ) {
        let (panel, following) = packed
            .panels_from(block.matrix, index)
            .split_at(packed.panel_bytes());
        let product = PanelProduct {
            x: &x.words[block.rows.start * x.stride..],
            stride: x.stride,
            panel,
            following,
            pair_bytes: panel.len() / packed.pairs,
        };
        match packed.shape.block {
            None => self.multiply_pairs(&product, bytemuck::cast_slice(panel), 0, sums),
            Some([_, block_columns]) => {
                let scales = packed.scale_rows(block.matrix, index);
                self.multiply_fp8(&product, block_columns, &scales, sums);
            }
        }
    }

    /// Widens each block of columns, multiplies by it, and adds the scaled result.
    fn multiply_fp8(
        &self,
        product: &PanelProduct,
        block_columns: usize,
        scales: &[&[f32]; PANEL],
        sums: &mut PanelSums,
    ) {
        let mut widened = [[0u32; PANEL]; MAX_BLOCK_PAIRS];
        let mut partial = sums.to_vec();
        sums.fill([0.0; PANEL]);
        for (index, bytes) in product.panel.chunks(block_columns * PANEL).enumerate() {
            let widened = &mut widened[..bytes.len() / (2 * PANEL)];
            let halves: &mut [u16] = bytemuck::cast_slice_mut(widened);
            // Every e4m3 number is a bfloat16.
            vectorized!(
                self.isa,
                for (half, &byte) in halves.iter_mut().zip(bytes) {
                    *half = (from_e4m3(byte).to_bits() >> 16) as u16;
                }
            );
            self.multiply_pairs(product, widened, index * block_columns / 2, &mut partial);
            let scales = scales.map(|row| row[index]);
            vectorized!(
                self.isa,
                for (sums, partial) in sums.iter_mut().zip(&partial) {
                    for lane in 0..PANEL {
                        sums[lane] += scales[lane] * partial[lane];
                    }
                }
            );
        }
    }

    /// Overwrites `sums` with the product by `weights`, which begin at the panel's pair `first_pair`. The tiles share
    /// out the prefetching of the same stretch of the next panel.
    fn multiply_pairs(
        &self,
        product: &PanelProduct,
        weights: &[[u32; PANEL]],
        first_pair: usize,
        sums: &mut PanelSums,
    ) {
        let tile_count = sums.len().div_ceil(TILE_ROWS);
        for (index, rows) in even_parts(0..sums.len(), TILE_ROWS).enumerate() {
            let first_word = rows.start * product.stride + first_pair * self.words_per_pair();
            let prefetch_from =
                (first_pair + index * weights.len() / tile_count) * product.pair_bytes;
            let tile = Tile {
                x: &product.x[first_word..],
                stride: product.stride,
                weights,
                prefetched: product
                    .following
                    .get(prefetch_from..)
                    .unwrap_or(product.panel),
                prefetch_step: product.pair_bytes.div_ceil(tile_count),
            };
            self.tile(&tile, &mut sums[rows]);
        }
    }
}

/// Into how many runs a matrix's panels are cut: about [`TASK_WEIGHTS`] to each, and equally many for each thread.
fn panel_runs(packed: &PackedMatrix) -> usize {
    let weights = packed.panels * packed.pairs * 2 * PANEL;
    let runs = weights
        .div_ceil(TASK_WEIGHTS)
        .next_multiple_of(rayon::current_num_threads());
    runs.min(packed.panels)
}

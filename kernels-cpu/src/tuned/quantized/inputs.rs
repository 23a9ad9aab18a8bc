//! Activations as a band's kernels read them: in the order of its blocks, and in the fast mode rounded to 8 bits.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;
use twinfer_model::quantized::Band;
use twinfer_model::quantized::layout::{BLOCK_COLUMNS, BLOCK_QUADS};

use crate::tuned::kernels::CpuKernels;
use crate::tuned::product::RowSource;
use crate::tuned::simd::{LANES, Lanes, vectorized};

/// The largest code of an activation.
const MAX_CODE: f32 = 127.0;
/// The code of level 0 in weights that have a scale for each half of a block, once they are unpacked.
pub(super) const HALF_BLOCK_ZERO_CODE: i32 = 32;
/// The fewest blocks that are worth a thread's rounding.
const MIN_TASK_BLOCKS: usize = 512;
/// A task reads at least so many neighbouring blocks of a row, which the processor then fetches ahead.
const MIN_RUN_BLOCKS: usize = 16;

/// One row's activations for one block, with a scale of their own.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct RoundedBlock {
    /// The quads of each half, in signed bytes.
    pub(super) halves: [[u32; BLOCK_QUADS / 2]; 2],
    pub(super) scale: f32,
    /// The sum of the rounded activations, which a block's offset is multiplied by.
    pub(super) sum: f32,
    /// What takes [`HALF_BLOCK_ZERO_CODE`] out of each half's dot product.
    pub(super) corrections: [u32; 2],
}

// SAFETY: it has only numbers of four bytes, and so no padding.
unsafe impl Zeroable for RoundedBlock {}
// SAFETY: the same.
unsafe impl Pod for RoundedBlock {}

impl RoundedBlock {
    #[inline(always)]
    fn of<L: Lanes>(halves: &[[f32; LANES]; 2]) -> Self {
        // Adding this leaves the nearest integer in the low bits of the mantissa.
        const ROUNDER: f32 = 12_582_912.0;
        // As integers, sizes keep their order and NaN is the largest. It then spoils the scale, and so the product.
        let sizes = halves
            .as_flattened()
            .iter()
            .map(|value| value.abs().to_bits());
        let largest = f32::from_bits(sizes.fold(0, u32::max));
        let inverse = L::splat(MAX_CODE / largest.max(MAX_CODE / f32::MAX));
        let mut codes = [[0i8; LANES]; 2];
        let mut sums = [0; 2];
        for ((half, codes), sum) in halves.iter().zip(&mut codes).zip(&mut sums) {
            let rounded = L::splat(ROUNDER).add_product(L::load(half), inverse);
            for (code, value) in codes.iter_mut().zip(rounded.to_array()) {
                *code = value.to_bits() as i8;
                *sum += i32::from(*code);
            }
        }
        let scale = largest / MAX_CODE;
        Self {
            halves: bytemuck::cast(codes),
            scale,
            sum: scale * (sums[0] + sums[1]) as f32,
            corrections: bytemuck::cast([
                -HALF_BLOCK_ZERO_CODE * sums[0],
                -HALF_BLOCK_ZERO_CODE * sums[1],
            ]),
        }
    }
}

/// Some rows of a product's input, for the bands that have their columns in the same places.
pub(super) struct BandInputs {
    rows: Range<usize>,
    blocks: usize,
    places: Option<Arc<[u32]>>,
    pub(super) is_rounded: bool,
    /// As `[block][row]`, if they are rounded.
    pub(super) rounded: Vec<RoundedBlock>,
    /// As `[row][place]`, if they are not.
    pub(super) floats: Vec<f32>,
}

impl BandInputs {
    /// They have no numbers until they are [prepared](CpuKernels::prepare_inputs).
    pub(super) fn new(band: &Band, rows: Range<usize>, is_rounded: bool) -> Self {
        Self {
            rows,
            blocks: band.blocks,
            places: band.places.clone(),
            is_rounded,
            rounded: Vec::new(),
            floats: Vec::new(),
        }
    }

    pub(super) fn suits(&self, band: &Band, is_rounded: bool) -> bool {
        (self.blocks, &self.places, self.is_rounded) == (band.blocks, &band.places, is_rounded)
    }

    fn width(&self) -> usize {
        self.blocks * BLOCK_COLUMNS
    }

    /// The rows with each column in its place, and zeros in the others.
    fn placed(&self, x: RowSource) -> Vec<f32> {
        let mut placed = vec![0.0; self.rows.len() * self.width()];
        for (out, row) in placed.chunks_mut(self.width()).zip(self.rows.clone()) {
            let row = x(row);
            let Some(places) = &self.places else {
                out[..row.len()].copy_from_slice(row);
                continue;
            };
            for (&place, &value) in places.iter().zip(row) {
                out[place as usize] = value;
            }
        }
        placed
    }
}

impl CpuKernels {
    pub(super) fn prepare_inputs(&self, all: &mut [BandInputs], x: RowSource) {
        let blocks_each = all
            .first()
            .map_or(1, |first| first.rows.len() * first.blocks);
        all.par_iter_mut()
            .with_min_len(MIN_TASK_BLOCKS.div_ceil(blocks_each))
            .for_each(|inputs| self.prepare(inputs, x));
    }

    fn prepare(&self, inputs: &mut BandInputs, x: RowSource) {
        if !inputs.is_rounded {
            inputs.floats = inputs.placed(x);
            return;
        }
        let is_in_place = inputs.places.is_none() && x(inputs.rows.start).len() == inputs.width();
        inputs.rounded = if is_in_place {
            self.rounded(&Vec::from_iter(inputs.rows.clone().map(x)))
        } else {
            self.rounded(&Vec::from_iter(inputs.placed(x).chunks(inputs.width())))
        };
    }

    /// As `[block][row]`.
    fn rounded(&self, rows: &[&[f32]]) -> Vec<RoundedBlock> {
        let blocks = rows[0].len() / BLOCK_COLUMNS;
        let mut rounded = vec![RoundedBlock::zeroed(); blocks * rows.len()];
        let task_blocks = MIN_TASK_BLOCKS.div_ceil(rows.len()).max(MIN_RUN_BLOCKS);
        let tasks = rounded.par_chunks_mut(task_blocks * rows.len());
        tasks.enumerate().for_each(|(task, out)| {
            vectorized!(self.isa, L => {
                for (index, row) in rows.iter().enumerate() {
                    let (halves, _) = row[task * task_blocks * BLOCK_COLUMNS..].as_chunks();
                    let (blocks, _) = halves.as_chunks();
                    for (out, block) in out.chunks_exact_mut(rows.len()).zip(blocks) {
                        out[index] = RoundedBlock::of::<L>(block);
                    }
                }
            })
        });
        rounded
    }
}

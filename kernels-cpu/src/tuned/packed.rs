//! Weights in the order in which the GEMM reads them: panels of 32 outputs, each running through the inputs two at a
//! time. A panel is one sequential read, and a pair is what a bfloat16 dot-product instruction takes.

use memmap2::MmapMut;
use rayon::prelude::*;
use twinfer_model::backend::{HostMatrix, MatrixShape, Result};
use twinfer_model::numbers::from_bf16;

use twinfer_kernels_reference::arena::pages;

/// Outputs in a panel.
pub(super) const PANEL: usize = 32;

pub(super) struct Packed {
    pub(super) shape: MatrixShape,
    /// Panels of each matrix of the stack. The last is padded with zeros, as is an odd input.
    pub(super) panels: usize,
    pub(super) pairs: usize,
    data: MmapMut,
    scales: Vec<f32>,
}

impl Packed {
    pub(super) fn new(matrix: &HostMatrix) -> Result<Self> {
        let shape = matrix.shape;
        let (panels, pairs, pair_bytes) = (
            shape.rows.div_ceil(PANEL),
            shape.columns.div_ceil(2),
            2 * shape.dtype().width(),
        );
        let mut data = pages(shape.stack * panels * pairs * PANEL * pair_bytes)?;
        data.par_chunks_mut(pairs * PANEL * pair_bytes)
            .enumerate()
            .for_each(|(index, panel)| {
                let first = index % panels * PANEL;
                for lane in 0..PANEL.min(shape.rows - first) {
                    let row = matrix.row(index / panels * shape.rows + first + lane);
                    if pair_bytes == 4 {
                        interleave::<4>(panel, lane, row)
                    } else {
                        interleave::<2>(panel, lane, row)
                    }
                }
            });
        Ok(Self {
            shape,
            panels,
            pairs,
            data,
            scales: matrix.scales.into(),
        })
    }

    /// A panel, and all that follow it.
    pub(super) fn panels_from(&self, matrix: usize, panel: usize) -> &[u8] {
        &self.data[(matrix * self.panels + panel) * self.panel_bytes()..]
    }

    pub(super) fn panel_bytes(&self) -> usize {
        self.pairs * PANEL * 2 * self.shape.dtype().width()
    }

    /// For each output of a panel, where its row of scales begins.
    pub(super) fn scale_rows(&self, matrix: usize, panel: usize) -> [&[f32]; PANEL] {
        let (rows, height) = (
            self.shape.rows,
            self.shape.block.map_or(1, |[height, _]| height),
        );
        let width = self.shape.scales()[1];
        std::array::from_fn(|lane| {
            &self.scales[(matrix * rows + (panel * PANEL + lane).min(rows - 1)) / height * width..]
        })
    }

    /// A row of a bfloat16 matrix.
    pub(super) fn row_into(&self, row: usize, out: &mut [f32]) {
        let panel: &[u16] = bytemuck::cast_slice(self.panels_from(0, row / PANEL));
        for (column, out) in out.iter_mut().enumerate() {
            *out = from_bf16(panel[(column / 2 * PANEL + row % PANEL) * 2 + column % 2]);
        }
    }
}

fn interleave<const PAIR: usize>(panel: &mut [u8], lane: usize, row: &[u8]) {
    let (pairs, odd) = row.as_chunks::<PAIR>();
    let mut places = panel.as_chunks_mut::<PAIR>().0[lane..]
        .iter_mut()
        .step_by(PANEL);
    pairs
        .iter()
        .zip(&mut places)
        .for_each(|(pair, place)| *place = *pair);
    places.for_each(|place| place[..odd.len()].copy_from_slice(odd));
}

//! Weights in the order in which the GEMM reads them: panels of 32 outputs, each running through the inputs two at a
//! time. A panel is one sequential read, and a pair is what a bfloat16 dot-product instruction takes.

use memmap2::MmapMut;
use rayon::prelude::*;
use twinfer_kernels_reference::arena::pages;
use twinfer_model::Dtype;
use twinfer_model::backend::{BackendError, HostMatrix, MatrixShape, Result};
use twinfer_model::numbers::from_bf16;

/// Outputs in a panel.
pub(super) const PANEL: usize = 32;

pub(super) struct PackedMatrix {
    pub(super) shape: MatrixShape,
    /// Panels of each matrix of the stack. The last is padded with zeros, as is an odd input.
    pub(super) panels: usize,
    /// Pairs of inputs.
    pub(super) pairs: usize,
    data: MmapMut,
    scales: Vec<f32>,
}

impl PackedMatrix {
    pub(super) fn new(matrix: &HostMatrix) -> Result<Self> {
        let shape = matrix.shape;
        if let Some([_, 1]) = shape.block {
            let cause = "it needs each scale to cover at least two columns of weights";
            return Err(BackendError::Unsupported(cause.into()));
        }
        let interleave = match shape.dtype() {
            Dtype::Bf16 => interleave::<4>,
            Dtype::E4m3 => interleave::<2>,
            other => {
                return Err(BackendError::Unsupported(format!(
                    "it cannot pack {other} weights"
                )));
            }
        };
        let panels = shape.rows.div_ceil(PANEL);
        let pairs = shape.columns.div_ceil(2);
        let panel_bytes = pairs * PANEL * 2 * shape.dtype().width();
        let mut data = pages(shape.stack * panels * panel_bytes)?;
        let all_panels = data.par_chunks_mut(panel_bytes).enumerate();
        all_panels.for_each(|(index, panel)| {
            let rows_of_earlier_matrices = index / panels * shape.rows;
            let first = index % panels * PANEL;
            for lane in 0..PANEL.min(shape.rows - first) {
                interleave(
                    panel,
                    lane,
                    matrix.row(rows_of_earlier_matrices + first + lane),
                );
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

    /// For each output of a panel, where its row of scales begins. Padding gets the last output's.
    pub(super) fn scale_rows(&self, matrix: usize, panel: usize) -> [&[f32]; PANEL] {
        let rows = self.shape.rows;
        let block_rows = self.shape.block.map_or(1, |[rows, _]| rows);
        let [_, scales_per_row] = self.shape.scales();
        std::array::from_fn(|lane| {
            let row = matrix * rows + (panel * PANEL + lane).min(rows - 1);
            &self.scales[row / block_rows * scales_per_row..]
        })
    }

    /// A row of a bfloat16 matrix.
    pub(super) fn row_into(&self, row: usize, out: &mut [f32]) {
        let panel: &[u16] = bytemuck::cast_slice(self.panels_from(0, row / PANEL));
        for (column, out) in out.iter_mut().enumerate() {
            let pair = column / 2 * PANEL + row % PANEL;
            *out = from_bf16(panel[pair * 2 + column % 2]);
        }
    }
}

/// Spreads a row of weights over its lane of a panel.
fn interleave<const PAIR_BYTES: usize>(panel: &mut [u8], lane: usize, row: &[u8]) {
    let (pairs, odd) = row.as_chunks::<PAIR_BYTES>();
    let (all_places, _) = panel.as_chunks_mut::<PAIR_BYTES>();
    let mut places = all_places[lane..].iter_mut().step_by(PANEL);
    for (pair, place) in pairs.iter().zip(&mut places) {
        *place = *pair;
    }
    if let Some(place) = places.next() {
        place[..odd.len()].copy_from_slice(odd);
    }
}

//! Products with quantised weights, which are read as the [`QuantizedMatrix`] has them. A task takes a block of rows
//! through a run of one band's panels.
//!
//! The fast mode [rounds](inputs) the activations to 8 bits, and multiplies [integers](integer). The float32 mode, and
//! a band of plain numbers, [widen](exact) each block of weights instead.

mod exact;
mod factors;
mod inputs;
mod integer;
mod words;

use std::ops::Range;

use inputs::BandInputs;
use smallvec::{SmallVec, smallvec};
use twinfer_model::backend::QuantizedMatrix;
use twinfer_model::quantized::Band;
use twinfer_model::quantized::layout::{BLOCK_COLUMNS, Codes, PANEL_ROWS};
use words::with_words;

use super::kernels::CpuKernels;
use super::product::{Product, RowGroup, even_parts, row_blocks};
use super::simd::vectorized;
use super::tasks::{SharedSlice, spread};

/// Rows whose sums for a panel stay in L1, and whose rounded activations stay in L2.
const BLOCK_ROWS: usize = 128;
/// The sums of so few rows lie on the stack: their tasks are so short that an allocation in each would show.
const STACK_ROWS: usize = 4;
/// Weights in a task, roughly.
const TASK_WEIGHTS: usize = 1 << 18;

/// One row's sum for each output of a panel, in whole cache lines.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct PanelSums([f32; PANEL_ROWS]);

// SAFETY: it has only floats, which fill its cache lines.
unsafe impl bytemuck::Zeroable for PanelSums {}
// SAFETY: the same.
unsafe impl bytemuck::Pod for PanelSums {}

/// Some rows times a run of panels.
struct PanelRun<'a> {
    rows: Range<usize>,
    band: &'a Band,
    panels: Range<usize>,
    /// Its place in the list of [`BandInputs`].
    inputs: usize,
}

impl CpuKernels {
    pub(super) fn multiply_quantized(&self, product: Product, weights: &QuantizedMatrix) {
        let mut inputs = Vec::new();
        let mut runs = Vec::new();
        for RowGroup { rows, matrix } in row_blocks(product.groups, BLOCK_ROWS) {
            let first_of_block = inputs.len();
            for band in weights.bands_of(matrix) {
                let is_rounded = self.is_fast && !matches!(band.layout.codes, Codes::Float(_));
                let suits = |other: &BandInputs| other.suits(band, is_rounded);
                let shared = inputs[first_of_block..].iter().position(suits);
                let index = shared.map_or(inputs.len(), |shared| first_of_block + shared);
                if shared.is_none() {
                    inputs.push(BandInputs::new(band, rows.clone(), is_rounded));
                }
                runs.extend(panel_runs(band).map(|panels| PanelRun {
                    rows: rows.clone(),
                    band,
                    panels,
                    inputs: index,
                }));
            }
        }
        self.prepare_inputs(&mut inputs, product.x);

        let out = SharedSlice::<f32>::new(product.out);
        let shape = weights.shape();
        let weights_per_run = (shape.rows * shape.columns).min(TASK_WEIGHTS);
        spread(runs.len(), weights_per_run, |index| {
            let run = &runs[index];
            let mut sums: SmallVec<[_; STACK_ROWS]> =
                smallvec![PanelSums([0.0; PANEL_ROWS]); run.rows.len()];
            for panel in run.panels.clone() {
                let bytes = weights.panel(run.band, panel);
                self.multiply_band_panel(run.band, bytes, &inputs[run.inputs], &mut sums);
                let first_output = run.band.rows.start + panel * PANEL_ROWS;
                let width = PANEL_ROWS.min(run.band.rows.end - first_output);
                for (row, sums) in run.rows.clone().zip(&mut sums) {
                    let first = row * product.stride + first_output;
                    // SAFETY: no other task has both this row and this panel.
                    unsafe { out.part(first..first + width) }.copy_from_slice(&sums.0[..width]);
                    sums.0.fill(0.0);
                }
            }
        });
    }

    /// Adds to `sums`.
    fn multiply_band_panel(
        &self,
        band: &Band,
        panel: &[u8],
        inputs: &BandInputs,
        sums: &mut [PanelSums],
    ) {
        let layout = band.layout;
        if inputs.is_rounded {
            return with_words!(self.isa, W => {
                integer::multiply_panel::<W>(layout, panel, &inputs.rounded, sums)
            });
        }
        vectorized!(self.isa, L => exact::multiply_panel::<L>(layout, panel, &inputs.floats, sums))
    }
}

/// About [`TASK_WEIGHTS`] to each run.
fn panel_runs(band: &Band) -> impl Iterator<Item = Range<usize>> {
    let panel_weights = band.blocks * BLOCK_COLUMNS * PANEL_ROWS;
    even_parts(0..band.panels(), TASK_WEIGHTS.div_ceil(panel_weights))
}

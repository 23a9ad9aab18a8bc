//! The launch of one matrix product, dense or grouped, by a [`GemmPlan`].

use twinfer_model::backend::{Matrix, Result};

use super::gemm_plan::{GemmKernel, GemmPlan, MmaTiling, PLAIN_TOKENS, hopper};
use super::launcher::Launcher;
use super::pointwise;
use crate::arguments::{Address, Argument, DeviceView, arguments};
use crate::device::KernelLaunch;
use crate::format::{BLOCKS_CODE, NumberFormat, WORD_BYTES};
use crate::hardware::{VECTOR_BYTES, WARP_SIZE};
use crate::sources::Module;
use crate::tensor_map::TensorMap;

/// The sizes of `gemm_plain.cu`.
mod plain {
    /// Outputs in a tile, one to a thread.
    pub(super) const OUTPUTS: usize = 64;
    /// Numbers of each token in shared memory.
    pub(super) const DEPTH: usize = 64;
}

/// The sizes of `gemm.cu`.
mod mma {
    /// Numbers along the depth in one step of the pipeline.
    pub(super) const STEP: usize = 64;
    /// Bytes of one step of one row in shared memory. Bfloat16 is padded, so that lanes fall in different banks.
    pub(super) const BF16_PITCH: usize = 144;
    pub(super) const FP8_PITCH: usize = 64;
    /// Floats added to each token's results of each warp in shared memory.
    pub(super) const RESULT_PADDING: usize = 4;
}

/// Two warpgroups of consumers, and one of producers.
pub(super) const HOPPER_THREADS: usize = 384;
const HOPPER_CONSUMER_WARPS: usize = 8;
/// Panels in the ring of `gemm_wgmma.cu`. A stage takes one for the tokens, and the rest for weights.
const RING_PANELS: usize = 12;
/// Room for the mbarriers of a kernel's rings.
pub(super) const BARRIER_BYTES: usize = 128;

/// Whether tensor cores take the product: aligned rows of bfloat16, and one scale to each step of FP8 weights.
pub(super) fn suits_tensor_cores(x: DeviceView, weights: Matrix) -> bool {
    let shape = weights.shape;
    let scales_fit = shape.block.is_none_or(|[_, block_columns]| {
        block_columns >= mma::STEP && shape.columns.is_multiple_of(VECTOR_BYTES)
    });
    x.format == NumberFormat::Bf16 && x.is_aligned() && scales_fit
}

/// A product's input or output.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub(super) view: DeviceView,
    /// Those of rows in e4m3, as `quantize.cuh` lays them out; else null.
    pub(super) scales: Address,
}

impl From<DeviceView> for Operand {
    fn from(view: DeviceView) -> Self {
        Self {
            view,
            scales: Address::NULL,
        }
    }
}

impl Operand {
    /// The bytes of the numbers and of the scales, for so many numbers in `format`.
    pub(super) fn bytes(format: NumberFormat, numbers: usize) -> [usize; 2] {
        let scales = match format {
            NumberFormat::E4m3 => numbers / hopper::STEP_BYTES,
            _ => 0,
        };
        [numbers * format.width(), scales * WORD_BYTES]
    }
}

/// The tokens of a product, cut into tiles: a kernel's `Tokens`.
#[derive(Clone, Copy)]
pub(super) struct TokenTiles {
    /// Each tile's expert and places. Null for a dense product.
    pub(super) tiles: Address,
    /// The choice at each place, if the input has a row for each token; else null.
    pub(super) gather: Address,
    /// The same, if the output has a row for each choice.
    pub(super) scatter: Address,
    pub(super) places: usize,
    /// Tiles, some of which may be empty.
    pub(super) count: usize,
    pub(super) choices_per_token: usize,
}

impl TokenTiles {
    pub(super) fn dense(rows: usize, kernel: GemmKernel) -> Self {
        Self {
            tiles: Address::NULL,
            gather: Address::NULL,
            scatter: Address::NULL,
            places: rows,
            count: rows.div_ceil(kernel.tile_tokens()),
            choices_per_token: 1,
        }
    }

    fn gathers(&self) -> bool {
        self.gather != Address::NULL
    }

    fn input_rows(&self) -> usize {
        if self.gathers() {
            self.places / self.choices_per_token
        } else {
            self.places
        }
    }
}

impl From<TokenTiles> for Argument {
    fn from(tokens: TokenTiles) -> Self {
        Self::from_fields(&arguments![
            tokens.tiles,
            tokens.gather,
            tokens.scatter,
            tokens.places,
            tokens.count,
            tokens.choices_per_token
        ])
    }
}

/// A stack of matrices, and perhaps a shared expert's matrix of the same shape.
#[derive(Clone, Copy)]
pub(super) struct Weights {
    pub(super) stack: Matrix,
    pub(super) shared: Option<Matrix>,
}

impl From<Matrix> for Weights {
    fn from(stack: Matrix) -> Self {
        Self {
            stack,
            shared: None,
        }
    }
}

impl Weights {
    pub(super) fn format(&self) -> Result<NumberFormat> {
        NumberFormat::of_weights(self.stack.shape.dtype())
    }

    /// A kernel's `WEIGHT`, if plain weights are in `format`.
    fn code(&self, launcher: &Launcher, format: NumberFormat) -> usize {
        if launcher.is_quantized(self.stack) {
            BLOCKS_CODE
        } else {
            format.code()
        }
    }

    /// A kernel's `Weights`.
    pub(super) fn argument(&self, launcher: &Launcher) -> Argument {
        let shape = self.stack.shape;
        let stack = launcher.matrix(self.stack);
        let shared = self.shared.map(|shared| launcher.matrix(shared));
        let shared = shared.unwrap_or_default();
        let block = shape.block.unwrap_or([1, 1]);
        let [row_shift, column_shift] = block.map(|size| size.trailing_zeros() as usize);
        Argument::from_fields(&arguments![
            stack.numbers,
            stack.scales,
            shared.numbers,
            shared.scales,
            shape.stack,
            shape.rows,
            shape.columns,
            row_shift,
            column_shift
        ])
    }
}

/// `out = x weightsᵀ`. If the weights have twice as many rows as `out` is wide, `out = silu(gate) * up`.
#[derive(Clone, Copy)]
pub(super) struct Product {
    pub(super) x: Operand,
    pub(super) tokens: TokenTiles,
    pub(super) weights: Weights,
    pub(super) out: Operand,
}

impl Product {
    pub(super) fn launch(mut self, launcher: &mut Launcher, plan: GemmPlan) -> Result<()> {
        let format = self.weights.format()?;
        let is_unrounded = plan.kernel.is_wgmma() && self.x.view.format != format;
        let rows = self.tokens.input_rows();
        let to_round = if is_unrounded {
            rows * self.x.view.width
        } else {
            0
        };
        let [number_bytes, scale_bytes] = Operand::bytes(format, to_round);
        let [numbers, scales, partials] =
            launcher.product_scratch([number_bytes, scale_bytes, self.partial_bytes(plan)])?;
        if is_unrounded {
            pointwise::quantize(launcher, self.x.view, rows, numbers, scales)?;
            let view = DeviceView::contiguous(numbers, format, self.x.view.width);
            self.x = Operand { view, scales };
        }
        let arrivals = launcher.counters(self.split_warps(plan))?;
        let splits = Argument::from_fields(&arguments![partials, arrivals, plan.splits]);
        let launch = match plan.kernel {
            GemmKernel::Plain => self.plain(launcher, format),
            GemmKernel::Mma(tiling) => self.mma(launcher, format, tiling, plan.splits, splits),
            GemmKernel::Wgmma { panels } => {
                self.wgmma(launcher, format, panels, plan.splits, splits)?
            }
        };
        launcher.push(launch);
        Ok(())
    }

    fn is_gated(&self) -> bool {
        self.weights.stack.shape.rows == 2 * self.out.view.width
    }

    /// The tiles of tokens, times those of `tile_rows` weight rows.
    fn pieces(&self, tile_rows: usize) -> usize {
        self.tokens.count * self.weights.stack.shape.rows.div_ceil(tile_rows)
    }

    /// The scratch memory of `join_splits`.
    fn partial_bytes(&self, plan: GemmPlan) -> usize {
        match plan.kernel.tile_rows() {
            Some(rows) if plan.splits > 1 => {
                let sums = self.pieces(rows) * rows * plan.kernel.tile_tokens();
                sums * plan.splits * WORD_BYTES
            }
            _ => 0,
        }
    }

    /// The counters of `join_splits`.
    fn split_warps(&self, plan: GemmPlan) -> usize {
        match plan.kernel {
            _ if plan.splits == 1 => 0,
            GemmKernel::Plain => 0,
            GemmKernel::Mma(tiling) => self.pieces(tiling.rows()) * tiling.threads() / WARP_SIZE,
            GemmKernel::Wgmma { panels } => {
                self.pieces(panels * hopper::PANEL_ROWS) * HOPPER_CONSUMER_WARPS
            }
        }
    }

    fn plain(&self, launcher: &Launcher, format: NumberFormat) -> KernelLaunch {
        let Self { x, tokens, out, .. } = *self;
        let macros = [
            ("ACTIVATIONS", x.view.format.code()),
            ("WEIGHT", self.weights.code(launcher, format)),
            ("OUT", out.view.format.code()),
        ];
        let weights = self.weights.argument(launcher);
        KernelLaunch::new(
            Module::new(
                "gemm_plain.cu",
                &macros,
                plain::DEPTH * PLAIN_TOKENS * WORD_BYTES,
            ),
            "gemm_plain",
            [tokens.count, out.view.width.div_ceil(plain::OUTPUTS), 1],
            plain::OUTPUTS,
            &arguments![x.view, tokens, weights, self.is_gated(), out.view],
        )
    }

    fn mma(
        &self,
        launcher: &Launcher,
        format: NumberFormat,
        tiling: MmaTiling,
        split_count: usize,
        splits: Argument,
    ) -> KernelLaunch {
        let Self { x, tokens, out, .. } = *self;
        let weight_pitch = match format {
            NumberFormat::Bf16 => mma::BF16_PITCH,
            _ => mma::FP8_PITCH,
        };
        let stage_bytes = tiling.rows() * weight_pitch + tiling.tokens() * mma::BF16_PITCH;
        let results_per_token = tiling.rows() + tiling.warps_m * mma::RESULT_PADDING;
        let result_bytes = tiling.tokens() * results_per_token * WORD_BYTES;
        // A GPU with less shared memory keeps fewer steps in flight.
        let stages = tiling
            .stages
            .min(launcher.properties.max_shared_bytes / stage_bytes);
        let macros = [
            ("WARPS_M", tiling.warps_m),
            ("WARPS_N", tiling.warps_n),
            ("TILES_M", tiling.tiles_m),
            ("TILES_N", tiling.tiles_n),
            ("STAGES", stages),
            ("WEIGHT", self.weights.code(launcher, format)),
            ("OUT", out.view.format.code()),
            ("GATED", self.is_gated().into()),
        ];
        let row_blocks = self.weights.stack.shape.rows.div_ceil(tiling.rows());
        let weights = self.weights.argument(launcher);
        KernelLaunch::new(
            // The results take the place of the stages.
            Module::new("gemm.cu", &macros, result_bytes.max(stages * stage_bytes)),
            "gemm",
            [tokens.count, row_blocks, split_count],
            tiling.threads(),
            &arguments![x.view, tokens, weights, splits, out.view],
        )
    }

    fn wgmma(
        &self,
        launcher: &Launcher,
        format: NumberFormat,
        panels: usize,
        split_count: usize,
        splits: Argument,
    ) -> Result<KernelLaunch> {
        let Self { x, tokens, out, .. } = *self;
        let macros = [
            ("PANELS", panels),
            ("STAGES", RING_PANELS / (1 + panels)),
            ("WEIGHT", format.code()),
            ("OUT", out.view.format.code()),
            ("GATED", self.is_gated().into()),
            ("GATHER", tokens.gathers().into()),
        ];
        let shared_bytes = RING_PANELS * hopper::PANEL_ROWS * hopper::STEP_BYTES + BARRIER_BYTES;

        let map_of_matrix = |matrix: Matrix| {
            let start = launcher.matrix(matrix).numbers;
            let view = DeviceView::contiguous(start, format, matrix.shape.columns);
            panel_map(launcher, view, matrix.shape.stack * matrix.shape.rows)
        };
        let token_map = panel_map(launcher, x.view, tokens.input_rows())?;
        let weight_map = map_of_matrix(self.weights.stack)?;
        let shared_map = self
            .weights
            .shared
            .map_or(Ok(TensorMap::unused()), map_of_matrix)?;
        let weights = self.weights.argument(launcher);
        let problem = Argument::from_fields(&arguments![tokens, weights, splits, out.view.width]);

        let pieces = self.pieces(panels * hopper::PANEL_ROWS) * split_count;
        Ok(KernelLaunch::new(
            Module::new("gemm_wgmma.cu", &macros, shared_bytes),
            "gemm_wgmma",
            [pieces.min(launcher.properties.multiprocessors), 1, 1],
            HOPPER_THREADS,
            &arguments![
                token_map, weight_map, shared_map, problem, x.view, x.scales, out.view, out.scales
            ],
        ))
    }
}

/// A tensor map whose boxes are whole panels.
fn panel_map(launcher: &Launcher, view: DeviceView, rows: usize) -> Result<Argument> {
    let row_stride = view.stride * view.format.width();
    launcher.device.tensor_map(&TensorMap {
        start: view.start,
        row_bytes: view.width * view.format.width(),
        rows,
        pages: 1,
        row_stride,
        page_stride: rows * row_stride,
        box_rows: hopper::PANEL_ROWS,
    })
}

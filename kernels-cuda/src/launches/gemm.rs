//! Launches of matrix products, dense or grouped: on `wgmma`, on `mma.sync`, or in plain float32.

use twinfer_model::backend::{Gemm, Matrix, Result};

use super::launcher::Launcher;
use super::pointwise;
use crate::arguments::{Address, Argument, DeviceView, arguments};
use crate::device::KernelLaunch;
use crate::format::{NumberFormat, WORD_BYTES};
use crate::hardware::{VECTOR_BYTES, VECTOR_LEN, WARP_SIZE};
use crate::sources::Module;

/// A split of a product's depth has at least this many numbers.
const MIN_SPLIT_DEPTH: usize = 512;

/// The sizes of `gemm_plain.cu`.
mod plain {
    /// Tokens in a tile.
    pub(super) const TOKENS: usize = 8;
    /// Outputs in a tile, one to a thread.
    pub(super) const OUTPUTS: usize = 64;
    /// Numbers of each token in shared memory.
    pub(super) const DEPTH: usize = 64;
}

/// The sizes of `gemm.cu`.
mod mma {
    /// The weight rows and the tokens of one `mma.m16n8k16`.
    pub(super) const TILE_ROWS: usize = 16;
    pub(super) const TILE_TOKENS: usize = 8;
    /// Numbers along the depth in one step of the pipeline.
    pub(super) const STEP: usize = 64;
    /// Bytes of one step of one row in shared memory. Bfloat16 is padded, so that lanes fall in different banks.
    pub(super) const BF16_PITCH: usize = 144;
    pub(super) const FP8_PITCH: usize = 64;
    /// Floats added to each token's results in shared memory.
    pub(super) const RESULT_PADDING: usize = 4;
}

/// The sizes of `gemm_wgmma.cu`.
mod hopper {
    pub(super) const THREADS: usize = 256;
    /// Tokens in one wave of a tile: 64 for each of two warpgroups.
    pub(super) const WAVE_TOKENS: usize = 128;
    /// Weight rows in a tile.
    pub(super) const ROWS: usize = 128;
    /// Numbers along the depth in one step of the pipeline. They share a scale.
    pub(super) const STEP: usize = 128;
    /// Panels of 128 rows by one step in shared memory. A stage takes one for the weights and one for each wave.
    pub(super) const PANELS: usize = 12;
    /// With no more tokens than this a product is bound by the weights' bandwidth, and gains nothing from FP8 inputs.
    pub(super) const MAX_BANDWIDTH_BOUND_TOKENS: usize = 32;
    /// With more tokens than this a tile has two waves.
    pub(super) const MAX_ONE_WAVE_TOKENS: usize = 256;
}

/// A shape of `gemm.cu`. M counts along the weight rows, and N along the tokens.
#[derive(Clone, Copy)]
pub(super) struct MmaTiling {
    warps_m: usize,
    warps_n: usize,
    /// The mma tiles of each warp.
    tiles_m: usize,
    tiles_n: usize,
    /// Steps that `cp.async` keeps in flight.
    stages: usize,
}

impl MmaTiling {
    /// For about this many tokens to a matrix. With few, the aim is many blocks, each with much in flight.
    pub(super) fn for_tokens(tokens: usize) -> Self {
        match tokens {
            ..=16 => Self {
                warps_m: 4,
                warps_n: 1,
                tiles_m: 1,
                tiles_n: 2,
                stages: 6,
            },
            17..=96 => Self {
                warps_m: 4,
                warps_n: 2,
                tiles_m: 2,
                tiles_n: 4,
                stages: 3,
            },
            _ => Self {
                warps_m: 4,
                warps_n: 2,
                tiles_m: 2,
                tiles_n: 8,
                stages: 2,
            },
        }
    }

    /// Weight rows in a block.
    fn rows(self) -> usize {
        mma::TILE_ROWS * self.warps_m * self.tiles_m
    }

    /// Tokens in a block.
    fn tokens(self) -> usize {
        mma::TILE_TOKENS * self.warps_n * self.tiles_n
    }

    fn threads(self) -> usize {
        WARP_SIZE * self.warps_m * self.warps_n
    }

    fn module(self, weights: NumberFormat, is_gated: bool) -> Module {
        let weight_pitch = match weights {
            NumberFormat::Bf16 => mma::BF16_PITCH,
            NumberFormat::E4m3 => mma::FP8_PITCH,
            NumberFormat::F32 | NumberFormat::E5m2 => {
                unreachable!("NumberFormat::of_weights refuses {weights:?}")
            }
        };
        let stage_bytes = self.rows() * weight_pitch + self.tokens() * mma::BF16_PITCH;
        let result_bytes = self.tokens() * (self.rows() + mma::RESULT_PADDING) * WORD_BYTES;
        let macros = [
            ("WARPS_M", self.warps_m),
            ("WARPS_N", self.warps_n),
            ("TILES_M", self.tiles_m),
            ("TILES_N", self.tiles_n),
            ("STAGES", self.stages),
            ("WEIGHT", weights.code()),
            ("GATED", is_gated.into()),
        ];
        // The results take the place of the stages.
        let shared_bytes = result_bytes.max(self.stages * stage_bytes);
        Module::new("gemm.cu", &macros, shared_bytes)
    }
}

/// Whether tensor cores take the product: aligned rows of bfloat16, and one scale to each step of FP8 weights.
pub(super) fn suits_tensor_cores(x: DeviceView, weights: Matrix) -> bool {
    let shape = weights.shape;
    let scales_fit = shape.block.is_none_or(|[_, block_columns]| {
        block_columns >= mma::STEP && shape.columns.is_multiple_of(VECTOR_BYTES)
    });
    x.format == NumberFormat::Bf16 && x.is_aligned() && scales_fit
}

/// The waves in a tile of `gemm_wgmma.cu`, if that kernel suits these weights and about this many tokens to each.
pub(crate) fn wgmma_waves(tokens: usize, matrices: &[Matrix]) -> Option<usize> {
    // The kernel takes one scale for each half of its rows.
    let suits = |Matrix { shape, .. }: &Matrix| {
        matches!(shape.block, Some([64 | 128, hopper::STEP]))
            && shape.columns.is_multiple_of(hopper::STEP)
    };
    if tokens <= hopper::MAX_BANDWIDTH_BOUND_TOKENS || !matrices.iter().all(suits) {
        return None;
    }
    Some(if tokens > hopper::MAX_ONE_WAVE_TOKENS {
        2
    } else {
        1
    })
}

/// Which kernel runs a product.
#[derive(Clone, Copy)]
pub(super) enum GemmKernel {
    Plain,
    Mma(MmaTiling),
    Wgmma { waves: usize },
}

impl GemmKernel {
    /// Tokens in a tile.
    pub(super) fn tile_tokens(self) -> usize {
        match self {
            Self::Plain => plain::TOKENS,
            Self::Mma(tiling) => tiling.tokens(),
            Self::Wgmma { waves } => hopper::WAVE_TOKENS * waves,
        }
    }

    /// The bytes of a [`QuantizedInput`]'s numbers and of its scales, for an input of this many numbers.
    pub(super) fn quantized_bytes(self, numbers: usize) -> [usize; 2] {
        match self {
            Self::Plain | Self::Mma(_) => [0, 0],
            Self::Wgmma { .. } => [numbers, numbers / hopper::STEP * WORD_BYTES],
        }
    }
}

/// Scratch memory for an input that is rounded to e4m3. Only [`GemmKernel::Wgmma`] uses it.
#[derive(Clone, Copy)]
pub(super) struct QuantizedInput {
    pub(super) numbers: Address,
    pub(super) scales: Address,
}

/// The tokens of a product, cut into tiles: a kernel's `Tokens`.
#[derive(Clone, Copy)]
pub(super) struct TokenTiles {
    /// Each tile's expert and tokens. Null for a dense product.
    pub(super) tiles: Address,
    /// The rows of the output, sorted by expert. Null for a dense product.
    pub(super) order: Address,
    pub(super) output_rows: usize,
    /// Rows of the output that read the same row of the input.
    pub(super) fan_out: usize,
    /// Tiles, some of which may be empty.
    pub(super) count: usize,
}

impl TokenTiles {
    fn dense(rows: usize, kernel: GemmKernel) -> Self {
        Self {
            tiles: Address::NULL,
            order: Address::NULL,
            output_rows: rows,
            fan_out: 1,
            count: rows.div_ceil(kernel.tile_tokens()),
        }
    }
}

impl From<TokenTiles> for Argument {
    fn from(tokens: TokenTiles) -> Self {
        Self::from_fields(&arguments![
            tokens.tiles,
            tokens.order,
            tokens.output_rows,
            tokens.fan_out
        ])
    }
}

/// `out = x weightsᵀ`. If the weights have twice as many rows as `out` is wide, `out = silu(gate) * up`.
#[derive(Clone, Copy)]
pub(super) struct GemmOperands {
    pub(super) x: DeviceView,
    pub(super) quantized: QuantizedInput,
    pub(super) tokens: TokenTiles,
    pub(super) weights: Matrix,
    pub(super) out: DeviceView,
}

impl GemmOperands {
    pub(super) fn launch(&self, launcher: &mut Launcher, kernel: GemmKernel) -> Result<()> {
        let format = NumberFormat::of_weights(self.weights.shape.dtype())?;
        match kernel {
            GemmKernel::Plain => self.launch_plain(launcher),
            GemmKernel::Mma(tiling) => self.launch_mma(launcher, tiling, format, 1),
            GemmKernel::Wgmma { waves } => self.launch_wgmma(launcher, waves),
        }
        Ok(())
    }

    fn is_gated(&self) -> bool {
        self.weights.shape.rows == 2 * self.out.width
    }

    /// A kernel's `Weights`.
    fn weights_argument(&self, launcher: &Launcher) -> Argument {
        let shape = self.weights.shape;
        let matrix = launcher.allocations.matrices[self.weights.id];
        let block = shape.block.unwrap_or([1, 1]);
        let [row_shift, column_shift] = block.map(|size| size.trailing_zeros() as usize);
        Argument::from_fields(&arguments![
            matrix.numbers,
            matrix.scales,
            shape.rows,
            shape.columns,
            row_shift,
            column_shift
        ])
    }

    fn launch_plain(&self, launcher: &mut Launcher) {
        let weights = self.weights_argument(launcher);
        let shared_bytes = plain::DEPTH * plain::TOKENS * WORD_BYTES;
        launcher.push(KernelLaunch::new(
            Module::new("gemm_plain.cu", &[], shared_bytes),
            "gemm_plain",
            [
                self.tokens.count,
                self.out.width.div_ceil(plain::OUTPUTS),
                1,
            ],
            plain::OUTPUTS,
            &arguments![self.x, self.tokens, weights, self.is_gated(), self.out],
        ));
    }

    /// With several `splits` of the depth, each token gets a row of `out` for each.
    fn launch_mma(
        &self,
        launcher: &mut Launcher,
        tiling: MmaTiling,
        format: NumberFormat,
        splits: usize,
    ) {
        let weights = self.weights_argument(launcher);
        let row_blocks = self.weights.shape.rows.div_ceil(tiling.rows());
        launcher.push(KernelLaunch::new(
            tiling.module(format, self.is_gated()),
            "gemm",
            [self.tokens.count, row_blocks, splits],
            tiling.threads(),
            &arguments![self.x, self.tokens, weights, self.out],
        ));
    }

    /// Rounds the input to FP8, and multiplies with a persistent block on each multiprocessor.
    fn launch_wgmma(&self, launcher: &mut Launcher, waves: usize) {
        let QuantizedInput { numbers, scales } = self.quantized;
        let macros = [
            ("WAVES", waves),
            ("STAGES", hopper::PANELS / (1 + waves)),
            ("GATED", self.is_gated().into()),
        ];
        let shared_bytes = hopper::PANELS * hopper::ROWS * hopper::STEP;
        let module = Module::new("gemm_wgmma.cu", &macros, shared_bytes);

        let input_rows = self.tokens.output_rows / self.tokens.fan_out;
        let blocks = (input_rows * self.x.width).div_ceil(hopper::THREADS * VECTOR_LEN);
        let quantize = KernelLaunch::new(
            module.clone(),
            "quantize",
            [blocks, 1, 1],
            hopper::THREADS,
            &arguments![self.x, input_rows, numbers, scales],
        );
        launcher.push(quantize.with_shared_bytes(0));

        let weights = self.weights_argument(launcher);
        let tiles = self.tokens.count;
        let pieces = tiles * self.weights.shape.rows.div_ceil(hopper::ROWS);
        let blocks = pieces.min(launcher.properties.multiprocessors);
        launcher.push(KernelLaunch::new(
            module,
            "gemm_wgmma",
            [blocks, 1, 1],
            hopper::THREADS,
            &arguments![numbers, scales, self.tokens, tiles, weights, self.out],
        ));
    }

    /// Into how many splits the depth is cut, where whole products give too few blocks for the multiprocessors.
    fn splits(&self, tiling: MmaTiling, multiprocessors: usize) -> usize {
        let blocks = self.tokens.count * self.out.width.div_ceil(tiling.rows());
        (multiprocessors / blocks).min(self.x.width / MIN_SPLIT_DEPTH)
    }

    /// Split-K: each split writes its own sums in float32, and `combine` adds them up.
    fn launch_split(
        &self,
        launcher: &mut Launcher,
        tiling: MmaTiling,
        splits: usize,
    ) -> Result<()> {
        let format = NumberFormat::of_weights(self.weights.shape.dtype())?;
        let rows = self.tokens.output_rows;
        let [partials] = launcher.scratch([rows * splits * self.out.width * WORD_BYTES])?;
        let partials = DeviceView::contiguous(partials, NumberFormat::F32, self.out.width);
        let into_partials = Self {
            out: partials,
            ..*self
        };
        into_partials.launch_mma(launcher, tiling, format, splits);
        pointwise::combine(launcher, partials, Address::NULL, splits, self.out, rows);
        Ok(())
    }
}

pub(super) fn gemm(launcher: &mut Launcher, call: &Gemm) -> Result<()> {
    let x = launcher.view(call.x)?;
    let out = launcher.view(call.out)?;
    let kernel = if !suits_tensor_cores(x, call.weights) {
        GemmKernel::Plain
    } else if launcher.allows_wgmma
        && out.is_aligned()
        && let Some(waves) = wgmma_waves(call.rows, &[call.weights])
    {
        GemmKernel::Wgmma { waves }
    } else {
        GemmKernel::Mma(MmaTiling::for_tokens(call.rows))
    };
    let [numbers, scales] = launcher.scratch(kernel.quantized_bytes(call.rows * x.width))?;
    let operands = GemmOperands {
        x,
        quantized: QuantizedInput { numbers, scales },
        tokens: TokenTiles::dense(call.rows, kernel),
        weights: call.weights,
        out,
    };
    if let GemmKernel::Mma(tiling) = kernel {
        let splits = operands.splits(tiling, launcher.properties.multiprocessors);
        if splits > 1 {
            return operands.launch_split(launcher, tiling, splits);
        }
    }
    operands.launch(launcher, kernel)
}

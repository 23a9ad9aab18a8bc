use twinfer_model::Dtype;
use twinfer_model::backend::{Experts, Gemm, Matrix, Result};

use super::{Launcher, module};
use crate::Module;
use crate::arguments::{Address, Argument, Rows, arguments, code};

/// Tokens in a tile of `gemm_plain`, and its outputs.
const PLAIN: (usize, usize) = (8, 64);

/// A shape of `gemm.cu`: its warps and each warp's mma tiles, along the weights and along the tokens.
#[derive(Clone, Copy)]
struct Tiling {
    warps: [usize; 2],
    tiles: [usize; 2],
    stages: usize,
}

impl Tiling {
    /// For about this many tokens to a matrix. With few, the aim is many blocks, each with much in flight.
    fn of(tokens: usize) -> Self {
        match tokens {
            ..=16 => Self {
                warps: [4, 1],
                tiles: [1, 2],
                stages: 6,
            },
            17..=96 => Self {
                warps: [4, 2],
                tiles: [2, 4],
                stages: 3,
            },
            _ => Self {
                warps: [4, 2],
                tiles: [2, 8],
                stages: 2,
            },
        }
    }

    fn rows(self) -> usize {
        16 * self.warps[0] * self.tiles[0]
    }

    fn tokens(self) -> usize {
        8 * self.warps[1] * self.tiles[1]
    }

    fn module(self, dtype: Dtype, gated: bool) -> Module {
        let Self {
            warps,
            tiles,
            stages,
        } = self;
        let staged = stages
            * (self.rows() * if dtype == Dtype::Bf16 { 144 } else { 64 } + self.tokens() * 144);
        let macros = [
            ("WARPS_M", warps[0]),
            ("WARPS_N", warps[1]),
            ("TILES_M", tiles[0]),
            ("TILES_N", tiles[1]),
        ];
        let more = [
            ("STAGES", stages),
            ("WEIGHT", code(dtype)),
            ("GATED", gated.into()),
        ];
        module(
            "gemm.cu",
            &[&macros[..], &more].concat(),
            staged.max(4 * self.tokens() * (self.rows() + 4)),
        )
    }
}

/// Whether tensor cores take the product: rows of whole 16-byte words, and one scale to each step of 64.
fn suits_tensor_cores(x: Rows, Matrix { shape, .. }: Matrix) -> bool {
    let scales_fit = shape
        .block
        .is_none_or(|[_, columns]| columns >= 64 && shape.columns.is_multiple_of(16));
    x.dtype == Dtype::Bf16 && x.is_aligned() && scales_fit
}

/// The runs of 128 tokens in a tile of `gemm_wgmma.cu`, if that suits these weights and about this many tokens to
/// each matrix. Fewer tokens are bound by the weights' bandwidth, and gain nothing from rounding to FP8.
pub(crate) fn waves(tokens: usize, matrices: &[Matrix]) -> Option<usize> {
    let suits = |Matrix { shape, .. }: &Matrix| {
        matches!(shape.block, Some([64 | 128, 128])) && shape.columns.is_multiple_of(128)
    };
    (tokens > 32 && matrices.iter().all(suits)).then_some(if tokens > 256 { 2 } else { 1 })
}

#[derive(Clone, Copy)]
enum Kernel {
    Plain,
    Mma(Tiling),
    /// With its waves, and scratch memory for the rounded input and its scales.
    Wgmma(usize, [Address; 2]),
}

impl Kernel {
    fn tile_rows(self) -> usize {
        match self {
            Self::Plain => PLAIN.0,
            Self::Mma(tiling) => tiling.tokens(),
            Self::Wgmma(waves, _) => 128 * waves,
        }
    }
}

/// A `Tokens`, how many tiles it has, and the rows that it reads.
#[derive(Clone, Copy)]
struct Tokens(Argument, usize, usize);

impl Launcher<'_> {
    /// The weights are gated if they have twice as many rows as `out` is wide.
    fn product(
        &mut self,
        kernel: Kernel,
        x: Rows,
        Tokens(tokens, tiles, rows): Tokens,
        Matrix { id, shape }: Matrix,
        out: Rows,
        splits: usize,
    ) {
        let ([numbers, scales], gated) = (self.cuda.matrices[id], shape.rows == 2 * out.width);
        let [row_shift, column_shift] = shape
            .block
            .unwrap_or([1; 2])
            .map(|size| size.trailing_zeros() as usize);
        let weights = Argument::join(&arguments![
            numbers,
            scales,
            shape.rows,
            shape.columns,
            row_shift,
            column_shift
        ]);
        match kernel {
            Kernel::Plain => {
                let (module, grid) = (
                    module("gemm_plain.cu", &[], 4 * 64 * PLAIN.0),
                    [tiles, out.width.div_ceil(PLAIN.1), 1],
                );
                self.launch(
                    module,
                    "gemm_plain",
                    grid,
                    PLAIN.1,
                    &arguments![x, tokens, weights, gated, out],
                );
            }
            Kernel::Mma(tiling) => {
                let (grid, threads) = (
                    [tiles, shape.rows.div_ceil(tiling.rows()), splits],
                    32 * tiling.warps[0] * tiling.warps[1],
                );
                self.launch(
                    tiling.module(shape.dtype(), gated),
                    "gemm",
                    grid,
                    threads,
                    &arguments![x, tokens, weights, out],
                );
            }
            Kernel::Wgmma(waves, [rounded, scales]) => {
                let stages = 12 / (1 + waves);
                let module = module(
                    "gemm_wgmma.cu",
                    &[
                        ("WAVES", waves),
                        ("STAGES", stages),
                        ("GATED", gated.into()),
                    ],
                    192 << 10,
                );
                self.launch(
                    module.clone(),
                    "quantize",
                    [(rows * x.width).div_ceil(2048), 1, 1],
                    256,
                    &arguments![x, rows, rounded, scales],
                );
                self.sharing_only(0);
                let blocks = self
                    .cuda
                    .properties
                    .multiprocessors
                    .min(tiles * shape.rows.div_ceil(128));
                self.launch(
                    module,
                    "gemm_wgmma",
                    [blocks, 1, 1],
                    256,
                    &arguments![rounded, scales, tokens, tiles, weights, out],
                );
            }
        }
    }

    pub(super) fn gemm(
        &mut self,
        Gemm {
            x,
            weights,
            out,
            rows,
        }: Gemm,
        wgmma: bool,
    ) -> Result<()> {
        let (x, out) = (self.rows(x), self.rows(out));
        let kernel = match waves(rows, &[weights]).filter(|_| wgmma && out.is_aligned()) {
            _ if !suits_tensor_cores(x, weights) => Kernel::Plain,
            Some(waves) => {
                Kernel::Wgmma(waves, self.scratch([rows * x.width, rows * x.width / 32])?)
            }
            None => Kernel::Mma(Tiling::of(rows)),
        };
        let tiles = rows.div_ceil(kernel.tile_rows());
        let tokens = Tokens(
            Argument::join(&arguments![Address(0), Address(0), rows, 1usize]),
            tiles,
            rows,
        );
        // Too few blocks for the multiprocessors share out the depth, down to 512 numbers each.
        let blocks = if let Kernel::Mma(tiling) = kernel {
            tiles * out.width.div_ceil(tiling.rows())
        } else {
            usize::MAX
        };
        let splits = (self.cuda.properties.multiprocessors / blocks).min(x.width / 512);
        if splits <= 1 {
            self.product(kernel, x, tokens, weights, out, 1);
            return Ok(());
        }
        let [partials] = self.scratch([4 * rows * splits * out.width])?;
        let partials = Rows::dense(partials, Dtype::F32, out.width);
        self.product(kernel, x, tokens, weights, partials, splits);
        self.combine(partials, Address(0), splits, out, rows);
        Ok(())
    }

    pub(super) fn experts(
        &mut self,
        Experts {
            x,
            logits,
            top_k,
            renormalize,
            first_expert,
            gate_up,
            down,
            out,
            rows,
        }: Experts,
        wgmma: bool,
    ) -> Result<()> {
        let ([x, logits, out], choices) =
            ([x, logits, out].map(|view| self.rows(view)), rows * top_k);
        let (count, width, number) = (down.shape.stack, down.shape.columns, x.dtype.width());
        let suits = suits_tensor_cores(x, gate_up)
            && suits_tensor_cores(Rows::dense(Address(0), x.dtype, width), down);
        let waves = waves(choices / logits.width, &[gate_up, down]).filter(|_| wgmma && suits);
        let portable = if suits {
            Kernel::Mma(Tiling::of(choices / logits.width))
        } else {
            Kernel::Plain
        };
        let tile_rows = waves.map_or(portable.tile_rows(), |waves| 128 * waves);
        // Each expert that is chosen has at most one tile that is not full.
        let most_tiles = choices.min(choices / tile_rows + count);
        let inputs = waves.map_or(0, |_| (rows * x.width).max(choices * width));
        let sizes = [
            4 * choices,
            4 * choices,
            4 * choices,
            12 * most_tiles,
            number * choices * width,
            number * choices * out.width,
            inputs,
            inputs / 32,
        ];
        let [
            experts,
            weights,
            order,
            tiles,
            activated,
            outputs,
            rounded,
            scales,
        ] = self.scratch(sizes)?;
        let kernel = waves.map_or(portable, |waves| Kernel::Wgmma(waves, [rounded, scales]));
        let (activated, outputs) = (
            Rows::dense(activated, x.dtype, width),
            Rows::dense(outputs, x.dtype, out.width),
        );

        let routing = module("routing.cu", &[], 4 * count.next_multiple_of(1024));
        self.launch(
            routing.clone(),
            "route",
            [rows.div_ceil(4), 1, 1],
            128,
            &arguments![
                logits,
                rows,
                top_k,
                renormalize,
                first_expert,
                count,
                experts,
                weights
            ],
        );
        let threads = choices.next_multiple_of(128).min(1024);
        self.launch(
            routing,
            "group",
            [1; 3],
            threads,
            &arguments![experts, choices, count, tile_rows, order, tiles, most_tiles],
        );
        let tokens = |fan_out: usize| {
            Tokens(
                Argument::join(&arguments![tiles, order, choices, fan_out]),
                most_tiles,
                choices / fan_out,
            )
        };
        self.product(kernel, x, tokens(top_k), gate_up, activated, 1);
        self.product(kernel, activated, tokens(1), down, outputs, 1);
        self.combine(outputs, weights, top_k, out, rows);
        Ok(())
    }
}

//! The launch of one matrix product, dense or grouped: its tile, its splits and its kernel.

use cubecl::prelude::*;
use twinfer_model::backend::{Matrix, MatrixShape, Result};

use super::arguments::{Cores, DeviceRows, grid, units};
use super::pointwise;
use crate::device::{CubeDevice, WordBuffer};
use crate::kernels::gemm as scalar;
use crate::kernels::packing::Packing;
use crate::kernels::tensor_cores::fragments::PLANE_UNITS;
use crate::kernels::tensor_cores::gemm::{
    self as tensor, PLANE_ROWS, QUAD_ROWS, STEP, WIDE_TILE_TOKENS,
};
use crate::kernels::tensor_cores::pieces::PIECE_NUMBERS;
use crate::kernels::tiles::{GemmConfig, TiledTokensLaunch, WeightStackLaunch};
use crate::tuning::Candidates;

const SCALAR_TILES: [usize; 3] = [8, 16, 32];
const NARROW_TILE_TOKENS: usize = 16;
const MEDIUM_TILE_TOKENS: usize = 64;

/// The columns are split until each multiprocessor has about this many planes.
const PLANES_PER_MULTIPROCESSOR: usize = 16;
const MIN_STEPS_PER_SPLIT: usize = 4;
/// A split has at least this many columns for each token, so that its sums are less to move than its weights.
const MIN_SPLIT_COLUMNS_PER_TOKEN: usize = 16;

/// Whether the tensor-core kernel takes these weights: it has one scale for a quad's rows and a step's columns.
pub(super) fn suits_tensor_cores(shape: MatrixShape) -> bool {
    let scales_suit = shape.block.is_none_or(|[rows, columns]| {
        rows >= QUAD_ROWS && shape.rows.is_multiple_of(QUAD_ROWS) && columns >= STEP
    });
    scales_suit && shape.columns.is_multiple_of(PIECE_NUMBERS)
}

/// The tokens that a tile may have, in a product with about `tokens` to a matrix.
pub(super) fn tile_candidates(cores: Cores, tokens: usize) -> Candidates {
    let [smallest, _, largest] = SCALAR_TILES;
    let (sizes, usual) = match cores {
        Cores::Scalar if tokens <= smallest => (SCALAR_TILES, smallest),
        Cores::Scalar => (SCALAR_TILES, largest),
        Cores::Tensor if tokens <= NARROW_TILE_TOKENS => {
            ([NARROW_TILE_TOKENS; 3], NARROW_TILE_TOKENS)
        }
        Cores::Tensor if tokens <= MEDIUM_TILE_TOKENS => (
            [NARROW_TILE_TOKENS, MEDIUM_TILE_TOKENS, MEDIUM_TILE_TOKENS],
            MEDIUM_TILE_TOKENS,
        ),
        Cores::Tensor => (
            [MEDIUM_TILE_TOKENS, WIDE_TILE_TOKENS, WIDE_TILE_TOKENS],
            WIDE_TILE_TOKENS,
        ),
    };
    Candidates { sizes, usual }
}

/// The tokens to a matrix for the trial of a product with `tokens`. They take the same tiles, and do not fill them.
pub(super) fn trial_tokens(tokens: usize) -> usize {
    tile_candidates(Cores::Tensor, tokens).usual * 3 / 4
}

/// The routing tables of a grouped product, in which `fan_out` choices read each row of the input.
#[derive(Clone, Copy)]
pub(super) struct Groups<'a> {
    pub(super) tiles: &'a WordBuffer,
    pub(super) order: &'a WordBuffer,
    pub(super) fan_out: usize,
}

/// `out = x weightsᵀ`, over tiles of tokens.
#[derive(Clone, Copy)]
pub(super) struct TiledProduct<'a> {
    pub(super) x: &'a DeviceRows,
    pub(super) weights: Matrix,
    pub(super) out: &'a DeviceRows,
    /// Rows of `out`.
    pub(super) rows: usize,
    /// Tokens in a tile.
    pub(super) tile_tokens: usize,
    /// Tiles, some of which may be empty.
    pub(super) tiles: usize,
    pub(super) groups: Option<Groups<'a>>,
    /// As in [`GemmConfig`].
    pub(super) is_gated: bool,
}

impl TiledProduct<'_> {
    pub(super) fn launch<R: Runtime>(self, device: &CubeDevice<R>, cores: Cores) -> Result<()> {
        if cores == Cores::Scalar {
            return self.launch_scalar(device);
        }
        let splits = self.splits(device);
        if splits == 1 {
            return self.launch_on_tensor_cores(device, 1);
        }
        let partials =
            device.scratch_rows(Packing::F32, splits * self.rows, self.weights.shape.rows)?;
        let split = TiledProduct {
            out: &partials,
            is_gated: false,
            ..self
        };
        split.launch_on_tensor_cores(device, splits)?;
        pointwise::sum_splits(device, &partials, splits, self.out, self.rows);
        Ok(())
    }

    fn config<R: Runtime>(&self, device: &CubeDevice<R>) -> Result<GemmConfig> {
        Ok(GemmConfig {
            is_quantized: device.is_quantized(self.weights),
            packing: Packing::of_weights(self.weights.shape.dtype())?,
            tile_tokens: self.tile_tokens,
            is_gated: self.is_gated,
            is_grouped: self.groups.is_some(),
        })
    }

    fn tokens<R: Runtime>(&self, device: &CubeDevice<R>) -> TiledTokensLaunch<R> {
        // A dense product has no routing tables, but the kernel needs some array in their place.
        let unused = &device.matrices[self.weights.id].scales;
        let groups = self.groups.unwrap_or(Groups {
            tiles: unused,
            order: unused,
            fan_out: 1,
        });
        TiledTokensLaunch::new(
            groups.tiles.array(),
            groups.order.array(),
            self.rows,
            groups.fan_out,
        )
    }

    fn stack<R: Runtime>(&self, device: &CubeDevice<R>) -> WeightStackLaunch<R> {
        let shape = self.weights.shape;
        let [block_rows, block_columns] = shape.block.unwrap_or([1, 1]);
        let scales = device.matrices[self.weights.id].scales.array();
        WeightStackLaunch::new(scales, shape.rows, shape.columns, block_rows, block_columns)
    }

    fn launch_scalar<R: Runtime>(&self, device: &CubeDevice<R>) -> Result<()> {
        scalar::gemm::launch(
            &device.client,
            grid([
                self.tiles,
                self.weights.shape.rows.div_ceil(scalar::ROWS),
                1,
            ]),
            units(scalar::UNITS),
            self.x.rows(),
            self.tokens(device),
            device.matrices[self.weights.id].numbers.array(),
            self.stack(device),
            self.out.rows(),
            self.out.width,
            self.config(device)?,
        );
        Ok(())
    }

    /// Into how many splits the columns are cut, so that few tokens still fill the device.
    fn splits<R: Runtime>(&self, device: &CubeDevice<R>) -> usize {
        let shape = self.weights.shape;
        let planes = self.tiles * shape.rows.div_ceil(PLANE_ROWS);
        let to_fill = device.multiprocessors() * PLANES_PER_MULTIPROCESSOR / planes;
        let min_columns = MIN_SPLIT_COLUMNS_PER_TOKEN * self.rows.div_ceil(self.tiles);
        let most = shape.columns / min_columns.max(MIN_STEPS_PER_SPLIT * STEP);
        to_fill.min(most).max(1)
    }

    fn launch_on_tensor_cores<R: Runtime>(
        &self,
        device: &CubeDevice<R>,
        splits: usize,
    ) -> Result<()> {
        let config = self.config(device)?;
        let out = self.out;
        let cube_units = tensor::units_of(config);
        let cube_rows = cube_units / PLANE_UNITS * PLANE_ROWS;
        let is_in_runs = [out.offset, out.stride, out.width]
            .iter()
            .all(|numbers| numbers.is_multiple_of(QUAD_ROWS));
        let stores_runs = is_in_runs && out.packing == Packing::Bf16 && !self.is_gated;
        tensor::gemm_mma::launch(
            &device.client,
            grid([
                self.weights.shape.rows.div_ceil(cube_rows),
                self.tiles,
                splits,
            ]),
            units(cube_units),
            self.x.pieces(),
            self.tokens(device),
            device.matrices[self.weights.id].numbers.array(),
            self.stack(device),
            out.rows(),
            out.buffer.array(),
            out.width,
            config,
            stores_runs,
        );
        Ok(())
    }
}

//! Launches of matrix products, dense or grouped.

use std::hash::Hash;

use cubecl::prelude::*;
use twinfer_model::backend::{Gemm, Matrix, Result};

use super::launch::launch;
use crate::device::CubeDevice;
use crate::kernels::common::{FloatRows, FloatRowsLaunch};
use crate::kernels::gemm::{
    self as kernels, GemmConfig, MMA_TOKENS, ROWS, TiledTokens, TiledTokensLaunch, UNITS,
    WeightStack, WeightStackLaunch,
};
use crate::kernels::packing::Packing;
use crate::tuning::Candidates;

const SMALL_TILE_TOKENS: usize = 8;
const MEDIUM_TILE_TOKENS: usize = 16;

pub(super) fn gemm<R: Runtime>(device: &CubeDevice<R>, call: &Gemm) -> Result<()> {
    let key = (call.weights.shape, call.rows.next_power_of_two());
    with_best_tile(device, key, call.rows, |tile_tokens| {
        // A dense product has no routing tables, but the kernel needs some array in their place.
        let unused = &device.matrices[call.weights.id].scales;
        let product = TiledProduct {
            x: device.rows(call.x)?,
            tokens: TiledTokensLaunch::new(unused.array(), unused.array(), call.rows, 1),
            tile_tokens,
            tiles: call.rows.div_ceil(tile_tokens),
            weights: call.weights,
            out: device.rows(call.out)?,
            is_gated: false,
            is_grouped: false,
        };
        product.launch(device)
    })
}

/// Runs the product that `key` stands for, which has about `tokens` to a matrix. `run` is told the tokens in a tile.
pub(super) fn with_best_tile<R: Runtime>(
    device: &CubeDevice<R>,
    key: impl Hash,
    tokens: usize,
    run: impl Fn(usize) -> Result<()>,
) -> Result<()> {
    let candidates = Candidates {
        sizes: [SMALL_TILE_TOKENS, MEDIUM_TILE_TOKENS, MMA_TOKENS],
        usual: if tokens > SMALL_TILE_TOKENS {
            MMA_TOKENS
        } else {
            SMALL_TILE_TOKENS
        },
    };
    let tile_tokens = device.tuned(key, candidates, &run)?;
    run(tile_tokens)
}

/// `out = x weightsᵀ`, over tiles of tokens.
pub(super) struct TiledProduct<R: Runtime> {
    pub(super) x: FloatRowsLaunch<R>,
    pub(super) tokens: TiledTokensLaunch<R>,
    /// Tokens in a tile.
    pub(super) tile_tokens: usize,
    /// Tiles, some of which may be empty.
    pub(super) tiles: usize,
    pub(super) weights: Matrix,
    pub(super) out: FloatRowsLaunch<R>,
    /// As in [`GemmConfig`].
    pub(super) is_gated: bool,
    pub(super) is_grouped: bool,
}

impl<R: Runtime> TiledProduct<R> {
    pub(super) fn launch(self, device: &CubeDevice<R>) -> Result<()> {
        let shape = self.weights.shape;
        let config = GemmConfig {
            packing: Packing::of_weights(shape.dtype())?,
            tile_tokens: self.tile_tokens,
            uses_tensor_cores: device.uses_tensor_cores && self.tile_tokens == MMA_TOKENS,
            is_gated: self.is_gated,
            is_grouped: self.is_grouped,
        };
        let matrix = &device.matrices[self.weights.id];
        let [block_rows, block_columns] = shape.block.unwrap_or([1, 1]);
        let weights = WeightStackLaunch::new(
            matrix.numbers.array(),
            matrix.scales.array(),
            shape.rows,
            shape.columns,
            block_rows,
            block_columns,
        );
        let out_width = if self.is_gated {
            shape.rows / 2
        } else {
            shape.rows
        };
        launch!(
            device,
            kernels::gemm::Gemm<R>,
            [self.tiles, shape.rows.div_ceil(ROWS), 1],
            UNITS,
            [
                FloatRows = self.x,
                TiledTokens = self.tokens,
                WeightStack = weights,
                FloatRows = self.out,
                usize = out_width
            ],
            config
        );
        Ok(())
    }
}

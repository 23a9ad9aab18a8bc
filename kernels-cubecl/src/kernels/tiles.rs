//! What both kernels for matrix products take: the weights, and the tiles of tokens.

use cubecl::prelude::*;

use super::packing::Packing;
use super::routing::{TILE_COUNT, TILE_EXPERT, TILE_FIRST, TILE_WORDS};

/// Rows of weights are padded with zeros to a multiple of this many columns.
pub const PADDED_COLUMNS: usize = 64;

/// What a kernel is specialised for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GemmConfig {
    /// That of the weights.
    pub packing: Packing,
    /// Whether the weights are quantised instead.
    pub is_quantized: bool,
    /// Tokens in a tile.
    pub tile_tokens: usize,
    /// Whether the weights hold gate rows and then up rows, and the output is `silu(gate) * up`.
    pub is_gated: bool,
    /// Whether tiles come from the routing kernels.
    pub is_grouped: bool,
}

/// The shape of a stack of matrices, and a scale for each block if they are FP8. Quantised ones have their band
/// table in the place of the scales.
#[derive(CubeLaunch, CubeType)]
pub struct WeightStack {
    pub scales: Array<f32>,
    pub rows: usize,
    pub columns: usize,
    pub block_rows: usize,
    pub block_columns: usize,
}

#[cube]
impl WeightStack {
    /// The steps of `step` columns that cover a row.
    pub fn steps(&self, step: usize) -> usize {
        (self.columns + step - 1) / step
    }

    /// Where the scales for a row of the stack begin.
    pub fn first_scale_of(&self, row: usize) -> usize {
        row / self.block_rows * self.steps(self.block_columns)
    }
}

/// Dense: `rows` tokens in order. Grouped: the choices in `order`; choice c reads row `c / fan_out` and writes row c.
#[derive(CubeLaunch, CubeType)]
pub struct TiledTokens {
    pub tiles: Array<u32>,
    pub order: Array<u32>,
    pub rows: usize,
    pub fan_out: usize,
}

#[cube]
impl TiledTokens {
    /// Tokens in a tile.
    pub fn count(&self, tile: usize, #[comptime] config: GemmConfig) -> usize {
        if comptime!(config.is_grouped) {
            self.tiles[TILE_WORDS * tile + TILE_COUNT] as usize
        } else {
            (self.rows - tile * config.tile_tokens).min(config.tile_tokens)
        }
    }

    /// The matrix of the stack that a tile is multiplied by.
    pub fn matrix(&self, tile: usize, #[comptime] config: GemmConfig) -> usize {
        if comptime!(config.is_grouped) {
            self.tiles[TILE_WORDS * tile + TILE_EXPERT] as usize
        } else {
            0usize.runtime()
        }
    }

    pub fn output_row(&self, tile: usize, token: usize, #[comptime] config: GemmConfig) -> usize {
        if comptime!(config.is_grouped) {
            self.order[self.tiles[TILE_WORDS * tile + TILE_FIRST] as usize + token] as usize
        } else {
            tile * config.tile_tokens + token
        }
    }

    pub fn input_row(&self, tile: usize, token: usize, #[comptime] config: GemmConfig) -> usize {
        if comptime!(config.is_grouped) {
            self.output_row(tile, token, config) / self.fan_out
        } else {
            self.output_row(tile, token, config)
        }
    }
}

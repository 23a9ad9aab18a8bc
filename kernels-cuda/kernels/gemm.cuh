// What the GEMM kernels share. All serve dense products and grouped ones, in which each tile of tokens has its
// own expert.
#pragma once

#include "blocks.cuh"
#include "common.cuh"

// A stack of weight matrices. FP8 ones have a scale for each block of 2^row_shift by 2^column_shift. A shared expert
// lies elsewhere in memory, and counts as the matrix after the stack's last. Quantised ones have their band table in
// the place of the scales, and no shared expert.
struct Weights {
    const u8* numbers;
    const float* scales;
    const u8* shared_numbers;
    const float* shared_scales;
    int stack, rows, columns, row_shift, column_shift;
};

// Where a row of a matrix lies among the rows of the stack, or of the shared expert.
DEVICE int stacked_row(const Weights& weights, int matrix, int row) {
    return matrix == weights.stack ? row : matrix * weights.rows + row;
}

template <int DTYPE>
DEVICE const u8* numbers_of(const Weights& weights, int matrix, int row) {
    const u8* start = matrix == weights.stack ? weights.shared_numbers : weights.numbers;
    return start + (u64)stacked_row(weights, matrix, row) * weights.columns * width_of(DTYPE);
}

DEVICE const float* scales_of(const Weights& weights, int matrix, int row) {
    const float* start = matrix == weights.stack ? weights.shared_scales : weights.scales;
    const int scales_per_row = ((weights.columns - 1) >> weights.column_shift) + 1;
    return start + (stacked_row(weights, matrix, row) >> weights.row_shift) * scales_per_row;
}

DEVICE blocks::RowReader reader_of(const Weights& weights, int matrix, int row) {
    return blocks::RowReader(weights.numbers, (const int*)weights.scales, matrix, row);
}

// `count` tokens from place `first` on, which all go through one matrix.
struct Tile {
    int matrix, first, count;
};

// The tokens of a product, each at a place. A dense product has `rows` of them, and null pointers. In a grouped one the
// places are the choices sorted by expert, and empty tiles come last. The first product of an expert gathers its inputs
// by choice and leaves its outputs sorted, and the second scatters its outputs by choice.
struct Tokens {
    Array<const Tile> tiles;
    Array<const int> gather, scatter;
    int rows, tile_count, choices_per_token;
};

DEVICE Tile tile_at(const Tokens& tokens, int index, int tile_rows) {
    if (index >= tokens.tile_count) return {};
    if (!tokens.tiles) return {0, index * tile_rows, min(tile_rows, tokens.rows - index * tile_rows)};
    return tokens.tiles[index];
}

DEVICE int input_row(const Tokens& tokens, int place) {
    return tokens.gather ? tokens.gather[place] / tokens.choices_per_token : place;
}
DEVICE int output_row(const Tokens& tokens, int place) { return tokens.scatter ? tokens.scatter[place] : place; }

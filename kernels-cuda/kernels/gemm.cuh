// What the GEMM kernels share. All serve dense products and grouped ones, in which each tile of tokens has its
// own expert.
#pragma once

#include "common.cuh"

// A stack of weight matrices. FP8 ones have a scale for each block of 2^row_shift by 2^column_shift.
struct Weights {
    const u8* numbers;
    const float* scales;
    int rows, columns, row_shift, column_shift;
};

// `row` counts through the whole stack.
DEVICE const float* scales_of(Weights weights, int row) {
    return weights.scales + (row >> weights.row_shift) * (((weights.columns - 1) >> weights.column_shift) + 1);
}

struct Tile {
    int matrix, first, count;
};

// The tokens of a product. Dense: `rows` of them in order. Grouped: the choices in `order`, cut into `tiles`; choice c
// reads row c / fan_out and writes row c.
struct Tokens {
    const Tile* tiles;
    const int* order;
    int rows, fan_out;
};

DEVICE Tile tile_at(Tokens tokens, int index, int tile_rows) {
    return tokens.tiles ? tokens.tiles[index] : Tile{0, index * tile_rows, min(tile_rows, tokens.rows - index * tile_rows)};
}

DEVICE int output_row(Tokens tokens, int place) { return tokens.order ? tokens.order[place] : place; }
DEVICE int input_row(Tokens tokens, int place) { return output_row(tokens, place) / tokens.fan_out; }

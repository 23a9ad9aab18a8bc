// The GEMM in float32, for the float32 mode and for shapes that tensor cores do not take. A block has a tile of 8
// tokens (blockIdx.x) and 64 outputs (blockIdx.y), one to a thread. If `gated`, the weights hold gate rows and then up
// rows, and the output is silu(gate) * up.
#include "gemm.cuh"

const int TOKENS = 8, DEPTH = 64;

KERNEL(gemm_plain, 64)(View x, Tokens tokens, Weights weights, int gated, View out) {
    auto& inputs = shared<float[DEPTH][TOKENS]>();
    const Tile tile = tile_at(tokens, blockIdx.x, TOKENS);
    if (tile.count == 0) return;
    const int column = blockIdx.y * 64 + threadIdx.x, dtype = weights.scales ? E4M3 : BF16;
    float sums[2][TOKENS] = {};
    for (int first = 0; first < x.width; first += DEPTH) {
        const int depth = min(DEPTH, x.width - first);
        __syncthreads();
        for (int token = 0; token < TOKENS; token++) {
            const bool exists = token < tile.count && threadIdx.x < depth;
            inputs[threadIdx.x][token] = exists ? get(x, input_row(tokens, tile.first + token), first + threadIdx.x) : 0;
        }
        __syncthreads();
        UNROLL for (int half = 0; half < 2; half++) {
            if (column >= out.width || half > gated) continue;
            const int row = tile.matrix * weights.rows + half * out.width + column;
            const u8* numbers = weights.numbers + ((u64)row * x.width + first) * width_of(dtype);
            for (int k = 0; k < depth; k++) {
                const float scale = weights.scales ? scales_of(weights, row)[(first + k) >> weights.column_shift] : 1;
                const float weight = read(numbers + k * width_of(dtype), dtype) * scale;
                UNROLL for (int token = 0; token < TOKENS; token++) sums[half][token] += weight * inputs[k][token];
            }
        }
    }
    UNROLL for (int token = 0; token < TOKENS; token++) {
        if (token >= tile.count || column >= out.width) continue;
        put(out, output_row(tokens, tile.first + token), column, gated ? silu(sums[0][token]) * sums[1][token] : sums[0][token]);
    }
}

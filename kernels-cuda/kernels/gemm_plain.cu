// The GEMM in float32, for the float32 mode and for shapes that tensor cores do not take. A block has a tile of 8
// tokens (blockIdx.x) and 64 outputs (blockIdx.y), one to a thread. If `gated`, the weights hold gate rows and then up
// rows, and the output is silu(gate) * up.
#include "gemm.cuh"

const int TOKENS = 8, DEPTH = 64, THREADS = 64;

// One row of the weights.
template <int DTYPE>
struct PlainRow {
    const u8* numbers;
    const float* scales;
    int column_shift;

    DEVICE_METHOD PlainRow(const Weights& weights, int matrix, int row)
        : numbers(numbers_of<DTYPE>(weights, matrix, row)),
          scales(is_fp8(DTYPE) ? scales_of(weights, matrix, row) : nullptr),
          column_shift(weights.column_shift) {}

    DEVICE_METHOD float weight(int column) const {
        const float number = read<DTYPE>(numbers + column * width_of(DTYPE));
        return is_fp8(DTYPE) ? number * scales[column >> column_shift] : number;
    }
};

template <>
struct PlainRow<BLOCKS> : blocks::RowReader {
    DEVICE_METHOD PlainRow(const Weights& weights, int matrix, int row)
        : blocks::RowReader(reader_of(weights, matrix, row)) {}
};

KERNEL(gemm_plain, THREADS)(View<ACTIVATIONS> x, Tokens tokens, Weights weights, int gated, View<OUT> out) {
    wait_for_previous_kernel();
    auto& inputs = shared<float[DEPTH][TOKENS]>();
    const Tile tile = tile_at(tokens, blockIdx.x, TOKENS);
    if (tile.count == 0) return;
    const int column = blockIdx.y * THREADS + threadIdx.x;
    float sums[2][TOKENS] = {};
    for (int first = 0; first < x.width; first += DEPTH) {
        const int depth = min(DEPTH, x.width - first);
        __syncthreads();
        ROLLED
        for (int token = 0; token < TOKENS; token++) {
            const bool exists = token < tile.count && threadIdx.x < depth;
            inputs[threadIdx.x][token] =
                exists ? get(x, input_row(tokens, tile.first + token), first + threadIdx.x) : 0;
        }
        __syncthreads();
        UNROLL
        for (int half = 0; half < 2; half++) {
            if (column >= out.width || half > gated) continue;
            const int row = half * out.width + column;
            PlainRow<WEIGHT> own(weights, tile.matrix, row);
            ROLLED
            for (int k = 0; k < depth; k++) {
                const float weight = own.weight(first + k);
                UNROLL
                for (int token = 0; token < TOKENS; token++) sums[half][token] += weight * inputs[k][token];
            }
        }
    }
    UNROLL
    for (int token = 0; token < TOKENS; token++) {
        if (token >= tile.count || column >= out.width) continue;
        const float value = gated ? silu(sums[0][token]) * sums[1][token] : sums[0][token];
        put(out, output_row(tokens, tile.first + token), column, value);
    }
}

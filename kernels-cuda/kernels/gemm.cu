// The GEMM on tensor cores, for bfloat16 activations and WEIGHT in BF16 or E4M3.
//
// The weights take the 16-row side of the mma and the tokens its 8-column side, so a decode step wastes little. A block
// has a tile of tokens (blockIdx.x), a run of weight rows (blockIdx.y) and a split of the depth (blockIdx.z); split z of
// row r goes to row r * gridDim.z + z of `out`. Its WARPS_M x WARPS_N warps each hold TILES_M x TILES_N mma tiles.
// cp.async keeps STAGES steps of 64 numbers in flight. FP8 weights are widened in registers, which is exact, and each
// step's sum is scaled in float32.
//
// If GATED, an mma tile has 8 gate rows above the 8 up rows that go with them, so one lane has both for the activation.
#include "gemm.cuh"

static_assert(WEIGHT == BF16 || WEIGHT == E4M3, "this kernel does not handle the weights' format");

const int THREADS = 32 * WARPS_M * WARPS_N, ROWS = 16 * TILES_M * WARPS_M, TOKENS = 8 * TILES_N * WARPS_N;
const int OUTPUTS = GATED ? ROWS / 2 : ROWS;
// Rows of 128 bytes are padded, so that the lanes of a load fall in different banks.
const int WEIGHT_BYTES = 64 * width_of(WEIGHT), WEIGHT_PITCH = WEIGHT == BF16 ? 144 : 64, TOKEN_PITCH = 144;

union Shared {
    struct {
        u8 weights[ROWS][WEIGHT_PITCH], tokens[TOKENS][TOKEN_PITCH];
    } stages[STAGES];
    float results[TOKENS][OUTPUTS + 4];
};

// The row of the stack behind a row of the block. Past the last output it repeats that one.
DEVICE int weight_row(Weights weights, Tile tile, int local, int width) {
    const int column = blockIdx.y * OUTPUTS + (GATED ? local / 16 * 8 + local % 8 : local);
    return tile.matrix * weights.rows + min(column, width - 1) + (GATED && local % 16 >= 8 ? width : 0);
}

// The 16-byte pieces of a step that one thread copies, of COUNT rows with BYTES each.
template <int COUNT, int BYTES> struct Copier {
    static const int PER_ROW = BYTES / 16, PIECES = ceil_div(COUNT * PER_ROW, THREADS);
    const u8* rows[PIECES];

    template <class Source> DEVICE_METHOD Copier(Source source) {
        UNROLL for (int i = 0; i < PIECES; i++) rows[i] = source(min((i * THREADS + threadIdx.x) / PER_ROW, COUNT - 1));
    }

    template <int PITCH> DEVICE_METHOD void copy(u8 (&to)[COUNT][PITCH], int step, int row_bytes) const {
        const int within = threadIdx.x % PER_ROW * 16, offset = step * BYTES + within;
        UNROLL for (int i = 0; i < PIECES; i++) {
            const int row = (i * THREADS + threadIdx.x) / PER_ROW;
            if (row < COUNT) copy_async(&to[row][within], rows[i] + min(offset, row_bytes - 16), offset < row_bytes);
        }
    }
};

KERNEL(gemm, THREADS)(View x, Tokens tokens, Weights weights, View out) {
    auto& memory = shared<Shared>();
    const Tile tile = tile_at(tokens, blockIdx.x, TOKENS);
    if (tile.count == 0) return;
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, row_bytes = x.width * width_of(WEIGHT);
    const int first_row = warp % WARPS_M * TILES_M * 16, first_token = warp / WARPS_M * TILES_N * 8;
    const int steps = ceil_div(x.width, 64), begin = blockIdx.z * steps / gridDim.z, end = (blockIdx.z + 1) * steps / gridDim.z;

    const Copier<ROWS, WEIGHT_BYTES> weight_copier([&](int local) { return weights.numbers + (u64)weight_row(weights, tile, local, out.width) * row_bytes; });
    const Copier<TOKENS, 128> token_copier([&](int local) { return at(x, input_row(tokens, tile.first + min(local, tile.count - 1)), 0); });
    const auto fetch = [&](int step) {
        if (step < end) {
            weight_copier.copy(memory.stages[step % STAGES].weights, step, row_bytes);
            token_copier.copy(memory.stages[step % STAGES].tokens, step, 2 * x.width);
        }
        commit_copies();
    };
    for (int step = begin; step < begin + STAGES - 1; step++) fetch(step);

    float sums[TILES_M][TILES_N][4] = {};
    for (int step = begin; step < end; step++) {
        wait_copies<STAGES - 2>();
        __syncthreads();
        fetch(step + STAGES - 1);
        const auto& stage = memory.stages[step % STAGES];
        if (first_token >= tile.count) continue;
        u32 inputs[TILES_N][8];
        UNROLL for (int n = 0; n < TILES_N; n++) read_pairs<BF16>(stage.tokens[first_token + 8 * n + g], inputs[n]);
        UNROLL for (int m = 0; m < TILES_M; m++) {
            u32 halves[2][8];
            float scales[2];
            UNROLL for (int half = 0; half < 2; half++) {
                const int local = first_row + 16 * m + 8 * half + g;
                read_pairs<WEIGHT>(stage.weights[local], halves[half]);
                if (WEIGHT != BF16) scales[half] = scales_of(weights, weight_row(weights, tile, local, out.width))[64 * step >> weights.column_shift];
            }
            UNROLL for (int n = 0; n < TILES_N; n++) {
                if (first_token + 8 * n >= tile.count) continue;
                float partial[4] = {};
                mma64(WEIGHT == BF16 ? sums[m][n] : partial, halves[0], halves[1], inputs[n]);
                UNROLL for (int i = 0; i < 4 && WEIGHT != BF16; i++) sums[m][n][i] += scales[i / 2] * partial[i];
            }
        }
    }

    // Through shared memory, so that each thread writes 16 bytes of one token.
    __syncthreads();
    UNROLL for (int m = 0; m < TILES_M; m++) {
        UNROLL for (int n = 0; n < TILES_N; n++) {
            UNROLL for (int i = 0; i < 2; i++) {
                float* results = memory.results[first_token + 8 * n + 2 * t + i];
                const float upper = sums[m][n][i], lower = sums[m][n][2 + i];
                if (GATED) results[first_row / 2 + 8 * m + g] = silu(upper) * lower;
                else results[first_row + 16 * m + g] = upper, results[first_row + 16 * m + 8 + g] = lower;
            }
        }
    }
    __syncthreads();
    const bool aligned = (out.width | out.stride) % 8 == 0 && (u64)out.start % 16 == 0;
    for (int piece = threadIdx.x; piece < tile.count * OUTPUTS / 8; piece += THREADS) {
        const int token = piece / (OUTPUTS / 8), local = piece % (OUTPUTS / 8) * 8, column = blockIdx.y * OUTPUTS + local;
        const int row = output_row(tokens, tile.first + token) * gridDim.z + blockIdx.z;
        float values[8];
        read((const u8*)&memory.results[token][local], F32, values);
        if (aligned && column < out.width) put(out, row, column, values);
        UNROLL for (int i = 0; i < 8; i++) {
            if (!aligned && column + i < out.width) put(out, row, column + i, values[i]);
        }
    }
}

// The GEMM on mma.sync, for bfloat16 activations and WEIGHT in BF16, E4M3 or BLOCKS.
//
// The weights take the 16-row side of the mma and the tokens its 8-column side, so a decode step wastes little. A block
// has a tile of tokens (blockIdx.x), a run of weight rows (blockIdx.y) and a split of the depth (blockIdx.z). Its
// WARPS_M x WARPS_N warps each hold TILES_M x TILES_N mma tiles. cp.async keeps STAGES steps of 64 numbers in flight,
// and a dense product starts on its weights while the kernel before it still runs. FP8 weights are widened in
// registers, which is exact, and each step's sum is scaled in float32. Quantised weights are rounded to bfloat16 on
// their way into shared memory.
//
// If GATED, an mma tile has 8 gate rows above the 8 up rows that go with them, so one lane has both for the activation.
#include "arrivals.cuh"
#include "gemm.cuh"

static_assert(WEIGHT == BF16 || WEIGHT == E4M3 || WEIGHT == BLOCKS, "this kernel does not handle the weights' format");

// The format of the weights in shared memory.
const int STAGED = WEIGHT == BLOCKS ? BF16 : WEIGHT;
const int WARPS = WARPS_M * WARPS_N, THREADS = 32 * WARPS;
const int STEP = 64;
// Weight rows and tokens of a warp, and of a block.
const int WARP_ROWS = 16 * TILES_M, WARP_TOKENS = 8 * TILES_N;
const int ROWS = WARP_ROWS * WARPS_M, TOKENS = WARP_TOKENS * WARPS_N;
// Weight rows to an output.
const int PARTS = GATED ? 2 : 1;
// Rows of 128 bytes are padded, so that the lanes of a load fall in different banks.
const int WEIGHT_PITCH = STAGED == BF16 ? 144 : 64, TOKEN_PITCH = 144;

typedef float WarpSums[TILES_M][TILES_N][4];
typedef float WarpResults[WARP_TOKENS][WARP_ROWS / PARTS + 4];

struct Stage {
    u8 weights[ROWS][WEIGHT_PITCH], tokens[TOKENS][TOKEN_PITCH];
};

union Shared {
    Stage stages[STAGES];
    WarpResults results[WARPS];
};

// The row of the matrix behind a row of the block. Past the last output it repeats that one.
DEVICE int weight_row(int local, int outputs) {
    const int output = blockIdx.y * ROWS / PARTS + (GATED ? local / 16 * 8 + local % 8 : local);
    const bool is_up = GATED && local % 16 >= 8;
    return min(output, outputs - 1) + (is_up ? outputs : 0);
}

// The 16-byte pieces of a step that one thread copies, of COUNT rows of DTYPE.
template <int COUNT, int DTYPE>
struct Copier {
    static const int STEP_BYTES = STEP * width_of(DTYPE), PER_ROW = STEP_BYTES / 16,
                     PIECES = ceil_div(COUNT * PER_ROW, THREADS);
    const u8* rows[PIECES];

    template <class Source>
    DEVICE_METHOD Copier(Source source) {
        UNROLL
        for (int i = 0; i < PIECES; i++) rows[i] = source(min((i * THREADS + threadIdx.x) / PER_ROW, COUNT - 1));
    }

    template <int PITCH>
    DEVICE_METHOD void copy(u8 (&to)[COUNT][PITCH], int step, int depth) const {
        const int row_bytes = depth * width_of(DTYPE);
        const int within = threadIdx.x % PER_ROW * 16;
        const int offset = step * STEP_BYTES + within;
        UNROLL
        for (int i = 0; i < PIECES; i++) {
            const int row = (i * THREADS + threadIdx.x) / PER_ROW;
            if (row < COUNT) copy_async(&to[row][within], rows[i] + min(offset, row_bytes - 16), offset < row_bytes);
        }
    }
};

// Brings the block's weight rows into shared memory, a step at a time.
template <int DTYPE>
struct WeightCopier : Copier<ROWS, DTYPE> {
    DEVICE_METHOD WeightCopier(const Weights& weights, int matrix, int outputs)
        : Copier<ROWS, DTYPE>(
              [&](int local) { return numbers_of<DTYPE>(weights, matrix, weight_row(local, outputs)); }) {}
};

// A thread has one row, and an equal share of each step's columns.
template <>
struct WeightCopier<BLOCKS> {
    static const int COLUMNS = STEP * ROWS / THREADS;
    blocks::RowReader reader;

    DEVICE_METHOD WeightCopier(const Weights& weights, int matrix, int outputs)
        : reader(reader_of(weights, matrix, weight_row(threadIdx.x % ROWS, outputs))) {}

    DEVICE_METHOD void copy(u8 (&to)[ROWS][WEIGHT_PITCH], int step, int depth) {
        static_assert(THREADS % ROWS == 0 && COLUMNS % 8 == 0, "the threads must share a step out evenly");
        const int first = threadIdx.x / ROWS * COLUMNS;
        ROLLED
        for (int within = first; within < first + COLUMNS; within += 2) {
            const int column = step * STEP + within;
            float pair[2] = {};
            UNROLL
            for (int i = 0; i < 2 && column < depth; i++) pair[i] = reader.weight(column + i);
            write_pair<BF16>(&to[threadIdx.x % ROWS][within * width_of(BF16)], pair);
        }
    }
};

DEVICE int first_row_of_warp() { return threadIdx.x / 32 % WARPS_M * WARP_ROWS; }
DEVICE int first_token_of_warp() { return threadIdx.x / 32 / WARPS_M * WARP_TOKENS; }

// Adds one step to the warp's sums. `scales` has those of the lane's two rows in each mma tile.
DEVICE void multiply(const Stage& stage, int token_count, const float (&scales)[TILES_M][2], WarpSums& sums) {
    const int g = threadIdx.x % 32 / 4;
    u32 inputs[TILES_N][8];
    UNROLL
    for (int n = 0; n < TILES_N; n++) read_pairs<BF16>(stage.tokens[first_token_of_warp() + 8 * n + g], inputs[n]);
    UNROLL
    for (int m = 0; m < TILES_M; m++) {
        u32 upper[8], lower[8];
        read_pairs<STAGED>(stage.weights[first_row_of_warp() + 16 * m + g], upper);
        read_pairs<STAGED>(stage.weights[first_row_of_warp() + 16 * m + 8 + g], lower);
        UNROLL
        for (int n = 0; n < TILES_N; n++) {
            if (first_token_of_warp() + 8 * n >= token_count) continue;
            if (STAGED == BF16) {
                mma64(sums[m][n], upper, lower, inputs[n]);
            } else {
                float partial[4] = {};
                mma64(partial, upper, lower, inputs[n]);
                UNROLL
                for (int i = 0; i < 4; i++) sums[m][n][i] += scales[m][i / 2] * partial[i];
            }
        }
    }
}

// Through shared memory, so that each lane writes eight outputs of one token.
DEVICE void store(const WarpSums& sums, WarpResults& results, const Tokens& tokens, Tile tile, View<OUT> out) {
    const int lane = threadIdx.x % 32;
    UNROLL
    for (int m = 0; m < TILES_M; m++) {
        UNROLL
        for (int n = 0; n < TILES_N; n++) {
            UNROLL
            for (int i = 0; i < 2; i++) {
                float* own = &results[8 * n + lane % 4 * 2 + i][16 / PARTS * m + lane / 4];
                const float upper = sums[m][n][i];
                const float lower = sums[m][n][2 + i];
                own[0] = GATED ? silu(upper) * lower : upper;
                if (!GATED) own[8] = lower;
            }
        }
    }
    __syncwarp();
    const int RUNS = WARP_ROWS / PARTS / 8;
    const int token_count = min(WARP_TOKENS, tile.count - first_token_of_warp());
    const bool is_aligned = (out.width | out.stride) % 8 == 0 && (u64)out.start % 16 == 0;
    ROLLED
    for (int piece = lane; piece < token_count * RUNS; piece += 32) {
        const float* run = &results[piece / RUNS][piece % RUNS * 8];
        const int row = output_row(tokens, tile.first + first_token_of_warp() + piece / RUNS);
        const int column = (blockIdx.y * ROWS + first_row_of_warp()) / PARTS + piece % RUNS * 8;
        if (is_aligned && column < out.width) {
            float values[8];
            read<F32>((const u8*)run, values);
            put(out, row, column, values);
        } else {
            ROLLED
            for (int i = 0; i < 8 && column + i < out.width; i++) put(out, row, column + i, run[i]);
        }
    }
}

KERNEL(gemm, THREADS)(View<BF16> x, Tokens tokens, Weights weights, Splits splits, View<OUT> out) {
    auto& memory = shared<Shared>();
    if (tokens.tiles) wait_for_previous_kernel();
    const Tile tile = tile_at(tokens, blockIdx.x, TOKENS);
    if (tile.count == 0) return;
    const int steps = ceil_div(x.width, STEP);
    const int begin = blockIdx.z * steps / splits.count;
    const int end = (blockIdx.z + 1) * steps / splits.count;

    WeightCopier<WEIGHT> weight_copier(weights, tile.matrix, out.width);
    const auto fetch_weights = [&](int step) {
        if (step < end) weight_copier.copy(memory.stages[step % STAGES].weights, step, x.width);
    };
    ROLLED
    for (int step = begin; step < begin + STAGES - 1; step++) fetch_weights(step);
    wait_for_previous_kernel();
    const Copier<TOKENS, BF16> token_copier(
        [&](int local) { return at(x, input_row(tokens, tile.first + min(local, tile.count - 1)), 0); });
    const auto fetch_tokens = [&](int step) {
        if (step < end) token_copier.copy(memory.stages[step % STAGES].tokens, step, x.width);
        commit_copies();
    };
    ROLLED
    for (int step = begin; step < begin + STAGES - 1; step++) fetch_tokens(step);

    const bool has_tokens = first_token_of_warp() < tile.count;
    WarpSums sums = {};
    ROLLED
    for (int step = begin; step < end; step++) {
        float scales[TILES_M][2];
        UNROLL
        for (int i = 0; i < 2 * TILES_M && is_fp8(WEIGHT); i++) {
            const int row = weight_row(first_row_of_warp() + 8 * i + threadIdx.x % 32 / 4, out.width);
            scales[i / 2][i % 2] = scales_of(weights, tile.matrix, row)[STEP * step >> weights.column_shift];
        }
        wait_copies<STAGES - 2>();
        __syncthreads();
        fetch_weights(step + STAGES - 1);
        fetch_tokens(step + STAGES - 1);
        if (has_tokens) multiply(memory.stages[step % STAGES], tile.count, scales, sums);
    }

    // The results take the place of the stages.
    __syncthreads();
    const int warp = threadIdx.x / 32;
    const int share = (blockIdx.x * gridDim.y + blockIdx.y) * WARPS + warp;
    if (has_tokens && join_splits<TILES_M * TILES_N * 4>(splits, share, blockIdx.z, &sums[0][0][0])) {
        store(sums, memory.results[warp], tokens, tile, out);
    }
}

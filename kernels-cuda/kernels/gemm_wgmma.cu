// The GEMM on Hopper's FP8 tensor cores, for FP8 weights with a scale to each 128 columns.
//
// A piece of work is a tile of tokens by 128 weight rows. There is a block for each multiprocessor, and it takes every
// gridDim.x-th piece. cp.async gathers STAGES steps of 128 numbers ahead, and runs on into the next piece, so that an
// expert's down projection, which is one step deep, is pipelined too. Each of two warpgroups has WAVES runs of 64
// tokens. The tensor cores keep few bits of an FP8 sum, so each step's is scaled and added up in float32 registers.
//
// If GATED, 64 gate rows are followed by their up rows, so that one lane has both for the activation.
#include "gemm.cuh"
#include "wgmma.cuh"

const int THREADS = 256, TOKENS = 128 * WAVES, OUTPUTS = GATED ? 64 : 128;

// Sixteen lanes round 128 numbers of a token to e4m3. Their scale is the power of two that puts the largest in
// [128, 256), so that scaling itself loses nothing.
KERNEL(quantize, THREADS)(View x, int rows, u8* numbers, float* scales) {
    const int groups = x.width / 128, wanted = blockIdx.x * (THREADS / 16) + threadIdx.x / 16, group = min(wanted, rows * groups - 1);
    float values[8], largest = 1e-30f;
    get(x, group / groups, group % groups * 128 + threadIdx.x % 16 * 8, values);
    UNROLL for (int i = 0; i < 8; i++) largest = fmaxf(largest, fabsf(values[i]));
    const u32 exponent = (__float_as_uint(lanes_max<16>(largest)) >> 23) - 7;
    if (wanted != group) return;
    Words<2> packed = {};
    UNROLL for (int i = 0; i < 8; i++) packed.word[i / 4] |= u32(to_fp8(values[i] * __uint_as_float((254 - exponent) << 23), E4M3)) << i % 4 * 8;
    write_words(numbers + (u64)group * 128 + threadIdx.x % 16 * 8, packed);
    if (threadIdx.x % 16 == 0) scales[group] = __uint_as_float(exponent << 23);
}

struct Stage {
    u8 tokens[128 * TOKENS], weights[128 * 128];
};

struct Piece {
    Tile tile;
    int first_output;
};

// The row of the stack behind a row of the panel. They are dealt so that a lane's sums are eight neighbouring outputs.
DEVICE int weight_row(Weights weights, Piece piece, int local, int width) {
    const int within = local % OUTPUTS, output = within / 32 * 32 + within % 8 / 2 * 8 + within % 32 / 8 * 2 + within % 2;
    return piece.tile.matrix * weights.rows + local / OUTPUTS * width + min(piece.first_output + output, width - 1);
}

KERNEL(gemm_wgmma, THREADS)(const u8* x, const float* scales, Tokens tokens, int tiles, Weights weights, View out) {
    auto& stages = shared<Stage[STAGES]>();
    const int steps = weights.columns / 128, across = ceil_div(out.width, OUTPUTS), own = threadIdx.x;
    // Empty tiles come last, so the first ends a block's work.
    const auto piece_at = [&](int index) {
        return Piece{index < tiles * across ? tile_at(tokens, index / across, TOKENS) : Tile{}, index % across * OUTPUTS};
    };

    // A thread copies one 16-byte word of every 32nd row.
    int fetching = blockIdx.x, fetch_step = 0, fetched = 0, rows[TOKENS / 32 + 4];
    const auto fetch = [&] {
        if (fetch_step == 0) {
            const Piece piece = piece_at(fetching);
            UNROLL for (int i = 0; i < TOKENS / 32; i++) rows[4 + i] = own / 8 + 32 * i < piece.tile.count ? input_row(tokens, piece.tile.first + own / 8 + 32 * i) : -1;
            UNROLL for (int i = 0; i < 4; i++) rows[i] = piece.tile.count ? weight_row(weights, piece, own / 8 + 32 * i, out.width) : -1;
        }
        Stage& stage = stages[fetched++ % STAGES];
        UNROLL for (int i = 0; i < TOKENS / 32 + 4; i++) {
            u8* to = (i < 4 ? stage.weights + 4096 * i : stage.tokens + 4096 * (i - 4)) + swizzled(own / 8, own % 8);
            copy_async(to, (i < 4 ? weights.numbers : x) + (u64)max(rows[i], 0) * weights.columns + 128 * fetch_step + own % 8 * 16, rows[i] >= 0);
        }
        commit_copies();
        if (++fetch_step == steps) fetch_step = 0, fetching += gridDim.x;
    };
    for (int ahead = 1; ahead < STAGES; ahead++) fetch();

    // A lane has two tokens of each wave.
    const auto token_of = [&](int nth) { return nth / 2 * 128 + own / 32 * 16 + own % 32 / 4 + nth % 2 * 8; };
    for (int index = blockIdx.x, used = 0;; index += gridDim.x) {
        const Piece piece = piece_at(index);
        if (piece.tile.count == 0) break;
        int scale_rows[2 * WAVES + 2];
        UNROLL for (int nth = 0; nth < 2 * WAVES; nth++) scale_rows[2 + nth] = steps * input_row(tokens, piece.tile.first + min(token_of(nth), piece.tile.count - 1));
        UNROLL for (int half = 0; half < 2; half++) scale_rows[half] = steps * (weight_row(weights, piece, 64 * half, out.width) >> weights.row_shift);

        float sums[WAVES][64] = {}, partial[64];
        for (int step = 0; step < steps; step++) {
            float factors[2 * WAVES + 2];
            UNROLL for (int i = 0; i < 2 * WAVES + 2; i++) factors[i] = (i < 2 ? weights.scales : scales)[scale_rows[i] + step];
            wait_copies<STAGES - 2>();
            publish_shared();
            __syncthreads();
            fetch();
            const Stage& stage = stages[used++ % STAGES];
            UNROLL for (int wave = 0; wave < WAVES; wave++) {
                const int first_token = 128 * wave + own / 128 * 64;
                pin(partial), begin_products();
                UNROLL for (int byte = 0; byte < 128; byte += 32) {
                    wgmma_fp8(partial, descriptor(stage.tokens + 128 * first_token + byte), descriptor(stage.weights + byte), byte > 0);
                }
                commit_products(), wait_products(), pin(partial);
                UNROLL for (int i = 0; i < 64; i++) sums[wave][i] += factors[i / 32] * factors[2 + 2 * wave + i / 2 % 2] * partial[i];
            }
        }

        UNROLL for (int nth = 0; nth < 2 * WAVES; nth++) {
            if (token_of(nth) >= piece.tile.count) continue;
            const int row = output_row(tokens, piece.tile.first + token_of(nth));
            UNROLL for (int run = 0; run < OUTPUTS / 32; run++) {
                const int column = piece.first_output + 32 * run + own % 4 * 8;
                float values[8];
                UNROLL for (int i = 0; i < 8; i++) {
                    const float* sum = &sums[nth / 2][16 * run + i / 2 * 4 + nth % 2 * 2 + i % 2];
                    values[i] = GATED ? silu(sum[0]) * sum[32] : sum[0];
                }
                if (column < out.width) put(out, row, column, values);
            }
        }
    }
    wait_copies<0>();
}

// The delta rule over chunks of 64 tokens, as matrix products. With g the running sum of log decays in a chunk,
//   T = (I + tril(beta_t e^(g_t - g_s) k_t.k_s, -1))^-1,   W = T (beta e^g K),   U = T (beta V),
// a chunk's corrections are D = U - W S^T, its outputs (e^g Q) S^T + tril(e^(g_t - g_s) q_t.k_s) D, and the next state
// e^(g_last) S + D^T (e^(g_last - g) K).
//
// `gdn_prepare` works out all that does not depend on S, for every chunk at once. `gdn_scan` then walks through a
// sequence's chunks with 16 rows of the state, so that even eight heads make 64 blocks. Factors are bfloat16 on tensor
// cores if NARROW, and else float32; the state itself stays in float32 registers.
#include "gdn.cuh"

#if NARROW
typedef u16 Factor;
DEVICE Factor narrow(float value) { return pack_bf16(value, 0); }
DEVICE float widen(Factor factor) { return low_bf16(factor); }
#else
typedef float Factor;
DEVICE Factor narrow(float value) { return value; }
DEVICE float widen(Factor factor) { return factor; }
#endif

const int CHUNK = 64, PAD = 8, WARPS = 8, THREADS = 32 * WARPS;

// What the scan copies into shared memory for each chunk.
struct alignas(16) Factors {
    Factor w[CHUNK][KEY_DIM + PAD], queries[CHUNK][KEY_DIM + PAD], keys[KEY_DIM][CHUNK + PAD], mix[CHUNK][CHUNK + PAD];
};

struct alignas(16) Prepared {
    Factors factors;
    float u[VALUE_DIM][CHUNK], kept;
};
static_assert(sizeof(Prepared) == PREPARED_BYTES, "the launch sizes the scratch memory wrongly");

// The row and column of a 16 x 8 tile that a lane's sum i stands for.
DEVICE int tile_row(int i) { return threadIdx.x % 32 / 4 + i / 2 * 8; }
DEVICE int tile_column(int i) { return threadIdx.x % 4 * 2 + i % 2; }

// A warp's c += a b^T, for 16 rows of a and 8 of b.
template <int PITCH> DEVICE void add_product(float (&c)[4], const Factor (*a)[PITCH], const Factor (*b)[PITCH]) {
#if NARROW
    const auto pair = [](const Factor* first) { return read_words<1>(first).word[0]; };
    const Factor *upper = &a[tile_row(0)][tile_column(0)], *lower = upper + 8 * PITCH, *right = &b[tile_row(0)][tile_column(0)];
    UNROLL for (int k = 0; k < PITCH - PAD; k += 16) {
        mma(c, {pair(upper + k), pair(lower + k), pair(upper + k + 8), pair(lower + k + 8)}, pair(right + k), pair(right + k + 8));
    }
#else
    for (int k = 0; k < PITCH - PAD; k++) {
        UNROLL for (int i = 0; i < 4; i++) c[i] += a[tile_row(i)][k] * b[tile_column(i)][k];
    }
#endif
}

struct alignas(16) PrepareShared {
    // As they come, so that their products are exact. They are scaled afterwards.
    Factor queries[CHUNK][KEY_DIM + PAD], keys[CHUNK][KEY_DIM + PAD];
    // The right-hand sides of W and U, transposed, and T.
    Factor sides[KEY_DIM + VALUE_DIM][CHUNK + PAD], inverse[CHUNK][CHUNK + PAD];
    float coupling[CHUNK][CHUNK], steps[CHUNK], g[CHUNK], beta[CHUNK], query_scale[CHUNK], key_scale[CHUNK];
};

// A block has one chunk (blockIdx.x) of one head (blockIdx.y) of one sequence (blockIdx.z). Tokens past the end are
// zeros that neither write nor decay.
KERNEL(gdn_prepare, THREADS)(DeltaInputs inputs, Tables tables, Prepared* scratch) {
    auto& memory = shared<PrepareShared>();
    const Sequence sequence = sequence_at(tables, tables.first_sequence + blockIdx.z);
    const int first = sequence.first_row + blockIdx.x * CHUNK, count = min(CHUNK, sequence.first_row + sequence.rows - first);
    if (count <= 0) return;
    const int head = blockIdx.y, warp = threadIdx.x / 32, lane = threadIdx.x % 32, own = threadIdx.x;
    const HeadColumns columns = columns_of(inputs, head);
    Prepared& prepared = scratch[(u64)(sequence.first_chunk + blockIdx.x) * gridDim.y + head];

    if (own < CHUNK) {
        memory.steps[own] = own < count ? log_decay_of(inputs, first + own, head) : 0;
        memory.beta[own] = own < count ? beta_of(inputs, first + own, head) : 0;
    }
    __syncthreads();
    if (own < CHUNK) {
        float sum = 0;
        for (int token = 0; token <= own; token++) sum += memory.steps[token];
        memory.g[own] = sum;
    }
    __syncthreads();
    if (own == 0) prepared.kept = expf(memory.g[CHUNK - 1]);

    for (int token = warp; token < CHUNK; token += WARPS) {
        const auto input = [&](int column) { return token < count ? get(inputs.x, first + token, column) : 0; };
        float query_squares = 0, key_squares = 0;
        for (int i = lane; i < KEY_DIM; i += 32) {
            query_squares += input(columns.query + i) * input(columns.query + i), key_squares += input(columns.key + i) * input(columns.key + i);
        }
        const float query_scale = rsqrtf((lanes_sum(query_squares) + 1e-6f) * KEY_DIM), key_scale = rsqrtf(lanes_sum(key_squares) + 1e-6f);
        const float kept = expf(memory.g[token]), beta = memory.beta[token];
        if (lane == 0) memory.query_scale[token] = query_scale, memory.key_scale[token] = key_scale;
        for (int i = lane; i < KEY_DIM; i += 32) {
            const float query = input(columns.query + i), key = input(columns.key + i);
            memory.queries[token][i] = narrow(query), memory.keys[token][i] = narrow(key);
            memory.sides[i][token] = narrow(beta * kept * key_scale * key);
            prepared.factors.queries[token][i] = narrow(kept * query_scale * query);
        }
        for (int i = lane; i < VALUE_DIM; i += 32) memory.sides[KEY_DIM + i][token] = narrow(beta * input(columns.value + i));
    }
    __syncthreads();

    for (int i = own; i < KEY_DIM * CHUNK; i += THREADS) {
        const int token = i % CHUNK;
        const float scale = expf(memory.g[CHUNK - 1] - memory.g[token]) * memory.key_scale[token];
        prepared.factors.keys[i / CHUNK][token] = narrow(scale * widen(memory.keys[token][i / CHUNK]));
    }
    for (int top = 0; top < CHUNK; top += 16) {
        float key_key[4] = {}, query_key[4] = {};
        if (8 * warp < top + 16) {
            add_product(key_key, memory.keys + top, memory.keys + 8 * warp);
            add_product(query_key, memory.queries + top, memory.keys + 8 * warp);
        }
        UNROLL for (int i = 0; i < 4; i++) {
            const int token = top + tile_row(i), earlier = 8 * warp + tile_column(i);
            const float between = earlier <= token ? expf(memory.g[token] - memory.g[earlier]) * memory.key_scale[earlier] : 0;
            memory.coupling[token][earlier] = memory.beta[token] * memory.key_scale[token] * between * key_key[i];
            prepared.factors.mix[token][earlier] = narrow(memory.query_scale[token] * between * query_key[i]);
        }
    }
    __syncthreads();

    // Forward substitution in float32, a column of T to each thread.
    if (own < CHUNK) {
        float column[CHUNK];
        UNROLL for (int token = 0; token < CHUNK; token++) {
            column[token] = token == own;
            UNROLL for (int earlier = 0; earlier < token; earlier++) column[token] -= memory.coupling[token][earlier] * column[earlier];
            memory.inverse[token][own] = narrow(column[token]);
        }
    }
    __syncthreads();

    for (int top = 0; top < KEY_DIM + VALUE_DIM; top += 16) {
        float sums[4] = {};
        add_product(sums, memory.sides + top, memory.inverse + 8 * warp);
        UNROLL for (int i = 0; i < 4; i++) {
            const int dimension = top + tile_row(i), token = 8 * warp + tile_column(i);
            if (top < KEY_DIM) prepared.factors.w[token][dimension] = narrow(sums[i]);
            else prepared.u[dimension - KEY_DIM][token] = sums[i];
        }
    }
}

const int STAGES = NARROW ? 2 : 1, STATE_TILES = ceil_div(KEY_DIM, 8 * WARPS);

struct ScanShared {
    Factors stages[STAGES];
    Factor state[16][KEY_DIM + PAD], corrections[16][CHUNK + PAD];
};

// A block has 16 rows of the state (blockIdx.x) of one head (blockIdx.y) of one sequence (blockIdx.z). A warp has eight
// tokens of each chunk, and every eighth tile of the state.
KERNEL(gdn_scan, THREADS)(const Prepared* scratch, Pages states, Tables tables, View out) {
    auto& memory = shared<ScanShared>();
    const int index = tables.first_sequence + blockIdx.z, head = blockIdx.y, top = 16 * blockIdx.x, warp = threadIdx.x / 32;
    const Sequence sequence = sequence_at(tables, index);
    const int chunks = ceil_div(sequence.rows, CHUNK), from = state_block(tables, index);
    const auto prepared = [&](int chunk) -> const Prepared& { return scratch[(u64)(sequence.first_chunk + chunk) * gridDim.y + head]; };
    const auto fetch = [&](int chunk) {
        for (int offset = 16 * threadIdx.x; offset < sizeof(Factors) && chunk < chunks; offset += 16 * THREADS) {
            copy_async((u8*)&memory.stages[chunk % STAGES] + offset, (const u8*)&prepared(chunk).factors + offset, true);
        }
        commit_copies();
    };
    float state[STATE_TILES][4];
    // Visits the thread's share of the state, as (number, value, key).
    const auto each_number = [&](auto visit) {
        UNROLL for (int tile = 0; tile < STATE_TILES; tile++) {
            UNROLL for (int i = 0; i < 4; i++) {
                if (8 * (tile * WARPS + warp) < KEY_DIM) visit(state[tile][i], tile_row(i), 8 * (tile * WARPS + warp) + tile_column(i));
            }
        }
    };
    fetch(0);
    each_number([&](float& number, int value, int key) { number = from ? read(state_at(states, from, head, top + value, key), states.dtype) : 0; });

    for (int chunk = 0; chunk < chunks; chunk++) {
        const int first = sequence.first_row + chunk * CHUNK, count = min(CHUNK, sequence.rows - chunk * CHUNK);
        const float kept = prepared(chunk).kept;
        float u[4], recalled[4] = {}, outputs[4] = {};
        UNROLL for (int i = 0; i < 4; i++) u[i] = prepared(chunk).u[top + tile_row(i)][8 * warp + tile_column(i)];
        each_number([&](float& number, int value, int key) { memory.state[value][key] = narrow(number), number *= kept; });
        wait_copies<0>();
        __syncthreads();
        if (STAGES > 1) fetch(chunk + 1);
        const Factors& factors = memory.stages[chunk % STAGES];
        add_product(recalled, memory.state, factors.w + 8 * warp);
        add_product(outputs, memory.state, factors.queries + 8 * warp);
        UNROLL for (int i = 0; i < 4; i++) memory.corrections[tile_row(i)][8 * warp + tile_column(i)] = narrow(u[i] - recalled[i]);
        __syncthreads();

        add_product(outputs, memory.corrections, factors.mix + 8 * warp);
        UNROLL for (int i = 0; i < 4; i++) {
            const int token = 8 * warp + tile_column(i);
            if (token < count) put(out, first + token, head * VALUE_DIM + top + tile_row(i), outputs[i]);
        }
        UNROLL for (int tile = 0; tile < STATE_TILES; tile++) {
            if (8 * (tile * WARPS + warp) < KEY_DIM) add_product(state[tile], memory.corrections, factors.keys + 8 * (tile * WARPS + warp));
        }
        if (const int to = save_block(tables, first + count - 1)) {
            each_number([&](float& number, int value, int key) { write(state_at(states, to, head, top + value, key), states.dtype, number); });
        }
        if (STAGES == 1) __syncthreads(), fetch(chunk + 1);
    }
}

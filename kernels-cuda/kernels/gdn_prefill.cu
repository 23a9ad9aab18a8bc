// The delta rule over chunks of 64 tokens, as matrix products. With g the running sum of log decays in a chunk,
//   T = (I + tril(beta_t e^(g_t - g_s) k_t.k_s, -1))^-1,   W = T (beta e^g K),   U = T (beta V),
// a chunk's corrections are D = U - W S^T, its outputs (e^g Q) S^T + tril(e^(g_t - g_s) q_t.k_s) D, and the next state
// e^(g_last) S + D^T (e^(g_last - g) K).
//
// `gdn_prepare` works out all that does not depend on S, for every chunk at once. `gdn_scan` then walks through the
// chunks. So that eight heads fill a GPU, a long sequence is cut into segments of `span` chunks. A segment turns S into
// S M + N, so a first scan finds N from a state of zeros, and M from the identity with U = 0; `gdn_join` chains those
// into each segment's first state, and a second scan gives the outputs. Nothing is dropped, however slow the decay.
//
// Factors are bfloat16 on tensor cores if NARROW, and else float32; the state itself stays in float32 registers.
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

// What the scan copies into shared memory for each chunk. Only outputs need the last two.
struct alignas(16) Factors {
    Factor w[CHUNK][KEY_DIM + PAD], keys[KEY_DIM][CHUNK + PAD], queries[CHUNK][KEY_DIM + PAD], mix[CHUNK][CHUNK + PAD];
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
KERNEL(gdn_prepare, THREADS, 2)(DeltaInputs inputs, Tables tables, Prepared* scratch) {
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

const int STAGES = NARROW ? 2 : 1;

// A warp's c += a b^T, for 16 rows of a that are in registers as sums are.
template <int TILES, int PITCH> DEVICE void add_products(float (&c)[TILES][4], const float (&a)[(PITCH - PAD) / 8][4], const Factor (*b)[PITCH]) {
#if NARROW
    UNROLL for (int k = 0; k < PITCH - PAD; k += 16) {
        const float *early = a[k / 8], *late = a[k / 8 + 1];
        const u32 left[4] = {pack_bf16(early[0], early[1]), pack_bf16(early[2], early[3]), pack_bf16(late[0], late[1]), pack_bf16(late[2], late[3])};
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            const Factor* right = &b[8 * tile + tile_row(0)][k + tile_column(0)];
            mma(c[tile], left, read_words<1>(right).word[0], read_words<1>(right + 8).word[0]);
        }
    }
#else
    UNROLL for (int k = 0; k < PITCH - PAD; k += 8) {
        ROLLED for (int within = 0; within < 8; within++) {
            const auto left = [&](int half) { return __shfl_sync(WHOLE_WARP, within % 2 ? a[k / 8][2 * half + 1] : a[k / 8][2 * half], tile_row(0) * 4 + within / 2); };
            const float rows[2] = {left(0), left(1)};
            UNROLL for (int i = 0; i < 4 * TILES; i++) c[i / 4][i % 4] += rows[i / 2 % 2] * b[i / 4 * 8 + tile_column(i)][k + within];
        }
    }
#endif
}

// For a segment: N and then M of the one before it. The join puts its own first state in place of N.
typedef float Summary[VALUE_DIM + KEY_DIM][KEY_DIM];

// Only sequences of several segments have summaries, and those have at most twice as many as whole segments.
DEVICE Summary& summary_of(Summary* summaries, Sequence sequence, int span, int segment) {
    return summaries[(2 * sequence.first_chunk / span + segment) * gridDim.y + blockIdx.y];
}

// A block has 128 rows of one segment (both from blockIdx.x) of one head (blockIdx.y) of one sequence (blockIdx.z). A warp
// has 16 of the rows, which depend on no others.
template <bool SUMMARIZE> DEVICE void scan(const Prepared* scratch, Summary* summaries, int span, Pages states, Tables tables, View out) {
    auto& stages = shared<Factors[STAGES]>();
    const int ROWS = VALUE_DIM + (SUMMARIZE ? KEY_DIM : 0), BLOCKS = ceil_div(ROWS, 16 * WARPS);
    const int index = tables.first_sequence + blockIdx.z, head = blockIdx.y, segment = blockIdx.x / BLOCKS;
    const Sequence sequence = sequence_at(tables, index);
    const int chunks = ceil_div(sequence.rows, CHUNK), begin = segment * span, end = min(begin + span, chunks);
    if (SUMMARIZE ? end >= chunks : begin >= chunks) return;
    const int top = 16 * (blockIdx.x % BLOCKS * WARPS + threadIdx.x / 32), from = state_block(tables, index);
    const auto prepared = [&](int chunk) -> const Prepared& { return scratch[(u64)(sequence.first_chunk + chunk) * gridDim.y + head]; };
    const auto fetch = [&](int chunk) {
        const int size = SUMMARIZE ? sizeof(Factors::w) + sizeof(Factors::keys) : sizeof(Factors);
        for (int offset = 16 * threadIdx.x; offset < size && chunk < end; offset += 16 * THREADS) {
            copy_async((u8*)&stages[chunk % STAGES] + offset, (const u8*)&prepared(chunk).factors + offset, true);
        }
        commit_copies();
    };
    float state[KEY_DIM / 8][4];
    // Visits the thread's share of the state, as (number, row, key).
    const auto each_number = [&](auto visit) {
        UNROLL for (int i = 0; i < KEY_DIM / 2; i++) visit(state[i / 4][i % 4], top + tile_row(i % 4), i / 4 * 8 + tile_column(i));
    };
    fetch(begin);
    if (SUMMARIZE || top >= ROWS || (chunks <= span && !from)) each_number([&](float& number, int row, int key) { number = row == VALUE_DIM + key; });
    else if (chunks > span) each_number([&](float& number, int row, int key) { number = summary_of(summaries, sequence, span, segment)[row][key]; });
    else each_number([&](float& number, int row, int key) { number = read(state_at(states, from, head, row, key), states.dtype); });

    for (int chunk = begin; chunk < end; chunk++) {
        if (STAGES == 1 && chunk > begin) __syncthreads(), fetch(chunk);
        wait_copies<0>();
        __syncthreads();
        if (STAGES > 1) fetch(chunk + 1);
        if (top >= ROWS) continue;
        const Factors& factors = stages[chunk % STAGES];
        const int first = sequence.first_row + chunk * CHUNK, count = min(CHUNK, sequence.rows - chunk * CHUNK);

        float corrections[CHUNK / 8][4] = {};
        add_products(corrections, state, factors.w);
        UNROLL for (int i = 0; i < CHUNK / 2; i++) {
            float& correction = corrections[i / 4][i % 4];
            correction = (top < VALUE_DIM ? prepared(chunk).u[top + tile_row(i % 4)][i / 4 * 8 + tile_column(i)] : 0) - correction;
        }
        if (!SUMMARIZE) {
            float outputs[CHUNK / 8][4] = {};
            add_products(outputs, state, factors.queries);
            add_products(outputs, corrections, factors.mix);
            UNROLL for (int i = 0; i < CHUNK / 2; i++) {
                const int token = i / 4 * 8 + tile_column(i);
                if (token < count) put(out, first + token, head * VALUE_DIM + top + tile_row(i % 4), outputs[i / 4][i % 4]);
            }
        }
        const float kept = prepared(chunk).kept;
        each_number([&](float& number, int, int) { number *= kept; });
        add_products(state, corrections, factors.keys);
        if (const int to = SUMMARIZE ? 0 : save_block(tables, first + count - 1)) {
            each_number([&](float& number, int row, int key) { write(state_at(states, to, head, row, key), states.dtype, number); });
        }
    }
    if (SUMMARIZE && top < ROWS) each_number([&](float& number, int row, int key) { summary_of(summaries, sequence, span, segment + 1)[row][key] = number; });
}

KERNEL(gdn_summarize, THREADS)(const Prepared* scratch, Summary* summaries, int span, Tables tables) { scan<true>(scratch, summaries, span, {}, tables, {}); }

// A block has eight rows of the state (blockIdx.x), and a thread one key. The first state is copied too, since the
// last segment may overwrite it while the first is still reading.
KERNEL(gdn_join, THREADS)(Summary* summaries, int span, Pages states, Tables tables) {
    auto& state = shared<float[8][KEY_DIM]>();
    const int index = tables.first_sequence + blockIdx.z, top = 8 * blockIdx.x, key = threadIdx.x, from = state_block(tables, index);
    const Sequence sequence = sequence_at(tables, index);
    const int segments = ceil_div(sequence.rows, span * CHUNK);
    for (int segment = 0; segment < segments && segments > 1; segment++) {
        Summary& summary = summary_of(summaries, sequence, span, segment);
        float next[8];
        UNROLL for (int r = 0; r < 8; r++) {
            next[r] = key >= KEY_DIM ? 0 : segment ? summary[top + r][key] : from ? read(state_at(states, from, blockIdx.y, top + r, key), states.dtype) : 0;
        }
        for (int k = 0; k < KEY_DIM && segment > 0 && key < KEY_DIM; k++) {
            UNROLL for (int r = 0; r < 8; r++) next[r] += state[r][k] * summary[VALUE_DIM + k][key];
        }
        __syncthreads();
        UNROLL for (int r = 0; r < 8 && key < KEY_DIM; r++) summary[top + r][key] = state[r][key] = next[r];
        __syncthreads();
    }
}

KERNEL(gdn_scan, THREADS)(const Prepared* scratch, Summary* summaries, int span, Pages states, Tables tables, View out) {
    scan<false>(scratch, summaries, span, states, tables, out);
}

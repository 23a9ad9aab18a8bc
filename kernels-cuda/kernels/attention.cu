// Flash attention on tensor cores over a paged CACHE in BF16, E4M3 or E5M2, for heads of DIM, a multiple of 64.
//
// The queries that share a KV head (blockIdx.y) are numbered token by token, and a warp has 16 of them. cp.async
// fetches one tile of KEYS keys and values while the one before is used; FP8 is widened in registers.
//
// Prefill: a block has 64 queries (blockIdx.x) of one sequence (blockIdx.z).
// DECODE: a block has 16 queries of one row (blockIdx.x) and a split of its context (blockIdx.z). Each warp takes a
// quarter of every tile and writes a partial result, which `merge` joins. Splits are cut on the device, so a captured
// launch serves any context.
#include "softmax.cuh"

static_assert(CACHE == BF16 || is_fp8(CACHE), "this kernel does not handle the cache's format");

const int QUERIES = DECODE ? 16 : 64, OWN_KEYS = DECODE ? KEYS / 4 : KEYS;
const int VECTOR_BYTES = DIM * width_of(CACHE), PITCH = VECTOR_BYTES + 16;

struct Shared {
    u8 queries[QUERIES][2 * DIM + 16];
    struct {
        u8 keys[KEYS][PITCH], values[KEYS][PITCH];
    } stages[2];
};

// A lane's operand for eight mma tiles of weights x values. Column g of tile j stands for dimension 8g + j, so the lane
// reads eight neighbouring numbers of two keys and pairs them up.
DEVICE void read_value_pairs(const u8* first, u32 (&pairs)[8]) {
    if constexpr (CACHE == BF16) {
        const Words<4> a = read_words<4>(first), b = read_words<4>(first + PITCH);
        UNROLL for (int j = 0; j < 8; j++) {
            const u32 low = a.word[j / 2], high = b.word[j / 2];
            pairs[j] = j % 2 ? low >> 16 | (high & 0xffff0000) : (low & 0xffff) | high << 16;
        }
    } else {
        const Words<2> a = read_words<2>(first), b = read_words<2>(first + PITCH);
        UNROLL for (int j = 0; j < 8; j++) {
            pairs[j] = widen_fp8((a.word[j / 4] >> j % 4 * 8 & 0xff) << 8 | b.word[j / 4] >> j % 4 * 8 << 24, CACHE);
        }
    }
}

// `group` queries share a KV head. A decode's partial results are `out` in float32 and `softmax`, which holds their
// largest scores and total weights.
KERNEL(attention, 128)(View queries, Pages cache, Tables tables, int group, View out, float* softmax) {
    auto& memory = shared<Shared>();
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, head = blockIdx.y;
    const int tiles_per_row = ceil_div(group, 16), decode_row = tables.first_row + blockIdx.x / tiles_per_row;
    const Sequence sequence = DECODE ? sequence_of(tables, decode_row) : sequence_at(tables, tables.first_sequence + blockIdx.z);
    // Later queries see more keys, so their blocks start first.
    const int first_query = (DECODE ? blockIdx.x % tiles_per_row : gridDim.x - 1 - blockIdx.x) * QUERIES;
    const int first_row = DECODE ? decode_row : sequence.first_row, query_count = (DECODE ? 1 : sequence.rows) * group;
    if (first_query >= query_count) return;
    const int start = sequence.start + first_row - sequence.first_row;
    const int context = start + min(first_query + QUERIES - 1, query_count - 1) / group + 1, tiles = ceil_div(context, KEYS);
    const int begin = DECODE ? blockIdx.z * tiles / gridDim.z : 0, end = DECODE ? (blockIdx.z + 1) * tiles / gridDim.z : tiles;

    // A row of a tile is fetched by neighbouring threads, which look its page up once.
    const auto fetch = [&](int tile) {
        const int sharing = 128 / KEYS, key = threadIdx.x / sharing, position = tile * KEYS + key;
        if (tile < end) {
            const u8* from = key_at(cache, sequence.blocks, min(position, context - 1), head, VECTOR_BYTES);
            UNROLL for (int offset = threadIdx.x % sharing * 16; offset < VECTOR_BYTES; offset += sharing * 16) {
                copy_async(&memory.stages[tile % 2].keys[key][offset], from + offset, position < context);
                copy_async(&memory.stages[tile % 2].values[key][offset], from + (u64)cache.block_size * VECTOR_BYTES + offset, position < context);
            }
        }
        commit_copies();
    };
    for (int piece = threadIdx.x; piece < QUERIES * DIM / 8 && begin < end; piece += 128) {
        const int local = piece / (DIM / 8), column = piece % (DIM / 8) * 8, query = min(first_query + local, query_count - 1);
        copy_async(&memory.queries[local][2 * column], at(queries, first_row + query / group, (head * group + query % group) * DIM + column), true);
    }
    fetch(begin);

    const int own_query = (DECODE ? 0 : 16 * warp) + g, own_key = DECODE ? OWN_KEYS * warp : 0;
    const int last_seen[2] = {min(start + (first_query + own_query) / group, context - 1), min(start + (first_query + own_query + 8) / group, context - 1)};
    float mixed[DIM / 8][4] = {};
    Softmax running;
    for (int tile = begin; tile < end; tile++) {
        wait_copies<0>();
        __syncthreads();
        fetch(tile + 1);
        const auto& stage = memory.stages[tile % 2];

        float scores[OWN_KEYS / 8][4] = {};
        UNROLL for (int column = 0; column < DIM; column += 64) {
            u32 upper[8], lower[8], key[8];
            read_pairs<BF16>(&memory.queries[own_query][2 * column], upper);
            read_pairs<BF16>(&memory.queries[own_query + 8][2 * column], lower);
            UNROLL for (int n = 0; n < OWN_KEYS / 8; n++) {
                read_pairs<CACHE>(&stage.keys[own_key + 8 * n + g][column * width_of(CACHE)], key);
                mma64(scores[n], upper, lower, key);
            }
        }

        u32 weights[OWN_KEYS / 16][4];
        running.add<OWN_KEYS>((float*)scores, tile * KEYS + own_key, last_seen, (float*)mixed, weights);

        UNROLL for (int k = 0; k < OWN_KEYS / 16; k++) {
            UNROLL for (int column = 0; column < DIM; column += 64) {
                u32 early[8], late[8];
                const u8* first = &stage.values[own_key + 16 * k + 2 * t][(column + 8 * g) * width_of(CACHE)];
                read_value_pairs(first, early), read_value_pairs(first + 8 * PITCH, late);
                UNROLL for (int j = 0; j < 8; j++) mma(mixed[column / 8 + j], weights[k], early[j], late[j]);
            }
        }
    }

    UNROLL for (int half = 0; half < 2; half++) {
        const float weight = lanes_sum<4>(running.total[half]), factor = DECODE ? 1 : 1 / weight;
        const int query = first_query + own_query + 8 * half, own_head = head * group + query % group;
        if (query >= query_count) continue;
        const int part = ((blockIdx.x / tiles_per_row * gridDim.y * group + own_head) * gridDim.z + blockIdx.z) * 4 + warp;
        if (DECODE && t == 0) softmax[2 * part] = running.largest[half], softmax[2 * part + 1] = weight;
        UNROLL for (int run = 0; run < DIM / 32; run++) {
            const int column = run / 2 * 64 + 16 * t + run % 2 * 8;
            float values[8];
            UNROLL for (int j = 0; j < 8; j++) values[j] = factor * mixed[run / 2 * 8 + j][2 * half + run % 2];
            if (!DECODE) put(out, first_row + query / group, own_head * DIM + column, values);
            else if (weight > 0) put(out, part, column, values);
        }
    }
}

// Joins the `parts` partial results of one row (blockIdx.x) and head (blockIdx.y). A thread has one dimension.
KERNEL(merge, DIM)(View partials, const float* softmax, int parts, int first_row, View out) {
    const int first = (blockIdx.x * gridDim.y + blockIdx.y) * parts;
    float largest = NO_SCORE, total = 0, sum = 0;
    for (int part = first + threadIdx.x % 32; part < first + parts; part += 32) largest = fmaxf(largest, softmax[2 * part]);
    largest = lanes_max(largest);
    for (int part = first; part < first + parts; part++) {
        const float weight = softmax[2 * part + 1], factor = __expf(softmax[2 * part] - largest);
        if (weight > 0) total += factor * weight, sum += factor * get(partials, part, threadIdx.x);
    }
    put(out, first_row + blockIdx.x, blockIdx.y * DIM + threadIdx.x, sum / total);
}

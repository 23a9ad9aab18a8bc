// Flash attention's prefill on Hopper, over a paged CACHE in BF16, E4M3 or E5M2, for heads of DIM, a multiple of 64.
//
// The queries that share a KV head (blockIdx.y) are numbered token by token. A block has 128 of them (blockIdx.x) of one
// sequence (blockIdx.z), 64 to each warpgroup. cp.async fetches one tile of 64 keys and values while the one before is
// used. An FP8 cache is widened to bfloat16 on its way into the panels, since FP8 sums lose too much in a long context.
#include "softmax.cuh"
#include "wgmma.cuh"

static_assert(CACHE == BF16 || is_fp8(CACHE), "this kernel does not handle the cache's format");

const int THREADS = 256, QUERIES = 128, KEYS = 64, PANELS = DIM / 64;
// Four threads share a key and its value, and each has this many 16-byte words of either.
const int VECTOR_BYTES = DIM * width_of(CACHE), WORDS = VECTOR_BYTES / 64;

struct Shared {
    u8 queries[PANELS][128 * QUERIES];
    // Keys, and then values.
    u8 stages[2][2][PANELS][128 * KEYS];
#if WIDEN
    u8 narrow[2][WORDS][THREADS][16];
#endif
};

KERNEL(attention_wgmma, THREADS)(View queries, Pages cache, Tables tables, int group, View out) {
    auto& memory = shared<Shared>();
    const int own = threadIdx.x, head = blockIdx.y, key = own / 4;
    const Sequence sequence = sequence_at(tables, tables.first_sequence + blockIdx.z);
    // Later queries see more keys, so their blocks start first.
    const int first_query = (gridDim.x - 1 - blockIdx.x) * QUERIES, query_count = sequence.rows * group;
    if (first_query >= query_count) return;
    const int context = sequence.start + min(first_query + QUERIES - 1, query_count - 1) / group + 1, tiles = ceil_div(context, KEYS);
    const auto vector_of = [&](View view, int query) { return at(view, sequence.first_row + query / group, (head * group + query % group) * DIM); };
    const auto staged = [&](int tile, int part, int word) { return memory.stages[tile % 2][part][word / 8] + swizzled(key, word % 8); };

    const auto fetch = [&](int tile) {
        const u8* from = key_at(cache, sequence.blocks, min(tile * KEYS + key, context - 1), head, VECTOR_BYTES);
        UNROLL for (int i = 0; i < 2 * WORDS; i++) {
            const int part = i / WORDS, word = i % WORDS * 4 + own % 4;
#if WIDEN
            u8* to = memory.narrow[part][i % WORDS][own];
#else
            u8* to = staged(tile, part, word);
#endif
            copy_async(to, from + (u64)part * cache.block_size * VECTOR_BYTES + 16 * word, tile * KEYS + key < context);
        }
        commit_copies();
    };
    for (int piece = own; piece < QUERIES * DIM / 8; piece += THREADS) {
        const int local = piece / (DIM / 8), word = piece % (DIM / 8);
        copy_async(memory.queries[word / 8] + swizzled(local, word % 8), vector_of(queries, min(first_query + local, query_count - 1)) + 16 * word, true);
    }
    fetch(0);

    const int own_query = first_query + own / 32 * 16 + own % 32 / 4;
    const int last_seen[2] = {min(sequence.start + own_query / group, context - 1), min(sequence.start + (own_query + 8) / group, context - 1)};
    float mixed[PANELS][32] = {}, scores[32];
    Softmax running;
    for (int tile = 0; tile < tiles; tile++) {
        wait_copies<0>();
#if WIDEN
        // A thread widens what it has copied itself, which needs no barrier.
        for (int i = 0; i < 2 * WORDS; i++) {
            u32 pairs[8];
            widen_pairs<CACHE>(read_words<4>(memory.narrow[i / WORDS][i % WORDS][own]), pairs);
            UNROLL for (int half = 0; half < 2; half++) {
                write_words<4>(staged(tile, i / WORDS, 2 * (i % WORDS * 4 + own % 4) + half), {pairs[4 * half], pairs[4 * half + 1], pairs[4 * half + 2], pairs[4 * half + 3]});
            }
        }
#endif
        publish_shared();
        __syncthreads();
        if (tile + 1 < tiles) fetch(tile + 1);
        const auto& [keys, values] = memory.stages[tile % 2];

        pin(scores), begin_products();
        UNROLL for (int k = 0; k < DIM / 16; k++) {
            wgmma_bf16(scores, descriptor(memory.queries[k / 4] + own / 128 * 64 * 128 + k % 4 * 32), descriptor(keys[k / 4] + k % 4 * 32), k > 0);
        }
        commit_products(), wait_products(), pin(scores);

        u32 weights[KEYS / 16][4];
        running.add<KEYS>(scores, tile * KEYS, last_seen, (float*)mixed, weights);
        UNROLL for (int panel = 0; panel < PANELS; panel++) pin(mixed[panel]);
        begin_products();
        UNROLL for (int k = 0; k < KEYS / 16; k++) {
            UNROLL for (int panel = 0; panel < PANELS; panel++) wgmma_transposed(mixed[panel], weights[k], descriptor(values[panel] + 16 * 128 * k));
        }
        commit_products(), wait_products();
        UNROLL for (int panel = 0; panel < PANELS; panel++) pin(mixed[panel]);
    }

    UNROLL for (int half = 0; half < 2; half++) {
        const float factor = 1 / lanes_sum<4>(running.total[half]);
        if (own_query + 8 * half >= query_count) continue;
        u8* to = vector_of(out, own_query + 8 * half) + own % 4 * 4;
        UNROLL for (int j = 0; j < DIM / 8; j++) {
            const float* pair = &mixed[j / 8][j % 8 * 4 + 2 * half];
            write_words<1>(to + 16 * j, {pack_bf16(factor * pair[0], factor * pair[1])});
        }
    }
}

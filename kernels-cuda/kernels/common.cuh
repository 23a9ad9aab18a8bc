// Number formats, views of memory and reductions, for every kernel. The structs mirror src/arguments.rs.
#pragma once

#include "prims.cuh"

// The same numbers as in src/format.rs.
enum { F32, BF16, E4M3, E5M2 };

const u32 WHOLE_WARP = ~0u;
#define MINUS_INFINITY __uint_as_float(0xff800000)

DEVICE constexpr bool is_fp8(int dtype) { return dtype == E4M3 || dtype == E5M2; }
DEVICE constexpr int width_of(int dtype) { return dtype == F32 ? 4 : dtype == BF16 ? 2 : 1; }
DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE float sigmoid(float x) { return 1 / (1 + __expf(-x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }

// The block's shared memory, which the launch has sized.
template <class T> DEVICE T& shared() {
    static_assert(sizeof(T) <= SHARED_BYTES, "the launch asks for too little shared memory");
    return *(T*)shared_bytes();
}

// N words that move in one access.
template <int N> struct __attribute__((aligned(4 * N), may_alias)) Words {
    u32 word[N];
};

template <int N> DEVICE Words<N> read_words(const void* from) {
    require_aligned(from, 4 * N);
    return *(const Words<N>*)from;
}

template <int N> DEVICE void write_words(void* to, Words<N> words) {
    require_aligned(to, 4 * N);
    *(Words<N>*)to = words;
}

DEVICE float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xffff0000); }

// The FP8 numbers in bytes 1 and 3 of a word, as bfloat16. Shifted into place they are too small by the difference
// of the biases, subnormals included, so one product makes them exact. NaN becomes a finite number.
DEVICE u32 widen_fp8(u32 word, int dtype) {
    require_format(is_fp8(dtype));
    const u32 shifted = (word & 0x80008000) | (word & 0x7f007f00) >> (dtype == E4M3 ? 4 : 3);
    return multiply_bf16(shifted, dtype == E4M3 ? 0x7b807b80 : 0x77807780);
}

// Rounds to the nearest, ties to even, and saturates.
DEVICE u8 to_fp8(float value, int dtype) {
    require_format(is_fp8(dtype));
    const int mantissa = dtype == E4M3 ? 3 : 2, bias = dtype == E4M3 ? 7 : 15, shift = 23 - mantissa;
    const u32 bits = __float_as_uint(value) & 0x7fffffff;
    const int normal = ((bits + (1 << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift) - ((127 - bias) << mantissa);
    const int code = bits >> 23 > 127 - bias ? normal : (int)rintf(fabsf(value) * (1 << (bias - 1 + mantissa)));
    return min(code, dtype == E4M3 ? 0x7e : 0x7b) | __float_as_uint(value) >> 31 << 7;
}

DEVICE float read(const u8* at, int dtype) {
    return dtype == F32 ? *(const float*)at : low_bf16(dtype == BF16 ? *(const u16*)at : widen_fp8(*at << 8, dtype));
}

DEVICE void write(u8* at, int dtype, float value) {
    if (dtype == F32) *(float*)at = value;
    else if (dtype == BF16) *(u16*)at = pack_bf16(value, 0);
    else *at = to_fp8(value, dtype);
}

// One number, or eight of float32 or bfloat16 in 16-byte accesses.
template <int N> DEVICE void read(const u8* at, int dtype, float (&values)[N]) {
    if constexpr (N == 1) {
        values[0] = read(at, dtype);
    } else if (dtype == F32) {
        const Words<4> low = read_words<4>(at), high = read_words<4>(at + 16);
        UNROLL for (int i = 0; i < 4; i++) values[i] = __uint_as_float(low.word[i]), values[4 + i] = __uint_as_float(high.word[i]);
    } else {
        require_format(dtype == BF16);
        const Words<4> pairs = read_words<4>(at);
        UNROLL for (int i = 0; i < 4; i++) values[2 * i] = low_bf16(pairs.word[i]), values[2 * i + 1] = high_bf16(pairs.word[i]);
    }
}

template <int N> DEVICE void write(u8* at, int dtype, const float (&values)[N]) {
    if constexpr (N == 1) {
        write(at, dtype, values[0]);
    } else if (dtype == F32) {
        Words<4> low, high;
        UNROLL for (int i = 0; i < 4; i++) low.word[i] = __float_as_uint(values[i]), high.word[i] = __float_as_uint(values[4 + i]);
        write_words(at, low), write_words(at + 16, high);
    } else {
        require_format(dtype == BF16);
        Words<4> pairs;
        UNROLL for (int i = 0; i < 4; i++) pairs.word[i] = pack_bf16(values[2 * i], values[2 * i + 1]);
        write_words(at, pairs);
    }
}

// Rows of numbers.
struct View {
    u8* start;
    int stride, width, dtype, unused;
};

DEVICE u8* at(View view, int row, int column) { return view.start + ((u64)row * view.stride + column) * width_of(view.dtype); }
DEVICE float get(View view, int row, int column) { return read(at(view, row, column), view.dtype); }
template <int N> DEVICE void get(View view, int row, int column, float (&values)[N]) { read(at(view, row, column), view.dtype, values); }
template <class Values> DEVICE void put(View view, int row, int column, const Values& values) { write(at(view, row, column), view.dtype, values); }

// The pages of one layer's KV cache or states. Offsets are 64 bits wide: a pool passes 4 GiB.
struct Pages {
    u8* start;
    u64 page_bytes;
    int dtype, block_size;
};

DEVICE u8* page(Pages pages, u32 block) { return pages.start + block * pages.page_bytes; }

// A step's tables, as twinfer_model::backend::Tables describes them, and where the call's sequences begin.
struct Tables {
    const int *rows, *sequences, *blocks;
    int groups, group, first_sequence, first_row;
};

struct Sequence {
    int first_row, rows, start, first_chunk;
    const int* blocks;
};

DEVICE Sequence sequence_at(Tables tables, int index) {
    const int* record = tables.sequences + index * (5 + tables.groups);
    return {record[0], record[1], record[2], record[4], tables.blocks + record[3]};
}

DEVICE Sequence sequence_of(Tables tables, int row) { return sequence_at(tables, tables.rows[row * (4 + tables.groups) + 1]); }
// The blocks that hold a sequence's state, and that get the state after a row; 0 for none.
DEVICE int state_block(Tables tables, int index) { return tables.sequences[index * (5 + tables.groups) + 5 + tables.group]; }
DEVICE int save_block(Tables tables, int row) { return tables.rows[row * (4 + tables.groups) + 4 + tables.group]; }

// A token's key in the cache. Its value is `block_size` vectors further on.
DEVICE u8* key_at(Pages cache, const int* blocks, int position, int head, int vector_bytes) {
    return page(cache, blocks[position / cache.block_size]) + (u64)(2 * head * cache.block_size + position % cache.block_size) * vector_bytes;
}

// Sums and maxima over each run of WIDTH lanes. Every lane gets the result.
template <int WIDTH = 32> DEVICE float lanes_sum(float value) {
    UNROLL for (int bit = WIDTH / 2; bit > 0; bit /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, bit);
    return value;
}

template <int WIDTH = 32> DEVICE float lanes_max(float value) {
    UNROLL for (int bit = WIDTH / 2; bit > 0; bit /= 2) value = fmaxf(value, __shfl_xor_sync(WHOLE_WARP, value, bit));
    return value;
}

// A candidate for the largest value. The lower index wins a tie.
struct Best {
    float value;
    int index;
};

DEVICE Best better(Best a, Best b) { return b.value > a.value || (b.value == a.value && b.index < a.index) ? b : a; }

DEVICE Best warp_best(Best best) {
    UNROLL for (int bit = 16; bit > 0; bit /= 2) {
        best = better(best, {__shfl_xor_sync(WHOLE_WARP, best.value, bit), __shfl_xor_sync(WHOLE_WARP, best.index, bit)});
    }
    return best;
}

// Sixteen FP8 numbers as eight pairs of bfloat16.
template <int DTYPE> DEVICE void widen_pairs(Words<4> numbers, u32 (&pairs)[8]) {
    UNROLL for (int i = 0; i < 4; i++) {
        const u32 word = numbers.word[i];
        pairs[2 * i] = widen_fp8((word << 8 & 0xff00) | (word << 16 & 0xff000000), DTYPE);
        pairs[2 * i + 1] = widen_fp8((word >> 8 & 0xff00) | (word & 0xff000000), DTYPE);
    }
}

// A lane's share of 64 numbers along the depth of a product: numbers 16t to 16t + 15, as eight pairs of bfloat16.
// The order along the depth is free as long as both factors use the same, so step s of four takes pairs 2s and
// 2s + 1, and a lane reads whole 16-byte words with no ldmatrix.
template <int DTYPE> DEVICE void read_pairs(const u8* numbers, u32 (&pairs)[8]) {
    const u8* own = numbers + threadIdx.x % 4 * 16 * width_of(DTYPE);
    const Words<4> first = read_words<4>(own);
    if constexpr (DTYPE == BF16) {
        const Words<4> second = read_words<4>(own + 16);
        UNROLL for (int i = 0; i < 4; i++) pairs[i] = first.word[i], pairs[4 + i] = second.word[i];
    } else {
        widen_pairs<DTYPE>(first, pairs);
    }
}

// c += a b over those 64 numbers. `upper` and `lower` are rows g and g + 8 of a.
DEVICE void mma64(float (&c)[4], const u32 (&upper)[8], const u32 (&lower)[8], const u32 (&b)[8]) {
    UNROLL for (int s = 0; s < 8; s += 2) mma(c, {upper[s], lower[s], upper[s + 1], lower[s + 1]}, b[s], b[s + 1]);
}

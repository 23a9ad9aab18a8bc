// Number formats, and reading and writing them. A format is always a constant of the compilation: chosen at run time,
// it would put the code for every format at every access.
#pragma once

#include "prims.cuh"

// The same numbers as in src/format.rs. Only weights are in BLOCKS, which blocks.cuh reads.
enum { F32, BF16, E4M3, E5M2, BLOCKS };

#define MINUS_INFINITY __uint_as_float(0xff800000)

DEVICE constexpr bool is_fp8(int dtype) { return dtype == E4M3 || dtype == E5M2; }
DEVICE constexpr int width_of(int dtype) { return dtype == F32 ? 4 : dtype == BF16 ? 2 : 1; }
DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// N words that move in one access.
template <int N>
struct __attribute__((aligned(4 * N), may_alias)) Words {
    u32 word[N];
};

template <int N>
DEVICE Words<N> read_words(const void* from) {
    require_aligned(from, 4 * N);
    return *(const Words<N>*)from;
}

template <int N>
DEVICE void write_words(void* to, Words<N> words) {
    require_aligned(to, 4 * N);
    *(Words<N>*)to = words;
}

DEVICE float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xffff0000); }

// The FP8 numbers in bytes 1 and 3 of a word, as bfloat16. Shifted into place they are too small by the difference
// of the biases, subnormals included, so one product makes them exact. NaN becomes a finite number.
template <int DTYPE>
DEVICE u32 widen_fp8(u32 word) {
    static_assert(is_fp8(DTYPE), "only FP8 is widened");
    const u32 shifted = (word & 0x80008000) | (word & 0x7f007f00) >> (DTYPE == E4M3 ? 4 : 3);
    return multiply_bf16(shifted, DTYPE == E4M3 ? 0x7b807b80 : 0x77807780);
}

// 4N FP8 numbers as 2N pairs of bfloat16.
template <int DTYPE, int N>
DEVICE void widen_pairs(Words<N> numbers, u32 (&pairs)[2 * N]) {
    UNROLL
    for (int i = 0; i < N; i++) {
        pairs[2 * i] = widen_fp8<DTYPE>(__byte_perm(numbers.word[i], 0, 0x1100));
        pairs[2 * i + 1] = widen_fp8<DTYPE>(__byte_perm(numbers.word[i], 0, 0x3322));
    }
}

// Rounds to the nearest, ties to even, and saturates.
template <int DTYPE>
DEVICE u8 to_fp8(float value) {
    static_assert(is_fp8(DTYPE), "this rounds only to FP8");
    const int MANTISSA = DTYPE == E4M3 ? 3 : 2;
    const int BIAS = DTYPE == E4M3 ? 7 : 15;
    const int MAX_CODE = DTYPE == E4M3 ? 0x7e : 0x7b;
    const int DROPPED = 23 - MANTISSA;
    const u32 bits = __float_as_uint(value) & 0x7fffffff;
    const u32 rounded = (bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
    const int normal = rounded - ((127 - BIAS) << MANTISSA);
    const int code = bits >> 23 > 127 - BIAS ? normal : (int)rintf(fabsf(value) * (1 << (BIAS - 1 + MANTISSA)));
    return min(code, MAX_CODE) | __float_as_uint(value) >> 31 << 7;
}

// What is left of a value that is stored as an activation.
template <int DTYPE>
DEVICE float as_stored(float value) {
    return DTYPE == F32 ? value : low_bf16(pack_bf16(value, 0));
}

template <int DTYPE>
DEVICE float read(const u8* at) {
    if constexpr (DTYPE == F32)
        return *(const float*)at;
    else if constexpr (DTYPE == BF16)
        return low_bf16(*(const u16*)at);
    else
        return low_bf16(widen_fp8<DTYPE>(*at << 8));
}

template <int DTYPE>
DEVICE void write(u8* at, float value) {
    if constexpr (DTYPE == F32)
        *(float*)at = value;
    else if constexpr (DTYPE == BF16)
        *(u16*)at = pack_bf16(value, 0);
    else
        *at = to_fp8<DTYPE>(value);
}

DEVICE void unpack_bf16(Words<4> pairs, float (&values)[8]) {
    UNROLL
    for (int i = 0; i < 4; i++) {
        values[2 * i] = low_bf16(pairs.word[i]);
        values[2 * i + 1] = high_bf16(pairs.word[i]);
    }
}

// One number, or eight of float32 or bfloat16 in 16-byte accesses.
template <int DTYPE, int N>
DEVICE void read(const u8* at, float (&values)[N]) {
    if constexpr (N == 1) {
        values[0] = read<DTYPE>(at);
    } else if constexpr (DTYPE == F32) {
        UNROLL
        for (int first = 0; first < N; first += 4) {
            const Words<4> words = read_words<4>(at + 4 * first);
            UNROLL
            for (int i = 0; i < 4; i++) values[first + i] = __uint_as_float(words.word[i]);
        }
    } else {
        static_assert(DTYPE == BF16, "FP8 is not read in vectors");
        unpack_bf16(read_words<4>(at), values);
    }
}

template <int DTYPE, int N>
DEVICE void write(u8* at, const float (&values)[N]) {
    Words<4> words;
    if constexpr (N == 1) {
        write<DTYPE>(at, values[0]);
    } else if constexpr (DTYPE == F32) {
        UNROLL
        for (int first = 0; first < N; first += 4) {
            UNROLL
            for (int i = 0; i < 4; i++) words.word[i] = __float_as_uint(values[first + i]);
            write_words(at + 4 * first, words);
        }
    } else {
        static_assert(DTYPE == BF16, "FP8 is not written in vectors");
        UNROLL
        for (int i = 0; i < 4; i++) words.word[i] = pack_bf16(values[2 * i], values[2 * i + 1]);
        write_words(at, words);
    }
}

// Two numbers of float32 or bfloat16 in one access.
template <int DTYPE>
DEVICE void read_pair(const u8* at, float* pair) {
    const auto words = read_words<DTYPE == F32 ? 2 : 1>(at);
    if constexpr (DTYPE == F32) {
        pair[0] = __uint_as_float(words.word[0]);
        pair[1] = __uint_as_float(words.word[1]);
    } else {
        pair[0] = low_bf16(words.word[0]);
        pair[1] = high_bf16(words.word[0]);
    }
}

template <int DTYPE>
DEVICE void write_pair(u8* at, const float* pair) {
    if constexpr (DTYPE == F32)
        write_words<2>(at, {__float_as_uint(pair[0]), __float_as_uint(pair[1])});
    else
        write_words<1>(at, {pack_bf16(pair[0], pair[1])});
}

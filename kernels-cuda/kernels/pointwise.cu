// The operations that pass over each row once. A thread moves VECTOR numbers at a time: 8 where rows are aligned,
// else 1. Unless a kernel says otherwise, blockIdx.x is the row, and blockIdx.y and the threads cover its columns.
#include "common.cuh"

DEVICE int own_column() { return (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR; }

// Embedding and selection. An index past the `count` rows gives zeros.
KERNEL(gather, 128)(View x, int count, const u32* indices, int stride, View out) {
    if (own_column() >= out.width) return;
    float values[VECTOR] = {};
    if (indices[blockIdx.x * stride] < count) get(x, indices[blockIdx.x * stride], own_column(), values);
    put(out, blockIdx.x, own_column(), values);
}

enum { SIGMOID, SILU, ADD_SCALED };

KERNEL(gate, 128)(int gating, View x, View gates, View out) {
    const int row = blockIdx.x, column = own_column();
    if (column >= out.width) return;
    float values[VECTOR], other[VECTOR];
    get(x, row, column, values);
    get(gating == ADD_SCALED ? out : gates, row, column, other);
    const float share = gating == ADD_SCALED ? sigmoid(get(gates, row, 0)) : 0;
    UNROLL for (int i = 0; i < VECTOR; i++) {
        values[i] = gating == ADD_SCALED ? other[i] + values[i] * share : values[i] * (gating == SILU ? silu(other[i]) : sigmoid(other[i]));
    }
    put(out, row, column, values);
}

// Adds up the `parts` rows of `x` that belong to each row, under `weights` if there are any: the splits of a GEMM,
// or a token's experts. A row of weight 0 may never have been written.
KERNEL(combine, 128)(View x, const float* weights, int parts, View out) {
    if (own_column() >= out.width) return;
    float sum[VECTOR] = {}, values[VECTOR];
    for (int part = blockIdx.x * parts; part < (blockIdx.x + 1) * parts; part++) {
        const float weight = weights ? weights[part] : 1;
        if (weight == 0) continue;
        get(x, part, own_column(), values);
        UNROLL for (int i = 0; i < VECTOR; i++) sum[i] += weight * values[i];
    }
    put(out, blockIdx.x, own_column(), sum);
}

// A block has a row. Each thread reads back only what it has written itself.
KERNEL(add_norm, 512)(View x, View residual, int first, View weight, float eps, View out) {
    auto& squares = shared<float[16]>();
    const int row = blockIdx.x, step = blockDim.x * VECTOR;
    float sum[VECTOR], other[VECTOR], own = 0;
    for (int column = threadIdx.x * VECTOR; column < x.width; column += step) {
        get(x, row, column, sum);
        if (!first) get(residual, row, column, other);
        UNROLL for (int i = 0; i < VECTOR; i++) sum[i] += first ? 0 : other[i], own += sum[i] * sum[i];
        put(residual, row, column, sum);
    }
    own = lanes_sum(own);
    if (threadIdx.x % 32 == 0) squares[threadIdx.x / 32] = own;
    __syncthreads();
    float total = 0;
    for (int warp = 0; warp < blockDim.x / 32; warp++) total += squares[warp];
    const float factor = rsqrtf(total / x.width + eps);
    for (int column = threadIdx.x * VECTOR; column < x.width; column += step) {
        get(residual, row, column, sum), get(weight, 0, column, other);
        UNROLL for (int i = 0; i < VECTOR; i++) sum[i] *= factor * other[i];
        put(out, row, column, sum);
    }
}

// Half a warp has one head.
KERNEL(gated_norm, 128)(View x, View gates, View weight, float eps, View out) {
    const int row = blockIdx.x, first = (blockIdx.y * 8 + threadIdx.x / 16) * weight.width;
    const int dim = first < x.width ? weight.width : 0;
    float values[VECTOR], gate[VECTOR], gain[VECTOR], own = 0;
    for (int column = threadIdx.x % 16 * VECTOR; column < dim; column += 16 * VECTOR) {
        get(x, row, first + column, values);
        UNROLL for (int i = 0; i < VECTOR; i++) own += values[i] * values[i];
    }
    const float factor = rsqrtf(lanes_sum<16>(own) / weight.width + eps);
    for (int column = threadIdx.x % 16 * VECTOR; column < dim; column += 16 * VECTOR) {
        get(x, row, first + column, values), get(gates, row, first + column, gate), get(weight, 0, column, gain);
        UNROLL for (int i = 0; i < VECTOR; i++) values[i] *= factor * gain[i] * silu(gate[i]);
        put(out, row, first + column, values);
    }
}

// A block has a row.
KERNEL(argmax, 1024)(View logits, int* out) {
    auto& of_warps = shared<Best[32]>();
    Best best = {MINUS_INFINITY, 0};
    for (int column = threadIdx.x * VECTOR; column < logits.width; column += blockDim.x * VECTOR) {
        float values[VECTOR];
        get(logits, blockIdx.x, column, values);
        UNROLL for (int i = 0; i < VECTOR; i++) best = better(best, {values[i], column + i});
    }
    best = warp_best(best);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = best;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    best = warp_best(of_warps[min(threadIdx.x, blockDim.x / 32 - 1)]);
    if (threadIdx.x == 0) out[blockIdx.x] = best.index;
}

// A warp has one head: the queries come first, then the keys, then the values.
KERNEL(rotary, 128)(View x, const float* norms, float eps, View angles, View out, Pages cache, int kv_heads, int dim, Tables tables) {
    const int row = tables.first_row + blockIdx.x, head = blockIdx.y * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
    const int cached = head - out.width / dim, half = angles.width / 2;
    if (cached >= 2 * kv_heads) return;
    const bool is_query = cached < 0, is_value = cached >= kv_heads;
    const int first = is_query ? head * dim : x.width - (2 * kv_heads - cached) * dim;
    const float* gain = norms && !is_value ? norms + (is_query ? 0 : dim) : nullptr;
    float squares = 0;
    for (int i = lane; i < dim; i += 32) squares += get(x, row, first + i) * get(x, row, first + i);
    const float factor = rsqrtf(lanes_sum(squares) / dim + eps);
    const auto normalized = [&](int i) { return get(x, row, first + i) * (gain ? factor * gain[i] : 1); };

    const Sequence sequence = sequence_of(tables, row);
    const int dtype = is_query ? out.dtype : cache.dtype, vector = dim * width_of(dtype);
    u8* to = is_query ? at(out, row, first) : key_at(cache, sequence.blocks, sequence.start + row - sequence.first_row, cached % kv_heads, vector);
    to += is_value ? (u64)cache.block_size * vector : 0;
    for (int i = lane; i < dim; i += 32) {
        float value = normalized(i);
        if (!is_value && i < 2 * half) {
            const float partner = i < half ? -normalized(i + half) : normalized(i - half);
            value = value * get(angles, row, i % half) + partner * get(angles, row, half + i % half);
        }
        write(to + i * width_of(dtype), dtype, value);
    }
}

// Attention in float32, for the float32 mode and for heads and caches that tensor cores do not take. A warp has one row
// (blockIdx.x) and head (blockIdx.y). It scores 32 keys at a time, one to a lane, and then its lanes share out the
// dimensions of their values.
#include "common.cuh"

const int MAX_DIM = 512;

struct Shared {
    float query[MAX_DIM], mixed[MAX_DIM], weights[32];
    const u8* values[32];
};

KERNEL(attention_plain, 32)(View queries, Pages cache, Tables tables, int group, int dim, View out) {
    auto& memory = shared<Shared>();
    const int row = tables.first_row + blockIdx.x, lane = threadIdx.x, width = width_of(cache.dtype);
    const Sequence sequence = sequence_of(tables, row);
    const int context = sequence.start + row - sequence.first_row + 1;
    for (int i = lane; i < dim; i += 32) memory.query[i] = get(queries, row, blockIdx.y * dim + i) * rsqrtf(dim), memory.mixed[i] = 0;
    float largest = MINUS_INFINITY, total = 0;
    for (int first = 0; first < context; first += 32) {
        __syncwarp();
        const u8* key = key_at(cache, sequence.blocks, min(first + lane, context - 1), blockIdx.y / group, dim * width);
        float score = first + lane < context ? 0 : MINUS_INFINITY;
        for (int i = 0; i < dim; i++) score += memory.query[i] * read(key + i * width, cache.dtype);
        const float raised = fmaxf(largest, lanes_max(score)), rescale = expf(largest - raised), weight = expf(score - raised);
        largest = raised, total = total * rescale + weight;
        memory.weights[lane] = weight, memory.values[lane] = key + (u64)cache.block_size * dim * width;
        __syncwarp();
        for (int i = lane; i < dim; i += 32) {
            float sum = memory.mixed[i] * rescale;
            for (int k = 0; k < min(32, context - first); k++) sum += memory.weights[k] * read(memory.values[k] + i * width, cache.dtype);
            memory.mixed[i] = sum;
        }
    }
    total = lanes_sum(total);
    for (int i = lane; i < dim; i += 32) put(out, row, blockIdx.y * dim + i, memory.mixed[i] / total);
}

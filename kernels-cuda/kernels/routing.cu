// From router logits to tiles of tokens that share an expert. A choice is one of a token's experts, and is numbered
// token * top_k + rank.
#include "gemm.cuh"

// A warp has a token. It finds each expert as the best that comes after the one before, so nothing is marked. Experts
// are numbered from `first`, and a choice outside the `held` ones is -1, with weight 0.
KERNEL(route, 128)(View logits, int rows, int top_k, int renormalize, int first, int held, int* experts, float* weights) {
    const int row = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (row >= rows) return;
    Best last = {-MINUS_INFINITY, -1};
    float largest = 0, total = 0;
    for (int rank = 0; rank < top_k; rank++) {
        // With logits of NaN it still names an expert that exists.
        Best best = {MINUS_INFINITY, logits.width - 1};
        for (int expert = lane; expert < logits.width; expert += 32) {
            const float logit = get(logits, row, expert);
            if (logit < last.value || (logit == last.value && expert > last.index)) best = better(best, {logit, expert});
        }
        last = warp_best(best);
        largest = rank == 0 ? last.value : largest;
        const float weight = __expf(last.value - largest);
        total += weight;
        const bool is_held = last.index >= first && last.index < first + held;
        if (lane == rank % 32) experts[row * top_k + rank] = is_held ? last.index - first : -1, weights[row * top_k + rank] = is_held ? weight : 0;
    }
    if (!renormalize) {
        float own = 0;
        for (int expert = lane; expert < logits.width; expert += 32) own += __expf(get(logits, row, expert) - largest);
        total = lanes_sum(own);
    }
    for (int rank = lane; rank < top_k; rank += 32) weights[row * top_k + rank] /= total;
}

// The sum of `value` over the lanes before this one.
DEVICE int sum_before(int value) {
    const int lane = threadIdx.x % 32;
    int sum = value;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const int earlier = __shfl_sync(WHOLE_WARP, sum, (lane + 32 - distance) % 32);
        sum += lane >= distance ? earlier : 0;
    }
    return sum - value;
}

// One block sorts the choices by counting. Its first warp lays the experts out, a run of them to each lane.
KERNEL(group, 1024)(const int* experts, int choices, int expert_count, int tile_rows, int* order, Tile* tiles, int max_tiles) {
    int* places = shared<int[SHARED_BYTES / 4]>();
    for (int expert = threadIdx.x; expert < expert_count; expert += blockDim.x) places[expert] = 0;
    for (int tile = threadIdx.x; tile < max_tiles; tile += blockDim.x) tiles[tile] = {0, 0, 0};
    __syncthreads();
    for (int choice = threadIdx.x; choice < choices; choice += blockDim.x) {
        if (experts[choice] >= 0) atomicAdd(&places[experts[choice]], 1);
    }
    __syncthreads();
    if (threadIdx.x < 32) {
        const int run = ceil_div(expert_count, 32), first = threadIdx.x * run, end = min(first + run, expert_count);
        int place = 0, tile = 0;
        for (int expert = first; expert < end; expert++) place += places[expert], tile += ceil_div(places[expert], tile_rows);
        place = sum_before(place), tile = sum_before(tile);
        for (int expert = first; expert < end; expert++) {
            const int count = places[expert];
            for (int done = 0; done < count; done += tile_rows) tiles[tile++] = {expert, place + done, min(tile_rows, count - done)};
            places[expert] = place, place += count;
        }
    }
    __syncthreads();
    for (int choice = threadIdx.x; choice < choices; choice += blockDim.x) {
        if (experts[choice] >= 0) order[atomicAdd(&places[experts[choice]], 1)] = choice;
    }
}

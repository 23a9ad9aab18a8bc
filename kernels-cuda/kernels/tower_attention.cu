// The vision tower's attention of every row over every row, in float32, for heads of DIM. A block has 32 queries
// (blockIdx.x) of one head (blockIdx.y), and takes the keys and values through shared memory 32 at a time. Four
// neighbouring lanes share a query, each with every fourth of its dimensions, and keep a running softmax.
#include "common.cuh"

const int THREADS = 128, LANES_PER_QUERY = 4, QUERIES = THREADS / LANES_PER_QUERY, KEYS = 32;
const int OWN_DIMS = DIM / LANES_PER_QUERY;

struct Shared {
    float keys[KEYS][DIM], values[KEYS][DIM];
};

KERNEL(tower_attention, THREADS)(View<F32> qkv, int rows, View<OUT> out) {
    wait_for_previous_kernel();
    auto& memory = shared<Shared>();
    const int row = blockIdx.x * QUERIES + threadIdx.x / LANES_PER_QUERY;
    const int first_dim = threadIdx.x % LANES_PER_QUERY;
    const int head = blockIdx.y * DIM;
    float query[OWN_DIMS], mixed[OWN_DIMS] = {};
    UNROLL
    for (int i = 0; i < OWN_DIMS; i++)
        query[i] = get(qkv, min(row, rows - 1), head + first_dim + i * LANES_PER_QUERY) * rsqrtf(DIM);

    float largest = MINUS_INFINITY;
    float total = 0;
    ROLLED
    for (int first = 0; first < rows; first += KEYS) {
        const int count = min(KEYS, rows - first);
        __syncthreads();
        UNROLL_4
        for (int i = threadIdx.x; i < count * DIM; i += THREADS) {
            memory.keys[i / DIM][i % DIM] = get(qkv, first + i / DIM, out.width + head + i % DIM);
            memory.values[i / DIM][i % DIM] = get(qkv, first + i / DIM, 2 * out.width + head + i % DIM);
        }
        __syncthreads();
        ROLLED
        for (int key = 0; key < count; key++) {
            float term = 0;
            UNROLL
            for (int i = 0; i < OWN_DIMS; i++) term += query[i] * memory.keys[key][first_dim + i * LANES_PER_QUERY];
            const float score = lanes_sum<LANES_PER_QUERY>(term);
            const float raised = fmaxf(largest, score);
            const float rescale = __expf(largest - raised);
            const float weight = __expf(score - raised);
            largest = raised;
            total = total * rescale + weight;
            UNROLL
            for (int i = 0; i < OWN_DIMS; i++)
                mixed[i] = mixed[i] * rescale + weight * memory.values[key][first_dim + i * LANES_PER_QUERY];
        }
    }
    if (row >= rows) return;
    UNROLL
    for (int i = 0; i < OWN_DIMS; i++)
        put(out, row, head + first_dim + i * LANES_PER_QUERY, __fdividef(mixed[i], total));
}

// The vision tower's passes over rows of float32, which they leave in OUT. blockIdx.x is the row. Unless a kernel says
// otherwise, a thread has one column.
#include "common.cuh"

// The variants of AfterBias, in their order.
enum { STORE, ACCUMULATE, GELU, GELU_TANH };

constexpr float GELU_LINEAR = 1.595769f, GELU_CUBIC = 0.044715f * GELU_LINEAR, SQRT_HALF = 0.70710678f;

DEVICE int own_column() { return blockIdx.y * blockDim.x + threadIdx.x; }

KERNEL(add_bias, 128)(View<F32> x, const float* bias, int then, View<OUT> out) {
    wait_for_previous_kernel();
    const int column = own_column();
    if (column >= x.width) return;
    float sum = get(x, blockIdx.x, column) + bias[column];
    if (then == ACCUMULATE) sum += get(out, blockIdx.x, column);
    if (then == GELU) sum *= 0.5f * (1 + erff(sum * SQRT_HALF));
    if (then == GELU_TANH) sum *= sigmoid(sum * (GELU_LINEAR + GELU_CUBIC * sum * sum));
    put(out, blockIdx.x, column, sum);
}

// One warp has the row.
KERNEL(layer_norm, 32)(View<F32> x, const float* weight_and_bias, float eps, View<OUT> out) {
    wait_for_previous_kernel();
    float sum = 0;
    UNROLL_4
    for (int column = threadIdx.x; column < x.width; column += 32) sum += get(x, blockIdx.x, column);
    const float mean = __fdividef(lanes_sum(sum), x.width);
    float squares = 0;
    UNROLL_4
    for (int column = threadIdx.x; column < x.width; column += 32) {
        const float centred = get(x, blockIdx.x, column) - mean;
        squares += centred * centred;
    }
    const float factor = rsqrtf(__fdividef(lanes_sum(squares), x.width) + eps);
    UNROLL_4
    for (int column = threadIdx.x; column < x.width; column += 32) {
        const float normed = (get(x, blockIdx.x, column) - mean) * factor;
        put(out, blockIdx.x, column, normed * weight_and_bias[column] + weight_and_bias[x.width + column]);
    }
}

// A thread has one pair.
KERNEL(rotate_heads, 128)(View<F32> x, View<F32> angles) {
    wait_for_previous_kernel();
    if (2 * own_column() >= x.width) return;
    const int pairs = angles.width / 2;
    const int pair = own_column() % pairs;
    const int column = own_column() / pairs * angles.width + pair;
    const float cosine = get(angles, blockIdx.x, pair), sine = get(angles, blockIdx.x, pairs + pair);
    const float first = get(x, blockIdx.x, column), second = get(x, blockIdx.x, column + pairs);
    put(x, blockIdx.x, column, first * cosine - second * sine);
    put(x, blockIdx.x, column + pairs, second * cosine + first * sine);
}

// What the delta rule's kernels share. Heads have KEY_DIM and VALUE_DIM numbers.
#pragma once

#include "common.cuh"

// The inputs of one layer, as twinfer_model::backend::Delta describes them.
struct DeltaInputs {
    View x, gates;
    const float* decay;
    int key_heads, value_heads;
};

// The columns of x at which a value head's query, key and value begin.
struct HeadColumns {
    int query, key, value;
};

DEVICE HeadColumns columns_of(DeltaInputs inputs, int head) {
    const int query = head / (inputs.value_heads / inputs.key_heads) * KEY_DIM, keys = inputs.key_heads * KEY_DIM;
    return {query, keys + query, 2 * keys + head * VALUE_DIM};
}

DEVICE float beta_of(DeltaInputs inputs, int row, int head) { return sigmoid(get(inputs.gates, row, head)); }

// Below -20 nothing is left of the state, and a larger sum over a chunk would only cost its neighbours their digits.
DEVICE float log_decay_of(DeltaInputs inputs, int row, int head) {
    const float step = get(inputs.gates, row, inputs.value_heads + head) + inputs.decay[inputs.value_heads + head];
    return fmaxf(inputs.decay[head] * (fmaxf(step, 0) + log1pf(expf(-fabsf(step)))), -20);
}

DEVICE u8* state_at(Pages states, int block, int head, int value, int key) {
    return page(states, block) + (u64)((head * VALUE_DIM + value) * KEY_DIM + key) * width_of(states.dtype);
}

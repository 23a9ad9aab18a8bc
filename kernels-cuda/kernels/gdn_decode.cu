// The delta rule token by token, with the norms and gates fused in. The state is read once, kept in registers, and
// written once for each row that saves it.
//
// A block has some rows of the state (blockIdx.z) of one head (blockIdx.y) of one sequence (blockIdx.x). LANES lanes
// share a row, eight keys to each, and a thread has ROWS rows so that several loads are in flight. Rows are
// independent: there is no shared memory and no barrier.
#include "gdn.cuh"

const int ROWS = 4;

KERNEL(gdn_decode, 128)(DeltaInputs inputs, Pages states, Tables tables, View out) {
    const int index = tables.first_sequence + blockIdx.x, head = blockIdx.y, first_key = threadIdx.x % LANES * 8;
    const int first_value = (blockIdx.z * (128 / LANES) + threadIdx.x / LANES) * ROWS, from = state_block(tables, index);
    const bool has_keys = first_key < KEY_DIM;
    const Sequence sequence = sequence_at(tables, index);
    const HeadColumns columns = columns_of(inputs, head);

    float state[ROWS][8] = {};
    UNROLL for (int r = 0; r < ROWS; r++) {
        if (from && has_keys && first_value + r < VALUE_DIM) read(state_at(states, from, head, first_value + r, first_key), states.dtype, state[r]);
    }
    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; row++) {
        float query[8] = {}, key[8] = {}, query_squares = 0, key_squares = 0;
        UNROLL for (int i = 0; i < 8; i++) {
            if (has_keys) query[i] = get(inputs.x, row, columns.query + first_key + i), key[i] = get(inputs.x, row, columns.key + first_key + i);
            query_squares += query[i] * query[i], key_squares += key[i] * key[i];
        }
        const float query_scale = rsqrtf((lanes_sum<LANES>(query_squares) + 1e-6f) * KEY_DIM);
        const float key_scale = rsqrtf(lanes_sum<LANES>(key_squares) + 1e-6f);
        const float alpha = expf(log_decay_of(inputs, row, head)), beta = beta_of(inputs, row, head);
        const int to = save_block(tables, row);

        UNROLL for (int r = 0; r < ROWS; r++) {
            const int value = min(first_value + r, VALUE_DIM - 1);
            float recalled = 0, output = 0;
            UNROLL for (int i = 0; i < 8; i++) recalled += state[r][i] * key[i];
            recalled = alpha * key_scale * lanes_sum<LANES>(recalled);
            const float correction = beta * key_scale * (get(inputs.x, row, columns.value + value) - recalled);
            UNROLL for (int i = 0; i < 8; i++) state[r][i] = alpha * state[r][i] + correction * key[i], output += state[r][i] * query[i];
            output = query_scale * lanes_sum<LANES>(output);
            if (first_value + r >= VALUE_DIM) continue;
            if (first_key == 0) put(out, row, head * VALUE_DIM + value, output);
            if (to && has_keys) write(state_at(states, to, head, value, first_key), states.dtype, state[r]);
        }
    }
}

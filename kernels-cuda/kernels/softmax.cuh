// The running softmax of flash attention, over scores in the layout of mma's sums: a lane has parts of two queries.
#pragma once

#include "common.cuh"

const float NO_SCORE = -1e30f;

struct Softmax {
    // Each query's largest score so far, and this lane's share of its total weight.
    float largest[2] = {NO_SCORE, NO_SCORE}, total[2] = {};

    // Turns the scores of KEY_COUNT keys from `first_key` on into left factors, and rescales what has been `mixed`.
    template <int KEY_COUNT> DEVICE_METHOD void add(float* scores, int first_key, const int (&last_seen)[2], float* mixed, u32 (&weights)[KEY_COUNT / 16][4]) {
        UNROLL for (int half = 0; half < 2; half++) {
            float raised = largest[half];
            UNROLL for (int i = 0; i < KEY_COUNT / 4; i++) {
                float& score = scores[i / 2 * 4 + 2 * half + i % 2];
                score = first_key + i / 2 * 8 + int(threadIdx.x) % 4 * 2 + i % 2 <= last_seen[half] ? score * rsqrtf(DIM) : MINUS_INFINITY;
                raised = fmaxf(raised, score);
            }
            raised = lanes_max<4>(raised);
            const float rescale = __expf(largest[half] - raised);
            largest[half] = raised, total[half] *= rescale;
            UNROLL for (int j = 0; j < DIM / 8; j++) mixed[4 * j + 2 * half] *= rescale, mixed[4 * j + 2 * half + 1] *= rescale;
            UNROLL for (int n = 0; n < KEY_COUNT / 8; n++) {
                const u32 pair = pack_bf16(__expf(scores[4 * n + 2 * half] - raised), __expf(scores[4 * n + 2 * half + 1] - raised));
                weights[n / 2][n % 2 * 2 + half] = pair;
                total[half] += low_bf16(pair) + high_bf16(pair);
            }
        }
    }
};

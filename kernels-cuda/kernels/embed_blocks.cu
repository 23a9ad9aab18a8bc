// Looks tokens up in a quantised embedding. A block has one token (blockIdx.x), and a thread one column.
#include "blocks.cuh"
#include "common.cuh"

KERNEL(embed_blocks, 128)(const u8* data, const int* band_table, int count, Array<const u32> tokens, int stride,
                          View<ACTIVATIONS> out) {
    wait_for_previous_kernel();
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= out.width) return;
    const u32 token = tokens[blockIdx.x * stride];
    put(out, blockIdx.x, column, token < count ? blocks::RowReader(data, band_table, 0, token).weight(column) : 0.0f);
}

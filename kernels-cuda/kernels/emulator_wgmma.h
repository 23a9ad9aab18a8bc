// wgmma for the emulator, from the PTX ISA. A product reads its factors only when it is waited for, and its sums are
// NaN until then. Each warp works out its own rows, so four warps that diverge go unnoticed, and sums have all the
// bits of float32, which those of FP8 on Hopper have not.
#pragma once

namespace emulator {

// The row and column that a thread's sum stands for, and that a number of its left factor in registers does.
struct Place {
    int row, column;
};

static Place place_of(int thread, int index) {
    return {thread % 128 / 32 * 16 + thread % 32 / 4 + index / 2 % 2 * 8, index / 4 * 8 + thread % 4 * 2 + index % 2};
}

// The address of a number of `width` bytes in a factor with the 128-byte swizzle. Rows of 128 bytes lie along the
// depth, or if `transposed` across it.
static u32 address_of(u64 descriptor, bool transposed, int width, int index, int depth) {
    const auto field = [&](int bit) { return u32(descriptor >> bit & 0x3fff) << 4; };
    const int row = transposed ? depth : index, byte = width * (transposed ? index : depth);
    const u32 plain = field(0) + row / 8 * field(32) + row % 8 * 128 + byte % 128 + byte / 128 * field(16);
    return plain ^ (plain >> 7 & 7) << 4;
}

struct Product {
    float* sums;
    int columns, width;
    u64 a, b;
    // If not null, it takes the place of a, and b is transposed.
    const u32* registers;
    bool add, committed, is_first;
    float before[64];
};

const int MAX_PRODUCTS = 16;
static Product products[256][MAX_PRODUCTS];

static void issue(Product product) {
    Product* own = products[current->index.x];
    if (!current->handed_over) fail("a wgmma has no fence before it");
    if (current->unpublished) fail("a wgmma may not see a copy, for want of a proxy fence");
    if (current->products == MAX_PRODUCTS || current->index.x >= 256) fail("too many wgmma are in flight");
    if (product.b >> 46 != 1 << 16 || (!product.registers && product.a >> 46 != 1 << 16)) fail("only the 128-byte swizzle is emulated");
    product.is_first = true;
    for (int earlier = 0; earlier < current->products; earlier++) product.is_first &= own[earlier].sums != product.sums;
    memcpy(product.before, product.sums, 2 * product.columns);
    memset(product.sums, 0xff, 2 * product.columns);
    own[current->products++] = product;
}

static float number_at(u32 address, int width) {
    static float e4m3[256];
    for (int code = e4m3[1] == 0 ? 0 : 256; code < 256; code++) {
        const int exponent = code >> 3 & 15;
        e4m3[code] = (code & 127) == 127 ? NAN : (code & 128 ? -1 : 1) * ldexpf((code & 7) + (exponent ? 8 : 0), max(exponent, 1) - 10);
    }
    return width == 1 ? e4m3[shared[address]] : __uint_as_float(*(const u16*)(shared + address) << 16);
}

static void complete(int first_thread, int nth) {
    const Product& product = products[first_thread][nth];
    const int depths = 32 / product.width, top = place_of(first_thread, 0).row;
    static float left[16][32], right[32][128], result[16][128];
    for (int depth = 0; depth < depths; depth++) {
        for (int row = 0; row < 16 && !product.registers; row++) left[row][depth] = number_at(address_of(product.a, false, product.width, top + row, depth), product.width);
        for (int column = 0; column < product.columns; column++) right[depth][column] = number_at(address_of(product.b, product.registers, product.width, column, depth), product.width);
    }
    for (int thread = first_thread; thread < first_thread + 32 && product.registers; thread++) {
        for (int i = 0; i < 8; i++) left[place_of(thread, i).row - top][place_of(thread, i).column] = __uint_as_float(products[thread][nth].registers[i / 2] >> i % 2 * 16 << 16);
    }
    memset(result, 0, sizeof result);
    for (int row = 0; row < 16; row++)
        for (int depth = 0; depth < depths; depth++)
            for (int column = 0; column < 128; column++) result[row][column] += left[row][depth] * right[depth][column];
    for (int thread = first_thread; thread < first_thread + 32; thread++) {
        const Product& own = products[thread][nth];
        for (int i = 0; i < product.columns / 2; i++) {
            own.sums[i] = (!own.add ? 0 : own.is_first ? own.before[i] : own.sums[i]) + result[place_of(thread, i).row - top][place_of(thread, i).column];
        }
    }
}

}  // namespace emulator

DEVICE u64 descriptor(const u8* start) { return descriptor_at(start - emulator::shared); }
DEVICE void publish_shared() { emulator::current->unpublished = false; }
template <int N> DEVICE void pin(float (&)[N]) {}
DEVICE void begin_products() { emulator::current->handed_over = true; }

DEVICE void commit_products() {
    for (int nth = 0; nth < emulator::current->products; nth++) emulator::products[threadIdx.x][nth].committed = true;
}

DEVICE void wait_products() {
    const int count = emulator::current->products;
    if (count && !emulator::products[threadIdx.x][count - 1].committed) emulator::fail("a wgmma is not committed, so no wait covers it");
    emulator::join([](emulator::Thread* lanes) {
        for (int nth = 0; nth < lanes->products; nth++) emulator::complete(lanes->index.x, nth);
    }, nullptr);
    emulator::current->products = 0, emulator::current->handed_over = false;
}

DEVICE void wgmma_fp8(float (&sums)[64], u64 a, u64 b, bool add) { emulator::issue({sums, 128, 1, a, b, nullptr, add}); }
DEVICE void wgmma_bf16(float (&sums)[32], u64 a, u64 b, bool add) { emulator::issue({sums, 64, 2, a, b, nullptr, add}); }
DEVICE void wgmma_transposed(float (&sums)[32], const u32 (&a)[4], u64 b) { emulator::issue({sums, 64, 2, 0, b, a, true}); }

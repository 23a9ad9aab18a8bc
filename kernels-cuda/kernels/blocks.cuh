// Reading quantised weights. model/src/quantized/layout.rs has their bytes, and QuantizedMatrix::band_table what a
// kernel is told of them.
//
// Unlike other formats, these are chosen at run time, since one matrix may have several. The 32 rows of a panel have
// the same, so a warp whose lanes take neighbouring rows does not diverge, and each of its loads is one piece.
#pragma once

#include "numbers.cuh"

namespace blocks {

const int PANEL_ROWS = 32, BLOCK_COLUMNS = 32, NIBBLE_PLANES = 4, BAND_OFFSET_UNIT = 32;

// The variants of Scaling and of FloatType, in their order.
enum {
    UNSCALED,
    SPAN,
    SPAN_WITH_MINIMUM,
    SPAN_WITH_ZERO_POINT,
    BLOCK,
    BLOCK_WITH_MINIMUM,
    HALF_BLOCK,
    HALF_BLOCK_E4M3
};
enum { FLOAT_F16, FLOAT_BF16, FLOAT_F32 };

// A record of the band table.
struct Band {
    int first_row, end_row;
    u32 offset;
    int panel_bytes, span, header_bytes, block_bytes, bits, scaling, float_type, zero_code, levels, places;
};

// NaN and the infinities become large numbers.
DEVICE float widen_f16(u32 bits) {
    const u32 magnitude = bits & 0x7fff;
    const float normal = __uint_as_float((magnitude << 13) + ((127 - 15) << 23));
    const float size = magnitude < 0x400 ? magnitude * 0x1p-24f : normal;
    return bits & 0x8000 ? -size : size;
}

DEVICE float float_at(const u8* numbers, int index, int type) {
    if (type == FLOAT_F32) return ((const float*)numbers)[index];
    const u32 bits = ((const u16*)numbers)[index];
    return type == FLOAT_F16 ? widen_f16(bits) : low_bf16(bits);
}

// Reads one row's weights, and keeps the scales of the block that it is in.
struct RowReader {
    const int* table;
    Band band;
    const u8* panel;
    int lane, block;
    // The row's word in the block's first plane.
    const u32* words;
    float left_scale, right_scale, offset;

    DEVICE_METHOD RowReader(const u8* data, const int* band_table, int matrix, int row) : table(band_table), block(-1) {
        const Band* own = (const Band*)(table + 1) + matrix * table[0];
        while (row >= own->end_row) own++;
        band = *own;
        const int within = row - band.first_row;
        panel = data + (u64)band.offset * BAND_OFFSET_UNIT + (u64)(within / PANEL_ROWS) * band.panel_bytes;
        lane = within % PANEL_ROWS;
    }

    DEVICE_METHOD float weight(int column) {
        const int place = band.places ? table[band.places + column] : column;
        if (place / BLOCK_COLUMNS != block) enter(place / BLOCK_COLUMNS);
        const int within = place % BLOCK_COLUMNS;
        if (band.scaling == UNSCALED) {
            const int per_word = 32 / band.bits;
            return float_at((const u8*)&words[within / per_word * PANEL_ROWS], within % per_word, band.float_type);
        }
        const int code = code_at(within);
        const float level = band.levels ? __uint_as_float(table[band.levels + code]) : code - band.zero_code;
        return (within < BLOCK_COLUMNS / 2 ? left_scale : right_scale) * level - offset;
    }

    DEVICE_METHOD int code_at(int within) const {
        const int quad = within / 4, byte_shift = within % 4 * 8;
        if (band.bits == 8) return words[quad * PANEL_ROWS] >> byte_shift & 0xff;
        const int low = words[quad % NIBBLE_PLANES * PANEL_ROWS] >> (byte_shift + quad / NIBBLE_PLANES * 4) & 0xf;
        const int top_bits = band.bits - 4, first = quad * top_bits;
        if (top_bits == 0) return low;
        const u32 top = words[(NIBBLE_PLANES + first / 8) * PANEL_ROWS] >> (byte_shift + first % 8);
        return low | (top & ((1 << top_bits) - 1)) << 4;
    }

    DEVICE_METHOD void enter(int index) {
        block = index;
        const u8* header = panel + index / band.span * (band.header_bytes + band.span * band.block_bytes);
        const u8* start = header + band.header_bytes + index % band.span * band.block_bytes;
        words = (const u32*)(start + band.block_bytes) - band.bits * PANEL_ROWS + lane;
        if (band.scaling == UNSCALED) return;

        const float d = float_at(header, lane, band.float_type);
        const u8* s = start + lane;
        const u8* t = s + PANEL_ROWS;
        left_scale = band.scaling < BLOCK ? d : d * small_scale(s);
        right_scale = band.scaling < HALF_BLOCK ? left_scale : d * small_scale(t);
        offset = 0;
        if (band.scaling == SPAN_WITH_MINIMUM || band.scaling == SPAN_WITH_ZERO_POINT ||
            band.scaling == BLOCK_WITH_MINIMUM) {
            offset = float_at(header, PANEL_ROWS + lane, band.float_type);
            if (band.scaling == SPAN_WITH_ZERO_POINT) offset *= d;
            if (band.scaling == BLOCK_WITH_MINIMUM) offset *= small_scale(t);
        }
    }

    DEVICE_METHOD float small_scale(const u8* at) const {
        return band.scaling == HALF_BLOCK_E4M3 ? read<E4M3>(at) : (float)(signed char)*at;
    }
};

}  // namespace blocks

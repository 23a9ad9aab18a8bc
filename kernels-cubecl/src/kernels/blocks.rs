//! Reading quantised weights. `twinfer_model::quantized::layout` has their bytes, and `QuantizedMatrix::band_table` what
//! a kernel is told of them. Their formats are chosen at run time, since one matrix may have several.

use cubecl::prelude::*;
use twinfer_model::quantized::band_word::{
    BITS, BLOCK_BYTES, COUNT, END_ROW, FIRST_ROW, FLOAT_TYPE, HEADER_BYTES, LEVELS, OFFSET,
    OFFSET_UNIT, PANEL_BYTES, PLACES, SCALING, SPAN, ZERO_CODE,
};
use twinfer_model::quantized::layout::{
    BLOCK_COLUMNS, FloatType, NIBBLE_PLANES, PANEL_ROWS, QUAD_COLUMNS, Scaling,
};

use super::packing::{Packing, WORD_BYTES, unpack};
use super::rows::Rows;

// The numbers by which the band table names variants.
const UNSCALED: usize = Scaling::None as usize;
const SPAN_WITH_MINIMUM: usize = Scaling::SpanWithMinimum as usize;
const SPAN_WITH_ZERO_POINT: usize = Scaling::SpanWithZeroPoint as usize;
const BLOCK: usize = Scaling::Block as usize;
const BLOCK_WITH_MINIMUM: usize = Scaling::BlockWithMinimum as usize;
const HALF_BLOCK: usize = Scaling::HalfBlock as usize;
const HALF_BLOCK_E4M3: usize = Scaling::HalfBlockE4m3 as usize;
const F16: usize = FloatType::F16 as usize;
const F32: usize = FloatType::F32 as usize;

/// Words in a field that has a byte for each row of a panel.
const BYTE_FIELD_WORDS: usize = PANEL_ROWS / WORD_BYTES;
const OFFSET_UNIT_WORDS: usize = OFFSET_UNIT / WORD_BYTES;

const F16_SIGN: u32 = 0x8000;
const F16_MIN_NORMAL: u32 = 0x400;
const F16_MIN_SUBNORMAL: f32 = 1.0 / (1 << 24) as f32;
/// Shifted by the bits of mantissa that it lacks, and with this added, a normal float16 is its float32.
const F16_DROPPED_BITS: u32 = 13;
const F16_REBIAS: u32 = (127 - 15) << 23;

/// A word of the band table, which is passed in the place of a stack's scales.
#[cube]
fn entry(table: &Array<f32>, index: usize) -> usize {
    u32::reinterpret(table[index]) as usize
}

/// NaN and the infinities become large numbers.
#[cube]
fn widen_f16(bits: u32) -> f32 {
    let magnitude = bits & (F16_SIGN - 1);
    let normal = f32::reinterpret((magnitude << F16_DROPPED_BITS) + F16_REBIAS);
    let size = select(
        magnitude < F16_MIN_NORMAL,
        magnitude as f32 * F16_MIN_SUBNORMAL,
        normal,
    );
    select((bits & F16_SIGN) != 0, -size, size)
}

/// Number `index` from word `first` on.
#[cube]
fn float_at(words: &Array<u32>, first: usize, index: usize, float_type: usize) -> f32 {
    if float_type == F32 {
        f32::reinterpret(words[first + index])
    } else {
        let bits = words[first + index / 2] >> (index % 2 * 16) as u32;
        select(
            float_type == F16,
            widen_f16(bits),
            f32::reinterpret(bits << 16),
        )
    }
}

/// A row's byte in the field of a block's scales that begins at word `first`.
#[cube]
fn small_scale(words: &Array<u32>, first: usize, lane: usize, scaling: usize) -> f32 {
    let word = words[first + lane / WORD_BYTES];
    let byte = (word >> (lane % WORD_BYTES * 8) as u32) & 0xff;
    let signed = (byte ^ 0x80) as f32 - 128.0;
    let e4m3 = unpack(byte, 0usize, Packing::E4M3);
    select(scaling == HALF_BLOCK_E4M3, e4m3, signed)
}

/// The code in column `within` of a row whose first plane has its word at `first`.
#[cube]
fn code_at(words: &Array<u32>, first: usize, within: usize, bits: usize) -> usize {
    let quad = within / QUAD_COLUMNS;
    let byte_shift = within % QUAD_COLUMNS * 8;
    let nibble_shift = byte_shift + quad / NIBBLE_PLANES * 4;
    let mut code = (words[first + quad % NIBBLE_PLANES * PANEL_ROWS] >> nibble_shift as u32) & 0xf;
    if bits == 8 {
        code = (words[first + quad * PANEL_ROWS] >> byte_shift as u32) & 0xff;
    } else if bits > 4 {
        let first_bit = quad * (bits - 4);
        let top = words[first + (NIBBLE_PLANES + first_bit / 8) * PANEL_ROWS];
        let mask = (1u32 << (bits - 4) as u32) - 1;
        code |= ((top >> (byte_shift + first_bit % 8) as u32) & mask) << 4;
    }
    code as usize
}

/// Where the table has the record of the band with this row.
#[cube]
pub fn band_of(table: &Array<f32>, matrix: usize, row: usize) -> usize {
    let bands = entry(table, 0usize);
    let first = 1 + matrix * bands * COUNT;
    let mut record = first;
    for earlier in 0..bands {
        if row >= entry(table, first + earlier * COUNT + END_ROW) {
            record += COUNT;
        }
    }
    record
}

/// One weight of the matrix that has this `band`.
#[cube]
pub fn weight_at(
    words: &Array<u32>,
    table: &Array<f32>,
    band: usize,
    row: usize,
    column: usize,
) -> f32 {
    let mut place = column;
    if entry(table, band + PLACES) != 0 {
        place = entry(table, entry(table, band + PLACES) + column);
    }
    let index = place / BLOCK_COLUMNS;
    let within = place % BLOCK_COLUMNS;
    let band_row = row - entry(table, band + FIRST_ROW);
    let lane = band_row % PANEL_ROWS;
    let span = entry(table, band + SPAN);
    let bits = entry(table, band + BITS);
    let header_words = entry(table, band + HEADER_BYTES) / WORD_BYTES;
    let block_words = entry(table, band + BLOCK_BYTES) / WORD_BYTES;
    let panel_words = entry(table, band + PANEL_BYTES) / WORD_BYTES;
    let panel =
        entry(table, band + OFFSET) * OFFSET_UNIT_WORDS + band_row / PANEL_ROWS * panel_words;
    let header = panel + index / span * (header_words + span * block_words);
    let block = header + header_words + index % span * block_words;
    let planes = block + block_words - bits * PANEL_ROWS + lane;

    if entry(table, band + SCALING) == UNSCALED {
        let per_word = 32 / bits;
        let word = planes + within / per_word * PANEL_ROWS;
        float_at(
            words,
            word,
            within % per_word,
            entry(table, band + FLOAT_TYPE),
        )
    } else {
        let code = code_at(words, planes, within, bits);
        let mut level = code as f32 - entry(table, band + ZERO_CODE) as f32;
        if entry(table, band + LEVELS) != 0 {
            level = table[entry(table, band + LEVELS) + code];
        }
        scaled(words, table, band, header, block, lane, within, level)
    }
}

/// The weight that has `level`, in a `block` whose span has this `header`.
#[cube]
fn scaled(
    words: &Array<u32>,
    table: &Array<f32>,
    band: usize,
    header: usize,
    block: usize,
    lane: usize,
    within: usize,
    level: f32,
) -> f32 {
    let scaling = entry(table, band + SCALING);
    let float_type = entry(table, band + FLOAT_TYPE);
    let d = float_at(words, header, lane, float_type);
    let mut scale = d;
    if scaling >= BLOCK {
        let is_right = scaling >= HALF_BLOCK && within >= BLOCK_COLUMNS / 2;
        let field = select(is_right, block + BYTE_FIELD_WORDS, block);
        scale *= small_scale(words, field, lane, scaling);
    }
    let mut offset = 0.0f32;
    if scaling == SPAN_WITH_MINIMUM
        || scaling == SPAN_WITH_ZERO_POINT
        || scaling == BLOCK_WITH_MINIMUM
    {
        offset = float_at(words, header, PANEL_ROWS + lane, float_type);
        if scaling == SPAN_WITH_ZERO_POINT {
            offset *= d;
        }
        if scaling == BLOCK_WITH_MINIMUM {
            offset *= small_scale(words, block + BYTE_FIELD_WORDS, lane, scaling);
        }
    }
    scale * level - offset
}

/// Looks every `stride`-th token up in an embedding of `count` rows. `CUBE_POS_X` is the row, and a unit has one column.
#[cube(launch)]
pub fn embed_blocks(
    words: &Array<u32>,
    table: &Array<f32>,
    count: usize,
    tokens: &Array<u32>,
    offset: usize,
    stride: usize,
    out: &mut Rows,
    width: usize,
) {
    let row = CUBE_POS_X as usize;
    let column = (CUBE_POS_Y * CUBE_DIM + UNIT_POS) as usize;
    if column < width {
        let token = tokens[offset + row * stride] as usize;
        let mut value = 0.0f32;
        if token < count {
            value = weight_at(words, table, band_of(table, 0usize, token), token, column);
        }
        out.set(row, column, value);
    }
}

//! The bytes of a panel. Every format comes down to `weight = scale * level - offset`, where the level is a small
//! integer that the weight's code stands for.
//!
//! A panel is a run of *spans*. Each field below has one entry for each of the panel's 32 rows, side by side, so that a
//! vector or a warp reads it in one piece.
//!
//! | Part of a span | Fields |
//! |---|---|
//! | Header | The span's scale, and its minimum or zero point if it has one, in [`BlockLayout::scale_type`] |
//! | Each of its blocks | No, one or two bytes of scales; then the *planes*, which have a 32-bit word for each row |
//!
//! A *quad* is four neighbouring columns, which an integer dot product takes at once. Its codes lie in the four bytes of
//! a word:
//!
//! | Codes | Planes |
//! |---|---|
//! | 4 bits | Plane `p` has quad `p` in its low nibbles, and quad `p + 4` in its high ones |
//! | 5 bits | The same, and a plane in which bit `q` of each byte is the fifth bit of quad `q` |
//! | 6 bits | The same, and for each half of the block a plane with the top two bits of its four quads |
//! | 8 bits | Plane `p` has quad `p` |
//! | Floats | The row's numbers in order, one or two to a plane |

use std::array;

use half::f16;

use crate::numbers::{from_bf16, from_e4m3, to_bf16};

/// Rows in a panel.
pub const PANEL_ROWS: usize = 32;
/// Columns in a block.
pub const BLOCK_COLUMNS: usize = 32;
/// Columns in a quad.
pub const QUAD_COLUMNS: usize = 4;
/// Quads in a block.
pub const BLOCK_QUADS: usize = BLOCK_COLUMNS / QUAD_COLUMNS;
/// The planes that hold the low four bits of every code. It is also the number of quads in half a block.
pub const NIBBLE_PLANES: usize = BLOCK_QUADS / 2;
/// Bytes in a plane.
pub const PLANE_BYTES: usize = PANEL_ROWS * size_of::<u32>();
/// Times a byte, this gives a word with that byte four times.
pub const EACH_BYTE: u32 = 0x0101_0101;

/// The levels of GGUF's IQ4_NL and IQ4_XS.
const NONLINEAR_LEVELS: [i8; 16] = [
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
];
/// Twice the values of E2M1, which makes them whole.
const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// A format of plain numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "each is named after its format")]
pub enum FloatType {
    F16,
    Bf16,
    F32,
}

impl FloatType {
    /// Bytes in one number.
    #[inline(always)]
    pub fn width(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
        }
    }

    /// The bits of number `index` of `bytes`.
    #[inline(always)]
    pub(crate) fn bits_at(self, bytes: &[u8], index: usize) -> u32 {
        match self {
            Self::F16 | Self::Bf16 => u16::from_le_bytes(bytes.as_chunks().0[index]).into(),
            Self::F32 => u32::from_le_bytes(bytes.as_chunks().0[index]),
        }
    }

    /// The bits of the number nearest to `value`.
    pub(crate) fn bits_of(self, value: f32) -> u32 {
        match self {
            Self::F16 => f16::from_f32(value).to_bits().into(),
            Self::Bf16 => to_bf16(value).into(),
            Self::F32 => value.to_bits(),
        }
    }

    /// The number that has these bits.
    #[inline(always)]
    pub fn value(self, bits: u32) -> f32 {
        match self {
            Self::F16 => f16::from_bits(bits as u16).to_f32(),
            Self::Bf16 => from_bf16(bits as u16),
            Self::F32 => f32::from_bits(bits),
        }
    }

    /// Number `index` of `bytes`.
    #[inline(always)]
    pub fn value_at(self, bytes: &[u8], index: usize) -> f32 {
        self.value(self.bits_at(bytes, index))
    }
}

/// What is stored for each weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codes {
    /// An unsigned integer of 4, 5, 6 or 8 bits. Without an offset, the middle of its range is level 0.
    Integer(usize),
    /// Four bits that pick one of IQ4's levels.
    Nonlinear,
    /// An E2M1 number.
    Fp4,
    /// The weight itself.
    Float(FloatType),
}

impl Codes {
    /// Bits in a code, which is also the number of planes in a block.
    #[inline(always)]
    pub fn bits(self) -> usize {
        match self {
            Self::Integer(bits) => bits,
            Self::Nonlinear | Self::Fp4 => 4,
            Self::Float(float) => 8 * float.width(),
        }
    }

    /// The level of each code, if a table gives them.
    #[inline(always)]
    pub fn levels(self) -> Option<&'static [i8; 16]> {
        match self {
            Self::Nonlinear => Some(&NONLINEAR_LEVELS),
            Self::Fp4 => Some(&FP4_LEVELS),
            Self::Integer(_) | Self::Float(_) => None,
        }
    }
}

/// How levels become weights. `d` and `m` are in the span's header, and `s` and `t` are the block's bytes. The GPU
/// kernels know the variants by their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scaling {
    /// The codes are the weights.
    None,
    /// `d level`.
    Span,
    /// `d level - m`.
    SpanWithMinimum,
    /// `d level - d m`.
    SpanWithZeroPoint,
    /// `d s level`, with a signed `s`.
    Block,
    /// `d s level - m t`.
    BlockWithMinimum,
    /// `d s level` in the first half of the block and `d t level` in the second, with signed `s` and `t`.
    HalfBlock,
    /// The same with `s` and `t` in e4m3.
    HalfBlockE4m3,
}

impl Scaling {
    /// Whether something is subtracted from the scaled level.
    #[inline(always)]
    pub fn has_offset(self) -> bool {
        matches!(
            self,
            Self::SpanWithMinimum | Self::SpanWithZeroPoint | Self::BlockWithMinimum
        )
    }

    /// Whether each half of a block has a scale of its own.
    #[inline(always)]
    pub fn has_halves(self) -> bool {
        matches!(self, Self::HalfBlock | Self::HalfBlockE4m3)
    }

    /// The numbers that a row has in a span's header.
    #[inline(always)]
    pub fn span_fields(self) -> usize {
        match self {
            Self::None => 0,
            _ if self.has_offset() => 2,
            _ => 1,
        }
    }

    /// The bytes of scales that a row has in a block.
    #[inline(always)]
    pub fn block_fields(self) -> usize {
        match self {
            Self::None | Self::Span | Self::SpanWithMinimum | Self::SpanWithZeroPoint => 0,
            Self::Block => 1,
            Self::BlockWithMinimum | Self::HalfBlock | Self::HalfBlockE4m3 => 2,
        }
    }
}

/// How a band's panels are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockLayout {
    /// What is stored for each weight.
    pub codes: Codes,
    /// How that becomes the weight.
    pub scaling: Scaling,
    /// The format of a span's header.
    pub scale_type: FloatType,
    /// Blocks in a span.
    pub span: usize,
}

impl BlockLayout {
    /// The header has the tensor's own scale, so a span may be a whole row.
    pub(crate) const NVFP4: Self = Self {
        codes: Codes::Fp4,
        scaling: Scaling::HalfBlockE4m3,
        scale_type: FloatType::F32,
        span: usize::MAX,
    };

    /// Plain numbers.
    pub(crate) fn of_floats(float: FloatType) -> Self {
        Self {
            codes: Codes::Float(float),
            scaling: Scaling::None,
            scale_type: float,
            span: 1,
        }
    }

    /// Bytes in a span's header.
    #[inline(always)]
    pub fn header_bytes(&self) -> usize {
        self.scaling.span_fields() * PANEL_ROWS * self.scale_type.width()
    }

    /// Bytes of a block before its planes.
    #[inline(always)]
    pub fn block_scale_bytes(&self) -> usize {
        self.scaling.block_fields() * PANEL_ROWS
    }

    /// Bytes in a block.
    #[inline(always)]
    pub fn block_bytes(&self) -> usize {
        self.block_scale_bytes() + self.codes.bits() * PLANE_BYTES
    }

    /// Bytes in a span.
    #[inline(always)]
    pub fn span_bytes(&self) -> usize {
        self.header_bytes() + self.span * self.block_bytes()
    }

    /// The integer code of level 0.
    #[inline(always)]
    pub fn zero_code(&self) -> i32 {
        match self.codes {
            Codes::Integer(bits) if !self.scaling.has_offset() => 1 << (bits - 1),
            _ => 0,
        }
    }

    /// One row's part of block `index` of a panel.
    #[inline]
    pub(super) fn read(&self, panel: &[u8], index: usize, lane: usize) -> RowBlock {
        let span = &panel[index / self.span * self.span_bytes()..];
        let block = &span[self.header_bytes() + index % self.span * self.block_bytes()..];
        let mut row = RowBlock::default();
        for field in 0..self.scaling.span_fields() {
            row.span_scales[field] = self.scale_type.bits_at(span, field * PANEL_ROWS + lane);
        }
        for field in 0..self.scaling.block_fields() {
            row.block_scales[field] = block[field * PANEL_ROWS + lane];
        }
        let (words, _) = block[self.block_scale_bytes()..].as_chunks();
        for plane in 0..self.codes.bits() {
            row.planes[plane] = u32::from_le_bytes(words[plane * PANEL_ROWS + lane]);
        }
        row
    }

    /// The reverse of [`BlockLayout::read`]. All blocks of a span must bring the same header.
    #[inline]
    pub(super) fn write(&self, panel: &mut [u8], index: usize, lane: usize, row: &RowBlock) {
        let span = &mut panel[index / self.span * self.span_bytes()..];
        for field in 0..self.scaling.span_fields() {
            let bits = row.span_scales[field];
            let place = field * PANEL_ROWS + lane;
            match self.scale_type {
                FloatType::F32 => span.as_chunks_mut().0[place] = bits.to_le_bytes(),
                _ => span.as_chunks_mut().0[place] = (bits as u16).to_le_bytes(),
            }
        }
        let block = &mut span[self.header_bytes() + index % self.span * self.block_bytes()..];
        for field in 0..self.scaling.block_fields() {
            block[field * PANEL_ROWS + lane] = row.block_scales[field];
        }
        let (words, _) = block[self.block_scale_bytes()..].as_chunks_mut();
        for plane in 0..self.codes.bits() {
            words[plane * PANEL_ROWS + lane] = row.planes[plane].to_le_bytes();
        }
    }

    /// The weights of a row's block.
    #[inline]
    pub(crate) fn weights(&self, row: &RowBlock) -> [f32; BLOCK_COLUMNS] {
        if let Codes::Float(float) = self.codes {
            let bytes = bytemuck::cast_slice(&row.planes);
            return array::from_fn(|column| float.value_at(bytes, column));
        }
        let (scales, offset) = self.scales_and_offset(row);
        let quads = row.quads(self.codes.bits());
        let codes: [u8; BLOCK_COLUMNS] = bytemuck::cast(quads);
        array::from_fn(|column| {
            let level = match self.codes.levels() {
                Some(levels) => levels[usize::from(codes[column])].into(),
                None => i32::from(codes[column]) - self.zero_code(),
            };
            scales[2 * column / BLOCK_COLUMNS] * level as f32 - offset
        })
    }

    /// The scale of each half of the block, and what is subtracted.
    #[inline]
    fn scales_and_offset(&self, row: &RowBlock) -> ([f32; 2], f32) {
        let [d, m] = row.span_scales.map(|bits| self.scale_type.value(bits));
        let [s, t] = row.block_scales.map(|byte| f32::from(byte.cast_signed()));
        match self.scaling {
            Scaling::None => ([1.0; 2], 0.0),
            Scaling::Span => ([d; 2], 0.0),
            Scaling::SpanWithMinimum => ([d; 2], m),
            Scaling::SpanWithZeroPoint => ([d; 2], d * m),
            Scaling::Block => ([d * s; 2], 0.0),
            Scaling::BlockWithMinimum => ([d * s; 2], m * t),
            Scaling::HalfBlock => ([d * s, d * t], 0.0),
            Scaling::HalfBlockE4m3 => (row.block_scales.map(|byte| d * from_e4m3(byte)), 0.0),
        }
    }

    /// Whether a row's block has no NaN and no infinity.
    #[inline]
    pub(super) fn is_finite(&self, row: &RowBlock) -> bool {
        if self.scaling == Scaling::None {
            return self.weights(row).iter().all(|weight| weight.is_finite());
        }
        let ([first, second], offset) = self.scales_and_offset(row);
        first.is_finite() && second.is_finite() && offset.is_finite()
    }
}

/// One row's part of a block, with the header of its span. A layout uses the first entries of each field.
#[derive(Clone, Copy, Default)]
pub(crate) struct RowBlock {
    /// The bits of `d` and `m`.
    pub(crate) span_scales: [u32; 2],
    /// `s` and `t`.
    pub(crate) block_scales: [u8; 2],
    pub(crate) planes: [u32; BLOCK_COLUMNS],
}

/// The codes of a row's block, a byte each.
pub(crate) type Quads = [u32; BLOCK_QUADS];

const LOW_NIBBLES: u32 = 0x0f * EACH_BYTE;

/// Where the bits above the fourth lie for a quad of 5- or 6-bit codes: their plane, their shift and their mask.
#[inline(always)]
pub fn top_bits_of(quad: usize, bits: usize) -> (usize, u32, u32) {
    let count = bits - 4;
    let first = quad * count;
    let mask = ((1 << count) - 1) * EACH_BYTE;
    (NIBBLE_PLANES + first / 8, first as u32 % 8, mask)
}

impl RowBlock {
    /// Codes of so many `bits`, with no scales yet.
    #[inline(always)]
    pub(crate) fn of_quads(quads: Quads, bits: usize) -> Self {
        let mut row = Self::default();
        if bits == 8 {
            row.planes[..BLOCK_QUADS].copy_from_slice(&quads);
            return row;
        }
        for (quad, codes) in quads.into_iter().enumerate() {
            let nibble_shift = 4 * (quad / NIBBLE_PLANES);
            row.planes[quad % NIBBLE_PLANES] |= (codes & LOW_NIBBLES) << nibble_shift;
            let (plane, shift, mask) = top_bits_of(quad, bits);
            row.planes[plane] |= (codes >> 4 & mask) << shift;
        }
        row
    }

    /// Puts a number's `bits` into a column that has none yet.
    #[inline(always)]
    pub(crate) fn set_float(&mut self, float: FloatType, column: usize, bits: u32) {
        let byte = column * float.width();
        self.planes[byte / size_of::<u32>()] |= bits << (8 * (byte % size_of::<u32>()));
    }

    #[inline(always)]
    fn quads(&self, bits: usize) -> Quads {
        array::from_fn(|quad| {
            if bits == 8 {
                return self.planes[quad];
            }
            let nibble_shift = 4 * (quad / NIBBLE_PLANES);
            let low = self.planes[quad % NIBBLE_PLANES] >> nibble_shift & LOW_NIBBLES;
            let (plane, shift, mask) = top_bits_of(quad, bits);
            low | (self.planes[plane] >> shift & mask) << 4
        })
    }
}

//! GGUF's quantised blocks, as `quants.py` of the `gguf` package defines them, and the layouts that they become.

use std::array;

use gguf_rs_lib::format::types::GGUFTensorType;

use crate::WeightFormat;
use crate::quantized::layout::{
    BLOCK_COLUMNS, BLOCK_QUADS, BlockLayout, Codes, EACH_BYTE, FloatType, NIBBLE_PLANES, Quads,
    RowBlock, Scaling,
};

/// Blocks of 32 in a super-block of the K types and of IQ4_XS.
const SUPER_BLOCK: usize = 8;
const F16_SIGN: u32 = 0x8000;
/// IQ4_XS stores its 6-bit scales with this added.
const IQ4_XS_SCALE_BIAS: u8 = 32;
const BF16_MANTISSA_BITS: u32 = 7;

/// A quantised type of GGUF.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BlockType {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
    Mxfp4,
}

/// Each type that is read, with its id and the format that plans and profiles know it by.
pub(super) const BLOCK_TYPES: [(BlockType, GGUFTensorType, WeightFormat); 11] = [
    (BlockType::Q8_0, GGUFTensorType::Q8_0, WeightFormat::Q8_0),
    (BlockType::Q4_0, GGUFTensorType::Q4_0, WeightFormat::Q4_0),
    (BlockType::Q4_1, GGUFTensorType::Q4_1, WeightFormat::Q4_1),
    (BlockType::Q5_0, GGUFTensorType::Q5_0, WeightFormat::Q5_0),
    (BlockType::Q5_1, GGUFTensorType::Q5_1, WeightFormat::Q5_1),
    (BlockType::Q4K, GGUFTensorType::Q4_K, WeightFormat::Q4K),
    (BlockType::Q5K, GGUFTensorType::Q5_K, WeightFormat::Q5K),
    (BlockType::Q6K, GGUFTensorType::Q6_K, WeightFormat::Q6K),
    (
        BlockType::Iq4Nl,
        GGUFTensorType::IQ4_NL,
        WeightFormat::Iq4Nl,
    ),
    (
        BlockType::Iq4Xs,
        GGUFTensorType::IQ4_XS,
        WeightFormat::Iq4Xs,
    ),
    (BlockType::Mxfp4, GGUFTensorType::MXFP4, WeightFormat::Mxfp4),
];

impl BlockType {
    pub(crate) fn of_format(format: WeightFormat) -> Option<Self> {
        let row = BLOCK_TYPES.iter().find(|row| row.2 == format)?;
        Some(row.0)
    }

    pub(crate) fn format(self) -> WeightFormat {
        let row = BLOCK_TYPES.iter().find(|row| row.0 == self);
        row.expect("every type has a row").2
    }

    /// Its span is that of GGUF's own block.
    pub(crate) fn layout(self) -> BlockLayout {
        use Codes::{Fp4, Integer, Nonlinear};
        let (codes, scaling, span) = match self {
            Self::Q4_0 => (Integer(4), Scaling::Span, 1),
            Self::Q4_1 => (Integer(4), Scaling::SpanWithMinimum, 1),
            Self::Q5_0 => (Integer(5), Scaling::Span, 1),
            Self::Q5_1 => (Integer(5), Scaling::SpanWithMinimum, 1),
            Self::Q8_0 => (Integer(8), Scaling::Span, 1),
            Self::Q4K => (Integer(4), Scaling::BlockWithMinimum, SUPER_BLOCK),
            Self::Q5K => (Integer(5), Scaling::BlockWithMinimum, SUPER_BLOCK),
            Self::Q6K => (Integer(6), Scaling::HalfBlock, SUPER_BLOCK),
            Self::Iq4Nl => (Nonlinear, Scaling::Span, 1),
            Self::Iq4Xs => (Nonlinear, Scaling::Block, SUPER_BLOCK),
            Self::Mxfp4 => (Fp4, Scaling::Span, 1),
        };
        let scale_type = match self {
            Self::Mxfp4 => FloatType::Bf16,
            _ => FloatType::F16,
        };
        BlockLayout {
            codes,
            scaling,
            scale_type,
            span,
        }
    }

    /// The weights in one of GGUF's blocks.
    pub(crate) fn weights(self) -> usize {
        self.layout().span * BLOCK_COLUMNS
    }

    /// The bytes in one of GGUF's blocks.
    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::Mxfp4 => 17,
            Self::Q4_0 | Self::Iq4Nl => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q8_0 => 34,
            Self::Iq4Xs => 136,
            Self::Q4K => 144,
            Self::Q5K => 176,
            Self::Q6K => 210,
        }
    }

    /// The `part`-th 32 weights of one of GGUF's blocks.
    #[inline]
    pub(crate) fn read(self, block: &[u8], part: usize) -> RowBlock {
        match self {
            Self::Q4_0 | Self::Iq4Nl => {
                let (d, codes) = block.split_at(2);
                with_header(RowBlock::of_quads(nibbles(codes), 4), half(d), 0)
            }
            Self::Q4_1 => {
                let (header, codes) = block.split_at(4);
                with_added_minimum(RowBlock::of_quads(nibbles(codes), 4), header)
            }
            Self::Q5_0 => {
                let (d, codes) = block.split_at(2);
                with_header(five_bit_codes(codes), half(d), 0)
            }
            Self::Q5_1 => {
                let (header, codes) = block.split_at(4);
                with_added_minimum(five_bit_codes(codes), header)
            }
            Self::Q8_0 => {
                let (d, signed) = block.split_at(2);
                let unsigned = quads(signed).map(|quad| quad ^ (0x80 * EACH_BYTE));
                with_header(RowBlock::of_quads(unsigned, 8), half(d), 0)
            }
            Self::Mxfp4 => {
                let (exponent, codes) = block.split_at(1);
                let scale = half_of_e8m0(exponent[0]);
                with_header(RowBlock::of_quads(nibbles(codes), 4), scale, 0)
            }
            Self::Q4K | Self::Q5K => q4_k_or_q5_k(block, part, self.layout().codes.bits()),
            Self::Q6K => q6_k(block, part),
            Self::Iq4Xs => iq4_xs(block, part),
        }
    }
}

/// The bits of the 16-bit number that `bytes` begin with.
#[inline]
fn half(bytes: &[u8]) -> u32 {
    FloatType::F16.bits_at(bytes, 0)
}

#[inline]
fn word(bytes: &[u8], index: usize) -> u32 {
    FloatType::F32.bits_at(bytes, index)
}

/// The first 32 bytes.
#[inline]
fn quads(bytes: &[u8]) -> Quads {
    array::from_fn(|quad| word(bytes, quad))
}

/// `count` bits of each of the first 32 bytes, from bit `first` on.
#[inline]
fn bit_field(bytes: &[u8], first: usize, count: usize) -> Quads {
    quads(bytes).map(|quad| (quad >> first) & (((1 << count) - 1) * EACH_BYTE))
}

/// 16 bytes with the first 16 codes in their low nibbles, and the others in their high ones.
#[inline]
fn nibbles(bytes: &[u8]) -> Quads {
    array::from_fn(|quad| {
        let shift = 4 * (quad / NIBBLE_PLANES);
        (word(bytes, quad % NIBBLE_PLANES) >> shift) & (0x0f * EACH_BYTE)
    })
}

#[inline]
fn joined(low_nibbles: Quads, top_bits: Quads) -> Quads {
    array::from_fn(|quad| low_nibbles[quad] | top_bits[quad] << 4)
}

#[inline]
fn with_header(mut row: RowBlock, d: u32, m: u32) -> RowBlock {
    row.span_scales = [d, m];
    row
}

/// Q4_1 and Q5_1 add their minimum, where the layout subtracts it.
#[inline]
fn with_added_minimum(row: RowBlock, header: &[u8]) -> RowBlock {
    with_header(row, half(header), half(&header[2..]) ^ F16_SIGN)
}

/// A word with each code's fifth bit, and then the nibbles.
#[inline]
fn five_bit_codes(bytes: &[u8]) -> RowBlock {
    let fifth_bits = word(bytes, 0);
    let top: [u8; BLOCK_COLUMNS] = array::from_fn(|column| (fifth_bits >> column & 1) as u8);
    RowBlock::of_quads(joined(nibbles(&bytes[4..]), quads(&top)), 5)
}

/// The bfloat16 bits of `2^(exponent - 128)`: half of an E8M0 scale, to go with levels that are doubled.
#[inline]
fn half_of_e8m0(exponent: u8) -> u32 {
    const SUBNORMAL_2_TO_MINUS_128: u32 = 1 << (BF16_MANTISSA_BITS - 2);
    match u32::from(exponent) {
        small @ 0..2 => SUBNORMAL_2_TO_MINUS_128 << small,
        exponent => (exponent - 1) << BF16_MANTISSA_BITS,
    }
}

/// `d`, `dmin`, 12 bytes of scales and minima, for Q5_K 32 bytes of fifth bits, and 128 bytes of nibbles.
#[inline]
fn q4_k_or_q5_k(block: &[u8], part: usize, bits: usize) -> RowBlock {
    let (header, rest) = block.split_at(4);
    let (scales, rest) = rest.split_at(12);
    let (fifth_bits, low) = rest.split_at((bits - 4) * BLOCK_COLUMNS);
    let mut codes = bit_field(&low[part / 2 * BLOCK_COLUMNS..], 4 * (part % 2), 4);
    if bits == 5 {
        codes = joined(codes, bit_field(fifth_bits, part, 1));
    }
    let mut row = RowBlock::of_quads(codes, bits);
    // The first four parts have their six bits together. The others have a nibble in the last four bytes, and the two
    // bits that the first parts leave over.
    row.block_scales = match part.checked_sub(4) {
        None => [scales[part] & 0x3f, scales[4 + part] & 0x3f],
        Some(index) => [
            (scales[8 + index] & 0x0f) | (scales[index] >> 6 << 4),
            (scales[8 + index] >> 4) | (scales[4 + index] >> 6 << 4),
        ],
    };
    with_header(row, half(header), half(&header[2..]))
}

/// 128 bytes of nibbles, 64 of top bits, 16 scales, and `d`. Each half of the first two holds four parts.
#[inline]
fn q6_k(block: &[u8], part: usize) -> RowBlock {
    let (low, rest) = block.split_at(128);
    let (top, rest) = rest.split_at(64);
    let (scales, d) = rest.split_at(16);
    let half_index = part / 4;
    let within = part % 4;
    let low = &low[(2 * half_index + within % 2) * BLOCK_COLUMNS..];
    let top = &top[half_index * BLOCK_COLUMNS..];
    let codes = joined(
        bit_field(low, 4 * (within / 2), 4),
        bit_field(top, 2 * within, 2),
    );
    let mut row = RowBlock::of_quads(codes, 6);
    row.block_scales = [scales[2 * part], scales[2 * part + 1]];
    with_header(row, half(d), 0)
}

/// `d`, the scales' top two bits, their nibbles, and 16 bytes of codes for each part.
#[inline]
fn iq4_xs(block: &[u8], part: usize) -> RowBlock {
    let top = half(&block[2..]) >> (2 * part) & 0x03;
    let low = word(block, 1) >> (4 * part) & 0x0f;
    let codes = &block[8 + part * 2 * BLOCK_QUADS..];
    let mut row = RowBlock::of_quads(nibbles(codes), 4);
    row.block_scales[0] = ((low | top << 4) as u8).wrapping_sub(IQ4_XS_SCALE_BIAS);
    with_header(row, half(block), 0)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::{Dtype, Gguf, Reading};

    /// `scripts/make_quantized.py` has written random blocks, and what the `gguf` package decodes them to.
    #[test]
    fn every_type_decodes_bit_for_bit_as_the_gguf_package_does() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/blocks.gguf");
        let tensors = Gguf::open(&path).unwrap().tensors;
        let bytes_of = |name: &str| {
            let tensor = &tensors[name];
            tensor.read(Reading::Mmap, 0, tensor.numbers()).unwrap()
        };
        for (block_type, id, _) in BLOCK_TYPES {
            let layout = block_type.layout();
            let mut decoded = Vec::new();
            for block in bytes_of(id.name()).chunks(block_type.bytes()) {
                for part in 0..layout.span {
                    decoded.extend(layout.weights(&block_type.read(block, part)));
                }
            }
            let expected = bytes_of(&format!("{}.decoded", id.name()));
            assert!(Dtype::F32.encode(&decoded) == **expected, "{block_type:?}");
        }
    }
}

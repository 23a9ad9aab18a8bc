//! How numbers are packed into `u32` words, and which formats each kind of tensor may have.
//!
//! A kernel cannot refuse a format, so every [`Dtype`] becomes a [`Packing`] on its way to one.

use cubecl::prelude::*;
use twinfer_model::Dtype;
use twinfer_model::backend::BackendError;

use crate::error::unsupported_dtype;

pub const WORD_BYTES: usize = 4;

const F32_MANTISSA_BITS: u32 = 23;
const F32_BIAS: u32 = 127;
const F32_INFINITY_BITS: u32 = 0x7f80_0000;
const BF16_NAN_BITS: u32 = 0x7fff;
/// Adding 2^23 to a small float leaves the nearest integer, ties to even, in its low bits.
const ROUND_TO_INTEGER: f32 = 8_388_608.0;

/// A format that the kernels can read and write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Packing {
    F32,
    Bf16,
    Fp8(Fp8Layout),
}

/// The bits of an FP8 format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fp8Layout {
    mantissa_bits: u32,
    bias: u32,
    /// The code of the largest finite number.
    max_code: u32,
}

impl Fp8Layout {
    const E4M3: Self = Self {
        mantissa_bits: 3,
        bias: 7,
        max_code: 0x7e,
    };
    const E5M2: Self = Self {
        mantissa_bits: 2,
        bias: 15,
        max_code: 0x7b,
    };

    /// The low bits of a float32 that this format has no room for.
    fn dropped_bits(self) -> u32 {
        F32_MANTISSA_BITS - self.mantissa_bits
    }

    /// What turns a normal number's code into the top bits of its float32.
    fn rebias(self) -> u32 {
        (F32_BIAS - self.bias) << self.mantissa_bits
    }

    /// How far right of the top byte of a bfloat16 this format's exponent and mantissa belong.
    pub fn shift_to_bf16(self) -> u32 {
        self.mantissa_bits + 1
    }

    /// The power of two that makes up for the difference from bfloat16's bias.
    pub fn bf16_bias_factor(self) -> f32 {
        2f32.powi((F32_BIAS - self.bias) as i32)
    }

    /// One over the smallest subnormal.
    fn subnormal_scale(self) -> f32 {
        (1 << (self.bias - 1 + self.mantissa_bits)) as f32
    }
}

impl Packing {
    pub const E4M3: Self = Self::Fp8(Fp8Layout::E4M3);

    pub fn of_kv_cache(dtype: Dtype) -> Result<Self, BackendError> {
        match dtype {
            Dtype::F32 => Ok(Self::F32),
            Dtype::Bf16 => Ok(Self::Bf16),
            Dtype::E4m3 => Ok(Self::E4M3),
            Dtype::E5m2 => Ok(Self::Fp8(Fp8Layout::E5M2)),
            other => Err(unsupported_dtype("a KV cache", other)),
        }
    }

    /// For a GDN state, and for the window of its convolution. Those are stored by [`store_pair`].
    pub fn of_states(dtype: Dtype) -> Result<Self, BackendError> {
        match dtype {
            Dtype::F32 => Ok(Self::F32),
            Dtype::Bf16 => Ok(Self::Bf16),
            other => Err(unsupported_dtype("GDN states", other)),
        }
    }

    pub fn of_weights(dtype: Dtype) -> Result<Self, BackendError> {
        match dtype {
            Dtype::Bf16 => Ok(Self::Bf16),
            Dtype::E4m3 => Ok(Self::E4M3),
            other => Err(unsupported_dtype("weights", other)),
        }
    }

    /// An embedding is read without scales, so it cannot be FP8.
    pub fn of_embedding(dtype: Dtype) -> Result<Self, BackendError> {
        match dtype {
            Dtype::Bf16 => Ok(Self::Bf16),
            other => Err(unsupported_dtype("an embedding", other)),
        }
    }

    /// Numbers in a word.
    pub fn per_word(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Bf16 => 2,
            Self::Fp8(_) => 4,
        }
    }

    pub fn fp8(self) -> Option<Fp8Layout> {
        match self {
            Self::Fp8(layout) => Some(layout),
            Self::F32 | Self::Bf16 => None,
        }
    }

    pub fn is_fp8(self) -> bool {
        self.fp8().is_some()
    }
}

/// Number `place` of a word.
#[cube]
pub fn unpack(word: u32, place: usize, #[comptime] packing: Packing) -> f32 {
    match packing {
        Packing::F32 => f32::reinterpret(word),
        Packing::Bf16 => f32::reinterpret((word >> (16 * place as u32)) << 16),
        Packing::Fp8(fp8) => unpack_fp8(word, place, fp8),
    }
}

#[cube]
fn unpack_fp8(word: u32, place: usize, #[comptime] fp8: Fp8Layout) -> f32 {
    let byte = word >> (8 * place as u32);
    let code = byte & 0x7f;
    let normal =
        f32::reinterpret((code + comptime!(fp8.rebias())) << comptime!(fp8.dropped_bits()));
    let subnormal = code as f32 * comptime!(1.0 / fp8.subnormal_scale());
    let is_subnormal = code < comptime!(1u32 << fp8.mantissa_bits);
    let magnitude = select(is_subnormal, subnormal, normal);
    select(byte & 0x80 != 0, -magnitude, magnitude)
}

/// The bits of number `place` of a word. It rounds to the nearest, ties to even, and FP8 saturates.
#[cube]
pub fn pack(value: f32, place: usize, #[comptime] packing: Packing) -> u32 {
    let bits = u32::reinterpret(value);
    match packing {
        Packing::F32 => bits,
        Packing::Bf16 => bf16_half(bits) << (16 * place as u32),
        Packing::Fp8(fp8) => fp8_byte(value, bits, fp8) << (8 * place as u32),
    }
}

/// Rounding would carry a NaN's full mantissa into its sign, and leave a zero.
#[cube]
fn bf16_half(bits: u32) -> u32 {
    let rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    select(
        bits & 0x7fff_ffff > F32_INFINITY_BITS,
        BF16_NAN_BITS,
        rounded,
    )
}

/// `bits` are those of `value`.
#[cube]
fn fp8_byte(value: f32, bits: u32, #[comptime] fp8: Fp8Layout) -> u32 {
    let shift = comptime!(fp8.dropped_bits());
    let magnitude = bits & 0x7fff_ffff;
    let rounded =
        (magnitude + comptime!((1u32 << (shift - 1)) - 1) + ((magnitude >> shift) & 1)) >> shift;
    let subnormal =
        u32::reinterpret(value.abs() * comptime!(fp8.subnormal_scale()) + ROUND_TO_INTEGER) & 0xff;
    let is_normal = magnitude >> F32_MANTISSA_BITS > comptime!(F32_BIAS - fp8.bias);
    let code = select(is_normal, rounded - comptime!(fp8.rebias()), subnormal);
    code.min(comptime!(fp8.max_code)) | ((bits >> 31) << 7)
}

/// Number `index` of those that begin at word `first`.
#[cube]
pub fn load(words: &Array<u32>, first: usize, index: usize, #[comptime] packing: Packing) -> f32 {
    let per_word = comptime!(packing.per_word());
    unpack(words[first + index / per_word], index % per_word, packing)
}

/// Stores numbers `index` and `index + 1` of those that begin at word `first`. A pair of FP8 numbers is only half a
/// word, so [`Packing::of_states`] refuses those.
#[cube]
pub fn store_pair(
    words: &mut Array<u32>,
    first: usize,
    index: usize,
    low: f32,
    high: f32,
    #[comptime] packing: Packing,
) {
    comptime!(assert!(!packing.is_fp8(), "a pair fills whole words"));
    if comptime!(packing == Packing::F32) {
        words[first + index] = u32::reinterpret(low);
        words[first + index + 1] = u32::reinterpret(high);
    } else {
        words[first + index / 2] = pack(low, 0usize, packing) | pack(high, 1usize, packing);
    }
}

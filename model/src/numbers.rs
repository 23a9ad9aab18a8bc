//! Narrow number formats. The scalar functions have no branches that keep a loop from being vectorised.

use half::bf16;
use rand::{RngExt, SeedableRng};

use crate::Dtype;

/// The value of bfloat16 bits.
#[inline(always)]
pub fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// The nearest bfloat16, ties to even.
#[inline(always)]
pub fn to_bf16(value: f32) -> u16 {
    bf16::from_f32(value).to_bits()
}

const F32_MANTISSA_BITS: u32 = 23;
const F32_EXPONENT_BIAS: u32 = 127;

/// The bits of an 8-bit float that are not its sign.
const FP8_MAGNITUDE_BITS: u32 = 7;

/// After how many numbers [`Dtype::noise`] repeats. As a prime, it lines up with no matrix's rows.
const NOISE_PERIOD: usize = 262_139;

/// An 8-bit float with this many bits of mantissa. A code is such a float's bits without the sign.
struct Fp8<const MANTISSA: u32>;

type E4m3 = Fp8<3>;
type E5m2 = Fp8<2>;

impl<const MANTISSA: u32> Fp8<MANTISSA> {
    const EXPONENT_BITS: u32 = FP8_MAGNITUDE_BITS - MANTISSA;
    const BIAS: u32 = (1 << (Self::EXPONENT_BITS - 1)) - 1;
    /// The bits of a float32's mantissa that this format lacks.
    const DROPPED_BITS: u32 = F32_MANTISSA_BITS - MANTISSA;
    /// Added to a normal code, this gives the leading bits of the same float32.
    const REBIAS: u32 = (F32_EXPONENT_BIAS - Self::BIAS) << MANTISSA;
    const MAX_SUBNORMAL_CODE: u32 = (1 << MANTISSA) - 1;
    const MIN_SUBNORMAL: f32 = 1.0 / (1 << (Self::BIAS - 1 + MANTISSA)) as f32;
    /// e4m3 spends only its last code on NaN, and e5m2 its whole last exponent.
    const MAX_CODE: u32 = if MANTISSA == 3 { 0x7e } else { 0x7b };

    #[inline(always)]
    fn decode(byte: u8) -> f32 {
        let code = u32::from(byte & 0x7f);
        let normal = f32::from_bits((code + Self::REBIAS) << Self::DROPPED_BITS);
        let magnitude = if code <= Self::MAX_SUBNORMAL_CODE {
            code as f32 * Self::MIN_SUBNORMAL
        } else {
            normal
        };
        if code > Self::MAX_CODE {
            f32::NAN
        } else {
            let sign = u32::from(byte >> FP8_MAGNITUDE_BITS) << 31;
            f32::from_bits(magnitude.to_bits() | sign)
        }
    }

    #[inline(always)]
    fn encode(value: f32) -> u8 {
        let bits = value.abs().to_bits();
        let truncated = bits >> Self::DROPPED_BITS;
        // Adding just under a half, and one more to an odd number, rounds ties to even.
        let under_half = (1 << (Self::DROPPED_BITS - 1)) - 1;
        let rounded = (bits + under_half + (truncated & 1)) >> Self::DROPPED_BITS;
        let is_subnormal = truncated <= Self::REBIAS + Self::MAX_SUBNORMAL_CODE;
        let code = if is_subnormal {
            (value.abs() / Self::MIN_SUBNORMAL).round_ties_even() as u32
        } else {
            rounded - Self::REBIAS
        };
        let sign = (value.to_bits() >> 31 << FP8_MAGNITUDE_BITS) as u8;
        code.min(Self::MAX_CODE) as u8 | sign
    }
}

/// The value of an e4m3 byte.
#[inline(always)]
pub fn from_e4m3(byte: u8) -> f32 {
    E4m3::decode(byte)
}

impl Dtype {
    /// Bytes in one number.
    #[inline]
    pub fn width(self) -> usize {
        self.size().0 as usize
    }

    /// Widens little-endian numbers, as many as both slices hold.
    #[inline(always)]
    pub fn decode_into(self, bytes: &[u8], out: &mut [f32]) {
        let out = out.iter_mut();
        match self {
            Self::F32 => {
                for (out, &bytes) in out.zip(bytes.as_chunks().0) {
                    *out = f32::from_le_bytes(bytes);
                }
            }
            Self::Bf16 => {
                for (out, &bytes) in out.zip(bytes.as_chunks().0) {
                    *out = from_bf16(u16::from_le_bytes(bytes));
                }
            }
            Self::E4m3 => {
                for (out, &byte) in out.zip(bytes) {
                    *out = E4m3::decode(byte);
                }
            }
            Self::E5m2 => {
                for (out, &byte) in out.zip(bytes) {
                    *out = E5m2::decode(byte);
                }
            }
        }
    }

    /// Rounds to the nearest, ties to even. FP8 saturates.
    #[inline(always)]
    pub fn encode_into(self, values: &[f32], out: &mut [u8]) {
        let values = values.iter();
        match self {
            Self::F32 => {
                for (value, out) in values.zip(out.as_chunks_mut().0) {
                    *out = value.to_le_bytes();
                }
            }
            Self::Bf16 => {
                for (&value, out) in values.zip(out.as_chunks_mut().0) {
                    *out = to_bf16(value).to_le_bytes();
                }
            }
            Self::E4m3 => {
                for (&value, out) in values.zip(out) {
                    *out = E4m3::encode(value);
                }
            }
            Self::E5m2 => {
                for (&value, out) in values.zip(out) {
                    *out = E5m2::encode(value);
                }
            }
        }
    }

    /// [`Dtype::decode_into`] a new vector.
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        let mut values = vec![0.0; bytes.len() / self.width()];
        self.decode_into(bytes, &mut values);
        values
    }

    /// [`Dtype::encode_into`] a new vector.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        let mut bytes = vec![0; values.len() * self.width()];
        self.encode_into(values, &mut bytes);
        bytes
    }

    /// Seeded numbers from `-amplitude` to `amplitude`. They repeat after a large prime, so that gigabytes are quick.
    pub fn noise(self, count: usize, amplitude: f32, seed: u64) -> Vec<u8> {
        let mut rng = rand_pcg::Pcg64Mcg::seed_from_u64(seed);
        let values: Vec<f32> = (0..count.min(NOISE_PERIOD))
            .map(|_| amplitude * rng.random_range(-1.0..1.0))
            .collect();
        let period = self.encode(&values);
        let mut bytes = vec![0; count * self.width()];
        for repeat in bytes.chunks_mut(period.len().max(1)) {
            repeat.copy_from_slice(&period[..repeat.len()]);
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_has_the_values_of_its_specification() {
        assert_eq!(
            Dtype::E4m3.decode(&[0x01, 0x08, 0x38, 0x7e, 0xfe]),
            [1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -448.0]
        );
        assert!(from_e4m3(0x7f).is_nan() && from_e4m3(0xff).is_nan());
        for byte in 0..=0x7b {
            assert_eq!(
                Dtype::E5m2.decode(&[byte]),
                [half::f16::from_bits(u16::from(byte) << 8).to_f32()]
            );
        }
    }

    #[test]
    fn fp8_rounds_to_the_nearest_with_ties_to_even_and_saturates() {
        for (dtype, largest) in [(Dtype::E4m3, 0x7e), (Dtype::E5m2, 0x7b)] {
            for code in 0..largest {
                let pair = dtype.decode(&[code, code + 1]);
                let middle = (pair[0] + pair[1]) / 2.0;
                let values = [
                    pair[0],
                    middle.next_down(),
                    middle,
                    middle.next_up(),
                    -pair[1],
                ];
                assert_eq!(
                    dtype.encode(&values),
                    [code, code, code + code % 2, code + 1, (code + 1) | 0x80]
                );
            }
            assert_eq!(
                dtype.encode(&[1e9, f32::NEG_INFINITY]),
                [largest, largest | 0x80]
            );
        }
    }
}

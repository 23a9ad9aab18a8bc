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

/// An 8-bit float with this many bits of mantissa.
struct Fp8<const MANTISSA: u32>;

impl<const MANTISSA: u32> Fp8<MANTISSA> {
    const BIAS: u32 = (1 << (6 - MANTISSA)) - 1;
    const SHIFT: u32 = 23 - MANTISSA;
    const REBIAS: u32 = (127 - Self::BIAS) << MANTISSA;
    /// The smallest subnormal.
    const UNIT: f32 = 1.0 / (1 << (Self::BIAS - 1 + MANTISSA)) as f32;
    /// e4m3 spends only its last code on NaN, and e5m2 its whole last exponent.
    const LARGEST: u32 = if MANTISSA == 3 { 0x7e } else { 0x7b };

    #[inline(always)]
    fn decode(byte: u8) -> f32 {
        let code = u32::from(byte & 0x7f);
        let normal = f32::from_bits((code + Self::REBIAS) << Self::SHIFT);
        let magnitude = if code < 1 << MANTISSA {
            code as f32 * Self::UNIT
        } else {
            normal
        };
        if code > Self::LARGEST {
            f32::NAN
        } else {
            f32::from_bits(magnitude.to_bits() | u32::from(byte >> 7) << 31)
        }
    }

    #[inline(always)]
    fn encode(value: f32) -> u8 {
        let bits = value.abs().to_bits();
        let rounded =
            (bits + (1 << (Self::SHIFT - 1)) - 1 + (bits >> Self::SHIFT & 1)) >> Self::SHIFT;
        let is_subnormal = bits >> Self::SHIFT <= Self::REBIAS + ((1 << MANTISSA) - 1);
        let code = if is_subnormal {
            (value.abs() / Self::UNIT).round_ties_even() as u32
        } else {
            rounded - Self::REBIAS
        };
        code.min(Self::LARGEST) as u8 | (value.to_bits() >> 31 << 7) as u8
    }
}

/// The value of an e4m3 byte.
#[inline(always)]
pub fn from_e4m3(byte: u8) -> f32 {
    Fp8::<3>::decode(byte)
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
            Self::F32 => out
                .zip(bytes.as_chunks().0)
                .for_each(|(out, &bytes)| *out = f32::from_le_bytes(bytes)),
            Self::Bf16 => out
                .zip(bytes.as_chunks().0)
                .for_each(|(out, &bytes)| *out = from_bf16(u16::from_le_bytes(bytes))),
            Self::E4m3 => out
                .zip(bytes)
                .for_each(|(out, &byte)| *out = Fp8::<3>::decode(byte)),
            Self::E5m2 => out
                .zip(bytes)
                .for_each(|(out, &byte)| *out = Fp8::<2>::decode(byte)),
        }
    }

    /// Rounds to the nearest, ties to even. FP8 saturates.
    #[inline(always)]
    pub fn encode_into(self, values: &[f32], out: &mut [u8]) {
        let values = values.iter();
        match self {
            Self::F32 => values
                .zip(out.as_chunks_mut().0)
                .for_each(|(value, out)| *out = value.to_le_bytes()),
            Self::Bf16 => values
                .zip(out.as_chunks_mut().0)
                .for_each(|(&value, out)| *out = to_bf16(value).to_le_bytes()),
            Self::E4m3 => values
                .zip(out)
                .for_each(|(&value, out)| *out = Fp8::<3>::encode(value)),
            Self::E5m2 => values
                .zip(out)
                .for_each(|(&value, out)| *out = Fp8::<2>::encode(value)),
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
        let values: Vec<f32> = (0..count.min(262_139))
            .map(|_| amplitude * rng.random_range(-1.0..1.0))
            .collect();
        let (period, mut bytes) = (self.encode(&values), vec![0; count * self.width()]);
        bytes
            .chunks_mut(period.len().max(1))
            .for_each(|part| part.copy_from_slice(&period[..part.len()]));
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

//! Amounts of memory, and the number formats that take it.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, Div, Mul, Sub};

use serde::{Deserialize, Serialize};

const BYTES_PER_GIB: f64 = (1u64 << 30) as f64;
const MIB_PER_GIB: f64 = 1024.0;
/// Smaller amounts are shown in MiB.
const MIN_SHOWN_IN_GIB: f64 = 0.1;

/// An amount of memory. Arithmetic saturates.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Bytes(pub u64);

impl Bytes {
    /// Negative values and NaN give zero.
    pub const fn from_gib(gib: f64) -> Self {
        Self((gib * BYTES_PER_GIB) as u64)
    }

    /// Negative values and NaN give zero.
    pub(crate) const fn from_mib(mib: f64) -> Self {
        Self::from_gib(mib / MIB_PER_GIB)
    }

    /// In GiB.
    pub fn gib(self) -> f64 {
        self.0 as f64 / BYTES_PER_GIB
    }

    /// Multiplies by a fraction, rounding down.
    #[must_use]
    pub fn scale(self, factor: f64) -> Self {
        Self((self.0 as f64 * factor) as u64)
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.gib() >= MIN_SHOWN_IN_GIB {
            write!(f, "{:.2} GiB", self.gib())
        } else {
            write!(f, "{:.2} MiB", self.gib() * MIB_PER_GIB)
        }
    }
}

impl Add for Bytes {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Bytes {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Mul<usize> for Bytes {
    type Output = Self;
    fn mul(self, count: usize) -> Self {
        Self(self.0.saturating_mul(count as u64))
    }
}

/// How many whole times the divisor fits. A divisor of zero fits `u64::MAX` times.
impl Div for Bytes {
    type Output = u64;
    fn div(self, other: Self) -> u64 {
        self.0.checked_div(other.0).unwrap_or(u64::MAX)
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(iter: I) -> Self {
        iter.fold(Self(0), Add::add)
    }
}

/// The number format of activations, cached keys and values, or GDN state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Dtype {
    /// IEEE single precision.
    #[serde(rename = "float32", alias = "fp32", alias = "f32", alias = "float")]
    F32,
    /// Sixteen bits. `float16` is accepted as a name, since it takes the same memory and time.
    #[serde(
        rename = "bfloat16",
        alias = "bf16",
        alias = "float16",
        alias = "fp16",
        alias = "half"
    )]
    Bf16,
    /// FP8 with 4 exponent bits, which is what `fp8` means.
    #[serde(rename = "fp8_e4m3", alias = "fp8")]
    E4m3,
    /// FP8 with 5 exponent bits.
    #[serde(rename = "fp8_e5m2")]
    E5m2,
}

impl Dtype {
    /// The size of one number.
    pub fn size(self) -> Bytes {
        match self {
            Self::F32 => Bytes(4),
            Self::Bf16 => Bytes(2),
            Self::E4m3 | Self::E5m2 => Bytes(1),
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

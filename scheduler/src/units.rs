//! Times and identifiers, each a type of its own.

use std::ops::{Add, AddAssign, Mul, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A duration, or a time since the run began. Arithmetic saturates.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Nanos(pub u64);

impl Nanos {
    /// No time at all, or the start of the run.
    pub const ZERO: Self = Self(0);

    /// Rounds to the nearest nanosecond. Negative values and NaN give zero.
    pub fn from_secs(seconds: f64) -> Self {
        Self((seconds * 1e9 + 0.5) as u64)
    }

    /// Rounds to the nearest nanosecond. Negative values and NaN give zero.
    pub fn from_millis(millis: f64) -> Self {
        Self::from_secs(millis / 1e3)
    }

    /// Rounds to the nearest nanosecond. Negative values and NaN give zero.
    pub fn from_micros(micros: f64) -> Self {
        Self((micros * 1e3 + 0.5) as u64)
    }

    /// In seconds.
    pub fn secs(self) -> f64 {
        self.0 as f64 / 1e9
    }

    /// In milliseconds.
    pub fn millis(self) -> f64 {
        self.0 as f64 / 1e6
    }

    /// In microseconds.
    pub fn micros(self) -> f64 {
        self.0 as f64 / 1e3
    }
}

impl From<Duration> for Nanos {
    fn from(duration: Duration) -> Self {
        Self(u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX))
    }
}

impl Add for Nanos {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl AddAssign for Nanos {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Nanos {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Mul<u32> for Nanos {
    type Output = Self;
    fn mul(self, factor: u32) -> Self {
        Self(self.0.saturating_mul(factor.into()))
    }
}

/// Names a request. The driver chooses it, and does not use it twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64);

/// A block of a pool. Block 0 is vLLM's null block: no request holds it, so an engine may point
/// padding at it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BlockId(pub u32);

/// The identity of a full block's content together with everything before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BlockHash(pub u64);

impl BlockHash {
    /// The identity of this content followed by `value`. It is not cryptographic: start from a
    /// secret value where clients do not trust each other.
    #[must_use]
    #[inline]
    pub fn then(self, value: u64) -> Self {
        let seed = splitmix64_finalise(self.0.wrapping_add(SPLITMIX64_GAMMA));
        Self(splitmix64_finalise(seed.wrapping_add(value)))
    }
}

/// The increment of SplitMix64 (Steele, Lea and Flood, 2014).
const SPLITMIX64_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// The output function of SplitMix64, with its published shifts and multipliers.
fn splitmix64_finalise(mut z: u64) -> u64 {
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

//! Device time, divided by what it was spent on.

use std::ops::{Add, Mul};

use crate::kernel::Kernel;

/// The least total that a share is taken of, so that an empty breakdown has shares of 0 and not NaN.
const MIN_TOTAL_MICROS: f64 = 1e-9;

/// What device time is spent on.
#[derive(Clone, Copy)]
pub(crate) enum TimeCategory {
    Gemm,
    Experts,
    Attention,
    Gdn,
    Communication,
    /// Norms, gates and the like.
    Small,
    /// Every pass of the MTP head.
    Drafting,
    /// The vision tower.
    Encoder,
    /// The device is idle, or busy outside the step's operations.
    Host,
}

/// What reports call each [`TimeCategory`], in the order of the variants.
const CATEGORY_NAMES: [&str; CATEGORIES] = [
    "gemm",
    "experts",
    "attention",
    "gdn",
    "communication",
    "small_kernels",
    "drafting",
    "encoder",
    "waiting_for_host",
];
const CATEGORIES: usize = TimeCategory::Host as usize + 1;

impl From<Kernel> for TimeCategory {
    fn from(kernel: Kernel) -> Self {
        match kernel {
            Kernel::Gemm(_) | Kernel::MlaAbsorb => Self::Gemm,
            Kernel::Experts(_) | Kernel::HostExperts(_) => Self::Experts,
            Kernel::AttentionDecode(_)
            | Kernel::AttentionPrefill(_)
            | Kernel::MlaDecode(_)
            | Kernel::MlaPrefill(_) => Self::Attention,
            Kernel::Conv | Kernel::GdnDecode | Kernel::GdnPrefill => Self::Gdn,
            Kernel::Pointwise(_) => Self::Small,
            Kernel::AllReduce | Kernel::AllGather | Kernel::AllToAll | Kernel::HostRead => {
                Self::Communication
            }
        }
    }
}

/// Where device time goes: GEMMs, experts, attention, communication, waiting for the host and so on.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TimeBreakdown {
    by_category: [f64; CATEGORIES],
    /// The total.
    pub(crate) micros: f64,
    /// Of the total, the microseconds that rest on no nearby measurement.
    pub(crate) extrapolated: f64,
    /// How many operations the host launches for this time.
    pub(crate) calls: f64,
}

impl TimeBreakdown {
    #[inline]
    pub(crate) fn charge(&mut self, category: TimeCategory, micros: f64) {
        self.by_category[category as usize] += micros;
        self.micros += micros;
    }

    /// The same time, all of it under `category`.
    pub(crate) fn all_as(mut self, category: TimeCategory) -> Self {
        self.by_category = [0.0; CATEGORIES];
        self.by_category[category as usize] = self.micros;
        self
    }

    /// Each category's name and its share of the time.
    pub fn shares(&self) -> impl Iterator<Item = (&'static str, f64)> {
        let shares = self.by_category.map(|micros| self.share_of(micros));
        CATEGORY_NAMES.into_iter().zip(shares)
    }

    /// The share of the time that is priced beyond the profile's measurements, small kernels aside.
    pub fn extrapolated_share(&self) -> f64 {
        self.share_of(self.extrapolated)
    }

    fn share_of(&self, micros: f64) -> f64 {
        micros / self.micros.max(MIN_TOTAL_MICROS)
    }
}

impl Add for TimeBreakdown {
    type Output = Self;
    #[inline]
    fn add(self, other: Self) -> Self {
        let sum_of = |category: usize| self.by_category[category] + other.by_category[category];
        Self {
            by_category: std::array::from_fn(sum_of),
            micros: self.micros + other.micros,
            extrapolated: self.extrapolated + other.extrapolated,
            calls: self.calls + other.calls,
        }
    }
}

impl Mul<f64> for TimeBreakdown {
    type Output = Self;
    fn mul(self, factor: f64) -> Self {
        Self {
            by_category: self.by_category.map(|micros| micros * factor),
            micros: self.micros * factor,
            extrapolated: self.extrapolated * factor,
            calls: self.calls * factor,
        }
    }
}

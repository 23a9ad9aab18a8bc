use std::ops::{Add, Mul};

use super::Kernel;

/// The parts that device time is divided into, in the order of [`TimeCategory`].
const NAMES: [&str; 9] = [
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

#[derive(Clone, Copy)]
pub(crate) enum TimeCategory {
    Gemm,
    Experts,
    Attention,
    Gdn,
    Communication,
    Small,
    Drafting,
    Encoder,
    Host,
}

impl From<Kernel> for TimeCategory {
    fn from(kernel: Kernel) -> Self {
        match kernel {
            Kernel::Gemm(_) => Self::Gemm,
            Kernel::Experts(_) => Self::Experts,
            Kernel::AttentionDecode(_) | Kernel::AttentionPrefill(_) => Self::Attention,
            Kernel::Conv | Kernel::GdnDecode | Kernel::GdnPrefill => Self::Gdn,
            Kernel::Pointwise(_) => Self::Small,
            Kernel::AllReduce | Kernel::AllGather | Kernel::AllToAll | Kernel::HostRead => {
                Self::Communication
            }
        }
    }
}

/// Where device time goes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TimeBreakdown {
    parts: [f64; 9],
    pub(crate) micros: f64,
    /// Of those, the microseconds that rest on no nearby measurement.
    pub(super) extrapolated: f64,
    pub(super) calls: f64,
}

impl TimeBreakdown {
    #[inline]
    pub(crate) fn charge(&mut self, part: TimeCategory, micros: f64) {
        self.parts[part as usize] += micros;
        self.micros += micros;
    }

    /// The same time, all of it under `part`.
    pub(super) fn all_as(self, part: TimeCategory) -> Self {
        let mut whole = Self {
            parts: [0.0; 9],
            micros: 0.0,
            ..self
        };
        whole.charge(part, self.micros);
        whole
    }

    /// Each part's name and its share of the time.
    pub fn shares(&self) -> impl Iterator<Item = (&'static str, f64)> {
        NAMES
            .into_iter()
            .zip(self.parts.map(|micros| micros / self.micros.max(1e-9)))
    }

    /// The share of the time that is priced beyond the profile's measurements, small kernels aside.
    pub fn extrapolated_share(&self) -> f64 {
        self.extrapolated / self.micros.max(1e-9)
    }
}

impl Add for TimeBreakdown {
    type Output = Self;
    #[inline]
    fn add(self, other: Self) -> Self {
        Self {
            parts: std::array::from_fn(|part| self.parts[part] + other.parts[part]),
            micros: self.micros + other.micros,
            extrapolated: self.extrapolated + other.extrapolated,
            calls: self.calls + other.calls,
        }
    }
}

impl Mul<f64> for TimeBreakdown {
    type Output = Self;
    fn mul(self, times: f64) -> Self {
        let Self {
            parts,
            micros,
            extrapolated,
            calls,
        } = self;
        Self {
            parts: parts.map(|part| part * times),
            micros: micros * times,
            extrapolated: extrapolated * times,
            calls: calls * times,
        }
    }
}

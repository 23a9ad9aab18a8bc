//! Kernels that are faster than the measured ones, by assumption.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::kernel::Kernel;

const VALID_FACTORS: RangeInclusive<f64> = 1e-3..=1e6;

/// How many times as fast as in its profile each kind of operation is. Below 1 it is slower.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Speedup {
    /// Every projection but those of the routed experts.
    pub gemm: f64,
    /// The routed experts.
    pub moe: f64,
    /// Attention over the KV cache, in prefill and decode.
    pub attention: f64,
    /// The convolution and the delta rule.
    pub gdn: f64,
    /// The sum over tensor-parallel ranks.
    pub all_reduce: f64,
}

impl Default for Speedup {
    fn default() -> Self {
        Self {
            gemm: 1.0,
            moe: 1.0,
            attention: 1.0,
            gdn: 1.0,
            all_reduce: 1.0,
        }
    }
}

impl Speedup {
    /// Each kind's name, and its factor.
    pub fn factors(&self) -> impl Iterator<Item = (&'static str, f64)> + use<> {
        let factors = [
            ("gemm", self.gemm),
            ("moe", self.moe),
            ("attention", self.attention),
            ("gdn", self.gdn),
            ("all_reduce", self.all_reduce),
        ];
        factors.into_iter()
    }

    /// The first kind whose factor cannot be right.
    pub(crate) fn invalid_kind(&self) -> Option<&'static str> {
        let mut factors = self.factors();
        let (kind, _) = factors.find(|(_, factor)| !VALID_FACTORS.contains(factor))?;
        Some(kind)
    }

    #[inline]
    pub(crate) fn of(&self, kernel: Kernel) -> f64 {
        match kernel {
            Kernel::Gemm(_) | Kernel::MlaAbsorb => self.gemm,
            Kernel::Experts(_) => self.moe,
            Kernel::AttentionDecode(_)
            | Kernel::AttentionPrefill(_)
            | Kernel::MlaDecode(_)
            | Kernel::MlaPrefill(_) => self.attention,
            Kernel::Conv | Kernel::GdnDecode | Kernel::GdnPrefill => self.gdn,
            Kernel::AllReduce => self.all_reduce,
            Kernel::Pointwise(_)
            | Kernel::AllGather
            | Kernel::AllToAll
            | Kernel::HostRead
            | Kernel::HostExperts(_) => 1.0,
        }
    }
}

//! The `[slo]` table.

use serde::{Deserialize, Serialize};
use twinfer_scheduler::{Nanos, RequestRecord, RequestSlo};

use crate::error::{Result, require};

/// Inclusive bounds that a request must meet to count towards goodput. The default has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Slo {
    /// Time to first token.
    pub ttft_ms: Option<f64>,
    /// Mean time per output token after the first.
    pub tpot_ms: Option<f64>,
    /// End-to-end latency.
    pub e2el_ms: Option<f64>,
}

impl Slo {
    /// The share of the requests that must meet it for a run to, unless a sweep asks for another.
    pub(crate) const USUAL_ATTAINMENT: f64 = 0.9;

    /// Bounds on TTFT and TPOT.
    pub fn new(ttft_ms: f64, tpot_ms: f64) -> Self {
        Self {
            ttft_ms: Some(ttft_ms),
            tpot_ms: Some(tpot_ms),
            e2el_ms: None,
        }
    }

    /// Whether a request completed within every bound. An answer of one token has no TPOT, and meets any.
    pub fn is_met_by(&self, request: &RequestRecord) -> bool {
        let is_within = |bound: Option<f64>, ms: Option<f64>| match (bound, ms) {
            (Some(bound), Some(ms)) => ms <= bound,
            _ => true,
        };
        request.ending.is_success()
            && is_within(self.ttft_ms, request.ttft_ms())
            && is_within(self.tpot_ms, request.tpot_ms())
            && is_within(self.e2el_ms, Some(request.e2el_ms()))
    }

    /// As policies and routers see it.
    pub(crate) fn for_scheduler(&self) -> RequestSlo {
        let mut slo = RequestSlo::default();
        slo.ttft = self.ttft_ms.map(Nanos::from_millis);
        slo.tpot = self.tpot_ms.map(Nanos::from_millis);
        slo.e2el = self.e2el_ms.map(Nanos::from_millis);
        slo
    }

    /// Each bound that it lacks is the loosest of those that `others` have.
    pub(super) fn or_loosest_of(&self, others: impl Iterator<Item = Self> + Clone) -> Self {
        let fill = |bound: fn(Self) -> Option<f64>| {
            bound(*self).or(others.clone().filter_map(bound).reduce(f64::max))
        };
        Self {
            ttft_ms: fill(|slo| slo.ttft_ms),
            tpot_ms: fill(|slo| slo.tpot_ms),
            e2el_ms: fill(|slo| slo.e2el_ms),
        }
    }

    pub(crate) fn has_bounds(&self) -> bool {
        *self != Self::default()
    }

    pub(super) fn validate(&self) -> Result<()> {
        for (key, bound) in [
            ("slo.ttft_ms", self.ttft_ms),
            ("slo.tpot_ms", self.tpot_ms),
            ("slo.e2el_ms", self.e2el_ms),
        ] {
            let is_positive = bound.is_none_or(|ms| ms > 0.0);
            require(is_positive, key, "must be above 0, or left out")?;
        }
        Ok(())
    }
}

//! How busy each worker group was, and the links between them.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use twinfer_sim::TimeBreakdown;

/// The figures of one worker group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RoleSummary {
    /// As in `2 x TP4 DP2 EP`.
    pub topology: String,
    /// Its GPUs.
    pub num_gpus: u32,
    /// The share of the time in which its workers computed.
    pub utilization: f64,
    /// The share of its capacity that was in use. A prefill worker is full when it always computes. Any other does
    /// that as soon as it has one request, and is full when it runs as many as fit.
    pub occupancy: f64,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub(super) step_time_shares: IndexMap<String, f64>,
    /// The share of its time that was priced beyond the profile's measurements, if the profile priced it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extrapolated_share: Option<f64>,
}

impl RoleSummary {
    /// Each kind of work, such as `attention`, with its share of the device's time. Only a simulation that the
    /// profile priced has any.
    pub fn step_time_shares(&self) -> impl ExactSizeIterator<Item = (&str, f64)> {
        let shares = self.step_time_shares.iter();
        shares.map(|(name, &share)| (name.as_str(), share))
    }

    pub(super) fn set_time_breakdown(&mut self, breakdown: &TimeBreakdown) {
        let shares = breakdown.shares();
        self.step_time_shares = shares.map(|(name, share)| (name.into(), share)).collect();
        self.extrapolated_share = Some(breakdown.extrapolated_share());
    }
}

/// The KV transfers from prefill to decode workers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TransferSummary {
    /// How many there were.
    pub count: u64,
    /// The mean time from when both workers were ready until the cache had arrived.
    pub mean_ms: f64,
    /// The 99th percentile of that time.
    pub p99_ms: f64,
    /// Their mean size.
    pub mean_mib: f64,
    /// The share of the time in which the links of the busier group were in use.
    pub utilization: f64,
}

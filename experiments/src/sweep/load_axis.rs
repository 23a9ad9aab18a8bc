//! The load that a sweep turns up, and the ladder of values that it tries.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::workload::Workload;

/// Each rung of the ladder is this many times the load of the one below.
const RUNG_RATIO: f64 = 1.02;
// The ends of the ladders.
const MIN_RATE: f64 = 1e-3;
const MAX_RATE: f64 = 1e6;
const MAX_USERS: f64 = 65536.0;

/// What is turned up to find the most load that meets the SLO.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LoadAxis {
    /// Requests or conversations per second.
    #[serde(alias = "request_rate")]
    Rate,
    /// Clients in a closed loop.
    #[serde(alias = "max_concurrency")]
    Users,
}

/// The rung nearest to a load. A load of 1 is rung 0, so this is also how many rungs multiply a load by that much.
pub(super) fn rung_of(load: f64) -> i32 {
    load.log(RUNG_RATIO).round() as i32
}

impl LoadAxis {
    /// Users are whole, so low rungs share a value.
    pub(super) fn load_at(self, rung: i32) -> f64 {
        let load = RUNG_RATIO.powi(rung);
        match self {
            Self::Rate => load,
            Self::Users => load.round(),
        }
    }

    pub(super) fn lowest_rung(self) -> i32 {
        match self {
            Self::Rate => rung_of(MIN_RATE),
            Self::Users => rung_of(1.0),
        }
    }

    pub(super) fn highest_rung(self) -> i32 {
        match self {
            Self::Rate => rung_of(MAX_RATE),
            Self::Users => rung_of(MAX_USERS),
        }
    }

    /// The first rung with a higher load.
    pub(super) fn rung_above(self, rung: i32) -> i32 {
        let mut above = rung + 1;
        while self.load_at(above) == self.load_at(rung) {
            above += 1;
        }
        above
    }

    /// The middle one of the rungs whose load lies strictly between those of `low` and `high`.
    pub(super) fn rung_between(self, low: i32, high: i32) -> Option<i32> {
        let is_between = |&rung: &i32| {
            let load = self.load_at(rung);
            self.load_at(low) < load && load < self.load_at(high)
        };
        let rungs: Vec<i32> = (low + 1..high).filter(is_between).collect();
        rungs.get(rungs.len() / 2).copied()
    }

    /// `workload` at this load.
    pub(super) fn apply(self, workload: &Workload, load: f64) -> Result<Workload> {
        match self {
            Self::Rate => workload.at_rate(load),
            Self::Users => workload.with_clients(load as u32),
        }
    }
}

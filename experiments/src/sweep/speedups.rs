//! What a faster kernel is worth: the most load as it is, and with each kind of operation twice as fast.

use toml::Value;
use twinfer_sim::Speedup;

use super::grid::Settings;
use super::result::{Aim, SweepResult};
use crate::scenario::Document;

pub(crate) const FACTOR: f64 = 2.0;

/// What making one kind of operation twice as fast gains.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct SpeedupGain {
    /// Its key in `hardware.speedup`.
    pub kind: &'static str,
    /// The most load within the SLO then. `None` if that is missed at any load.
    pub max_load: Option<f64>,
    /// The share by which that is above the scenario's own. `None` if either has no most load.
    pub gain: Option<f64>,
}

/// The scenario itself, and then a point for each kind.
pub(super) fn points(base: &Document) -> Vec<Settings> {
    let given = base
        .get("hardware", "speedup")
        .cloned()
        .map(Value::try_into::<Speedup>);
    // One that cannot be read is reported when the first point is built.
    let speedup = given.and_then(Result::ok).unwrap_or_default();
    let faster = |(kind, factor): (&str, f64)| {
        Settings::from_iter([(format!("hardware.speedup.{kind}"), (FACTOR * factor).into())])
    };
    [Settings::new()]
        .into_iter()
        .chain(speedup.factors().map(faster))
        .collect()
}

impl SweepResult {
    /// After [`Sweep::speedups`](super::Sweep::speedups), each kind of operation, the one that gains the most first.
    pub fn speedup_gains(&self) -> Vec<SpeedupGain> {
        let (Aim::Speedups, [own, others @ ..]) = (self.aim, &self.points[..]) else {
            return Vec::new();
        };
        let mut gains = Vec::new();
        for ((kind, _), point) in Speedup::default().factors().zip(others) {
            let max_load = point.max_load();
            let gain = max_load
                .zip(own.max_load())
                .map(|(load, own)| load / own - 1.0);
            gains.push(SpeedupGain {
                kind,
                max_load,
                gain,
            });
        }
        gains.sort_by(|a, b| {
            b.max_load
                .unwrap_or(0.0)
                .total_cmp(&a.max_load.unwrap_or(0.0))
        });
        gains
    }
}

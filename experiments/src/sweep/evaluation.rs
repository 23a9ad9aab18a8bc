//! Evaluates a point of a sweep, so that no fault in it ends the sweep.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::evaluator::{Evaluator, Purpose};
use super::grid::Settings;
use super::max_load::LoadSearch;
use super::point::{Point, PointResult};
use crate::error::{Error, Result};
use crate::workload::Workload;

impl Evaluator {
    /// With `to_beat`, the most load is looked for only if the SLO holds at about that one. A fault in a point, even a
    /// panic in the user's policy, makes it infeasible and no more.
    pub(super) fn evaluate(&self, settings: &Settings, to_beat: Option<f64>) -> Point {
        let result = catching_panics(|| self.try_evaluate(settings, to_beat));
        tracing::debug!(
            feasible = result.is_ok(),
            "evaluated {}",
            toml::Value::from(settings.clone())
        );
        Point {
            settings: settings.clone(),
            result,
            pareto: false,
            tied: false,
        }
    }

    /// A point's result with its ranges. `None` if its most load was not found, or a further simulation fails.
    pub(super) fn with_ranges(&self, point: &Point) -> Option<PointResult> {
        let axis = self.grid.max_load?;
        let max_load = point.max_load()?;
        catching_panics(|| LoadSearch::new(self, axis, &point.settings)?.with_ranges(max_load)).ok()
    }

    /// The load from which another candidate ties with this one. `None` if its most load was not found.
    pub(super) fn tying_load(&self, point: &Point) -> Option<f64> {
        let axis = self.grid.max_load?;
        let max_load = point.max_load()?;
        let find = || Ok(LoadSearch::new(self, axis, &point.settings)?.tying_load(max_load));
        Some(catching_panics(find).unwrap_or(max_load))
    }

    fn try_evaluate(&self, settings: &Settings, to_beat: Option<f64>) -> Result<PointResult> {
        if let Some(axis) = self.grid.max_load {
            return LoadSearch::new(self, axis, settings)?.unless_beaten(to_beat);
        }
        let deployment = self.deploy(settings)?;
        let workload = Workload::new(&deployment.scenario)?;
        self.simulate_seeds(&deployment, &workload, Purpose::Result)
    }
}

fn catching_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| Err(panicked(&*payload)))
}

fn panicked(payload: &(dyn Any + Send)) -> Error {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    let literal = payload.downcast_ref::<&str>().copied();
    let message = formatted.or(literal).unwrap_or("it gave no message");
    Error::no_result(format!("the simulation panicked: {message}"))
}

//! Evaluates a point of a sweep. A fault of its scenario makes it infeasible, and one of the machine ends the sweep.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};

use super::case::Purpose;
use super::evaluator::Evaluator;
use super::grid::Settings;
use super::load_axis::LoadAxis;
use super::point::{Point, PointResult};
use super::trial::Trial;
use crate::error::{Error, ErrorKind, Result};
use crate::parallel;
use crate::supervision::is_stop;
use crate::workload::Workload;

impl Evaluator {
    pub(super) fn evaluate(&self, settings: &Settings) -> Result<Point> {
        let result = attempt(|| self.try_evaluate(settings))?;
        Ok(Point::new(settings, result))
    }

    /// A point's result with its ranges. `None` if its most load was not found, or a further simulation fails.
    pub(super) fn with_ranges(&self, point: &Point) -> Result<Option<PointResult>> {
        let Some((axis, capacity)) = self.grid.max_load.zip(point.capacity()) else {
            return Ok(None);
        };
        let Ok(result) = &point.result else {
            return Ok(None);
        };
        let trial = || self.trial(axis, &point.settings);
        Ok(attempt(|| trial()?.with_ranges(result.clone(), capacity))?.ok())
    }

    /// The load from which another candidate ties with this one. `None` if its most load was not found.
    pub(super) fn tying_load(&self, point: &Point) -> Result<Option<f64>> {
        let Some((axis, capacity)) = self.grid.max_load.zip(point.capacity()) else {
            return Ok(None);
        };
        let load = attempt(|| self.trial(axis, &point.settings)?.tying_load(capacity))?;
        Ok(load.ok().or(point.max_load()))
    }

    pub(super) fn trial(&self, axis: LoadAxis, settings: &Settings) -> Result<Trial<'_>> {
        let deployment = self.deploy(settings)?;
        let workload = Workload::new(&deployment.scenario)?;
        Ok(Trial::new(self, axis, deployment, workload))
    }

    /// One of the scenario's own traffic, with all that the cost model prices `slowdown` times as long.
    pub(super) fn trial_at_own_load(
        &self,
        settings: &Settings,
        slowdown: f64,
    ) -> Result<Trial<'_>> {
        Trial::at_own_load(self, self.deploy(settings)?.slowed_by(slowdown))
    }

    fn try_evaluate(&self, settings: &Settings) -> Result<PointResult> {
        if let Some(axis) = self.grid.max_load {
            return self.trial(axis, settings)?.at_max_load();
        }
        let deployment = self.deploy(settings)?;
        let workload = Workload::new(&deployment.scenario)?;
        self.simulate_seeds(&deployment, &workload, 1, Purpose::Result)
    }
}

/// Whether an error is the machine's, as with a file that cannot be read or written. The same point might run elsewhere.
pub(super) fn ends_the_sweep(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Io { .. } | ErrorKind::External(_))
}

/// The outer error ends the sweep. The inner one is the point's own, even a panic in the user's policy.
pub(super) fn attempt<T>(work: impl FnOnce() -> Result<T>) -> Result<Result<T>> {
    match catching_panics(work) {
        Err(error) if ends_the_sweep(&error) => Err(error),
        result => Ok(result),
    }
}

/// The result of `work` for each item, on all cores. After an error, no further item is begun.
pub(super) fn try_map<T: Sync, R: Send + Sync>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let has_failed = AtomicBool::new(false);
    let results = parallel::map(items, |item| {
        if has_failed.load(Ordering::Relaxed) {
            return None;
        }
        Some(work(item).inspect_err(|_| has_failed.store(true, Ordering::Relaxed)))
    });
    results.into_iter().flatten().collect()
}

fn catching_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => result,
        Err(payload) if is_stop(&*payload) => resume_unwind(payload),
        Err(payload) => Err(panicked(&*payload)),
    }
}

fn panicked(payload: &(dyn Any + Send)) -> Error {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    let literal = payload.downcast_ref::<&str>().copied();
    let message = formatted.or(literal).unwrap_or("it gave no message");
    Error::no_result(format!("the simulation panicked: {message}"))
}

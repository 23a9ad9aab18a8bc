//! Simulates one point of a sweep, over its seeds and loads.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::grid::{Grid, Settings};
use super::max_load::LoadSearch;
use super::point::{Point, PointResult};
use super::store::Store;
use crate::error::{Error, Result};
use crate::metrics::{Keep, Run};
use crate::scenario::{Deployment, Scenario, ScenarioBuilder};
use crate::twins::{add_uncertainty, simulate_quietly};
use crate::workload::Workload;

/// A seed is saved as a TOML integer, which has a sign.
const SEED_MASK: u64 = i64::MAX as u64;

/// A sweep whose settings have been checked.
pub(super) struct Evaluator {
    /// The scenario without its `[sweep]`.
    pub(super) base: ScenarioBuilder,
    pub(super) grid: Grid,
    pub(super) store: Option<Store>,
    pub(super) keep: Keep,
    /// Whether it gathers what shards have stored, and so takes even what closures had a part in.
    pub(super) is_merging: bool,
}

/// `base` with a point's settings.
pub(super) fn scenario_at(base: &ScenarioBuilder, settings: &Settings) -> Result<Scenario> {
    let mut builder = base.clone();
    for (key, value) in settings {
        builder.document.insert_dotted(key, value.clone())?;
    }
    builder.build()
}

impl Evaluator {
    pub(super) fn scenario(&self, settings: &Settings) -> Result<Scenario> {
        scenario_at(&self.base, settings)
    }

    /// In a search, a deployment must also keep within the search's GPUs.
    pub(super) fn deploy(&self, settings: &Settings) -> Result<Deployment> {
        let deployment = self.scenario(settings)?.deploy()?;
        let needed = deployment.scenario.num_gpus();
        match self.grid.gpus {
            Some(gpus) if needed > gpus => Err(Error::setting(
                "sweep.gpus",
                format!(
                    "it takes {needed} GPUs, and the search has {gpus}; lower its parallel sizes"
                ),
            )),
            _ => Ok(deployment),
        }
    }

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
        let mut result = point.result.as_ref().ok()?.clone();
        let add =
            || LoadSearch::new(self, axis, &point.settings)?.add_ranges(&mut result, max_load);
        catching_panics(add).ok()?;
        Some(result)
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
        let mut result = self.simulate_seeds(&deployment, &workload)?;
        self.add_intervals(&mut result, &deployment, &workload)?;
        Ok(result)
    }

    pub(super) fn simulate_seeds(
        &self,
        deployment: &Deployment,
        workload: &Workload,
    ) -> Result<PointResult> {
        let mut runs = Vec::new();
        for nth in 0..self.grid.seeds {
            let (deployment, workload) = with_seed(nth, deployment, workload);
            runs.push(self.simulate_or_recall(&deployment, &workload, self.keep)?);
        }
        Ok(PointResult {
            runs,
            max_load: None,
            max_load_interval: None,
        })
    }

    /// Gives each seed's summary its interval and its evidence.
    pub(super) fn add_intervals(
        &self,
        result: &mut PointResult,
        deployment: &Deployment,
        workload: &Workload,
    ) -> Result<()> {
        for (nth, run) in (0..).zip(&mut result.runs) {
            let (deployment, workload) = with_seed(nth, deployment, workload);
            let again =
                |other: &Deployment| self.simulate_or_recall(other, &workload, Keep::Summary);
            add_uncertainty(&mut run.summary, &deployment, &workload, again)?;
        }
        Ok(())
    }

    fn simulate_or_recall(
        &self,
        deployment: &Deployment,
        workload: &Workload,
        keep: Keep,
    ) -> Result<Run> {
        let Some(store) = &self.store else {
            return simulate_quietly(deployment, workload, keep);
        };
        let file_name = store.file_name(&deployment.scenario, workload)?;
        // The store has no records, and its names cannot tell whether a closure's data has changed.
        let may_be_stale = deployment.scenario.uses_closures() && !self.is_merging;
        if keep == Keep::Summary
            && !may_be_stale
            && let Some(summary) = store.read(&file_name)
        {
            return Ok(Run::from_summary(summary));
        }
        let run = simulate_quietly(deployment, workload, keep)?;
        store.write(&file_name, &run.summary)?;
        Ok(run)
    }
}

/// The two under the seed that is `nth` after the workload's own.
fn with_seed(nth: u32, deployment: &Deployment, workload: &Workload) -> (Deployment, Workload) {
    let mut workload = workload.clone();
    workload.settings.seed = workload.settings.seed.wrapping_add(nth.into()) & SEED_MASK;
    let mut deployment = deployment.clone();
    deployment.scenario.workload = workload.settings.clone();
    (deployment, workload)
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

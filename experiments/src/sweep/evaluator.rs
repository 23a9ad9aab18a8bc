//! Simulates one point of a sweep, over its seeds and loads.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::grid::{Grid, Settings};
use super::load_axis::{LoadAxis, rung_of};
use super::point::{Point, PointResult};
use super::store::Store;
use crate::error::{Error, Result};
use crate::metrics::{Keep, Run};
use crate::scenario::{Deployment, Scenario, ScenarioBuilder};
use crate::twins::simulate_quietly;
use crate::workload::Workload;

// The search for the most load starts here, climbs by one factor and falls by the other, and then bisects.
const FIRST_LOAD: f64 = 8.0;
const CLIMB_FACTOR: f64 = 2.0;
const FALL_FACTOR: f64 = 8.0;
/// A candidate that misses the SLO this many rungs below the best load so far is given up.
const RUNGS_OF_DOUBT: i32 = 2;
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
        let attempt = AssertUnwindSafe(|| self.try_evaluate(settings, to_beat));
        let result = catch_unwind(attempt).unwrap_or_else(|payload| Err(panicked(&*payload)));
        tracing::debug!(
            feasible = result.is_ok(),
            "evaluated {}",
            toml::Value::from(settings.clone())
        );
        Point {
            settings: settings.clone(),
            result,
            pareto: false,
        }
    }

    fn try_evaluate(&self, settings: &Settings, to_beat: Option<f64>) -> Result<PointResult> {
        let deployment = self.deploy(settings)?;
        let workload = Workload::new(&deployment.scenario)?;
        let Some(axis) = self.grid.max_load else {
            return self.simulate_seeds(&deployment, &workload);
        };
        let simulate_at = |rung: i32| {
            let loaded = axis.apply(&workload, axis.load_at(rung));
            self.simulate_seeds(&deployment, &loaded)
        };
        if let Some(load) = to_beat {
            let result = simulate_at(rung_of(load) - RUNGS_OF_DOUBT)?;
            if !self.meets_slo(&result) {
                return Ok(result);
            }
        }
        self.find_max_load(axis, simulate_at)
    }

    fn meets_slo(&self, result: &PointResult) -> bool {
        let attainment = result.slo_attainment();
        attainment.is_some_and(|share| share >= self.grid.attainment)
    }

    fn find_max_load(
        &self,
        axis: LoadAxis,
        simulate_at: impl Fn(i32) -> Result<PointResult>,
    ) -> Result<PointResult> {
        // Fall until the SLO is met.
        let mut lowest_missed = None;
        let mut highest_met = rung_of(FIRST_LOAD);
        let mut best = simulate_at(highest_met)?;
        while !self.meets_slo(&best) {
            if highest_met == axis.lowest_rung() {
                return Err(misses_at_any_load(&best));
            }
            lowest_missed = Some(highest_met);
            highest_met = (highest_met - rung_of(FALL_FACTOR)).max(axis.lowest_rung());
            best = simulate_at(highest_met)?;
        }
        // Climb until it is missed, and bisect.
        while let Some(rung) = next_rung(axis, highest_met, lowest_missed) {
            let result = simulate_at(rung)?;
            if self.meets_slo(&result) {
                highest_met = rung;
                best = result;
            } else {
                lowest_missed = Some(rung);
            }
        }
        best.max_load = Some(axis.load_at(highest_met));
        Ok(best)
    }

    fn simulate_seeds(&self, deployment: &Deployment, workload: &Workload) -> Result<PointResult> {
        let first_seed = workload.settings.seed;
        let mut deployment = deployment.clone();
        let mut workload = workload.clone();
        let mut runs = Vec::new();
        for nth in 0..self.grid.seeds {
            workload.settings.seed = first_seed.wrapping_add(nth.into()) & SEED_MASK;
            deployment.scenario.workload = workload.settings.clone();
            runs.push(self.simulate_or_recall(&deployment, &workload)?);
        }
        let max_load = None;
        Ok(PointResult { runs, max_load })
    }

    fn simulate_or_recall(&self, deployment: &Deployment, workload: &Workload) -> Result<Run> {
        let Some(store) = &self.store else {
            return simulate_quietly(deployment, workload, self.keep);
        };
        let file_name = store.file_name(&deployment.scenario, workload)?;
        // The store has no records, and its names cannot tell whether a closure's data has changed.
        let may_be_stale = deployment.scenario.uses_closures() && !self.is_merging;
        if self.keep == Keep::Summary
            && !may_be_stale
            && let Some(summary) = store.read(&file_name)
        {
            return Ok(Run::from_summary(summary));
        }
        let run = simulate_quietly(deployment, workload, self.keep)?;
        store.write(&file_name, &run.summary)?;
        Ok(run)
    }
}

fn panicked(payload: &(dyn Any + Send)) -> Error {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    let literal = payload.downcast_ref::<&str>().copied();
    let message = formatted.or(literal).unwrap_or("it gave no message");
    Error::no_result(format!("the simulation panicked: {message}"))
}

/// `None` once the most load is known.
fn next_rung(axis: LoadAxis, highest_met: i32, lowest_missed: Option<i32>) -> Option<i32> {
    match lowest_missed {
        Some(lowest_missed) => axis.rung_between(highest_met, lowest_missed),
        None if highest_met == axis.highest_rung() => None,
        None => Some((highest_met + rung_of(CLIMB_FACTOR)).min(axis.highest_rung())),
    }
}

fn misses_at_any_load(at_lowest: &PointResult) -> Error {
    let ttft = at_lowest.mean(|summary| summary.median_ttft_ms);
    let tpot = at_lowest.mean(|summary| summary.median_tpot_ms);
    Error::no_result(format!(
        "it misses the SLO at any load: alone, a request has a TTFT of {ttft:.0} ms and a TPOT of {tpot:.1} ms"
    ))
}

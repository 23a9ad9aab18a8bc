//! Setting a sweep up.

use std::collections::BTreeMap;

use serde::Serialize;
use toml::Value;

use super::candidates::warn_of_searched_keys;
use super::evaluation::attempt;
use super::evaluator::Evaluator;
use super::grid::{Grid, Settings};
use super::load_axis::LoadAxis;
use super::result::{Aim, SweepResult};
use super::store::Store;
use crate::error::{Error, Locate, Result, require};
use crate::metrics::Keep;
use crate::out_dir::OutDir;
use crate::scenario::{Scenario, ScenarioBuilder, check_key};
use crate::workload::Workload;

/// A scenario with settings to vary. It starts from the scenario's own `[sweep]` table, and runs on all cores.
///
/// ```
/// use twinfer::{ScenarioBuilder, Sweep};
///
/// let scenario = ScenarioBuilder::load("llama8b-h100")?.set("workload.num_prompts", 50)?;
/// let sweep = Sweep::new(scenario).axis("workload.request_rate", [5.0, 40.0])?.seeds(2).run()?;
/// for point in &sweep.points {
///     let result = point.result.as_ref().expect("both rates are feasible");
///     println!("{}: {:.1} ms", point.settings["workload.request_rate"], result.mean(|summary| summary.p99_ttft_ms));
///     assert_eq!(result.runs[1].requests.len(), 50);
/// }
/// # Ok::<(), twinfer::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Sweep {
    scenario: ScenarioBuilder,
    keep: Keep,
    folder: Option<OutDir>,
}

impl Sweep {
    /// A sweep that keeps each simulation's requests. With no axis at all, it raises the load.
    pub fn new(scenario: ScenarioBuilder) -> Self {
        Self {
            scenario,
            keep: Keep::Requests,
            folder: None,
        }
    }

    /// Tries each of `values` for a dotted key, with every value of the other axes.
    pub fn axis<T: Serialize>(
        mut self,
        key: &str,
        values: impl IntoIterator<Item = T>,
    ) -> Result<Self> {
        check_key(key)?;
        let values = Vec::from_iter(values);
        self.scenario = self.scenario.set(&format!("sweep.{key}"), values)?;
        Ok(self)
    }

    /// Repeats each simulation with this many seeds, for confidence intervals.
    pub fn seeds(self, seeds: u32) -> Self {
        self.option("seeds", seeds.into())
    }

    /// Finds at each point the most load that is kept up within the SLO, on runs as long as that takes.
    pub fn max_load(self, axis: LoadAxis) -> Self {
        let name = Value::try_from(axis).expect("a unit variant is a string");
        self.option("max_load", name)
    }

    /// Searches for the deployment of this many GPUs that takes the most load within the SLO.
    pub fn search_gpus(self, gpus: u32) -> Self {
        self.option("gpus", gpus.into())
    }

    /// Searches for the deployment with the fewest GPUs, or with prices the cheapest, that keeps up the scenario's own
    /// traffic within the SLO. An axis of `hardware.gpu` lists the types that prefill and decode may each have.
    pub fn fewest_gpus(self) -> Self {
        self.option("fewest_gpus", true.into())
    }

    /// Finds the most load as the scenario is, and with each kind of operation twice as fast. See
    /// [`SweepResult::speedup_gains`].
    pub fn speedups(self) -> Self {
        self.option("speedups", true.into())
    }

    /// Which records each simulation keeps. They all stay in memory.
    pub fn keep(mut self, keep: Keep) -> Self {
        self.keep = keep;
        self
    }

    /// Saves each simulation's summary under `folder` as it ends. With [`Keep::Summary`], the same sweep by the same
    /// program then goes on where it stopped. What a closure had a part in is simulated again, since the closure's
    /// data may have changed.
    pub fn resume_in(mut self, folder: &OutDir) -> Self {
        self.folder = Some(folder.clone());
        self
    }

    /// Simulates every point. One that cannot be deployed or run has the reason as its result. If not one point's
    /// scenario can be [built](ScenarioBuilder::build), that is an error, as is a name with which none can, and a file
    /// that cannot be read or written.
    pub fn run(&self) -> Result<SweepResult> {
        self.evaluator()?.run(|_| true)
    }

    fn option(mut self, key: &str, value: Value) -> Self {
        self.scenario.document.insert("sweep", key, value);
        self
    }

    pub(super) fn evaluator(&self) -> Result<Evaluator> {
        let mut base = self.scenario.clone();
        base.document.inputs.keep();
        let grid = Grid::take_from(&mut base.document)?;
        if grid.aim().is_search() {
            warn_of_searched_keys(&base.document);
        }
        let evaluator = Evaluator {
            base,
            grid,
            store: self.folder.as_ref().map(Store::open).transpose()?,
            keep: self.keep,
            is_merging: false,
        };
        check_common_settings(&evaluator)?;
        Ok(evaluator)
    }
}

/// A mistake that every point has is the scenario's.
fn check_common_settings(evaluator: &Evaluator) -> Result<()> {
    let points = &evaluator.grid.points;
    let scenario = first_valid(points, |settings| evaluator.scenario(settings))?;
    check_names(evaluator)?;
    let workload = first_valid(points, |settings| evaluator.workload(settings))?;
    if evaluator.grid.aim() == Aim::FewestGpus {
        check_sizing(evaluator, &scenario, &workload)?;
    }
    if evaluator.grid.max_load == Some(LoadAxis::Users) && !scenario.classes.is_empty() {
        Workload::new(&scenario)?.with_clients(1)?;
    }
    if evaluator.grid.max_load.is_some() && !scenario.has_slo() {
        let message = "the most load is that which meets the SLO, and there is none; set slo.ttft_ms or slo.tpot_ms";
        return Err(Error::setting("slo", message));
    }
    Ok(())
}

fn check_sizing(evaluator: &Evaluator, scenario: &Scenario, workload: &Workload) -> Result<()> {
    if !scenario.has_slo() {
        let message = "the fewest GPUs are those that meet the SLO, and there is none; set slo.ttft_ms or slo.tpot_ms";
        return Err(Error::setting("slo", message));
    }
    if workload.offered_rate().is_none() && workload.num_clients().is_none() {
        let message = "the fewest GPUs are those that keep up the traffic, and all its requests are sent at once; set \
                       workload.request_rate or workload.max_concurrency";
        return Err(Error::setting("workload.request_rate", message));
    }
    let scenarios = evaluator
        .grid
        .points
        .iter()
        .filter_map(|settings| evaluator.scenario(settings).ok());
    let has_prices = Vec::from_iter(scenarios.map(|each| each.price_per_hour().is_some()));
    require(
        has_prices
            .iter()
            .all(|&has_price| has_price == has_prices[0]),
        "hardware.price_per_gpu_hour",
        "is given for only some of the GPUs; give each a price, or none",
    )
}

/// A name, such as a policy's or a trace's, with which no point can be built is misspelt, and no infeasible setting.
fn check_names(evaluator: &Evaluator) -> Result<()> {
    let mut points_by_name: BTreeMap<(&str, &str), Vec<&Settings>> = BTreeMap::new();
    for settings in &evaluator.grid.points {
        for (key, value) in settings {
            if let Value::String(name) = value {
                points_by_name
                    .entry((key, name))
                    .or_default()
                    .push(settings);
            }
        }
    }
    for ((key, _), points) in points_by_name {
        let points = || points.iter().copied();
        first_valid(points(), |settings| evaluator.scenario(settings)).at("[sweep]")?;
        // This also reads each trace before the threads would all ask for it at once.
        if key.starts_with("workload.") {
            first_valid(points(), |settings| evaluator.workload(settings)).at("[sweep]")?;
        }
    }
    Ok(())
}

/// What `load` gives for the first point that has no error. If there is none, the first point's error.
fn first_valid<'a, T>(
    points: impl IntoIterator<Item = &'a Settings>,
    load: impl Fn(&Settings) -> Result<T>,
) -> Result<T> {
    let mut first_error = None;
    for settings in points {
        match attempt(|| load(settings))? {
            Ok(loaded) => return Ok(loaded),
            Err(error) => first_error.get_or_insert(error),
        };
    }
    Err(first_error.expect("a sweep has a point"))
}

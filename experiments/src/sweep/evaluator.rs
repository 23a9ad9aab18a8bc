//! Simulates one point of a sweep at one load, over its seeds.

use std::hash::Hash;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::grid::{Grid, Settings};
use super::point::PointResult;
use super::store::Store;
use crate::error::{Error, Result};
use crate::metrics::{Keep, Run};
use crate::scenario::{Deployment, Scenario, ScenarioBuilder};
use crate::twins::{annotate, simulate_quietly, warn_of_doubts};
use crate::workload::Workload;

/// A seed is saved as a TOML integer, which has a sign.
const SEED_MASK: u64 = i64::MAX as u64;

/// What a simulation is for.
#[derive(Clone, Copy, PartialEq, Hash)]
pub(super) enum Purpose {
    /// A point's figures alone, by which it is ranked.
    Ranking,
    /// A point's result, which gets its interval and its evidence.
    Result,
}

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

/// What one simulation runs.
pub(super) struct Case {
    pub(super) deployment: Deployment,
    pub(super) workload: Workload,
    lengthened_by: u32,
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
        scenario_at(&self.base, settings).inspect(Scenario::warn_of_unused_keys)
    }

    pub(super) fn workload(&self, settings: &Settings) -> Result<Workload> {
        Workload::new(&self.scenario(settings)?)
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

    /// With the workload lengthened so many `times`.
    pub(super) fn simulate_seeds(
        &self,
        deployment: &Deployment,
        workload: &Workload,
        times: u32,
        purpose: Purpose,
    ) -> Result<PointResult> {
        let mut runs = Vec::new();
        for nth in 0..self.grid.seeds {
            let case = self.case(deployment, workload, nth, times)?;
            runs.push(self.simulate_or_recall(&case, purpose)?);
        }
        if purpose == Purpose::Result {
            for run in &runs {
                warn_of_doubts(&deployment.scenario, &run.summary);
            }
        }
        Ok(PointResult {
            runs,
            max_load: None,
            max_load_interval: None,
            lengthened_by: times,
            capacity: None,
        })
    }

    /// Gives runs that were simulated for [`Purpose::Ranking`] what those for a result have.
    pub(super) fn annotate_seeds(
        &self,
        deployment: &Deployment,
        workload: &Workload,
        result: &mut PointResult,
    ) -> Result<()> {
        for (nth, run) in (0..).zip(&mut result.runs) {
            let case = self.case(deployment, workload, nth, result.lengthened_by)?;
            run.summary = self.recall_or(&case, Purpose::Result, || {
                let mut summary = run.summary.clone();
                annotate(&mut summary, &case.deployment, &case.workload)?;
                Ok(summary)
            })?;
            warn_of_doubts(&deployment.scenario, &run.summary);
        }
        Ok(())
    }

    /// On the `nth` seed, with the workload lengthened so many `times`.
    pub(super) fn case(
        &self,
        deployment: &Deployment,
        workload: &Workload,
        nth: u32,
        times: u32,
    ) -> Result<Case> {
        let seed = workload.settings().seed.wrapping_add(nth.into()) & SEED_MASK;
        let workload = workload.with_seed(seed)?;
        let mut deployment = deployment.clone();
        deployment.scenario.workload = workload.settings().clone();
        Ok(Case {
            deployment,
            workload: workload.lengthened(times),
            lengthened_by: times,
        })
    }

    /// What `simulate` gives, or has given before for this case and `purpose`.
    pub(super) fn recall_or<T: Serialize + DeserializeOwned>(
        &self,
        case: &Case,
        purpose: impl Hash,
        simulate: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(store) = &self.store else {
            return simulate();
        };
        let file_name = case.file_name(store, purpose)?;
        // The store's names cannot tell whether a closure's data has changed.
        let may_be_stale = case.deployment.scenario.uses_closures() && !self.is_merging;
        if !may_be_stale && let Some(result) = store.read(&file_name) {
            return Ok(result);
        }
        let result = simulate()?;
        store.write(&file_name, &result)?;
        Ok(result)
    }

    fn simulate_or_recall(&self, case: &Case, purpose: Purpose) -> Result<Run> {
        let simulate = || -> Result<Run> {
            let mut run = simulate_quietly(&case.deployment, &case.workload, self.keep)?;
            if purpose == Purpose::Result {
                annotate(&mut run.summary, &case.deployment, &case.workload)?;
            }
            Ok(run)
        };
        // The store has no records, so a run that keeps them is always simulated.
        match &self.store {
            Some(_) if self.keep == Keep::Summary => {
                let summary = self.recall_or(case, purpose, || Ok(simulate()?.summary))?;
                Ok(Run::from_summary(summary))
            }
            Some(store) => {
                let run = simulate()?;
                store.write(&case.file_name(store, purpose)?, &run.summary)?;
                Ok(run)
            }
            None => simulate(),
        }
    }
}

impl Case {
    fn file_name(&self, store: &Store, purpose: impl Hash) -> Result<String> {
        let scenario = &self.deployment.scenario;
        store.file_name(scenario, &self.workload, (purpose, self.lengthened_by))
    }
}

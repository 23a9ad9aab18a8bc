//! Simulates one point of a sweep at one load, over its seeds.

use std::hash::Hash;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::case::{Case, Purpose};
use super::delegation::{Question, delegate};
use super::grid::{Grid, Settings};
use super::point::PointResult;
use super::store::Store;
use crate::error::{Error, Result};
use crate::metrics::{Keep, Run};
use crate::parallel;
use crate::scenario::{Deployment, Scenario, ScenarioBuilder};
use crate::twins::{annotate, warn_of_doubts};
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
        scenario_at(&self.base, settings).inspect(Scenario::warn_of_unused_keys)
    }

    pub(super) fn workload(&self, settings: &Settings) -> Result<Workload> {
        Workload::new(&self.scenario(settings)?)
    }

    /// The engine must accept it, and in a search it must keep within the search's GPUs.
    pub(super) fn deploy(&self, settings: &Settings) -> Result<Deployment> {
        let scenario = self.scenario(settings)?;
        // Many of a search's candidates do not fit, and only those that are shown get advice.
        let deployment = if self.grid.aim().is_search() {
            scenario.deploy_without_advice()?
        } else {
            scenario.deploy()?
        };
        if self.grid.engine_checks {
            deployment.require_that_it_starts()?;
        }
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
        let seeds = Vec::from_iter(0..self.grid.seeds);
        let runs = parallel::map(&seeds, |&nth| {
            self.simulate_or_recall(&self.case(deployment, workload, nth, times)?, purpose)
        });
        let runs = runs.into_iter().collect::<Result<Vec<Run>>>()?;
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
            sizing: None,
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
                // Only an interval takes further simulations.
                if deployment.scenario.wants_interval()
                    && let Some(summary) = delegate(&case, Question::Summary(Purpose::Result))
                {
                    return Ok(summary);
                }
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
        Ok(Case::new(
            deployment.clone(),
            &workload.with_seed(seed)?,
            times,
        ))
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
        let file_name = file_name(store, case, purpose)?;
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
        if self.keep == Keep::Summary {
            let simulate = || match delegate(case, Question::Summary(purpose)) {
                Some(summary) => Ok(summary),
                None => Ok(case.simulate(purpose, Keep::Summary)?.summary),
            };
            return Ok(Run::from_summary(self.recall_or(case, purpose, simulate)?));
        }
        // The store has no records, so a run that keeps them is always simulated.
        let run = case.simulate(purpose, self.keep)?;
        if let Some(store) = &self.store {
            store.write(&file_name(store, case, purpose)?, &run.summary)?;
        }
        Ok(run)
    }
}

fn file_name(store: &Store, case: &Case, purpose: impl Hash) -> Result<String> {
    let scenario = &case.deployment.scenario;
    store.file_name(scenario, &case.workload, (purpose, case.lengthened_by))
}

//! Rules candidates out at a load without simulating each of them.

use std::collections::{BTreeMap, HashMap};

use super::bound::has_bound;
use super::candidates::sorted_text;
use super::evaluation::{attempt, try_map};
use super::evaluator::Evaluator;
use super::grid::Settings;
use super::load_axis::LoadAxis;
use super::trial::Trial;
use crate::error::Result;

/// A candidate of a search that can be deployed.
pub(super) struct Candidate<'a> {
    /// Its place among them all.
    pub(super) index: usize,
    pub(super) settings: &'a Settings,
    /// A load that it cannot exceed, by the cost model.
    pub(super) ceiling: f64,
    /// The rung that the cost model suggests for it.
    pub(super) first_guess: i32,
    /// What it shares with the split candidates that differ only in their decode workers.
    prefill_group: Option<Vec<String>>,
}

impl<'a> Candidate<'a> {
    pub(super) fn new(index: usize, settings: &'a Settings, trial: &Trial) -> Self {
        let scenario = &trial.deployment.scenario;
        let ceiling = match trial.max_request_rate() {
            Some(rate) if has_bound(scenario) => rate,
            _ => f64::MAX,
        };
        // Prefill workers get the same prompts whoever decodes, unless a client waits for an answer before it sends.
        let is_split = trial.deployment.groups.len() > 1;
        let is_by_rate = trial.axis == LoadAxis::Rate;
        let mut prefill_group = None;
        if is_split
            && is_by_rate
            && !trial.workload.has_conversations()
            && !scenario.uses_closures()
        {
            let mut shared = settings.clone();
            shared.retain(|key, _| !key.starts_with("decode."));
            prefill_group = Some(sorted_text(&shared));
        }
        Self {
            index,
            settings,
            ceiling,
            first_guess: trial.first_guess(),
            prefill_group,
        }
    }
}

/// Remembers which loads each prefill group is too slow for.
pub(super) struct Sieve<'a> {
    evaluator: &'a Evaluator,
    axis: LoadAxis,
    /// A run is given up at this excess of misses.
    pub(super) max_excess: f64,
    /// For each prefill group, the rungs that were tried, and whether it was hopeless there.
    prefill_groups: HashMap<Vec<String>, BTreeMap<i32, bool>>,
}

impl<'a> Sieve<'a> {
    pub(super) fn new(evaluator: &'a Evaluator, axis: LoadAxis, max_excess: f64) -> Self {
        Self {
            evaluator,
            axis,
            max_excess,
            prefill_groups: HashMap::new(),
        }
    }

    /// Those of `candidates` whose ceiling is no lower than `rung`, and whose prefill workers alone might take it.
    pub(super) fn hopeful<'c>(
        &mut self,
        candidates: &[&'c Candidate<'c>],
        rung: i32,
    ) -> Result<Vec<&'c Candidate<'c>>> {
        let mut hopeful = candidates.to_vec();
        hopeful.retain(|candidate| candidate.ceiling >= self.axis.load_at(rung));

        let mut untried = BTreeMap::new();
        for &candidate in &hopeful {
            if let Some(group) = &candidate.prefill_group
                && self.is_hopeless(group, rung).is_none()
            {
                untried.entry(group).or_insert(candidate);
            }
        }
        let untried = Vec::from_iter(untried);
        let verdicts = try_map(&untried, |(_, candidate)| {
            attempt(|| {
                self.prefill_alone(candidate)?
                    .is_hopeless(rung, self.max_excess)
            })
        })?;
        for ((group, _), verdict) in untried.into_iter().zip(verdicts) {
            let rungs = self.prefill_groups.entry(group.clone()).or_default();
            rungs.insert(rung, verdict.unwrap_or(false));
        }

        hopeful.retain(|candidate| match &candidate.prefill_group {
            Some(group) => self.is_hopeless(group, rung) != Some(true),
            None => true,
        });
        Ok(hopeful)
    }

    /// A group that is hopeless at one load is so at any higher. `None` if it has to be tried.
    fn is_hopeless(&self, group: &[String], rung: i32) -> Option<bool> {
        let rungs = self.prefill_groups.get(group)?;
        if rungs.range(..=rung).any(|(_, &is_hopeless)| is_hopeless) {
            return Some(true);
        }
        rungs.get(&rung).copied()
    }

    /// The prefill workers answer with their first token at once. Transfers and decode workers can only add to that.
    fn prefill_alone(&self, candidate: &Candidate) -> Result<Trial<'a>> {
        let Trial {
            deployment,
            workload,
            ..
        } = self.evaluator.trial(self.axis, candidate.settings)?;
        let deployment = deployment.without_decode_workers();
        Ok(Trial::new(
            self.evaluator,
            self.axis,
            deployment,
            workload.prompts_only()?,
        ))
    }
}

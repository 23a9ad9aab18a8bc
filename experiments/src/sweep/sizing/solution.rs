//! One family's counts as simulated, and at the two ends of the simulator's range.

use super::counts::{CountSearch, Enough, rounded};
use super::family::{Candidate, Family};
use crate::error::Result;
use crate::metrics::Summary;
use crate::sweep::case::Purpose;
use crate::sweep::evaluator::Evaluator;
use crate::sweep::search::max_excess_beside;
use crate::sweep::trial::Trial;
use crate::twins::Assessment;

/// A split's safe counts are looked for up to so many times its expected cost.
pub(super) const SAFE_SPLIT_MARGIN: f64 = 2.0;

/// A family that meets the SLO.
pub(super) struct Solution {
    pub(super) family: Family,
    pub(super) expected: Enough,
    /// The slowdowns at the fast and at the slow end of its range. `None` if it has no range.
    pub(super) slowdowns: Option<[f64; 2]>,
    /// `None` if it misses the SLO at the slow end.
    pub(super) safe: Option<Enough>,
}

/// A family is of interest if it keeps within either cost.
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub(super) expected_cost: f64,
    pub(super) safe_cost: Option<f64>,
    /// A run is given up at this excess of misses.
    pub(super) max_excess: Option<f64>,
}

impl Solution {
    pub(super) fn expected_cost(&self) -> f64 {
        self.family.cost(&self.expected.counts)
    }

    pub(super) fn safe_cost(&self) -> Option<f64> {
        Some(self.family.cost(&self.safe.as_ref()?.counts))
    }

    /// The lower the better. Of those that cost the same, the simpler is, and then that with the more to spare.
    pub(super) fn rank(&self) -> [f64; 4] {
        let chosen = self.safe.as_ref().unwrap_or(&self.expected);
        [
            self.safe_cost().map_or(f64::INFINITY, rounded),
            rounded(self.expected_cost()),
            self.family.roles.len() as f64,
            -chosen.taken.attainment,
        ]
    }
}

impl Evaluator {
    /// `None` if it is beyond the `bounds`.
    pub(super) fn solve(&self, candidate: &Candidate, bounds: Bounds) -> Result<Option<Solution>> {
        let family = &candidate.family;
        let Some(expected) = self.expected_within(candidate, bounds)? else {
            return Ok(None);
        };
        let trial = self.trial_at_own_load(&family.settings(&expected.counts), 1.0)?;
        let mut slowdowns = None;
        if has_range(&trial) {
            let result =
                self.simulate_seeds(&trial.deployment, &trial.workload, 1, Purpose::Ranking)?;
            slowdowns = slowdowns_of(&trial, &result.runs[0].summary);
        }
        let mut safe = Some(expected.clone());
        if let Some([_, slow]) = slowdowns {
            let start = (slow * f64::from(expected.counts[0])).ceil() as u32;
            let max_cost = match family.roles[..] {
                [_] => f64::MAX,
                _ => (SAFE_SPLIT_MARGIN * family.cost(&expected.counts))
                    .max(bounds.safe_cost.unwrap_or(0.0)),
            };
            let search = self.count_search(family, slow, bounds.max_excess);
            safe = search.cheapest(&expected.counts, start, max_cost)?;
        }
        Ok(Some(Solution {
            family: family.clone(),
            expected,
            slowdowns,
            safe,
        }))
    }

    /// A run that meets the SLO takes far longer than one that fails, so each cost is tried as a bound of its own.
    fn expected_within(&self, candidate: &Candidate, bounds: Bounds) -> Result<Option<Enough>> {
        let Candidate { family, least } = candidate;
        let cheapest = |slowdown: f64, max_cost: f64| {
            let search = self.count_search(family, slowdown, bounds.max_excess);
            search.cheapest(least, family.roles[0].guess, max_cost)
        };
        if let Some(expected) = cheapest(1.0, bounds.expected_cost)? {
            return Ok(Some(expected));
        }
        let Some(safe_cost) = bounds.safe_cost.filter(|&cost| family.cost(least) <= cost) else {
            return Ok(None);
        };
        let Some(slow) = self.least_slow_end(candidate)? else {
            return Ok(None);
        };
        match cheapest(slow, safe_cost)? {
            Some(slowed) => Ok(cheapest(1.0, family.cost(&slowed.counts))?.or(Some(slowed))),
            None => Ok(None),
        }
    }

    /// That of the best grade that it can have, which is the grade before any run has shown a doubt.
    fn least_slow_end(&self, candidate: &Candidate) -> Result<Option<f64>> {
        let trial = self.trial_at_own_load(&candidate.family.settings(&candidate.least), 1.0)?;
        if !has_range(&trial) {
            return Ok(None);
        }
        Ok(slowdowns_of(&trial, &Summary::default()).map(|[_, slow]| slow))
    }

    /// Its counts at the fast end of its range. `None` if it has no range.
    pub(super) fn at_best(&self, solution: &Solution) -> Result<Option<Enough>> {
        let Solution {
            family, expected, ..
        } = solution;
        let Some([fast, _]) = solution.slowdowns else {
            return Ok(None);
        };
        let least = vec![1; family.roles.len()];
        let start = (fast * f64::from(expected.counts[0])) as u32;
        let search = self.count_search(family, fast, Some(max_excess_beside(expected.taken)));
        let fewer = search.cheapest(&least, start, solution.expected_cost())?;
        Ok(Some(fewer.unwrap_or_else(|| expected.clone())))
    }

    fn count_search<'a>(
        &'a self,
        family: &'a Family,
        slowdown: f64,
        max_excess: Option<f64>,
    ) -> CountSearch<'a> {
        CountSearch {
            evaluator: self,
            family,
            slowdown,
            max_excess: max_excess.filter(|_| !self.grid.exhaustive),
        }
    }
}

fn has_range(trial: &Trial) -> bool {
    let scenario = &trial.deployment.scenario;
    scenario.wants_interval() && !scenario.has_own_step_cost()
}

/// The ends of the range of the simulator's error in speed, for the grade that a run with this `summary` has.
fn slowdowns_of(trial: &Trial, summary: &Summary) -> Option<[f64; 2]> {
    let assessment = Assessment::of(&trial.deployment, &trial.workload);
    let grade = assessment.evidence(summary).grade;
    assessment.errors(grade).map(|errors| errors.tpot)
}

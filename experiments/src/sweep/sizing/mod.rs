//! Finds the cheapest deployment that keeps up the scenario's own traffic within the SLO.
//!
//! A `family` is a deployment but for its replicas. The `counts` of each combined one are searched for first. The best of
//! them then bounds the `splits` into prefill and decode. A family's safe counts are those that it needs if it is as slow
//! as the simulator's range allows.

mod binding;
mod counts;
mod family;
mod splits;

use indicatif::ProgressBar;

use self::counts::{COST_TOLERANCE, CountSearch, Enough};
use self::family::{Family, Shelf};
use self::splits::{Floors, Split};
use super::case::Purpose;
use super::evaluation::{attempt, try_map};
use super::evaluator::Evaluator;
use super::grid::Settings;
use super::point::{Point, Size, Sizing};
use super::search::max_excess_beside;
use crate::error::{Error, Result};
use crate::progress;
use crate::twins::Assessment;

/// The best so many families are reported.
const MAX_REPORTED: usize = 5;
/// A family is searched as far as so many times the cheapest one's cost, if it is combined and if it is split.
const COMBINED_MARGIN: f64 = 1.5;
const SPLIT_MARGIN: f64 = 1.25;
/// A small deployment's runners-up may cost so many of its replicas more, whatever those margins.
const MARGIN_IN_REPLICAS: f64 = 3.0;
/// A split's safe counts are looked for up to so many times its expected cost.
const SAFE_SPLIT_MARGIN: f64 = 2.0;
/// Families are searched this many at a time, whatever the threads, so that these have no effect on the result.
const FAMILIES_PER_ROUND: usize = 4;

/// A family that meets the SLO.
struct Sized {
    family: Family,
    expected: Enough,
    /// The slowdowns at the fast and at the slow end of its range. `None` if it has no range.
    slowdowns: Option<[f64; 2]>,
    /// `None` if it misses the SLO at the slow end.
    safe: Option<Enough>,
}

impl Sized {
    fn expected_cost(&self) -> f64 {
        self.family.cost(&self.expected.counts)
    }

    fn safe_cost(&self) -> Option<f64> {
        Some(self.family.cost(&self.safe.as_ref()?.counts))
    }

    /// The lower the better. Of those that cost the same, the simpler is, and then that with the more to spare.
    fn rank(&self) -> [f64; 4] {
        let rounded = |cost: f64| (cost / COST_TOLERANCE.sqrt()).round();
        let chosen = self.safe.as_ref().unwrap_or(&self.expected);
        let safe_cost = self.safe_cost().map_or(f64::INFINITY, rounded);
        [
            safe_cost,
            rounded(self.expected_cost()),
            self.family.roles.len() as f64,
            -chosen.taken.attainment,
        ]
    }
}

struct Sizer<'a> {
    evaluator: &'a Evaluator,
    /// The best first.
    sized: Vec<Sized>,
    infeasible: Vec<Point>,
    pruned: Vec<Settings>,
    progress: ProgressBar,
}

impl Evaluator {
    /// Returns the points, the best first and the infeasible last, and the families that cost too much.
    pub(super) fn size(&self) -> Result<(Vec<Point>, Vec<Settings>)> {
        let mut infeasible = Vec::new();
        let shelves = self.shelves(&mut infeasible)?;
        let mut sizer = Sizer {
            evaluator: self,
            sized: Vec::new(),
            infeasible,
            pruned: Vec::new(),
            progress: progress::bar(0, "layouts"),
        };
        sizer.size_combined(&shelves)?;
        sizer.size_splits(&shelves)?;

        let dearer = sizer.sized.split_off(MAX_REPORTED.min(sizer.sized.len()));
        sizer.pruned.extend(
            dearer
                .iter()
                .map(|each| each.family.settings(&each.expected.counts)),
        );
        let numbered = Vec::from_iter(sizer.sized.iter().enumerate());
        let cheapest = numbered
            .iter()
            .min_by(|a, b| a.1.expected_cost().total_cmp(&b.1.expected_cost()));
        let cheapest = cheapest.map(|&(index, _)| index);
        let mut points = try_map(&numbered, |&(index, sized)| {
            self.point_of(sized, index == 0, Some(index) == cheapest)
        })?;
        for (point, sized) in points.iter_mut().zip(&sizer.sized).skip(1) {
            point.tied = sized.rank()[0] == sizer.sized[0].rank()[0] && sized.safe.is_some();
        }
        points.extend(sizer.infeasible);
        Ok((points, sizer.pruned))
    }

    /// A family at its safe counts, or else at the expected ones. Only the winner's runs get intervals, and only the
    /// `cheapest` as simulated is searched at the fast end, since each takes further runs.
    fn point_of(&self, sized: &Sized, is_winner: bool, is_cheapest: bool) -> Result<Point> {
        let Sized {
            family, expected, ..
        } = sized;
        let (chosen, slowdown) = match (&sized.safe, sized.slowdowns) {
            (Some(safe), Some([_, slow])) => (safe, slow),
            _ => (expected, 1.0),
        };
        let settings = family.settings(&chosen.counts);
        let size = |enough: &Enough| Size {
            settings: family.settings(&enough.counts),
            num_gpus: family.gpus(&enough.counts),
            cost: family.cost(&enough.counts),
        };
        let result = attempt(|| {
            let at_best = if is_cheapest {
                self.at_best(sized)?
            } else {
                None
            };
            let times = chosen.taken.lengthened_by;
            let purpose = if is_winner {
                Purpose::Result
            } else {
                Purpose::Ranking
            };
            let trial = self.trial_at_own_load(&settings, 1.0)?;
            let mut result =
                self.simulate_seeds(&trial.deployment, &trial.workload, times, purpose)?;
            result.sizing = Some(Sizing {
                at_best: at_best.as_ref().map(size),
                expected: size(expected),
                safe: sized.safe.as_ref().map(size),
                bound_by: self.what_binds(family, &chosen.counts, slowdown, times)?,
            });
            Ok(result)
        })?;
        Ok(Point::new(&settings, result))
    }

    /// Its counts at the fast end of its range. `None` if it has no range.
    fn at_best(&self, sized: &Sized) -> Result<Option<Enough>> {
        let Some([fast, _]) = sized.slowdowns else {
            return Ok(None);
        };
        let least = vec![1; sized.family.roles.len()];
        let start = (fast * f64::from(sized.expected.counts[0])) as u32;
        let search = self.count_search(
            &sized.family,
            fast,
            Some(max_excess_beside(sized.expected.taken)),
        );
        let fewer = search.cheapest(&least, start, sized.expected_cost())?;
        Ok(Some(fewer.unwrap_or_else(|| sized.expected.clone())))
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

    /// `None` if it needs more than `max_cost`.
    fn size_family(
        &self,
        split: &Split,
        max_cost: f64,
        max_excess: Option<f64>,
    ) -> Result<Option<Sized>> {
        let Split { family, least } = split;
        let search = self.count_search(family, 1.0, max_excess);
        let Some(expected) = search.cheapest(least, family.roles[0].guess, max_cost)? else {
            return Ok(None);
        };
        let slowdowns = self.slowdowns(family, &expected)?;
        let mut safe = Some(expected.clone());
        if let Some([_, slow]) = slowdowns {
            let start = (slow * f64::from(expected.counts[0])).ceil() as u32;
            let search = self.count_search(family, slow, max_excess);
            safe = match family.roles[..] {
                [_] => search.cheapest(&expected.counts, start, f64::MAX)?,
                _ => search.cheapest(
                    &expected.counts,
                    start,
                    SAFE_SPLIT_MARGIN * family.cost(&expected.counts),
                )?,
            };
        }
        Ok(Some(Sized {
            family: family.clone(),
            expected,
            slowdowns,
            safe,
        }))
    }

    /// The ends of the range of the simulator's error in speed, for the grade that this deployment has.
    fn slowdowns(&self, family: &Family, enough: &Enough) -> Result<Option<[f64; 2]>> {
        let trial = self.trial_at_own_load(&family.settings(&enough.counts), 1.0)?;
        let scenario = &trial.deployment.scenario;
        if !scenario.wants_interval() || scenario.has_own_step_cost() {
            return Ok(None);
        }
        let result =
            self.simulate_seeds(&trial.deployment, &trial.workload, 1, Purpose::Ranking)?;
        let assessment = Assessment::of(&trial.deployment, &trial.workload);
        let grade = assessment.evidence(&result.runs[0].summary).grade;
        Ok(assessment.errors(grade).map(|errors| errors.tpot))
    }
}

impl Sizer<'_> {
    fn size_combined(&mut self, shelves: &[Shelf]) -> Result<()> {
        let mut candidates = Vec::new();
        for shelf in shelves {
            for replica in &shelf.combined {
                let family = Family {
                    common: shelf.common.clone(),
                    roles: vec![replica.clone()],
                };
                candidates.push(Split {
                    family,
                    least: vec![1],
                });
            }
        }
        let guessed_cost = |each: &Split| each.family.cost(&[each.family.roles[0].guess]);
        candidates.sort_by(|a, b| guessed_cost(a).total_cmp(&guessed_cost(b)));
        self.progress.inc_length(candidates.len() as u64);
        // The likeliest goes alone, to give the others a bound.
        let (first, others) = candidates.split_at(candidates.len().min(1));
        for round in [first].into_iter().chain(others.chunks(FAMILIES_PER_ROUND)) {
            self.size_round(round, self.max_combined_cost(), None)?;
        }
        Ok(())
    }

    /// Where no replica serves whole requests within the SLO even when it is all but idle, no split is tried.
    fn size_splits(&mut self, shelves: &[Shelf]) -> Result<()> {
        let Some(leader) = self.sized.first() else {
            return Ok(());
        };
        let max_excess = max_excess_beside(leader.expected.taken);
        let floors = Floors {
            evaluator: self.evaluator,
            leader: (&leader.family.roles[0], leader.expected.counts[0]),
            max_cost: self.max_split_cost(),
            max_excess,
        };
        let mut candidates = Vec::new();
        for shelf in shelves {
            candidates.extend(floors.splits_of(shelf)?);
        }
        let least_cost = |each: &Split| each.family.cost(&each.least);
        candidates.sort_by(|a, b| least_cost(a).total_cmp(&least_cost(b)));
        self.progress.inc_length(candidates.len() as u64);
        for round in candidates.chunks(FAMILIES_PER_ROUND) {
            self.size_round(round, self.max_split_cost(), Some(max_excess))?;
        }
        Ok(())
    }

    fn size_round(
        &mut self,
        round: &[Split],
        max_cost: f64,
        max_excess: Option<f64>,
    ) -> Result<()> {
        let evaluator = self.evaluator;
        let results = try_map(round, |split| {
            attempt(
                || match evaluator.size_family(split, max_cost, max_excess)? {
                    None if is_hopeless(&split.family, max_cost) => {
                        Err(evaluator.misses_with_any_count(&split.family)?)
                    }
                    sized => Ok(sized),
                },
            )
        })?;
        for (split, result) in round.iter().zip(results) {
            match result {
                Ok(Some(sized)) => self.sized.push(sized),
                Ok(None) => self.pruned.push(split.family.settings(&[])),
                Err(reason) => self.infeasible.push(Point::new(
                    &split.family.settings(&split.least),
                    Err(reason),
                )),
            }
        }
        self.sized.sort_by(|a, b| {
            a.rank()
                .partial_cmp(&b.rank())
                .expect("costs and shares are numbers")
        });
        self.progress.inc(round.len() as u64);
        Ok(())
    }

    /// The lowest first.
    fn expected_costs(&self) -> Vec<f64> {
        let mut costs = Vec::from_iter(self.sized.iter().map(Sized::expected_cost));
        costs.sort_by(f64::total_cmp);
        costs
    }

    /// A family that is expected to cost more than the safe choice cannot be that.
    fn max_combined_cost(&self) -> f64 {
        let Some(safe) = self.sized.first().and_then(Sized::safe_cost) else {
            return f64::MAX;
        };
        let cheapest = self.expected_costs()[0];
        let replica = self.sized[0].family.roles[0].cost;
        safe.max(COMBINED_MARGIN * cheapest)
            .max(cheapest + MARGIN_IN_REPLICAS * replica)
    }

    /// Splits are many, and no surer than the others, so one must also be expected among the reported families.
    fn max_split_cost(&self) -> f64 {
        let costs = self.expected_costs();
        let safe = self.sized[0].safe_cost().unwrap_or(0.0);
        let last_reported = costs
            .get(MAX_REPORTED - 1)
            .map_or(f64::MAX, |cost| cost * (1.0 - 2.0 * COST_TOLERANCE));
        safe.max(SPLIT_MARGIN * costs[0]).min(last_reported)
    }
}

/// Whether a combined family that has failed within `max_cost` was tried with as many replicas as are of any use.
fn is_hopeless(family: &Family, max_cost: f64) -> bool {
    matches!(&family.roles[..], [replica] if family.cost(&[replica.max_count]) <= max_cost)
}

impl Evaluator {
    fn misses_with_any_count(&self, family: &Family) -> Result<Error> {
        let count = family.roles[0].max_count;
        let cause = self.what_fails(family, &[count], 1.0, 1)?;
        Ok(Error::no_result(format!(
            "it misses the SLO by {cause}: even {count} replicas do; loosen [slo], or list other GPUs"
        )))
    }
}

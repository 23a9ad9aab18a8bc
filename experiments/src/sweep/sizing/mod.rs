//! Finds the cheapest deployment that keeps up the scenario's own traffic within the SLO.
//!
//! A `family` is a deployment but for its replicas. The `counts` of each combined one are searched for first. The best of
//! them then bounds the `splits` into prefill and decode. The safe counts of a `solution` are those that it needs if it is
//! as slow as the simulator's range allows.

mod binding;
mod counts;
mod family;
mod solution;
mod splits;

use indicatif::ProgressBar;

use self::counts::{Enough, less_than};
use self::family::{Candidate, Family, Shelf};
use self::solution::{Bounds, SAFE_SPLIT_MARGIN, Solution};
use self::splits::Floors;
use super::case::Purpose;
use super::evaluation::{attempt, try_map};
use super::evaluator::Evaluator;
use super::grid::Settings;
use super::point::{Point, Size, Sizing};
use super::search::max_excess_beside;
use crate::error::Result;
use crate::progress;

/// The best so many families are reported, and the cheapest as simulated.
const MAX_REPORTED: usize = 5;
/// A combined family is searched as far as so many times the cheapest one's cost.
const COMBINED_MARGIN: f64 = 1.5;
/// A small deployment's runners-up may cost so many of its replicas more, whatever that margin.
const MARGIN_IN_REPLICAS: f64 = 3.0;
/// Families are searched this many at a time, whatever the threads, so that these have no effect on the result.
const FAMILIES_PER_ROUND: usize = 4;

struct Sizer<'a> {
    evaluator: &'a Evaluator,
    /// The best first.
    solutions: Vec<Solution>,
    infeasible: Vec<Point>,
    pruned: Vec<Settings>,
    progress: ProgressBar,
}

impl Evaluator {
    /// Returns the points, the best first and the infeasible last, and the families that cost too much.
    pub(super) fn size(&self) -> Result<(Vec<Point>, Vec<Settings>)> {
        let mut infeasible = Vec::new();
        let shelves = self.shelves(&mut infeasible)?;
        warn_of_unequal_profiles(&shelves);
        let mut sizer = Sizer {
            evaluator: self,
            solutions: Vec::new(),
            infeasible,
            pruned: Vec::new(),
            progress: progress::bar(0, "layouts"),
        };
        sizer.size_combined(&shelves)?;
        sizer.size_splits(&shelves)?;

        let cheapest = sizer.cheapest().map(|(index, _)| index);
        let (reported, dearer): (Vec<_>, Vec<_>) = (sizer.solutions.iter().enumerate())
            .partition(|&(index, _)| index < MAX_REPORTED || Some(index) == cheapest);
        for (_, solution) in dearer {
            sizer
                .pruned
                .push(solution.family.settings(&solution.expected.counts));
        }
        let mut points = try_map(&reported, |&(index, solution)| {
            self.point_of(solution, index == 0, Some(index) == cheapest)
        })?;
        for (point, (_, solution)) in points.iter_mut().zip(&reported).skip(1) {
            point.tied =
                solution.safe.is_some() && solution.rank()[0] == sizer.solutions[0].rank()[0];
        }
        points.extend(sizer.infeasible);
        Ok((points, sizer.pruned))
    }

    /// A family at its safe counts, or else at the expected ones. Only the winner's runs get intervals, and only the
    /// `cheapest` as simulated is searched at the fast end, since each takes further runs.
    fn point_of(&self, solution: &Solution, is_winner: bool, is_cheapest: bool) -> Result<Point> {
        let Solution {
            family, expected, ..
        } = solution;
        let (chosen, slowdown) = match (&solution.safe, solution.slowdowns) {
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
                self.at_best(solution)?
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
                safe: solution.safe.as_ref().map(size),
                bound_by: self.what_binds(family, &chosen.counts, slowdown, times)?,
            });
            Ok(result)
        })?;
        Ok(Point::new(&settings, result))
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
                candidates.push(Candidate {
                    family,
                    least: vec![1],
                });
            }
        }
        let guessed_cost = |each: &Candidate| each.family.cost(&[each.family.roles[0].guess]);
        candidates.sort_by(|a, b| guessed_cost(a).total_cmp(&guessed_cost(b)));
        self.progress.inc_length(candidates.len() as u64);
        // The likeliest goes alone, to give the others a bound.
        let (first, others) = candidates.split_at(candidates.len().min(1));
        for round in [first].into_iter().chain(others.chunks(FAMILIES_PER_ROUND)) {
            let bounds = Bounds {
                expected_cost: self.max_combined_cost(),
                safe_cost: None,
                max_excess: None,
            };
            self.size_round(round, bounds)?;
        }
        Ok(())
    }

    /// Where no replica serves whole requests within the SLO even when it is all but idle, no split is tried.
    fn size_splits(&mut self, shelves: &[Shelf]) -> Result<()> {
        let Some(leader) = self.solutions.first() else {
            return Ok(());
        };
        let max_excess = max_excess_beside(leader.expected.taken);
        let floors = Floors {
            evaluator: self.evaluator,
            leader: (&leader.family.roles[0], leader.expected.counts[0]),
            max_cost: self.max_safe_split_cost(),
            max_excess,
        };
        let mut candidates = Vec::new();
        for shelf in shelves {
            candidates.extend(floors.splits_of(shelf)?);
        }
        let least_cost = |each: &Candidate| each.family.cost(&each.least);
        candidates.sort_by(|a, b| least_cost(a).total_cmp(&least_cost(b)));
        self.progress.inc_length(candidates.len() as u64);
        for round in candidates.chunks(FAMILIES_PER_ROUND) {
            // Splits are many, so one must beat the cheapest as simulated, or the safe choice.
            let bounds = Bounds {
                expected_cost: less_than(self.lowest_expected_cost()),
                safe_cost: Some(self.max_safe_split_cost()),
                max_excess: Some(max_excess),
            };
            self.size_round(round, bounds)?;
        }
        Ok(())
    }

    fn size_round(&mut self, round: &[Candidate], bounds: Bounds) -> Result<()> {
        let evaluator = self.evaluator;
        let results = try_map(round, |candidate| {
            let family = &candidate.family;
            attempt(|| match evaluator.solve(candidate, bounds)? {
                None if is_hopeless(family, bounds.expected_cost) => {
                    Err(evaluator.why_no_count_does(family)?)
                }
                solution => Ok(solution),
            })
        })?;
        for (Candidate { family, least }, result) in round.iter().zip(results) {
            match result {
                Ok(Some(solution)) => self.solutions.push(solution),
                Ok(None) => self.pruned.push(family.settings(&[])),
                Err(reason) => self
                    .infeasible
                    .push(Point::new(&family.settings(least), Err(reason))),
            }
        }
        self.solutions.sort_by(|a, b| {
            a.rank()
                .partial_cmp(&b.rank())
                .expect("costs and shares are numbers")
        });
        self.progress.inc(round.len() as u64);
        Ok(())
    }

    /// As simulated, with its place among the solutions.
    fn cheapest(&self) -> Option<(usize, &Solution)> {
        let solutions = self.solutions.iter().enumerate();
        solutions.min_by(|a, b| a.1.expected_cost().total_cmp(&b.1.expected_cost()))
    }

    fn lowest_expected_cost(&self) -> f64 {
        self.cheapest()
            .map_or(f64::MAX, |(_, solution)| solution.expected_cost())
    }

    /// A family that is expected to cost more than the safe choice cannot be that.
    fn max_combined_cost(&self) -> f64 {
        let Some(safe) = self.solutions.first().and_then(Solution::safe_cost) else {
            return f64::MAX;
        };
        let cheapest = self.lowest_expected_cost();
        let replica = self.solutions[0].family.roles[0].cost;
        safe.max(COMBINED_MARGIN * cheapest)
            .max(cheapest + MARGIN_IN_REPLICAS * replica)
    }

    fn max_safe_split_cost(&self) -> f64 {
        match self.solutions[0].safe_cost() {
            Some(cost) => less_than(cost),
            None => SAFE_SPLIT_MARGIN * self.lowest_expected_cost(),
        }
    }
}

/// Whether a combined family that has failed within `max_cost` was tried with as many replicas as are of any use.
fn is_hopeless(family: &Family, max_cost: f64) -> bool {
    matches!(&family.roles[..], [replica] if family.cost(&[replica.max_count]) <= max_cost)
}

fn warn_of_unequal_profiles(shelves: &[Shelf]) {
    let replicas = || shelves.iter().flat_map(|shelf| &shelf.combined);
    if replicas().any(|each| each.is_calibrated) && replicas().any(|each| !each.is_calibrated) {
        tracing::warn!(
            "only some of the GPUs were calibrated on your server, so the others lack its overheads and may look better than they are"
        );
    }
}

//! Finds the candidate that takes the most load. Short runs pick a favourite, whose load is then measured in full. Any
//! other is measured only if it takes nearly as much.

use indicatif::ProgressBar;

use super::capacity::Taken;
use super::evaluation::{attempt, try_map};
use super::evaluator::Evaluator;
use super::grid::Settings;
use super::ladder::{MAX_FALL_FACTOR, Reach};
use super::load_axis::{LoadAxis, rung_of};
use super::max_load::{STRIDE_FROM_GUESS, STRIDE_FROM_NEARBY};
use super::point::Point;
use super::run_length::Effort;
use super::sieve::{Candidate, Sieve};
use crate::error::Result;

/// Candidates are simulated this many at a time, whatever the threads, so that these have no effect on the result.
const CANDIDATES_PER_ROUND: usize = 16;
/// Loads this many rungs apart cannot be told from each other by one run.
const RUNGS_OF_DOUBT: i32 = 2;
/// The excess of misses at which a candidate is not the favourite. A mistake here only costs time.
const MAX_EXCESS_OF_FAVOURITE: f64 = 4.0;
/// The excess at which a candidate is ruled out, and how many times the leader's own that is at least. A burst or a cold
/// cache gives the leader an excess too, from which it has recovered.
const MAX_EXCESS: f64 = 7.0;
const EXCESS_OVER_LEADERS: f64 = 1.5;

/// The excess of misses at which a candidate is ruled out, if the `leader` took its load so.
pub(super) fn max_excess_beside(leader: Taken) -> f64 {
    MAX_EXCESS.max(EXCESS_OVER_LEADERS * leader.worst_excess)
}

/// What it takes to be measured in full.
struct Bar<'a> {
    best_load: f64,
    rung: i32,
    sieve: Sieve<'a>,
}

struct Search<'a> {
    evaluator: &'a Evaluator,
    axis: LoadAxis,
    /// `None` until a candidate has a most load.
    bar: Option<Bar<'a>>,
    /// For each candidate that was measured, or is infeasible.
    points: Vec<Option<Point>>,
}

impl Evaluator {
    /// Returns the points that were evaluated, and the candidates that cannot win or tie, each in the order of `all`.
    pub(super) fn search(
        &self,
        axis: LoadAxis,
        all: &[Settings],
        progress: &ProgressBar,
    ) -> Result<(Vec<Point>, Vec<Settings>)> {
        let mut search = Search {
            evaluator: self,
            axis,
            bar: None,
            points: all.iter().map(|_| None).collect(),
        };
        let candidates = search.deploy(all)?;
        let mut most_promising_first = Vec::from_iter(&candidates);
        most_promising_first.sort_by_key(|candidate| std::cmp::Reverse(candidate.first_guess));
        progress.inc((all.len() - candidates.len()) as u64);

        if let Some(favourite) = search.favourite(&most_promising_first)? {
            most_promising_first.retain(|candidate| candidate.index != favourite.index);
            search.measure(&[favourite])?;
            progress.inc(1);
        }
        for round in most_promising_first.chunks(CANDIDATES_PER_ROUND) {
            search.measure(round)?;
            progress.inc(round.len() as u64);
        }

        let unmeasured = all
            .iter()
            .zip(&search.points)
            .filter(|(_, point)| point.is_none());
        let pruned = unmeasured.map(|(settings, _)| settings.clone()).collect();
        Ok((search.points.into_iter().flatten().collect(), pruned))
    }
}

impl Search<'_> {
    /// Those that cannot be deployed become infeasible points.
    fn deploy<'c>(&mut self, all: &'c [Settings]) -> Result<Vec<Candidate<'c>>> {
        let numbered = Vec::from_iter(all.iter().enumerate());
        let attempts = try_map(&numbered, |&(index, settings)| {
            attempt(|| {
                Ok(Candidate::new(
                    index,
                    settings,
                    &self.evaluator.trial(self.axis, settings)?,
                ))
            })
        })?;
        let mut candidates = Vec::new();
        for (index, attempt) in attempts.into_iter().enumerate() {
            match attempt {
                Ok(candidate) => candidates.push(candidate),
                Err(reason) => self.points[index] = Some(Point::new(&all[index], Err(reason))),
            }
        }
        Ok(candidates)
    }

    /// The best by short runs. The load comes down from above, where runs are soon given up, until one takes it.
    fn favourite<'c>(&self, candidates: &[&'c Candidate<'c>]) -> Result<Option<&'c Candidate<'c>>> {
        let Some(first) = candidates.first() else {
            return Ok(None);
        };
        let lowest = self.axis.lowest_rung();
        let mut rung = first.first_guess.clamp(lowest, self.axis.highest_rung());
        let mut stride = STRIDE_FROM_GUESS;
        loop {
            let favourite = self.best_from(candidates, rung)?;
            if favourite.is_some() || rung == lowest {
                return Ok(favourite);
            }
            rung = (rung - stride).max(lowest);
            stride = (2 * stride).min(rung_of(MAX_FALL_FACTOR));
        }
    }

    /// `None` if no candidate takes `rung`. Each that does raises the load at which the rest are tried.
    fn best_from<'c>(
        &self,
        candidates: &[&'c Candidate<'c>],
        mut rung: i32,
    ) -> Result<Option<&'c Candidate<'c>>> {
        let mut sieve = Sieve::new(self.evaluator, self.axis, MAX_EXCESS_OF_FAVOURITE);
        let mut best = None;
        for round in candidates.chunks(CANDIDATES_PER_ROUND) {
            let mut takers = self.rough_takers(&mut sieve, round, rung)?;
            while let Some(taker) = takers.pop() {
                let trial = || self.evaluator.trial(self.axis, taker.settings);
                let reach = attempt(|| trial()?.rough_reach(rung, STRIDE_FROM_NEARBY))?;
                if let Ok(Reach::Rung(reached)) = reach {
                    best = Some(taker);
                    rung = self.axis.rung_above(reached + RUNGS_OF_DOUBT - 1);
                    takers = self.rough_takers(&mut sieve, &takers, rung)?;
                }
            }
        }
        Ok(best)
    }

    /// Those that take `rung` in a short run, the one with the highest attainment last.
    fn rough_takers<'c>(
        &self,
        sieve: &mut Sieve,
        candidates: &[&'c Candidate<'c>],
        rung: i32,
    ) -> Result<Vec<&'c Candidate<'c>>> {
        let hopeful = sieve.hopeful(candidates, rung)?;
        let max_excess = Some(sieve.max_excess);
        let results = try_map(&hopeful, |candidate| {
            let trial = || self.evaluator.trial(self.axis, candidate.settings);
            attempt(|| trial()?.take(rung, Effort::ROUGH, max_excess))
        })?;
        let mut takers = Vec::new();
        for (candidate, result) in hopeful.into_iter().zip(results) {
            if let Ok(Some(taken)) = result {
                takers.push((candidate, taken.attainment));
            }
        }
        takers.sort_by(|a, b| a.1.total_cmp(&b.1));
        Ok(takers.into_iter().map(|(candidate, _)| candidate).collect())
    }

    /// Finds the most load of those that clear the bar, and raises it.
    fn measure<'c>(&mut self, round: &[&'c Candidate<'c>]) -> Result<()> {
        let hopeful = match &mut self.bar {
            Some(bar) => bar.sieve.hopeful(round, bar.rung)?,
            None => round.to_vec(),
        };
        let points = try_map(&hopeful, |candidate| self.point_unless_beaten(candidate))?;
        let load_of = |point: &&Point| point.max_load().unwrap_or(0.0);
        let best = points
            .iter()
            .flatten()
            .max_by(|a, b| load_of(a).total_cmp(&load_of(b)));
        if let Some(best) = best {
            self.raise_bar(best)?;
        }
        for (candidate, point) in hopeful.into_iter().zip(points) {
            self.points[candidate.index] = point;
        }
        Ok(())
    }

    fn point_unless_beaten(&self, candidate: &Candidate) -> Result<Option<Point>> {
        let result = attempt(|| {
            let trial = self.evaluator.trial(self.axis, candidate.settings)?;
            if let Some(bar) = &self.bar
                && trial
                    .take(bar.rung, Effort::FULL, Some(bar.sieve.max_excess))?
                    .is_none()
            {
                return Ok(None);
            }
            trial.at_max_load().map(Some)
        })?;
        Ok(result
            .transpose()
            .map(|result| Point::new(candidate.settings, result)))
    }

    fn raise_bar(&mut self, point: &Point) -> Result<()> {
        let Some((load, capacity)) = point.max_load().zip(point.capacity()) else {
            return Ok(());
        };
        if self.bar.as_ref().is_some_and(|bar| bar.best_load >= load) {
            return Ok(());
        }
        let tying_load = self.evaluator.tying_load(point)?.unwrap_or(load);
        let max_excess = max_excess_beside(capacity.taken);
        self.bar = Some(Bar {
            best_load: load,
            rung: (rung_of(tying_load) - RUNGS_OF_DOUBT).max(self.axis.lowest_rung()),
            sieve: Sieve::new(self.evaluator, self.axis, max_excess),
        });
        Ok(())
    }
}

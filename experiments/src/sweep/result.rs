//! What a sweep found: its points, their Pareto front and the winner.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};

use super::evaluation::try_map;
use super::evaluator::{Evaluator, scenario_at};
use super::grid::Settings;
use super::load_axis::LoadAxis;
use super::point::{Point, PointResult};
use crate::error::Result;
use crate::progress;
use crate::scenario::{Scenario, ScenarioBuilder};

/// What a sweep is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Aim {
    /// The results of its own points.
    Grid,
    /// The deployment of so many GPUs that takes the most load.
    MostLoad,
    FewestGpus,
    Speedups,
}

impl Aim {
    /// Whether the sweep chooses the layouts itself.
    pub(crate) fn is_search(self) -> bool {
        matches!(self, Self::MostLoad | Self::FewestGpus)
    }
}

/// What a sweep found.
#[derive(Debug)]
#[non_exhaustive]
pub struct SweepResult {
    /// In the order of the grid, whose last axis varies fastest. A search for the fewest GPUs has the best first.
    pub points: Vec<Point>,
    /// Candidates of a search that cannot win or tie, and so were not simulated to the end.
    pub pruned: Vec<Settings>,
    /// What was turned up, if the most load was looked for.
    pub load_axis: Option<LoadAxis>,
    pub(crate) aim: Aim,
    /// The share of requests that must meet the SLO.
    pub(crate) attainment: f64,
    pub(crate) base: ScenarioBuilder,
}

impl Evaluator {
    /// Evaluates the points whose place in the list of them all `is_selected`.
    pub(super) fn run(&self, is_selected: impl Fn(usize) -> bool) -> Result<SweepResult> {
        let aim = self.grid.aim();
        let (points, pruned) = match aim {
            Aim::FewestGpus => self.size()?,
            _ => self.evaluate_selected(is_selected)?,
        };
        let mut result = SweepResult {
            points,
            pruned,
            load_axis: self.grid.max_load,
            aim,
            attainment: self.grid.attainment,
            base: self.base.clone(),
        };
        result.mark_pareto_front();
        if aim == Aim::MostLoad {
            self.mark_ties(&mut result)?;
        }
        if aim.is_search() {
            result.advise_on_each_cause();
        }
        self.add_ranges(&mut result)?;
        Ok(result)
    }

    /// Returns the points, and the candidates that a search has pruned.
    fn evaluate_selected(
        &self,
        is_selected: impl Fn(usize) -> bool,
    ) -> Result<(Vec<Point>, Vec<Settings>)> {
        let all = match self.grid.gpus {
            Some(gpus) => self.candidates(gpus)?,
            None => self.grid.points.clone(),
        };
        let numbered = all.into_iter().enumerate();
        let selected = numbered.filter(|&(index, _)| is_selected(index));
        let selected: Vec<Settings> = selected.map(|(_, settings)| settings).collect();
        tracing::info!("sweeping {} points", selected.len());

        let bar = progress::bar(selected.len() as u64, "points");
        if let Some(axis) = self.grid.max_load
            && self.grid.aim() == Aim::MostLoad
            && !self.grid.exhaustive
        {
            return self.search(axis, &selected, &bar);
        }
        let points = try_map(&selected, |settings| {
            let point = self.evaluate(settings);
            bar.inc(1);
            point
        })?;
        Ok((points, Vec::new()))
    }

    fn mark_ties(&self, sweep: &mut SweepResult) -> Result<()> {
        let Some(winner) = sweep.winner_index() else {
            return Ok(());
        };
        let Some(tying_load) = self.tying_load(&sweep.points[winner])? else {
            return Ok(());
        };
        for (index, point) in sweep.points.iter_mut().enumerate() {
            point.tied = index != winner && point.max_load().is_some_and(|load| load >= tying_load);
        }
        Ok(())
    }

    /// The ranges of the points whose most load was found. Each takes two more searches for that load.
    fn add_ranges(&self, sweep: &mut SweepResult) -> Result<()> {
        let mut indices: Vec<usize> = sweep.ranked().iter().map(|&(index, _)| index).collect();
        match sweep.aim {
            Aim::Grid => {}
            Aim::MostLoad | Aim::FewestGpus => indices.truncate(SweepResult::LEADING_CANDIDATES),
            // A kernel that nobody has written has no track record.
            Aim::Speedups => indices.retain(|&index| index == 0),
        }
        let results = try_map(&indices, |&index| self.with_ranges(&sweep.points[index]))?;
        for (index, result) in indices.into_iter().zip(results) {
            if let Some(result) = result {
                sweep.points[index].result = Ok(result);
            }
        }
        Ok(())
    }
}

impl SweepResult {
    /// The best so many candidates of a search get ranges, and are shown.
    pub(crate) const LEADING_CANDIDATES: usize = 12;

    /// The point that takes the most load within the SLO, or the safe choice for the fewest GPUs, if that was looked
    /// for. Otherwise the one with the most goodput per GPU or, with no SLO, throughput per GPU. A ranking of kernels
    /// has none.
    pub fn winner(&self) -> Option<&Point> {
        Some(&self.points[self.winner_index()?])
    }

    /// The whole scenario of a point: to look into, to run again, or for its
    /// [launch commands](Scenario::launch_commands). It has the first seed, and the scenario's own load.
    pub fn scenario(&self, point: &Point) -> Result<Scenario> {
        self.scenario_with(&point.settings)
    }

    pub(crate) fn scenario_with(&self, settings: &Settings) -> Result<Scenario> {
        scenario_at(&self.base, settings)
    }

    pub(crate) fn is_search(&self) -> bool {
        self.aim.is_search()
    }

    /// Pairs of a point's place and that of its baseline: the first feasible point that differs from it only in the
    /// policy, the router, the eviction policy or their parameters. There are none where each point is at its own most
    /// load.
    pub fn baselines(&self) -> Vec<(usize, usize)> {
        if self.load_axis.is_some() || self.is_search() {
            return Vec::new();
        }
        let mut first_by_conditions = HashMap::new();
        let mut pairs = Vec::new();
        for (index, _) in self.finished() {
            let settings = self.points[index].settings.iter();
            let conditions = settings.filter(|(key, _)| !is_scheduling_key(key));
            let conditions: BTreeMap<_, _> = conditions
                .map(|(key, value)| (key, value.to_string()))
                .collect();
            let baseline = *first_by_conditions.entry(conditions).or_insert(index);
            if baseline != index {
                pairs.push((index, baseline));
            }
        }
        pairs
    }

    pub(crate) fn winner_index(&self) -> Option<usize> {
        let (index, _) = match self.aim {
            Aim::Grid | Aim::MostLoad => self.contenders().min_by(|a, b| better_first(a.1, b.1))?,
            Aim::FewestGpus => self.finished().next()?,
            Aim::Speedups => return None,
        };
        Some(index)
    }

    /// The feasible points, with their places.
    pub(crate) fn finished(&self) -> impl Iterator<Item = (usize, &PointResult)> {
        let numbered = self.points.iter().enumerate();
        numbered.filter_map(|(index, point)| Some((index, point.result.as_ref().ok()?)))
    }

    /// Those in order of merit.
    pub(crate) fn ranked(&self) -> Vec<(usize, &PointResult)> {
        let mut ranked: Vec<_> = self.finished().collect();
        ranked.sort_by(|a, b| better_first(a.1, b.1));
        ranked
    }

    /// Whether enough of a point's requests are within the SLO, or there is none.
    pub(crate) fn meets_slo(&self, result: &PointResult) -> bool {
        result
            .lowest_slo_attainment()
            .is_none_or(|share| share >= self.attainment)
    }

    /// Whether the scenario's rate is one of conversations.
    pub(crate) fn counts_conversations(&self) -> bool {
        let has = |key| self.base.document.get("workload", key).is_some();
        has("turns") && !has("trace")
    }

    fn contenders(&self) -> impl Iterator<Item = (usize, &PointResult)> {
        let completes_any =
            |result: &PointResult| result.runs.iter().any(|run| run.summary.completed > 0);
        self.finished()
            .filter(move |(_, result)| completes_any(result))
    }

    fn mark_pareto_front(&mut self) {
        let mut places: Vec<(usize, FrontPlace)> = self
            .contenders()
            .filter(|(_, result)| self.meets_slo(result))
            .map(|(index, result)| (index, FrontPlace::of(result)))
            .collect();
        // From the fastest for one user down, a point is on the front if it serves more per GPU than all before it.
        places.sort_by(|a, b| b.1.partial_cmp(&a.1).unwrap_or(Ordering::Equal));
        let mut last_on_front: Option<FrontPlace> = None;
        for (index, place) in places {
            if last_on_front.is_none_or(|last| place.per_gpu > last.per_gpu || place == last) {
                self.points[index].pareto = true;
                last_on_front = Some(place);
            }
        }
    }
}

/// Whether a dotted key names a policy, a router or an eviction policy, or is a parameter of one.
pub(crate) fn is_scheduling_key(key: &str) -> bool {
    key.split('.')
        .take(2)
        .any(|part| part.ends_with("policy") || part == "router" || part == "eviction")
}

/// Tokens per second.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct FrontPlace {
    per_user: f64,
    per_gpu: f64,
}

impl FrontPlace {
    fn of(result: &PointResult) -> Self {
        Self {
            per_user: result.tokens_per_s_per_user(),
            per_gpu: result.tokens_per_s_per_gpu(),
        }
    }
}

/// By the most load, and then by goodput, or with no SLO throughput, per GPU.
fn better_first(a: &PointResult, b: &PointResult) -> Ordering {
    let merit = |result: &PointResult| {
        let per_gpu = match result.request_goodput() {
            Some(goodput) => goodput / result.num_gpus(),
            None => result.tokens_per_s_per_gpu(),
        };
        (result.max_load.unwrap_or(0.0), per_gpu)
    };
    merit(b).partial_cmp(&merit(a)).unwrap_or(Ordering::Equal)
}

//! One point of a sweep, and its figures over the seeds.

use serde::Serialize;

use super::capacity::Capacity;
use super::grid::Settings;
use crate::error::Result;
use crate::metrics::{Interval, Run, Summary};

/// The 97.5th percentile of Student's t, for one to four degrees of freedom.
const STUDENT_T: [f64; 4] = [12.706, 4.303, 3.182, 2.776];
/// Its Cornish-Fisher expansion in powers of 1 / degrees, which from five degrees on is within 0.3%.
const STUDENT_T_SERIES: [f64; 4] = [1.96, 2.372, 2.822, 2.556];

/// One combination of settings.
#[derive(Debug)]
#[non_exhaustive]
pub struct Point {
    /// What it sets on top of the scenario.
    pub settings: Settings,
    /// Its simulations, or why it is infeasible.
    pub result: Result<PointResult>,
    /// Whether it meets the SLO, if there is one, and no other such point is at least as good in tokens per GPU and per
    /// user, and better in one.
    pub pareto: bool,
    /// In a search, whether it is another than the winner and cannot be told from it.
    pub tied: bool,
}

impl Point {
    pub(super) fn new(settings: &Settings, result: Result<PointResult>) -> Self {
        tracing::debug!(
            feasible = result.is_ok(),
            "evaluated {}",
            toml::Value::from(settings.clone())
        );
        Self {
            settings: settings.clone(),
            result,
            pareto: false,
            tied: false,
        }
    }

    pub(super) fn max_load(&self) -> Option<f64> {
        self.result.as_ref().ok()?.max_load
    }

    pub(super) fn capacity(&self) -> Option<Capacity> {
        self.result.as_ref().ok()?.capacity
    }
}

/// The simulations of a feasible point.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PointResult {
    /// One for each seed, and so at least one.
    pub runs: Vec<Run>,
    /// The most load that is kept up within the SLO, where that was looked for. The runs are at that load.
    pub max_load: Option<f64>,
    /// Where 80% of measurements of that load would fall. In a search only the best candidates have it.
    pub max_load_interval: Option<[f64; 2]>,
    /// How many times as long as the scenario's workload the runs are. It is above 1 where it takes a longer run to
    /// show that `max_load` can be kept up.
    pub lengthened_by: u32,
    /// In a search for the fewest GPUs, how many this layout needs. The point has the safe number, if there is one.
    pub sizing: Option<Sizing>,
    pub(super) capacity: Option<Capacity>,
}

/// How many replicas of one layout the traffic needs. Without ranges, the expected size is the safe one.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Sizing {
    /// If it is as fast as the simulator's 80% range allows. Only the layout that is the cheapest as simulated has it.
    pub at_best: Option<Size>,
    /// As simulated.
    pub expected: Size,
    /// If it is as slow as that range allows. `None` if it then misses the SLO, with any number that was tried.
    pub safe: Option<Size>,
    /// What fails with one replica fewer, in words.
    pub bound_by: String,
}

/// One deployment of a [`Sizing`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Size {
    /// What it sets on top of the scenario.
    pub settings: Settings,
    /// Those of prefill and decode together.
    pub num_gpus: u32,
    /// Their price for an hour or, with no prices, their number.
    pub cost: f64,
}

/// A mean over the seeds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The mean.
    pub mean: f64,
    /// Half the width of its 95% confidence interval. `None` with one seed, and if the seed changes nothing.
    pub ci95: Option<f64>,
}

impl Estimate {
    pub(crate) fn of(values: &[f64], depends_on_seed: bool) -> Self {
        Self {
            mean: mean(values),
            ci95: if depends_on_seed { ci95(values) } else { None },
        }
    }
}

impl PointResult {
    /// The mean of a figure over the seeds, as in `result.mean(|summary| summary.p99_ttft_ms)`.
    pub fn mean(&self, figure: impl Fn(&Summary) -> f64) -> f64 {
        mean(&self.values(figure))
    }

    /// Half the width of that mean's 95% confidence interval. `None` with one seed, and if the seed changes nothing, as
    /// for a trace.
    pub fn ci95(&self, figure: impl Fn(&Summary) -> f64) -> Option<f64> {
        if !self.depends_on_seed() {
            return None;
        }
        ci95(&self.values(figure))
    }

    /// A figure less that of `baseline` on the same seed, which sends both the same requests. That takes most of the
    /// workload's noise out of the difference.
    pub fn difference_from(&self, baseline: &Self, figure: impl Fn(&Summary) -> f64) -> Estimate {
        let pairs = self
            .values(&figure)
            .into_iter()
            .zip(baseline.values(&figure));
        let differences: Vec<f64> = pairs.map(|(own, baseline)| own - baseline).collect();
        Estimate::of(
            &differences,
            self.depends_on_seed() || baseline.depends_on_seed(),
        )
    }

    pub(crate) fn depends_on_seed(&self) -> bool {
        self.runs
            .iter()
            .any(|run| run.summary != self.runs[0].summary)
    }

    /// The seeds' intervals, each end the mean of theirs.
    pub fn interval(&self) -> Option<Interval> {
        let intervals: Option<Vec<Interval>> =
            self.runs.iter().map(|run| run.summary.interval).collect();
        let intervals = intervals?;
        let ends = |range: fn(&Interval) -> [f64; 2]| {
            [0, 1].map(|end| {
                mean(&Vec::from_iter(
                    intervals.iter().map(|each| range(each)[end]),
                ))
            })
        };
        Some(Interval {
            mean_ttft_ms: ends(|each| each.mean_ttft_ms),
            mean_tpot_ms: ends(|each| each.mean_tpot_ms),
            output_throughput: ends(|each| each.output_throughput),
        })
    }

    /// The mean share of requests that met the SLO, if there is one.
    pub fn slo_attainment(&self) -> Option<f64> {
        self.mean_if_any(|summary| summary.slo_attainment)
    }

    /// The same, or that of the worst class if it is lower. A target is held against this.
    pub(crate) fn lowest_slo_attainment(&self) -> Option<f64> {
        let of_worst_class = self.mean_if_any(|summary| summary.worst_class_slo_attainment);
        Some(self.slo_attainment()?.min(of_worst_class.unwrap_or(1.0)))
    }

    /// The mean requests per second that met the SLO, if there is one.
    pub fn request_goodput(&self) -> Option<f64> {
        self.mean_if_any(|summary| summary.request_goodput)
    }

    /// Output tokens per second for one user, which is 1 / mean TPOT; 0 if no request has a TPOT.
    pub fn tokens_per_s_per_user(&self) -> f64 {
        let rate = 1e3 / self.mean(|summary| summary.mean_tpot_ms);
        if rate.is_finite() { rate } else { 0.0 }
    }

    /// Input and output tokens per second and GPU.
    pub fn tokens_per_s_per_gpu(&self) -> f64 {
        self.mean(|summary| summary.total_token_throughput) / self.num_gpus()
    }

    pub(super) fn num_gpus(&self) -> f64 {
        self.runs[0].summary.num_gpus.into()
    }

    fn mean_if_any(&self, figure: impl Fn(&Summary) -> Option<f64>) -> Option<f64> {
        let values = self.runs.iter().map(|run| figure(&run.summary));
        Some(mean(&values.collect::<Option<Vec<f64>>>()?))
    }

    fn values(&self, figure: impl Fn(&Summary) -> f64) -> Vec<f64> {
        self.runs.iter().map(|run| figure(&run.summary)).collect()
    }
}

/// Exact where all values are the same, which their sum over their count need not be.
pub(super) fn mean(values: &[f64]) -> f64 {
    match values {
        [first, rest @ ..] if rest.iter().all(|value| value == first) => *first,
        _ => values.iter().sum::<f64>() / values.len() as f64,
    }
}

/// Half the width of the 95% confidence interval of the mean of `values`.
fn ci95(values: &[f64]) -> Option<f64> {
    if values.len() < 2 {
        return None;
    }
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
    let variance = squares / (count - 1.0);
    Some(student_t(values.len() - 1) * (variance / count).sqrt())
}

fn student_t(degrees: usize) -> f64 {
    if let Some(&exact) = STUDENT_T.get(degrees - 1) {
        return exact;
    }
    let terms = (0..).zip(STUDENT_T_SERIES);
    terms
        .map(|(power, factor)| factor / (degrees as f64).powi(power))
        .sum()
}

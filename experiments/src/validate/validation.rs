//! Predictions beside their measurements, and the errors by group.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use super::labels::UnknownLabel;
use super::measurement::{Figure, Metric, RowId};
use crate::error::Result;
use crate::metrics::{Run, Stats, Summary};

/// The simulator's predictions for some measured runs.
#[derive(Debug)]
#[non_exhaustive]
pub struct Validation {
    /// One for each measured run, in their order.
    pub rows: Vec<ValidationRow>,
    /// The words that rows were skipped for.
    pub unknown_labels: Vec<UnknownLabel>,
    pub(crate) basis: Basis,
}

/// How far the profiles had seen the rows.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Basis {
    /// They are among those that the built-in profiles are fitted to.
    BuiltInRows,
    UsersRows,
    CrossValidated,
    /// Cross-validated, after a calibration on so many of each group's own runs.
    Calibrated(NonZeroUsize),
}

/// One measured run.
#[derive(Debug)]
#[non_exhaustive]
pub struct ValidationRow {
    /// Its name.
    pub id: RowId,
    /// What the simulator makes of it, or why it was skipped.
    pub prediction: Result<Prediction>,
    /// The server's flags that have no effect in the simulator.
    pub unmodelled_flags: Vec<String>,
}

/// The simulation of a measured run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Prediction {
    /// The model, whatever its precision.
    pub model: String,
    /// The model's family, such as `hybrid MoE`.
    pub family: String,
    /// The GPU, as its profile names it.
    pub gpu: String,
    /// `vllm` or `sglang`.
    pub engine: String,
    /// Those and the tensor-parallel size.
    pub deployment: String,
    /// The simulated run.
    pub run: Run,
    /// One for each metric that was measured.
    pub comparisons: Vec<Comparison>,
}

impl Prediction {
    /// `None` if the metric was not measured.
    pub fn comparison(&self, metric: Metric) -> Option<&Comparison> {
        self.comparisons.iter().find(|each| each.metric == metric)
    }
}

/// A measured figure, and the prediction of it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Comparison {
    /// What it is about.
    pub metric: Metric,
    /// The key of the summary that it is, such as `median_tpot_ms`.
    pub key: &'static str,
    /// What was measured.
    pub measured: f64,
    /// What the simulator gives.
    pub predicted: f64,
    /// Whether fits and the errors of groups count it. They leave out an outlier, and the TTFT of a cold start.
    pub is_trusted: bool,
    /// Whether the measurement lies in the prediction's 80% range, if it has one. A median or a figure for each GPU
    /// takes the range of the summary's own figure, in proportion.
    pub is_in_interval: Option<bool>,
}

impl Comparison {
    pub(super) fn new(figure: &Figure, summary: &Summary) -> Self {
        let statistic = figure.statistic;
        let predicted = (statistic.of)(summary);
        let holds_measurement =
            |[low, high]: [f64; 2]| (low..=high).contains(&(figure.value / predicted));
        Self {
            metric: statistic.metric,
            key: statistic.key,
            measured: figure.value,
            predicted,
            is_trusted: figure.is_trusted,
            is_in_interval: statistic
                .metric
                .relative_range(summary)
                .map(holds_measurement),
        }
    }

    /// Predicted over measured.
    pub fn ratio(&self) -> f64 {
        self.predicted / self.measured
    }

    /// The error as a share of the measurement; above 0 if the prediction is higher.
    pub fn error(&self) -> f64 {
        self.ratio() - 1.0
    }
}

/// Predictions that have something in common.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ErrorGroup<'a> {
    /// `all`, a GPU, an engine, a family, a model, or a model with a GPU and an engine.
    pub name: String,
    /// Its members.
    pub predictions: Vec<&'a Prediction>,
}

/// The errors of a group in one metric.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct MetricErrors {
    /// The rows that measured it.
    pub rows: usize,
    /// The sizes of their errors, in percent.
    pub percent: Stats,
    /// The share of the measurements that lie in their 80% ranges, of those that have one.
    pub coverage: Option<f64>,
}

impl ErrorGroup<'_> {
    /// `None` if no member measured the metric.
    pub fn errors(&self, metric: Metric) -> Option<MetricErrors> {
        let members = self.predictions.iter();
        let comparisons = members.filter_map(|prediction| prediction.comparison(metric));
        let trusted: Vec<&Comparison> = comparisons.filter(|each| each.is_trusted).collect();
        let sizes: Vec<f64> = trusted
            .iter()
            .map(|each| 100.0 * each.error().abs())
            .collect();
        if sizes.is_empty() {
            return None;
        }
        let ranged: Vec<bool> = trusted
            .iter()
            .filter_map(|each| each.is_in_interval)
            .collect();
        let held = ranged.iter().filter(|&&is_held| is_held).count();
        Some(MetricErrors {
            coverage: (!ranged.is_empty()).then(|| held as f64 / ranged.len() as f64),
            rows: sizes.len(),
            percent: Stats::of(sizes),
        })
    }
}

impl Validation {
    /// The rows that were not skipped.
    pub fn predictions(&self) -> impl Iterator<Item = (&RowId, &Prediction)> {
        let rows = self.rows.iter();
        rows.filter_map(|row| Some((&row.id, row.prediction.as_ref().ok()?)))
    }

    /// All predictions, then those of each GPU, engine, family and model, and of each model, GPU and engine together.
    pub fn groups(&self) -> Vec<ErrorGroup<'_>> {
        let groupings: [fn(&Prediction) -> String; 6] = [
            |_| "all".into(),
            |each| each.gpu.clone(),
            |each| each.engine.clone(),
            |each| each.family.clone(),
            |each| each.model.clone(),
            |each| format!("{}, {}, {}", each.model, each.gpu, each.engine),
        ];
        let mut groups = Vec::new();
        for name_of in groupings {
            let mut by_name = BTreeMap::<String, Vec<&Prediction>>::new();
            for (_, prediction) in self.predictions() {
                by_name
                    .entry(name_of(prediction))
                    .or_default()
                    .push(prediction);
            }
            for (name, predictions) in by_name {
                groups.push(ErrorGroup { name, predictions });
            }
        }
        groups
    }
}

//! Predictions beside their measurements, and the errors by group.

use std::collections::BTreeMap;

use super::labels::UnknownLabel;
use super::measurement::{Metric, RowId};
use crate::error::Result;
use crate::metrics::{Run, Stats};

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
    /// The GPU, as its profile names it.
    pub gpu: String,
    /// `vllm` or `sglang`.
    pub engine: String,
    /// Those and the tensor-parallel size: what a cross-validation leaves out together.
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
}

impl Comparison {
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
    /// `all`, a GPU, an engine, a model, or one of each.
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
}

impl ErrorGroup<'_> {
    /// `None` if no member measured the metric.
    pub fn errors(&self, metric: Metric) -> Option<MetricErrors> {
        let members = self.predictions.iter();
        let comparisons = members.filter_map(|prediction| prediction.comparison(metric));
        let trusted = comparisons.filter(|each| each.is_trusted);
        let sizes: Vec<f64> = trusted.map(|each| 100.0 * each.error().abs()).collect();
        if sizes.is_empty() {
            return None;
        }
        Some(MetricErrors {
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

    /// All predictions, then those of each GPU, engine and model, and of each combination.
    pub fn groups(&self) -> Vec<ErrorGroup<'_>> {
        let groupings: [fn(&Prediction) -> String; 5] = [
            |_| "all".into(),
            |each| each.gpu.clone(),
            |each| each.engine.clone(),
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

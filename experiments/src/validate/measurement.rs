//! A run that somebody measured.

use std::fmt;

use serde::Serialize;

use super::labels::Label;
use crate::metrics::Summary;
use crate::scenario::Document;

/// What a prediction is judged by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Metric {
    /// Time to first token.
    Ttft,
    /// Time per output token.
    Tpot,
    /// Tokens per second.
    Throughput,
    /// Inter-token latency.
    Itl,
    /// End-to-end latency.
    E2el,
}

impl Metric {
    pub(crate) const ALL: [Self; 5] = [
        Self::Ttft,
        Self::Tpot,
        Self::Throughput,
        Self::Itl,
        Self::E2el,
    ];

    /// Its key in JSON.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ttft => "ttft",
            Self::Tpot => "tpot",
            Self::Throughput => "throughput",
            Self::Itl => "itl",
            Self::E2el => "e2el",
        }
    }

    /// The ends of its 80% range, as shares of the prediction.
    pub(crate) fn relative_range(self, summary: &Summary) -> Option<[f64; 2]> {
        let interval = summary.interval?;
        let (range, predicted) = match self {
            Self::Ttft => (interval.mean_ttft_ms, summary.mean_ttft_ms),
            Self::Tpot => (interval.mean_tpot_ms, summary.mean_tpot_ms),
            Self::Throughput => (interval.output_throughput, summary.output_throughput),
            Self::Itl | Self::E2el => return None,
        };
        Some(range.map(|end| end / predicted))
    }
}

/// A figure of the summary that measurements state.
#[derive(Clone, Copy, Debug)]
pub(super) struct Statistic {
    pub(super) metric: Metric,
    pub(super) key: &'static str,
    pub(super) of: fn(&Summary) -> f64,
}

macro_rules! statistic {
    ($metric:ident, $field:ident) => {
        Statistic {
            metric: Metric::$metric,
            key: stringify!($field),
            of: |summary| summary.$field,
        }
    };
}

impl Statistic {
    pub(super) const MEAN_TTFT: Self = statistic!(Ttft, mean_ttft_ms);
    pub(super) const MEDIAN_TTFT: Self = statistic!(Ttft, median_ttft_ms);
    pub(super) const MEAN_TPOT: Self = statistic!(Tpot, mean_tpot_ms);
    pub(super) const MEDIAN_TPOT: Self = statistic!(Tpot, median_tpot_ms);
    pub(super) const MEDIAN_ITL: Self = statistic!(Itl, median_itl_ms);
    pub(super) const MEAN_E2EL: Self = statistic!(E2el, mean_e2el_ms);
    pub(super) const OUTPUT_TOKENS: Self = statistic!(Throughput, output_throughput);
    pub(super) const TOTAL_TOKENS: Self = statistic!(Throughput, total_token_throughput);
    pub(super) const TOTAL_TOKENS_PER_GPU: Self =
        statistic!(Throughput, total_token_throughput_per_gpu);
    pub(super) const OUTPUT_TOKENS_PER_GPU: Self =
        statistic!(Throughput, output_throughput_per_gpu);
}

/// A measured value.
#[derive(Clone, Copy, Debug)]
pub(super) struct Figure {
    pub(super) statistic: Statistic,
    pub(super) value: f64,
    /// Whether fits and the errors of groups count it.
    pub(super) is_trusted: bool,
}

impl Figure {
    pub(super) fn new(statistic: Statistic, value: f64) -> Self {
        Self {
            statistic,
            value,
            is_trusted: true,
        }
    }
}

/// Names a measured run: a table's `id`, or else its row's number, or a result file's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum RowId {
    /// One that is a number.
    Number(u64),
    /// Any other.
    Text(String),
}

impl fmt::Display for RowId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Measurement {
    pub(super) id: RowId,
    /// The benchmark's file that it is from. `None` for a row of a table.
    pub(super) result_file: Option<std::path::PathBuf>,
    /// How it was run, or why that cannot be said. Nothing in it comes from the run's result.
    pub(super) settings: Result<Document, String>,
    /// At most one for each metric, in the order of [`Metric::ALL`].
    pub(super) figures: Vec<Figure>,
    /// The engine's flags that have no effect in the simulator.
    pub(super) unmodelled_flags: Vec<String>,
    /// The word in its row that it cannot be simulated for, if there is one.
    pub(super) unknown_label: Option<Label>,
}

//! From the errors on measured runs to a profile's track record.

use std::collections::BTreeMap;

use twinfer_sim::{ErrorRanges, MeasuredGroup};

use super::case::Case;
use super::fit::to_three_digits;
use super::measurement::Metric;
use crate::metrics::{Grade, Stats, percentile};

/// A percentile of fewer errors than this says too little.
const MIN_ERRORS: usize = 20;
/// With fewer runs, a layout's error is mostly that of the loads which it happened to get.
const MIN_RUNS_OF_LAYOUT: usize = 5;
/// A fit that misses a group's TPOT by more than this factor has not understood that group.
const MAX_MISFIT: f64 = 1.2;
/// The share of errors that a range holds.
const COVERAGE: f64 = 0.8;

/// One figure of a run that was predicted.
#[derive(Clone, Copy)]
pub(super) struct Miss<'a> {
    pub(super) case: &'a Case,
    pub(super) grade: Grade,
    pub(super) metric: Metric,
    /// Measured over predicted.
    pub(super) ratio: f64,
}

/// The middle of the errors at one grade, widened to hold the prediction itself.
pub(super) fn error_ranges(misses: &[Miss], grade: Grade) -> Option<ErrorRanges> {
    let range = |metric: Metric| {
        let alike = misses
            .iter()
            .filter(|miss| (miss.grade, miss.metric) == (grade, metric));
        let ratios: Vec<f64> = alike.map(|miss| miss.ratio).collect();
        let low = quantile(ratios.clone(), (1.0 - COVERAGE) / 2.0)?;
        let high = quantile(ratios, (1.0 + COVERAGE) / 2.0)?;
        Some([low.min(1.0), high.max(1.0)])
    };
    Some(ErrorRanges::new(range(Metric::Ttft)?, range(Metric::Tpot)?))
}

/// The median of a group's measured TPOT over the `fitted` one, if that is far from 1.
pub(super) fn misfit(group: &MeasuredGroup, fitted: &[Miss]) -> Option<f64> {
    let is_own_tpot =
        |miss: &&Miss| miss.metric == Metric::Tpot && miss.case.group.is_same_group(group);
    let median = Stats::of(fitted.iter().filter(is_own_tpot).map(|miss| miss.ratio)).median;
    let is_far = median > 0.0 && median.max(median.recip()) > MAX_MISFIT;
    is_far.then(|| to_three_digits(median))
}

/// By what factor the errors in TPOT of two layouts differ, where all else about their runs is the same.
pub(super) fn between_layouts(misses: &[Miss]) -> Option<f64> {
    let mut by_recipe = BTreeMap::<&str, BTreeMap<String, Vec<f64>>>::new();
    for miss in misses.iter().filter(|miss| miss.metric == Metric::Tpot) {
        let layouts = by_recipe.entry(&miss.case.recipe).or_default();
        let layout = miss.case.deployment.scenario.topology();
        layouts.entry(layout).or_default().push(miss.ratio);
    }
    let mut factors = Vec::new();
    for layouts in by_recipe.into_values() {
        let medians: Vec<f64> = layouts
            .into_values()
            .filter(|ratios| ratios.len() >= MIN_RUNS_OF_LAYOUT)
            .map(|ratios| Stats::of(ratios).median)
            .collect();
        for (index, one) in medians.iter().enumerate() {
            factors.extend(
                medians[..index]
                    .iter()
                    .map(|other| (one / other).max(other / one)),
            );
        }
    }
    quantile(factors, COVERAGE)
}

/// `None` if there are too few `values`.
fn quantile(mut values: Vec<f64>, share: f64) -> Option<f64> {
    if values.len() < MIN_ERRORS {
        return None;
    }
    values.sort_unstable_by(f64::total_cmp);
    Some(to_three_digits(percentile(&values, share)))
}

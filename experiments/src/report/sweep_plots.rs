//! The plots of a sweep. Each policy or topology has a colour.

use std::collections::BTreeMap;

use super::charts::{Chart, Corner, Plot, SeriesStyle};
use super::sweep_labels::{Label, Labeller, POLICY, TOPOLOGY, describe};
use crate::error::Result;
use crate::sweep::{PointResult, SweepResult};

/// Keys that move a point along a curve, where any other key makes a new curve.
const LOAD_KEYS: [&str; 3] = ["max_concurrency", "request_rate", "rate_multiplier"];
/// It goes with the load, and is no axis of its own.
const NUM_PROMPTS: &str = "num_prompts";
// Past these a legend cannot be read.
const MAX_SERIES: usize = 8;
const MAX_SERIES_NAME: usize = 70;

/// A feasible point.
struct Dot<'a> {
    labels: Vec<Label>,
    result: &'a PointResult,
    pareto: bool,
}

type SeriesByName<'a> = BTreeMap<String, Vec<&'a Dot<'a>>>;

/// The Pareto front and, where a load is swept under an SLO, goodput against it.
pub(super) fn all(sweep: &SweepResult, labeller: &Labeller) -> Result<Vec<Plot>> {
    let mut dots = Vec::new();
    for point in &sweep.points {
        if let Ok(result) = &point.result {
            let labels = labeller.labels(point);
            dots.push(Dot {
                labels,
                result,
                pareto: point.pareto,
            });
        }
    }
    let series = legible_series(&dots);
    let mut plots = vec![Chart::plot("pareto", &[front(&dots, &series)])?];
    if let Some(chart) = goodput(&series) {
        plots.push(Chart::plot("goodput", &[chart])?);
    }
    Ok(plots)
}

/// The finest grouping whose legend can be read.
fn legible_series<'a>(dots: &'a [Dot<'a>]) -> SeriesByName<'a> {
    let finest_first: [fn(&str) -> bool; 3] = [
        |name| !LOAD_KEYS.contains(&name) && name != NUM_PROMPTS,
        |name| name == POLICY || name == TOPOLOGY,
        |name| name == POLICY,
    ];
    for is_told_apart in finest_first {
        let series = group_by(dots, is_told_apart);
        if series.len() <= MAX_SERIES && series.keys().all(|name| name.len() <= MAX_SERIES_NAME) {
            return series;
        }
    }
    group_by(dots, |_| false)
}

fn group_by<'a>(dots: &'a [Dot<'a>], is_told_apart: fn(&str) -> bool) -> SeriesByName<'a> {
    let mut series = SeriesByName::new();
    for dot in dots {
        let name = describe(dot.labels.iter().filter(|label| is_told_apart(&label.name)));
        series.entry(name).or_default().push(dot);
    }
    series
}

fn left_to_right(points: impl Iterator<Item = (f64, f64)>) -> Vec<(f64, f64)> {
    let mut points: Vec<_> = points.collect();
    points.sort_by(|a, b| a.0.total_cmp(&b.0));
    points
}

fn front(dots: &[Dot], series: &SeriesByName) -> Chart {
    let place = |dot: &Dot| {
        (
            dot.result.tokens_per_s_per_user(),
            dot.result.tokens_per_s_per_gpu(),
        )
    };
    let mut chart = Chart::new(
        "Throughput against interactivity",
        "output tokens/s per user",
        "input and output tokens/s per GPU",
    );
    if let Some(band) = band_of_front(dots) {
        chart.add_band(band);
    }
    for (name, dots) in series {
        let name = if name.is_empty() { "points" } else { name };
        chart.add(name, SeriesStyle::Dots, dots.iter().copied().map(place));
    }
    let on_front = dots.iter().filter(|dot| dot.pareto).map(place);
    chart.add("Pareto front", SeriesStyle::Guide, left_to_right(on_front));
    chart
}

/// The front at the slow and at the fast end of its points' intervals. `None` if fewer than two have one.
fn band_of_front(dots: &[Dot]) -> Option<[Vec<(f64, f64)>; 2]> {
    let mut slow = Vec::new();
    let mut fast = Vec::new();
    for Dot { result, .. } in dots.iter().filter(|dot| dot.pareto) {
        let Some(interval) = result.interval() else {
            continue;
        };
        let per_output_token =
            result.tokens_per_s_per_gpu() / result.mean(|summary| summary.output_throughput);
        let [shortest_ms, longest_ms] = interval.mean_tpot_ms;
        let [least, most] = interval.output_throughput;
        slow.push((1e3 / longest_ms, least * per_output_token));
        fast.push((1e3 / shortest_ms, most * per_output_token));
    }
    if slow.len() < 2 {
        return None;
    }
    Some([slow, fast].map(|edge| left_to_right(edge.into_iter())))
}

/// `None` unless some point has both a load and a goodput.
fn goodput(series: &SeriesByName) -> Option<Chart> {
    let mut all_dots = series.values().flatten();
    let first = all_dots.find(|dot| goodput_at_load(dot).is_some())?;
    let mut chart = Chart::new(
        "Goodput against load",
        &load_label(first)?.name,
        "requests/s within the SLO",
    );
    chart.legend = Corner::UpperLeft;
    for (name, dots) in series {
        let curve = dots.iter().filter_map(|dot| goodput_at_load(dot));
        chart.add(name, SeriesStyle::Line, left_to_right(curve));
    }
    Some(chart)
}

fn load_label<'a>(dot: &'a Dot) -> Option<&'a Label> {
    dot.labels
        .iter()
        .find(|label| LOAD_KEYS.contains(&label.name.as_str()))
}

fn goodput_at_load(dot: &Dot) -> Option<(f64, f64)> {
    Some((
        load_label(dot)?.value.parse().ok()?,
        dot.result.request_goodput()?,
    ))
}

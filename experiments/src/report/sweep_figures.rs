//! A sweep's figures as JSON, as `points.csv`, and as rows.

use std::io::{self, Write};

use indexmap::IndexSet;
use serde_json::{Map, Value, json};

use super::rows::{Cell, Rows, flattened};
use super::sweep_labels::{all_keys, setting_text};
use crate::input::with_formula_guard;
use crate::sweep::{Estimate, Point, PointResult, SweepResult};

// The first columns of `points.csv` after the settings: keys of a point's summary, and then of the point itself.
const SUMMARY_COLUMNS: [&str; 8] = [
    "num_gpus",
    "completed",
    "failed",
    "request_throughput",
    "request_goodput",
    "output_throughput",
    "mean_ttft_ms",
    "mean_tpot_ms",
];
const POINT_COLUMNS: [&str; 8] = [
    "pareto",
    "max_load",
    "tokens_per_s_per_gpu",
    "tokens_per_s_per_user",
    "infeasible",
    "max_load_interval",
    "tied",
    "lengthened_by",
];

/// A point that has a baseline also has its differences from that.
pub(super) fn points_json(sweep: &SweepResult) -> Vec<Value> {
    let mut points: Vec<Value> = sweep.points.iter().map(point_json).collect();
    for (index, baseline) in sweep.baselines() {
        if let (Ok(own), Ok(other)) = (&sweep.points[index].result, &sweep.points[baseline].result)
        {
            points[index]["baseline"] = baseline.into();
            points[index]["differences"] = differences(own, other).into();
        }
    }
    points
}

fn point_json(point: &Point) -> Value {
    let result = match &point.result {
        Ok(result) => result,
        Err(reason) => {
            return json!({"settings": point.settings, "pareto": false, "infeasible": reason.to_string()});
        }
    };
    let summaries = summaries(result);
    let mut summary = mean_over_seeds(&Vec::from_iter(&summaries));
    if let Some(interval) = result.interval() {
        summary["interval"] = json!(interval);
    }
    let estimates = estimates(&summaries, None, result.depends_on_seed());
    let intervals: Map<String, Value> = estimates
        .filter_map(|(key, each)| Some((key, each.ci95?.into())))
        .collect();
    let mut json = json!({
        "settings": point.settings,
        "pareto": point.pareto,
        "tokens_per_s_per_user": result.tokens_per_s_per_user(),
        "tokens_per_s_per_gpu": result.tokens_per_s_per_gpu(),
        "max_load": result.max_load,
        "max_load_interval": result.max_load_interval,
        "lengthened_by": result.lengthened_by,
        "tied": point.tied,
        "summary": summary,
        "ci95": intervals,
    });
    if let Some(sizing) = &result.sizing {
        json["sizing"] = json!(sizing);
    }
    json
}

fn summaries(result: &PointResult) -> Vec<Value> {
    result
        .runs
        .iter()
        .map(|run| run.summary.to_json())
        .collect()
}

fn differences(own: &PointResult, baseline: &PointResult) -> Map<String, Value> {
    let depends_on_seed = own.depends_on_seed() || baseline.depends_on_seed();
    let estimates = estimates(&summaries(own), Some(&summaries(baseline)), depends_on_seed);
    estimates
        .map(|(key, estimate)| (key, json!(estimate)))
        .collect()
}

/// Each number of the seeds' summaries by its dotted key, less that of the `baseline` on the same seed.
fn estimates(
    summaries: &[Value],
    baseline: Option<&[Value]>,
    depends_on_seed: bool,
) -> impl Iterator<Item = (String, Estimate)> + use<> {
    let own: Vec<_> = summaries.iter().map(flattened).collect();
    let baseline: Vec<_> = baseline.unwrap_or_default().iter().map(flattened).collect();
    let numbers = own
        .iter()
        .chain(&baseline)
        .flatten()
        .filter(|(_, value)| value.is_number());
    let keys: IndexSet<String> = numbers.map(|(key, _)| key.clone()).collect();
    keys.into_iter().map(move |key| {
        let number = |summary: Option<&Map<String, Value>>| summary?.get(&key)?.as_f64();
        let of_seed =
            |seed| number(own.get(seed)).unwrap_or(0.0) - number(baseline.get(seed)).unwrap_or(0.0);
        let estimate = Estimate::of(
            &Vec::from_iter((0..own.len()).map(of_seed)),
            depends_on_seed,
        );
        (key, estimate)
    })
}

/// The first seed's value with each number replaced by its mean. One that a seed lacks, such as the count of a failure
/// that it did not have, is 0 there.
fn mean_over_seeds(values: &[&Value]) -> Value {
    let first = *values
        .iter()
        .find(|value| !value.is_null())
        .unwrap_or(&values[0]);
    match first {
        // A count that never differs stays a whole number.
        _ if values.iter().all(|&value| value == first) => first.clone(),
        Value::Number(_) => {
            let numbers: Vec<f64> = values
                .iter()
                .map(|value| value.as_f64().unwrap_or(0.0))
                .collect();
            Estimate::of(&numbers, false).mean.into()
        }
        Value::Object(_) => {
            let objects = values.iter().filter_map(|value| value.as_object());
            let keys: IndexSet<&String> = objects.flat_map(Map::keys).collect();
            let mean = |key: &String| {
                mean_over_seeds(&Vec::from_iter(values.iter().map(|value| &value[key])))
            };
            keys.into_iter()
                .map(|key| (key.clone(), mean(key)))
                .collect()
        }
        _ => first.clone(),
    }
}

/// The columns that follow the settings: the first ones, then all of the summary's others, their intervals, and the
/// paired differences.
fn figure_keys(points_json: &[Value]) -> IndexSet<String> {
    let mut keys: IndexSet<String> = SUMMARY_COLUMNS
        .into_iter()
        .chain(POINT_COLUMNS)
        .map(String::from)
        .collect();
    for cells in [summary_cells, statistics_cells] {
        keys.extend(points_json.iter().flat_map(cells).map(|(key, _)| key));
    }
    keys
}

fn figures(point: &Value) -> Map<String, Value> {
    let mut figures = summary_cells(point);
    figures.extend(statistics_cells(point));
    figures.extend(POINT_COLUMNS.map(|key| (key.into(), point[key].clone())));
    figures
}

pub(super) fn write_csv(
    points: &[Point],
    points_json: &[Value],
    file: &mut dyn Write,
) -> io::Result<()> {
    let setting_keys = all_keys(points);
    let figure_keys = figure_keys(points_json);
    let mut csv = csv::Writer::from_writer(file);
    let header = setting_keys
        .iter()
        .copied()
        .chain(figure_keys.iter().map(String::as_str));
    csv.write_record(header.map(with_formula_guard))?;
    for (point, json) in points.iter().zip(points_json) {
        let figures = figures(json);
        let mut cells: Vec<String> = setting_keys
            .iter()
            .map(|key| setting_text(point, key))
            .collect();
        cells.extend(figure_keys.iter().map(|key| cell_text(figures.get(key))));
        csv.write_record(cells.iter().map(|text| with_formula_guard(text)))?;
    }
    csv.flush()
}

/// Those of `points.csv`.
pub(crate) fn point_rows(sweep: &SweepResult) -> Rows<'static> {
    let points_json = points_json(sweep);
    let setting_keys = all_keys(&sweep.points);
    let figure_keys = figure_keys(&points_json);
    let mut rows = Vec::new();
    for (point, json) in sweep.points.iter().zip(&points_json) {
        let figures = figures(json);
        let mut row = Vec::from_iter(setting_keys.iter().map(|key| setting_cell(point, key)));
        row.extend(figure_keys.iter().map(|key| Cell::from(figures.get(key))));
        rows.push(row);
    }
    let names = setting_keys
        .into_iter()
        .map(String::from)
        .chain(figure_keys);
    Rows::unified(names.collect(), rows)
}

fn setting_cell(point: &Point, key: &str) -> Cell {
    match point.settings.get(key) {
        None => Cell::Empty,
        Some(&toml::Value::Boolean(flag)) => Cell::Flag(flag),
        Some(&toml::Value::Integer(number)) => Cell::Signed(number),
        Some(&toml::Value::Float(number)) => Cell::Float(number),
        Some(_) => Cell::Text(setting_text(point, key)),
    }
}

fn summary_cells(point: &Value) -> Map<String, Value> {
    flattened(&point["summary"])
}

fn statistics_cells(point: &Value) -> Map<String, Value> {
    let mut cells = flattened(
        &json!({"ci95": point["ci95"], "baseline": point["baseline"], "differences": point["differences"]}),
    );
    cells.retain(|_, value| !value.is_null());
    cells
}

fn cell_text(value: Option<&Value>) -> String {
    match value {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => text.clone(),
        Some(value) => value.to_string(),
    }
}

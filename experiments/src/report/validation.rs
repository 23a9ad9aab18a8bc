//! The errors of a validation, by group and by row.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};

use super::charts::{Chart, Corner, Plot, SeriesStyle};
use super::output::{Report, table};
use super::page::Page;
use crate::error::Result;
use crate::metrics::FORMAT;
use crate::out_dir::OutDir;
use crate::validate::{Basis, ErrorGroup, Metric, Prediction, RowId, Validation, ValidationRow};

const WORST_ROWS_SHOWN: usize = 8;
/// Each plot's metric, title and unit.
const PLOTS: [(Metric, &str, &str); 3] = [
    (Metric::Tpot, "TPOT", "ms"),
    (Metric::Ttft, "TTFT", "ms"),
    (Metric::Throughput, "Throughput", "tokens/s"),
];

/// The errors by group, and the worst rows. Its files are `validation.json`, plots and a page.
pub fn validation(validation: &Validation, out: Option<&OutDir>) -> Result<Report> {
    let title = match validation.basis {
        Basis::CrossValidated => {
            "Simulated against measured, each deployment left out of its own fit"
        }
        Basis::BuiltInRows => {
            "Simulated against measured, on rows that are among those that the profile is fitted to"
        }
        Basis::UsersRows => "Simulated against measured",
    };
    let groups = validation.groups();
    let mut lines = vec![group_table(&groups), worst_rows_table(validation)];
    lines.extend(notes(&validation.rows));
    let text = lines.join("\n");

    let groups: Map<String, Value> = groups
        .iter()
        .map(|group| (group.name.clone(), group_json(group)))
        .collect();
    let rows: Vec<Value> = validation.rows.iter().map(row_json).collect();
    let unknown = validation.unknown_labels.iter();
    let unknown: Vec<Value> = unknown
        .map(|each| json!({"column": each.column, "label": each.label, "rows": each.rows}))
        .collect();
    let json = json!({"format": FORMAT, "groups": groups, "unknown_labels": unknown, "rows": rows});
    let Some(out) = out else {
        return Ok(Report::new(
            json,
            format!("{title}\n{text}\nAdd --out DIR for plots."),
        ));
    };
    let page = Page {
        title,
        text: &text,
        scenario: None,
        plots: plots(validation)?,
    };
    page.write(out)?;
    out.write_json("validation.json", &json)?;
    Ok(Report::new(json, format!("{title}\n{text}")))
}

fn group_table(groups: &[ErrorGroup]) -> String {
    let row = |group: &ErrorGroup| {
        let mut cells = vec![group.name.clone(), group.predictions.len().to_string()];
        cells.extend(Metric::ALL.map(|metric| match group.errors(metric) {
            Some(errors) => format!("{:.1} ({:.0})", errors.percent.median, errors.percent.p90),
            None => String::new(),
        }));
        cells
    };
    let header = [
        "Median error, % (p90)",
        "rows",
        "TTFT",
        "TPOT",
        "throughput",
    ];
    table(&header, 1, groups.iter().map(row))
}

/// By how many times TPOT or throughput is off, whichever way. TTFT depends too much on the client to count.
fn badness(prediction: &Prediction) -> f64 {
    let counted = prediction
        .comparisons
        .iter()
        .filter(|each| each.metric != Metric::Ttft);
    counted
        .map(|each| each.ratio().ln().abs())
        .fold(0.0, f64::max)
}

fn worst_rows_table(validation: &Validation) -> String {
    let mut worst: Vec<(&RowId, &Prediction)> = validation.predictions().collect();
    worst.sort_by(|a, b| badness(b.1).total_cmp(&badness(a.1)));
    worst.truncate(WORST_ROWS_SHOWN);
    let row = |(id, prediction): (&RowId, &Prediction)| {
        let mut cells = vec![id.to_string(), prediction.deployment.clone()];
        cells.extend(
            Metric::ALL.map(|metric| match prediction.comparison(metric) {
                Some(comparison) => format!("{:+.0}%", 100.0 * comparison.error()),
                None => String::new(),
            }),
        );
        cells
    };
    table(
        &["Worst rows", "", "TTFT", "TPOT", "throughput"],
        2,
        worst.into_iter().map(row),
    )
}

/// The rows that were skipped, and the flags that were not modelled.
fn notes(rows: &[ValidationRow]) -> Vec<String> {
    let mut notes = Vec::new();
    let mut unmodelled = BTreeSet::new();
    for row in rows {
        if let Err(reason) = &row.prediction {
            notes.push(format!("Skipped row {}: {reason}", row.id));
        }
        unmodelled.extend(row.unmodelled_flags.iter().map(String::as_str));
    }
    if !unmodelled.is_empty() {
        let flags = Vec::from_iter(unmodelled).join(" ");
        notes.push(format!("Flags with no effect in the simulator: {flags}"));
    }
    notes
}

fn by_metric(value: impl Fn(Metric) -> Option<Value>) -> Value {
    let entry = |metric: Metric| (metric.name(), value(metric).unwrap_or_default());
    Metric::ALL.into_iter().map(entry).collect()
}

fn group_json(group: &ErrorGroup) -> Value {
    by_metric(|metric| {
        let errors = group.errors(metric)?;
        Some(
            json!({"rows": errors.rows, "median_percent": errors.percent.median, "p90_percent": errors.percent.p90}),
        )
    })
}

fn row_json(row: &ValidationRow) -> Value {
    let prediction = match &row.prediction {
        Ok(prediction) => prediction,
        Err(reason) => return json!({"id": row.id, "skipped": reason.to_string()}),
    };
    let measured: Value = prediction
        .comparisons
        .iter()
        .map(|each| (each.key, each.measured))
        .collect();
    json!({
        "id": row.id,
        "deployment": prediction.deployment,
        "predicted": prediction.run.summary,
        "measured": measured,
        "errors": by_metric(|metric| Some(prediction.comparison(metric)?.error().into())),
        "unmodelled_flags": row.unmodelled_flags,
    })
}

/// Predicted against measured, for each metric that any row has.
fn plots(validation: &Validation) -> Result<Vec<Plot>> {
    let mut plots = Vec::new();
    for (metric, title, unit) in PLOTS {
        let mut by_model = BTreeMap::<&str, Vec<(f64, f64)>>::new();
        for (_, prediction) in validation.predictions() {
            if let Some(each) = prediction.comparison(metric) {
                by_model
                    .entry(&prediction.model)
                    .or_default()
                    .push((each.measured, each.predicted));
            }
        }
        let measured = || by_model.values().flatten().map(|point| point.0);
        let (Some(lowest), Some(highest)) =
            (measured().reduce(f64::min), measured().reduce(f64::max))
        else {
            continue;
        };
        let mut chart = Chart::new(
            title,
            &format!("measured, {unit}"),
            &format!("predicted, {unit}"),
        );
        chart.is_logarithmic = true;
        chart.legend = Corner::UpperLeft;
        for (model, points) in by_model {
            chart.add(model, SeriesStyle::Dots, points);
        }
        chart.add(
            "exact",
            SeriesStyle::Guide,
            [(lowest, lowest), (highest, highest)],
        );
        plots.push(Chart::plot(metric.name(), &[chart])?);
    }
    Ok(plots)
}

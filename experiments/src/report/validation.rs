//! The errors of a validation, by group and by row.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};

use super::blocks::{Block, to_text};
use super::charts::{Chart, Plot, Scale, SeriesStyle};
use super::output::{Report, percent};
use super::page::Page;
use super::rows::Rows;
use super::table::Table;
use crate::error::Result;
use crate::metrics::{FORMAT, Grade, Stats};
use crate::out_dir::{OutDir, ResultKind, StagedResult};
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
    let title = &title(validation.basis);
    let groups = validation.groups();
    let text = to_text(&describe_errors(validation));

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
    let mut files = StagedResult::new(out, ResultKind::Validation);
    validation_page(validation)?.write(&mut files)?;
    files.commit(&json)?;
    Ok(Report::new(json, format!("{title}\n{text}")))
}

pub(crate) fn validation_page(validation: &Validation) -> Result<Page> {
    Ok(Page {
        title: title(validation.basis),
        blocks: describe_errors(validation),
        scenario: None,
        plots: plots(validation)?,
    })
}

/// The `rows` of the JSON, with a column for each dotted key.
pub(crate) fn validation_rows(validation: &Validation) -> Rows<'static> {
    Rows::of_objects(&Vec::from_iter(validation.rows.iter().map(row_json)))
}

fn describe_errors(validation: &Validation) -> Vec<Block> {
    let groups = validation.groups();
    let mut metrics = Metric::ALL.to_vec();
    metrics.retain(|&metric| {
        validation
            .predictions()
            .any(|(_, each)| each.comparison(metric).is_some())
    });
    let mut blocks = if metrics.is_empty() {
        let nothing = "Nothing was compared: no row was both simulated and has a measured figure.";
        vec![Block::Sentence(nothing.into())]
    } else {
        vec![
            group_table(&groups, &metrics).into(),
            worst_rows_table(validation, &metrics).into(),
        ]
    };
    blocks.extend(
        groups
            .first()
            .and_then(describe_ranges)
            .map(Block::Sentence),
    );
    blocks.extend(notes(&validation.rows).into_iter().map(Block::Sentence));
    blocks
}

fn title(basis: Basis) -> String {
    let left_out = "each group of a model, a GPU and an engine left out of its own fit";
    match basis {
        Basis::CrossValidated => format!("Simulated against measured, {left_out}"),
        Basis::Calibrated(runs) => {
            format!(
                "Simulated against measured, {left_out}, and then calibrated on {runs} of its runs"
            )
        }
        Basis::BuiltInRows => {
            "Simulated against measured, on rows that are among those that the profile is fitted to"
                .into()
        }
        Basis::UsersRows => "Simulated against measured".into(),
    }
}

/// What a table calls a metric.
fn heading(metric: Metric) -> &'static str {
    match metric {
        Metric::Ttft => "TTFT",
        Metric::Tpot => "TPOT",
        Metric::Throughput => "throughput",
        Metric::Itl => "ITL",
        Metric::E2el => "E2EL",
    }
}

/// How many of the measurements the ranges hold, and how wide those of TPOT are.
fn describe_ranges(all: &ErrorGroup) -> Option<String> {
    let held = |metric: Metric| {
        Some(format!(
            "{} of {}",
            percent(all.errors(metric)?.coverage?),
            heading(metric)
        ))
    };
    let held: Vec<String> = Metric::ALL.into_iter().filter_map(held).collect();
    if held.is_empty() {
        return None;
    }
    let ranges = all
        .predictions
        .iter()
        .filter_map(|each| Metric::Tpot.relative_range(&each.run.summary));
    let widths = ranges
        .map(|[low, high]| high / low)
        .filter(|width| width.is_finite());
    let mut text = format!(
        "The 80% ranges hold the measurement for {}.",
        held.join(", ")
    );
    if all.errors(Metric::Tpot).is_some() {
        text += &format!(
            " The median range of TPOT spans a factor of {:.2}.",
            Stats::of(widths).median
        );
    }
    Some(text)
}

fn group_table(groups: &[ErrorGroup], metrics: &[Metric]) -> Table {
    let row = |group: &ErrorGroup| {
        let mut cells = vec![group.name.clone(), group.predictions.len().to_string()];
        cells.extend(metrics.iter().map(|&metric| match group.errors(metric) {
            Some(errors) => format!("{:.1} ({:.0})", errors.percent.median, errors.percent.p90),
            None => String::new(),
        }));
        cells.push(percent(extrapolated_share(group)));
        cells
    };
    let mut header = vec!["Median error, % (p90)", "rows"];
    header.extend(metrics.iter().copied().map(heading));
    header.push("extrapolated");
    Table::new(&header, 1, groups.iter().map(row))
}

/// The share of a group's rows that have that grade.
fn extrapolated_share(group: &ErrorGroup) -> f64 {
    let evidence = group
        .predictions
        .iter()
        .filter_map(|each| each.run.summary.evidence.as_ref());
    let extrapolated = evidence
        .filter(|each| each.grade == Grade::Extrapolated)
        .count();
    extrapolated as f64 / group.predictions.len() as f64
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

fn worst_rows_table(validation: &Validation, metrics: &[Metric]) -> Table {
    let mut worst: Vec<(&RowId, &Prediction)> = validation.predictions().collect();
    worst.sort_by(|a, b| badness(b.1).total_cmp(&badness(a.1)));
    worst.truncate(WORST_ROWS_SHOWN);
    let row = |(id, prediction): (&RowId, &Prediction)| {
        let mut cells = vec![id.to_string(), prediction.deployment.clone()];
        cells.extend(
            metrics
                .iter()
                .map(|&metric| match prediction.comparison(metric) {
                    Some(comparison) => format!("{:+.0}%", 100.0 * comparison.error()),
                    None => String::new(),
                }),
        );
        cells
    };
    let mut header = vec!["Worst rows", ""];
    header.extend(metrics.iter().copied().map(heading));
    Table::new(&header, 2, worst.into_iter().map(row))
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
            json!({"rows": errors.rows, "median_percent": errors.percent.median, "p90_percent": errors.percent.p90, "coverage": errors.coverage}),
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
        let mut by_family = BTreeMap::<&str, Vec<(f64, f64)>>::new();
        for (_, prediction) in validation.predictions() {
            if let Some(each) = prediction.comparison(metric)
                && each.is_trusted
            {
                by_family
                    .entry(&prediction.family)
                    .or_default()
                    .push((each.measured, each.predicted));
            }
        }
        let measured = || by_family.values().flatten().map(|point| point.0);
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
        chart.x_scale = Scale::Logarithmic;
        chart.y_scale = Scale::Logarithmic;
        for (family, points) in by_family {
            chart.add(family, SeriesStyle::Dots, points);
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

//! The errors of a validation, by group and by row.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use plotters::prelude::SeriesLabelPosition;
use serde_json::{Map, Value, json};

use super::{Case, METRICS, Measurement, Predictions};
use crate::report::{Chart, FORMAT, OutDir, Page, Report, Stats, Style, table};

const WORST: usize = 8;

type Predicted<'a> = (&'a Measurement, &'a Case, [Option<f64>; 3]);

fn by_metric(value: impl Fn(usize) -> Value) -> Map<String, Value> {
    METRICS
        .iter()
        .enumerate()
        .map(|(metric, &name)| (name.into(), value(metric)))
        .collect()
}

fn gpu(case: &Case) -> &str {
    &case.deployment.scenario.profile.device.name
}

/// All rows, then those of each GPU, engine and model, and of each combination.
fn groups<'a>(rows: &'a [Predicted<'a>]) -> Vec<(String, Vec<&'a Predicted<'a>>)> {
    let names: [fn(&Case) -> String; 5] = [
        |_| "all".into(),
        |case| gpu(case).into(),
        |case| case.engine().into(),
        Case::model,
        |case| format!("{}, {}, {}", case.model(), gpu(case), case.engine()),
    ];
    let split = |name: fn(&Case) -> String| {
        let mut groups = BTreeMap::<String, Vec<_>>::new();
        rows.iter()
            .for_each(|row| groups.entry(name(row.1)).or_default().push(row));
        groups
    };
    names.into_iter().flat_map(split).collect()
}

/// The sizes of a metric's errors, in percent.
fn errors(rows: &[&Predicted], metric: usize) -> Option<(usize, Stats)> {
    let sizes = || {
        rows.iter()
            .filter_map(|row| row.2[metric])
            .map(|ratio| 100.0 * (ratio - 1.0).abs())
    };
    Some((sizes().count(), Stats::of(sizes()))).filter(|&(count, _)| count > 0)
}

fn plots(rows: &[Predicted]) -> Result<Vec<(String, String)>> {
    let plot = |(metric, title, unit): (usize, &str, &str)| {
        let mut chart = Chart::new(
            title,
            &format!("measured, {unit}"),
            &format!("predicted, {unit}"),
        );
        (chart.logarithmic, chart.legend) = (true, SeriesLabelPosition::UpperLeft);
        let mut by_model = BTreeMap::<String, Vec<(f64, f64)>>::new();
        for (case, (figure, ratio)) in rows
            .iter()
            .filter_map(|(_, case, ratios)| Some((case, case.figures[metric].zip(ratios[metric])?)))
        {
            by_model
                .entry(case.model())
                .or_default()
                .push((figure.value, figure.value * ratio));
        }
        let ends = [f64::min, f64::max].map(|pick| {
            by_model
                .values()
                .flatten()
                .map(|point| point.0)
                .reduce(pick)
        });
        by_model
            .into_iter()
            .for_each(|(model, points)| chart.add(&model, Style::Dots, points));
        chart.add(
            "exact",
            Style::Guide,
            [ends[0]?, ends[1]?].map(|end| (end, end)),
        );
        Some(Chart::svg(&[chart]).map(|svg| (METRICS[metric].into(), svg)))
    };
    [
        (1, "TPOT", "ms"),
        (0, "TTFT", "ms"),
        (2, "Throughput", "tokens/s"),
    ]
    .into_iter()
    .filter_map(plot)
    .collect()
}

fn id_text(row: &Measurement) -> String {
    row.id
        .as_str()
        .map_or_else(|| row.id.to_string(), String::from)
}

pub(crate) fn report(
    title: &str,
    rows: &[Measurement],
    predictions: &Predictions,
    out: Option<&OutDir>,
) -> Result<Report> {
    let (mut listed, mut predicted, mut notes) = (Vec::new(), Vec::<Predicted>::new(), Vec::new());
    for (row, prediction) in rows.iter().zip(predictions) {
        match prediction {
            Err(reason) => {
                listed.push(json!({"id": row.id, "skipped": format!("{reason:#}")}));
                notes.push(format!("Skipped row {}: {reason:#}", id_text(row)));
            }
            Ok((case, summary)) => {
                let ratios = case.ratios(summary);
                let measured: Map<String, Value> = row
                    .figures
                    .iter()
                    .flatten()
                    .map(|figure| (figure.key.into(), figure.value.into()))
                    .collect();
                let errors = by_metric(|metric| json!(ratios[metric].map(|ratio| ratio - 1.0)));
                listed.push(json!({"id": row.id, "deployment": case.deployment_name(), "predicted": summary, "measured": measured, "errors": errors, "unmodelled_flags": row.unmodelled}));
                predicted.push((row, case, ratios));
            }
        }
    }
    let unmodelled: BTreeSet<&str> = rows
        .iter()
        .flat_map(|row| &row.unmodelled)
        .map(String::as_str)
        .collect();
    notes.extend((!unmodelled.is_empty()).then(|| {
        format!(
            "Flags with no effect in the simulator: {}",
            Vec::from_iter(unmodelled).join(" ")
        )
    }));

    let groups = groups(&predicted);
    let group_row = |(name, rows): &(String, Vec<&Predicted>)| {
        let cell = |metric| {
            errors(rows, metric).map_or(String::new(), |(_, stats)| {
                format!("{:.1} ({:.0})", stats.median, stats.p90)
            })
        };
        [name.clone(), rows.len().to_string()]
            .into_iter()
            .chain((0..3).map(cell))
            .collect()
    };
    let group_json = |(name, rows): &(String, Vec<&Predicted>)| {
        let figures = |(count, stats): (usize, Stats)| json!({"rows": count, "median_percent": stats.median, "p90_percent": stats.p90});
        (
            name.clone(),
            by_metric(|metric| json!(errors(rows, metric).map(figures))).into(),
        )
    };
    let mut worst: Vec<&Predicted> = predicted.iter().collect();
    let badness = |row: &Predicted| {
        row.2[1..]
            .iter()
            .flatten()
            .map(|ratio| ratio.ln().abs())
            .fold(0.0, f64::max)
    };
    worst.sort_by(|a, b| badness(b).total_cmp(&badness(a)));
    let worst_row = |(row, case, ratios): &&Predicted| {
        let errors = ratios.map(|ratio| {
            ratio.map_or(String::new(), |ratio| {
                format!("{:+.0}%", 100.0 * (ratio - 1.0))
            })
        });
        [id_text(row), case.deployment_name()]
            .into_iter()
            .chain(errors)
            .collect()
    };
    let tables = [
        table(
            &[
                "Median error, % (p90)",
                "rows",
                "TTFT",
                "TPOT",
                "throughput",
            ],
            1,
            groups.iter().map(group_row),
        ),
        table(
            &["Worst rows", "", "TTFT", "TPOT", "throughput"],
            2,
            worst.iter().take(WORST).map(worst_row),
        ),
    ];
    let text = [&tables[..], &notes].concat().join("\n");
    let json = json!({"format": FORMAT, "groups": groups.iter().map(group_json).collect::<Map<_, _>>(), "rows": listed});
    if let Some(out) = out {
        Page {
            title,
            text: &text,
            scenario: String::new(),
            plots: plots(&predicted)?,
        }
        .write(out)?;
        out.json("validation.json", &json)?;
    }
    Ok(Report::new(
        json,
        format!(
            "{title}\n{text}{}",
            if out.is_some() {
                ""
            } else {
                "\nAdd --out DIR for plots."
            }
        ),
    ))
}

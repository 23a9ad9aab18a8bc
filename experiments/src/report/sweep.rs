//! A sweep's table, JSON and files.

use std::io::{self, Write};

use serde_json::{Map, Value, json};

use super::headline::describe_evidence;
use super::output::{Report, percent, table};
use super::page::Page;
use super::sweep_labels::{Labeller, all_keys, describe, setting_text};
use super::sweep_plots;
use crate::error::Result;
use crate::metrics::{FORMAT, Summary};
use crate::out_dir::OutDir;
use crate::sweep::{LoadAxis, Point, PointResult, ShardResult, SweepResult, ci95, mean};

/// The most infeasible points that the terminal shows.
const MAX_SHOWN: usize = 12;

// The columns of `points.csv` after the settings: keys of a point's summary, and then of the point itself.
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
const POINT_COLUMNS: [&str; 7] = [
    "pareto",
    "max_load",
    "tokens_per_s_per_gpu",
    "tokens_per_s_per_user",
    "infeasible",
    "max_load_interval",
    "tied",
];

/// A sweep's points, and the winner with its launch commands. Its files are `sweep.json`, `points.csv`, plots and a
/// page.
pub fn sweep(sweep: &SweepResult, out: Option<&OutDir>) -> Result<Report> {
    let labeller = Labeller::new(sweep);
    let mut title = "Simulated sweep".to_owned();
    let mut lines = Vec::from_iter(points_table(sweep, &labeller));
    if sweep
        .finished()
        .any(|(_, result)| result.max_load_interval.is_some())
    {
        lines.push("In brackets is where 80% of measurements would fall.".into());
    }
    if sweep.is_search {
        let simulated = sweep
            .points
            .iter()
            .filter(|point| point.result.is_ok())
            .count();
        let pruned = sweep.pruned.len();
        lines.push(format!(
            "{simulated} candidates were simulated, and {pruned} more cannot come near the best one's load."
        ));
    }
    lines.extend(describe_infeasible(sweep, &labeller));

    let points: Vec<Value> = sweep.points.iter().map(point_json).collect();
    let mut json = json!({"format": FORMAT, "kind": "simulated", "points": points, "pruned": sweep.pruned, "winner": null});
    if let Some(index) = sweep.winner_index() {
        let winner = &sweep.points[index];
        let scenario = sweep.scenario(winner)?;
        let commands = scenario.launch_commands();
        title += &format!(
            ": {} on {}",
            scenario.model_name(),
            scenario.profile().device.name
        );
        let measure = match sweep.load_axis {
            Some(_) => "load within the SLO",
            None if scenario.slo().has_bounds() => "goodput per GPU",
            None => "throughput per GPU",
        };
        lines.push(format!(
            "The most {measure}: {}",
            describe(&labeller.labels(winner))
        ));
        lines.extend(commands.iter().map(|command| format!("  {command}")));
        let tied: Vec<usize> = (0..sweep.points.len())
            .filter(|&other| sweep.points[other].tied)
            .collect();
        lines.extend(describe_ties(tied.len()));
        let summary = winner
            .result
            .as_ref()
            .ok()
            .map(|result| &result.runs[0].summary);
        lines.extend(summary.and_then(describe_evidence));
        json["winner"] = json!({"index": index, "settings": winner.settings, "commands": commands, "tied": tied});
    }

    let text = lines.join("\n");
    if let Some(out) = out {
        out.write("points.csv", |file| {
            write_csv(&sweep.points, &json["points"], file)
        })?;
        let page = Page {
            title: &title,
            text: &text,
            scenario: Some(sweep.base.document.sections().to_string()),
            plots: sweep_plots::all(sweep, &labeller)?,
        };
        page.write(out)?;
        out.write_json("sweep.json", &json)?;
    }
    Ok(Report::new(json, format!("{title}\n{text}")))
}

/// One shard of a sweep. Its JSON has the shard's own points.
pub fn shard(shard: &ShardResult) -> Result<Report> {
    let mut json = sweep(&shard.sweep, None)?.json;
    json["repeated"] = shard.repeated.into();
    let text = if shard.repeated {
        "This shard had run before, and its results were kept."
    } else {
        "This shard is done."
    };
    Ok(Report::new(json, text.into()))
}

/// A search shows its best candidates, and a grid every point. `None` if there is none.
fn points_table(sweep: &SweepResult, labeller: &Labeller) -> Option<String> {
    let shown: Vec<(usize, &PointResult)> = if sweep.is_search {
        sweep
            .ranked()
            .into_iter()
            .take(SweepResult::LEADING_CANDIDATES)
            .collect()
    } else {
        sweep.finished().collect()
    };
    let &(first, _) = shown.first()?;
    let labels = labeller.labels(&sweep.points[first]);
    let mut header: Vec<&str> = labels.iter().map(|label| label.name.as_str()).collect();
    header.extend(sweep.load_axis.map(|axis| match axis {
        LoadAxis::Users => "most users",
        LoadAxis::Rate => "most req/s",
    }));
    header.extend([
        "req/s",
        "tok/s/GPU",
        "tok/s/user",
        "TTFT ms",
        "TPOT ms",
        "in SLO",
        "front",
    ]);
    if sweep.is_search {
        header.push("");
    }

    let row = |(index, result): (usize, &PointResult)| {
        let point = &sweep.points[index];
        let mut cells: Vec<String> = labeller
            .labels(point)
            .into_iter()
            .map(|label| label.value)
            .collect();
        cells.extend(figure_cells(result));
        cells.push(if point.pareto { "*" } else { "" }.into());
        if sweep.is_search {
            cells.push(if point.tied { "tied" } else { "" }.into());
        }
        cells
    };
    Some(table(&header, labels.len(), shown.into_iter().map(row)))
}

fn figure_cells(result: &PointResult) -> Vec<String> {
    let with_interval = |figure: fn(&Summary) -> f64| match result.ci95(figure) {
        Some(half_width) => format!("{:.2} ± {half_width:.2}", result.mean(figure)),
        None => format!("{:.2}", result.mean(figure)),
    };
    let mut cells = Vec::new();
    if let Some(load) = result.max_load {
        // At most two decimals, and none for users.
        let rounded = |load: f64| (load * 100.0).round() / 100.0;
        cells.push(match result.max_load_interval {
            Some([low, high]) => {
                format!("{} ({} to {})", rounded(load), rounded(low), rounded(high))
            }
            None => rounded(load).to_string(),
        });
    }
    cells.extend([
        with_interval(|summary| summary.request_throughput),
        format!("{:.0}", result.tokens_per_s_per_gpu()),
        format!("{:.1}", result.tokens_per_s_per_user()),
        with_interval(|summary| summary.mean_ttft_ms),
        with_interval(|summary| summary.mean_tpot_ms),
        result.slo_attainment().map(percent).unwrap_or_default(),
    ]);
    cells
}

fn describe_ties(count: usize) -> Option<String> {
    let subject = match count {
        0 => return None,
        1 => "One other candidate is".to_owned(),
        _ => format!("{count} other candidates are"),
    };
    Some(format!(
        "{subject} tied with it: the simulator's error between layouts is larger than their difference."
    ))
}

fn describe_infeasible(sweep: &SweepResult, labeller: &Labeller) -> Vec<String> {
    let points = sweep.points.iter();
    let mut infeasible = points.filter_map(|point| Some((point, point.result.as_ref().err()?)));
    let mut lines = Vec::new();
    for (point, reason) in infeasible.by_ref().take(MAX_SHOWN) {
        lines.push(format!(
            "Infeasible, {}: {reason}",
            describe(&labeller.labels(point))
        ));
    }
    let others = infeasible.count();
    if others > 0 {
        lines.push(format!("{others} more are infeasible; --json lists them."));
    }
    lines
}

fn point_json(point: &Point) -> Value {
    let result = match &point.result {
        Ok(result) => result,
        Err(reason) => {
            return json!({"settings": point.settings, "pareto": false, "infeasible": reason.to_string()});
        }
    };
    let (summary, intervals) = summary_over_seeds(result);
    json!({
        "settings": point.settings,
        "pareto": point.pareto,
        "tokens_per_s_per_user": result.tokens_per_s_per_user(),
        "tokens_per_s_per_gpu": result.tokens_per_s_per_gpu(),
        "max_load": result.max_load,
        "max_load_interval": result.max_load_interval,
        "tied": point.tied,
        "summary": summary,
        "ci95": intervals,
    })
}

/// The first seed's summary with each number replaced by its mean, and the half-widths of those means' intervals.
fn summary_over_seeds(result: &PointResult) -> (Value, Map<String, Value>) {
    let summaries: Vec<Value> = result
        .runs
        .iter()
        .map(|run| run.summary.to_json())
        .collect();
    let mut means = summaries[0].clone();
    let mut intervals = Map::new();
    for (key, figure) in means.as_object_mut().into_iter().flatten() {
        if !figure.is_number() {
            continue;
        }
        let values: Vec<f64> = summaries
            .iter()
            .map(|each| each[key].as_f64().unwrap_or(0.0))
            .collect();
        if let Some(half_width) = ci95(&values) {
            intervals.insert(key.clone(), half_width.into());
        }
        // A count that never differs stays a whole number.
        if summaries.iter().any(|each| each[key] != *figure) {
            *figure = mean(&values).into();
        }
    }
    if let Some(interval) = result.interval() {
        means["interval"] = json!(interval);
    }
    (means, intervals)
}

fn write_csv(points: &[Point], points_json: &Value, file: &mut dyn Write) -> io::Result<()> {
    let keys = all_keys(points);
    let mut csv = csv::Writer::from_writer(file);
    let header = keys.iter().chain(&SUMMARY_COLUMNS).chain(&POINT_COLUMNS);
    csv.write_record(header.map(|name| inert(name)))?;
    for (index, point) in points.iter().enumerate() {
        let json = &points_json[index];
        let mut cells: Vec<String> = keys.iter().map(|key| setting_text(point, key)).collect();
        cells.extend(SUMMARY_COLUMNS.map(|key| cell_text(&json["summary"][key])));
        cells.extend(POINT_COLUMNS.map(|key| cell_text(&json[key])));
        csv.write_record(cells.iter().map(|text| inert(text)))?;
    }
    csv.flush()
}

fn cell_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        value => value.to_string(),
    }
}

/// Text as a cell that no spreadsheet takes for a formula.
fn inert(text: &str) -> String {
    let starts_like_a_formula = text.trim_start().starts_with(['=', '+', '-', '@']);
    if starts_like_a_formula && text.parse::<f64>().is_err() {
        format!("'{text}")
    } else {
        text.into()
    }
}

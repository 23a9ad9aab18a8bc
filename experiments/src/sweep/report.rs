//! A sweep's table, Pareto front and files.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};

use super::launch_command::launch_commands;
use super::point::{Simulated, figure};
use super::{Dial, Findings, Point, Settings, Sweep};
use crate::report::{Chart, FORMAT, OutDir, Page, Report, Style, inert, table};

/// The most rows of a search, and the most reasons, that the terminal shows.
const SHOWN: usize = 12;
/// Keys that move a point along a curve, where any other key makes a new curve.
const LOADS: [&str; 4] = [
    "max_concurrency",
    "request_rate",
    "rate_multiplier",
    "num_prompts",
];
const FIGURES: [&str; 8] = [
    "num_gpus",
    "completed",
    "failed",
    "request_throughput",
    "request_goodput",
    "output_throughput",
    "mean_ttft_ms",
    "mean_tpot_ms",
];

fn text_of(value: &toml::Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), String::from)
}

impl Simulated {
    /// Output tokens per second and user, and all tokens per second and GPU.
    fn place(&self) -> (f64, f64) {
        let figure = |key| figure(&self.summary, key);
        (
            Some(1e3 / figure("mean_tpot_ms"))
                .filter(|rate| rate.is_finite())
                .unwrap_or(0.0),
            figure("total_token_throughput") / figure("num_gpus"),
        )
    }

    /// The most load first, then the most goodput, or with no SLO throughput, per GPU.
    fn merit(&self) -> (f64, f64) {
        let good = self.summary["request_goodput"]
            .as_f64()
            .map(|good| good / figure(&self.summary, "num_gpus"));
        (self.max_load.unwrap_or(0.0), good.unwrap_or(self.place().1))
    }
}

/// A point that was simulated.
struct Row<'a> {
    index: usize,
    run: &'a Simulated,
    /// Its topology, where that varies, and each other key that does.
    labels: Vec<(String, String)>,
    pareto: bool,
}

impl Sweep<'_> {
    fn labels(&self, settings: &Settings, varying: &[&String]) -> Vec<(String, String)> {
        let is_layout = |key: &str| {
            ["parallel", "replicas", "num_speculative_tokens"]
                .iter()
                .any(|word| key.contains(word))
        };
        let topology = varying
            .iter()
            .any(|key| is_layout(key))
            .then(|| self.scenario(settings).map(|scenario| scenario.topology()));
        let label = |key: &&String| {
            (
                key.split_once('.').unwrap_or_default().1.into(),
                settings.get(*key).map(text_of).unwrap_or_default(),
            )
        };
        let rest = varying.iter().filter(|key| !is_layout(key)).map(label);
        topology
            .map(|text| ("topology".into(), text.unwrap_or_default()))
            .into_iter()
            .chain(rest)
            .collect()
    }

    /// With `out`, it also writes the files.
    pub(crate) fn report(
        &self,
        Findings { points, pruned }: &Findings,
        out: Option<&OutDir>,
    ) -> Result<Report> {
        let mut keys: Vec<&String> = Vec::new();
        points
            .iter()
            .flat_map(|point| point.settings.keys())
            .for_each(|key| keys.extend((!keys.contains(&key)).then_some(key)));
        let varies = |key: &&String| {
            points.len() == 1
                || points
                    .iter()
                    .any(|point| point.settings.get(*key) != points[0].settings.get(*key))
        };
        let varying: Vec<&String> = keys.iter().copied().filter(varies).collect();
        let simulated = points
            .iter()
            .enumerate()
            .filter_map(|(index, point)| Some((index, point.result.as_ref().ok()?)));
        let row = |(index, run)| Row {
            index,
            run,
            labels: self.labels(&points[index].settings, &varying),
            pareto: false,
        };
        let mut rows: Vec<Row> = simulated.map(row).collect();
        mark_front(&mut rows, self.grid.dial().is_some());

        let mut listed: Vec<Value> = points.iter().map(point_json).collect();
        rows.iter()
            .for_each(|row| listed[row.index]["pareto"] = row.pareto.into());
        let by_merit = |a: &&Row, b: &&Row| {
            b.run
                .merit()
                .partial_cmp(&a.run.merit())
                .unwrap_or(std::cmp::Ordering::Equal)
        };
        let mut shown: Vec<&Row> = rows
            .iter()
            .filter(|row| row.run.max_load.is_some() == self.grid.dial().is_some())
            .collect();
        let winner = shown
            .iter()
            .copied()
            .filter(|row| figure(&row.run.summary, "completed") > 0.0)
            .min_by(by_merit);
        if self.grid.gpus.is_some() {
            shown.sort_by(by_merit);
            shown.truncate(SHOWN);
        }
        let mut lines = Vec::from_iter((!shown.is_empty()).then(|| self.table(&shown)));
        if self.grid.gpus.is_some() {
            let (simulated, pruned) = (rows.len(), pruned.len());
            lines.push(format!(
                "{simulated} candidates were simulated, and {pruned} more cannot reach the best one's load."
            ));
        }
        for (nth, point) in points
            .iter()
            .filter(|point| point.result.is_err())
            .enumerate()
            .take(SHOWN + 1)
        {
            let (label, reason) = (
                joined(&self.labels(&point.settings, &varying)),
                point.result.as_ref().err().cloned().unwrap_or_default(),
            );
            let rest = format!(
                "{} more are infeasible; --json lists them.",
                (points.len() - rows.len()).saturating_sub(SHOWN)
            );
            lines.push(if nth < SHOWN {
                format!("Infeasible, {label}: {reason}")
            } else {
                rest
            });
        }
        let mut json = json!({"format": FORMAT, "kind": "simulated", "points": listed, "pruned": pruned, "winner": null});
        let mut title = "Simulated sweep".to_owned();
        if let Some(winner) = winner {
            let (settings, scenario) = (
                &points[winner.index].settings,
                self.scenario(&points[winner.index].settings)?,
            );
            let commands = launch_commands(&scenario);
            title += &format!(
                ": {} on {}",
                scenario.model.name, scenario.profile.device.name
            );
            let measure = if self.grid.dial().is_some() {
                "load within the SLO"
            } else if winner.run.attainment.is_some() {
                "goodput per GPU"
            } else {
                "throughput per GPU"
            };
            lines.push(format!(
                "The most {measure}: {}\n  {}",
                joined(&winner.labels),
                commands.join("\n  ")
            ));
            json["winner"] =
                json!({"index": winner.index, "settings": settings, "commands": commands});
        }
        let text = lines.join("\n");
        if let Some(out) = out {
            out.write("points.csv", |file| write_csv(points, &keys, &json, file))?;
            Page {
                title: &title,
                text: &text,
                scenario: toml::to_string(&self.base.0)?,
                plots: plots(&rows)?,
            }
            .write(out)?;
            out.json("sweep.json", &json)?;
        }
        Ok(Report::new(json, format!("{title}\n{text}")))
    }

    fn table(&self, rows: &[&Row]) -> String {
        let load = self.grid.dial().map(|dial| {
            if dial == Dial::Users {
                "most users"
            } else {
                "most req/s"
            }
        });
        let names = rows[0].labels.iter().map(|(key, _)| key.as_str());
        let header: Vec<&str> = names
            .chain(load)
            .chain([
                "req/s",
                "tok/s/GPU",
                "tok/s/user",
                "TTFT ms",
                "TPOT ms",
                "in SLO",
                "front",
            ])
            .collect();
        let cells = |row: &&Row| {
            let (run, (per_user, per_gpu)) = (row.run, row.run.place());
            let number = |key: &str| {
                let interval = run
                    .ci95
                    .get(key)
                    .and_then(Value::as_f64)
                    .map_or(String::new(), |half| format!(" ± {half:.2}"));
                format!("{:.2}{interval}", figure(&run.summary, key))
            };
            let figures = [
                number("request_throughput"),
                format!("{per_gpu:.0}"),
                format!("{per_user:.1}"),
                number("mean_ttft_ms"),
                number("mean_tpot_ms"),
                run.attainment
                    .map_or(String::new(), |share| format!("{:.0}%", 100.0 * share)),
                if row.pareto { "*" } else { "" }.into(),
            ];
            let load = run
                .max_load
                .map(|load| ((load * 100.0).round() / 100.0).to_string());
            row.labels
                .iter()
                .map(|(_, value)| value.clone())
                .chain(load)
                .chain(figures)
                .collect()
        };
        table(&header, rows[0].labels.len(), rows.iter().map(cells))
    }
}

fn joined(labels: &[(String, String)]) -> String {
    let label = |(key, value): &(String, String)| {
        if key == "topology" || key == "policy" {
            value.clone()
        } else {
            format!("{key} {value}")
        }
    };
    labels.iter().map(label).collect::<Vec<_>>().join(", ")
}

/// A point is on the front if no other is at least as good on both axes and better on one.
fn mark_front(rows: &mut [Row], within_slo: bool) {
    let eligible = |row: &&mut Row| {
        figure(&row.run.summary, "completed") > 0.0 && (!within_slo || row.run.max_load.is_some())
    };
    let mut rows: Vec<&mut Row> = rows.iter_mut().filter(eligible).collect();
    rows.sort_by(|a, b| {
        b.run
            .place()
            .partial_cmp(&a.run.place())
            .unwrap_or(std::cmp::Ordering::Equal)
    });
    let mut last = (f64::NAN, -1.0);
    for row in rows {
        row.pareto = row.run.place().1 > last.1 || row.run.place() == last;
        last = if row.pareto { row.run.place() } else { last };
    }
}

fn point_json(Point { settings, result }: &Point) -> Value {
    match result {
        Err(reason) => json!({"settings": settings, "pareto": false, "infeasible": reason}),
        Ok(
            run @ Simulated {
                summary,
                ci95,
                max_load,
                ..
            },
        ) => json!({
            "settings": settings,
            "pareto": false,
            "tokens_per_s_per_user": run.place().0,
            "tokens_per_s_per_gpu": run.place().1,
            "max_load": max_load,
            "summary": summary,
            "ci95": ci95,
        }),
    }
}

fn write_csv(
    points: &[Point],
    keys: &[&String],
    json: &Value,
    file: &mut dyn std::io::Write,
) -> Result<()> {
    let (mut csv, own) = (
        csv::Writer::from_writer(file),
        [
            "pareto",
            "max_load",
            "tokens_per_s_per_gpu",
            "tokens_per_s_per_user",
            "infeasible",
        ],
    );
    csv.write_record(
        keys.iter()
            .map(|key| key.as_str())
            .chain(FIGURES)
            .chain(own)
            .map(inert),
    )?;
    for (index, point) in points.iter().enumerate() {
        let (entry, settings) = (
            &json["points"][index],
            keys.iter()
                .map(|key| point.settings.get(*key).map(text_of).unwrap_or_default()),
        );
        let cell = |value: &Value| {
            if value.is_null() {
                String::new()
            } else {
                value
                    .as_str()
                    .map_or_else(|| value.to_string(), String::from)
            }
        };
        let figures = FIGURES
            .iter()
            .map(|key| &entry["summary"][key])
            .chain(own.iter().map(|key| &entry[key]))
            .map(cell);
        csv.write_record(settings.chain(figures).map(|text| inert(&text)))?;
    }
    Ok(csv.flush()?)
}

/// The front, and where a load is swept under an SLO, goodput against it. Each policy or topology has a colour.
fn plots(rows: &[Row]) -> Result<Vec<(String, String)>> {
    let groups = |keep: &dyn Fn(&str) -> bool| {
        let mut groups = BTreeMap::<String, Vec<&Row>>::new();
        for row in rows {
            let labels: Vec<_> = row
                .labels
                .iter()
                .filter(|(key, _)| keep(key))
                .cloned()
                .collect();
            groups.entry(joined(&labels)).or_default().push(row);
        }
        groups
    };
    let choices = [
        groups(&|key| !LOADS.contains(&key)),
        groups(&|key| key == "policy" || key == "topology"),
        groups(&|key| key == "policy"),
    ];
    let is_legible = |groups: &BTreeMap<String, _>| {
        groups.len() <= 8 && groups.keys().all(|name| name.len() <= 70)
    };
    let groups = choices
        .into_iter()
        .find(is_legible)
        .unwrap_or_else(|| groups(&|_| false));

    let mut front = Chart::new(
        "Throughput against interactivity",
        "output tokens/s per user",
        "input and output tokens/s per GPU",
    );
    let mut goodput = Chart::new("Goodput against load", "load", "requests/s within the SLO");
    let mut has_loads = false;
    for (name, rows) in &groups {
        front.add(
            if name.is_empty() { "points" } else { name },
            Style::Dots,
            rows.iter().map(|row| row.run.place()),
        );
        let loaded = |row: &&Row| {
            let (key, load) = row
                .labels
                .iter()
                .find(|(key, _)| LOADS[..3].contains(&key.as_str()))?;
            goodput.labels[0].clone_from(key);
            Some((
                load.parse::<f64>().ok()?,
                row.run.summary["request_goodput"].as_f64()?,
            ))
        };
        let mut curve: Vec<(f64, f64)> = rows.iter().filter_map(loaded).collect();
        curve.sort_by(|a, b| a.0.total_cmp(&b.0));
        has_loads |= !curve.is_empty();
        goodput.add(name, Style::Line, curve);
    }
    let mut best: Vec<(f64, f64)> = rows
        .iter()
        .filter(|row| row.pareto)
        .map(|row| row.run.place())
        .collect();
    best.sort_by(|a, b| a.0.total_cmp(&b.0));
    front.add("Pareto front", Style::Guide, best);
    goodput.legend = plotters::prelude::SeriesLabelPosition::UpperLeft;
    let charts = [("pareto", front)]
        .into_iter()
        .chain(has_loads.then_some(("goodput", goodput)));
    charts
        .map(|(name, chart)| Ok((name.into(), Chart::svg(&[chart])?)))
        .collect()
}

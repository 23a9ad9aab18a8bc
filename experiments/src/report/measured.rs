//! Reports on what really ran: the engine by itself, beside the simulator, or behind a server.

use serde_json::{Map, Value, json};
use twinfer_scheduler::RequestRecord;

use super::charts::{Chart, Plot};
use super::output::{Report, table};
use super::replay::describe_decisions;
use super::run::{write_requests, write_run, write_scenario};
use super::summary::describe_run;
use crate::error::Result;
use crate::out_dir::OutDir;
use crate::scenario::Scenario;
use crate::twins::{BenchRun, Generation, MeasuredRun, TwinComparison};

/// The figures that a comparison's table has.
const COMPARED_KEYS: [&str; 12] = [
    "completed",
    "output_throughput",
    "total_token_throughput",
    "mean_ttft_ms",
    "p99_ttft_ms",
    "mean_tpot_ms",
    "p99_tpot_ms",
    "median_itl_ms",
    "mean_e2el_ms",
    "steps",
    "preemptions",
    "prefix_hit_rate",
];
/// The figures that a server's client cannot see.
const SERVER_SIDE_KEYS: [&str; 4] = ["preemptions", "peak_running", "peak_pool_use", "steps"];

/// A run on the real engine. Its files are those of a [simulation](super::simulation), and its recording.
pub fn measured_run(measured: &MeasuredRun, out: Option<&OutDir>) -> Result<Report> {
    let text = format!(
        "Measured: {}\n{}",
        heading(measured),
        describe_run(&measured.run)
    );
    let report = Report::new(measured_json(measured), text);
    if let Some(out) = out {
        if let Some(recording) = &measured.recording {
            out.write("recording.json", |file| {
                Ok(serde_json::to_writer(file, recording)?)
            })?;
        }
        write_run(&measured.deployment, &measured.run, &report, out)?;
    }
    Ok(report)
}

fn measured_json(measured: &MeasuredRun) -> Value {
    let mut json = measured.run.summary.to_json();
    json["loaded_bytes"] = json!(measured.loaded_bytes);
    json["kind"] = "measured".into();
    json["device"] = json!(measured.device);
    json["random_weights"] = measured.random_weights.into();
    let graphs = measured.graphs;
    if graphs.count > 0 {
        json["graphs"] = json!({
            "count": graphs.count,
            "replays": graphs.replays,
            "reserved_bytes": graphs.reserved,
            "used_bytes": graphs.used,
        });
    }
    json
}

/// What ran where, and any note on graphs.
fn heading(measured: &MeasuredRun) -> String {
    let mut heading = measured.deployment.scenario.title_on(&measured.device);
    if measured.random_weights {
        heading += "; random weights";
    }
    let graphs = measured.graphs;
    if graphs.count > 0 {
        let used = match graphs.used {
            Some(bytes) => bytes.to_string(),
            None => "memory that this device cannot measure".into(),
        };
        heading += &format!(
            "\n{} graphs took {used}, with {} reserved, and ran {} of {} steps.",
            graphs.count, graphs.reserved, graphs.replays, measured.run.summary.steps
        );
    }
    heading
}

/// The twins side by side. It has passed if the decisions are identical. Its files are the real run's, the profile
/// that was simulated, and a plot of both.
pub fn comparison(comparison: &TwinComparison, out: Option<&OutDir>) -> Result<Report> {
    let measured = measured_run(&comparison.measured, out)?.json;
    let mut simulated = comparison.simulated.summary.to_json();
    simulated["kind"] = "simulated".into();
    let errors = relative_errors(&simulated, &measured);

    let profile = comparison.measured.deployment.scenario.profile();
    let mismatch = comparison.mismatch.as_ref();
    let mut lines = vec![
        format!("Measured: {}", heading(&comparison.measured)),
        format!("Simulated with the profile of: {}", profile.device.name),
        comparison_table(&simulated, &measured, &errors),
    ];
    if let Some(recording) = &comparison.measured.recording {
        lines.push(describe_decisions(recording, mismatch));
    }
    let json = json!({
        "simulated": simulated,
        "measured": measured,
        "errors": errors,
        "decisions_identical": mismatch.is_none(),
        "first_difference": mismatch,
    });
    if let Some(out) = out {
        out.write_text("profile.toml", &profile.to_toml())?;
        latencies_of_both(comparison)?.write(out)?;
        out.write_json("compare.json", &json)?;
        lines.push("compare.svg plots the two.".into());
    } else {
        lines.push("Add --out DIR for a plot.".into());
    }
    Ok(Report {
        json,
        text: lines.join("\n"),
        passed: mismatch.is_none(),
    })
}

/// For each number that both summaries have, the simulator's error as a share of the measurement.
fn relative_errors(simulated: &Value, measured: &Value) -> Value {
    let mut errors = Map::new();
    for (key, value) in simulated.as_object().into_iter().flatten() {
        if let (Some(simulated), Some(measured)) = (value.as_f64(), measured[key].as_f64())
            && key != "format"
        {
            let error = if simulated == measured {
                0.0
            } else {
                simulated / measured - 1.0
            };
            errors.insert(key.clone(), error.into());
        }
    }
    errors.into()
}

fn comparison_table(simulated: &Value, measured: &Value, errors: &Value) -> String {
    let row = |key: &str| {
        vec![
            key.into(),
            format!("{:.2}", simulated[key].as_f64().unwrap_or_default()),
            format!("{:.2}", measured[key].as_f64().unwrap_or_default()),
            // JSON has null for the error against a measured 0.
            format!(
                "{:+.1}%",
                100.0 * errors[key].as_f64().unwrap_or(f64::INFINITY)
            ),
        ]
    };
    table(
        &["", "simulated", "measured", "error"],
        1,
        COMPARED_KEYS.map(row),
    )
}

fn latencies_of_both(comparison: &TwinComparison) -> Result<Plot> {
    let chart = |name: &str, latency: fn(&RequestRecord) -> Option<f64>| {
        let mut chart = Chart::of_latency(name);
        for (twin, run) in [
            ("simulated", &comparison.simulated),
            ("measured", &comparison.measured.run),
        ] {
            chart.add_distribution(twin, run.requests.iter().filter_map(latency), None);
        }
        chart
    };
    let charts = [
        chart("TTFT", RequestRecord::ttft_ms),
        chart("TPOT", RequestRecord::tpot_ms),
    ];
    Chart::plot("compare", &charts)
}

/// A workload as a server's client measured it. Its files are the summary, the resolved scenario and the requests.
pub fn bench(scenario: &Scenario, bench: &BenchRun, out: Option<&OutDir>) -> Result<Report> {
    let mut json = bench.run.summary.to_json();
    json["kind"] = "measured".into();
    json["model_id"] = json!(bench.model_name);
    for key in SERVER_SIDE_KEYS {
        json[key] = Value::Null;
    }
    if let Some(out) = out {
        write_scenario(scenario, out)?;
        write_requests(&bench.run.requests, out)?;
        out.write_json("summary.json", &json)?;
    }
    let text = format!(
        "Measured through HTTP: {}\n{}",
        bench.model_name,
        describe_run(&bench.run)
    );
    Ok(Report::new(json, text))
}

/// An answer to one prompt. Its text is the answer alone, or the token ids if the model has no tokenizer.
pub fn generation(generation: &Generation) -> Report {
    let ids: Vec<u32> = generation.tokens.iter().map(|token| token.id).collect();
    let mut json = json!({
        "token_ids": ids,
        "text": generation.text,
        "finish_reason": if generation.stopped { "stop" } else { "length" },
        "prompt_token_ids": generation.prompt_token_ids,
    });
    if let Some(first) = generation.tokens.first()
        && first.logits.is_some()
    {
        json["prompt_logits"] = json!(first.logits);
        json["mtp_logits"] = json!(first.draft_logits);
    }
    if let Some(length) = generation.run.summary.spec_decode_acceptance_length {
        json["spec_decode_acceptance_length"] = length.into();
    }
    let listed = || Vec::from_iter(ids.iter().map(u32::to_string)).join(",");
    Report::new(json, generation.text.clone().unwrap_or_else(listed))
}

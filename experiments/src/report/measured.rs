//! Reports on what really ran: the engine by itself, beside the simulator, or behind a server.

use serde_json::{Map, Value, json};

use super::blocks::{Block, to_text};
use super::charts::Plot;
use super::explanation::LENGTHS_ARE_KNOWN;
use super::output::Report;
use super::page::Page;
use super::replay::describe_decisions;
use super::run::Account;
use super::run_plots::{self, LatencyCurve};
use super::table::Table;
use crate::error::Result;
use crate::out_dir::{OutDir, PROFILE_FILE, StagedResult};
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
/// Those that it has where either twin has any.
const COMPARED_COPY_KEYS: [&str; 3] = ["host_hit_rate", "swaps", "migrations"];
/// Those that it has for each class.
const COMPARED_CLASS_KEYS: [&str; 2] = ["mean_ttft_ms", "p99_ttft_ms"];
/// The figures that a server's client cannot see.
const SERVER_SIDE_KEYS: [&str; 9] = [
    "fcfs_takeovers",
    "preemptions",
    "swaps",
    "migrations",
    "host_hit_rate",
    "storage_hit_rate",
    "peak_running",
    "peak_pool_use",
    "steps",
];

/// A run on the real engine. Its files are those of a [simulation](super::simulation), and its recording.
pub fn measured_run(measured: &MeasuredRun, out: Option<&OutDir>) -> Result<Report> {
    let json = measured_json(measured);
    let account = account_of(measured);
    if let Some(out) = out {
        stage_measured(measured, &account, plots_of(measured)?, out)?.commit(&json)?;
    }
    Ok(Report::new(json, account.to_text()))
}

pub(crate) fn measured_page(measured: &MeasuredRun) -> Result<Page> {
    account_of(measured).page(plots_of(measured)?)
}

fn plots_of(measured: &MeasuredRun) -> Result<Vec<Plot>> {
    run_plots::all(&measured.deployment, &measured.run)
}

fn account_of(measured: &MeasuredRun) -> Account<'_> {
    let scenario = &measured.deployment.scenario;
    let mut title = format!("Measured: {}", scenario.title_on(&measured.device));
    if measured.random_weights {
        title += "; random weights";
    }
    let mut account = Account::new(title, scenario, &measured.run);
    account.answer.extend(describe_graphs(measured));
    account
}

fn stage_measured<'out>(
    measured: &MeasuredRun,
    account: &Account,
    plots: Vec<Plot>,
    out: &'out OutDir,
) -> Result<StagedResult<'out>> {
    let mut files = account.stage(plots, out)?;
    if let Some(recording) = &measured.recording {
        files.write("recording.json", |file| {
            Ok(serde_json::to_writer(file, recording)?)
        })?;
    }
    Ok(files)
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

fn describe_graphs(measured: &MeasuredRun) -> Option<Block> {
    let graphs = measured.graphs;
    if graphs.count == 0 {
        return None;
    }
    let used = match graphs.used {
        Some(bytes) => bytes.to_string(),
        None => "memory that this device cannot measure".into(),
    };
    Some(Block::Sentence(format!(
        "{} graphs took {used}, with {} reserved, and ran {} of {} steps.",
        graphs.count, graphs.reserved, graphs.replays, measured.run.summary.steps
    )))
}

/// The twins side by side. It has passed if the decisions are identical. Its files are the real run's, the profile
/// that was simulated, and a plot of both.
pub fn comparison(comparison: &TwinComparison, out: Option<&OutDir>) -> Result<Report> {
    let measured = measured_json(&comparison.measured);
    let mut simulated = comparison.simulated.summary.to_json();
    simulated["kind"] = "simulated".into();
    let profile = comparison.measured.deployment.scenario.profile();
    let mismatch = comparison.mismatch.as_ref();

    let account = account_of_both(comparison);
    let json = json!({
        "simulated": simulated,
        "measured": measured,
        "errors": relative_errors(&simulated, &measured),
        "decisions_identical": mismatch.is_none(),
        "first_difference": mismatch,
    });
    let mut last_line = "Add --out DIR for a plot.";
    if let Some(out) = out {
        let plots = plots_of_both(comparison)?;
        let mut files = stage_measured(&comparison.measured, &account, plots, out)?;
        files.write_text(PROFILE_FILE, &profile.to_toml())?;
        files.write_json("compare.json", &json)?;
        files.commit(&measured)?;
        last_line = "compare.svg plots the two.";
    }
    Ok(Report {
        json,
        text: format!(
            "{}\n{}\n{last_line}",
            account.title,
            to_text(&account.answer)
        ),
        passed: mismatch.is_none(),
    })
}

pub(crate) fn comparison_page(comparison: &TwinComparison) -> Result<Page> {
    account_of_both(comparison).page(plots_of_both(comparison)?)
}

fn account_of_both(comparison: &TwinComparison) -> Account<'_> {
    let simulated = comparison.simulated.summary.to_json();
    let measured = comparison.measured.run.summary.to_json();
    let profile = comparison.measured.deployment.scenario.profile();
    let mut account = account_of(&comparison.measured);
    account.answer = Vec::from_iter(describe_graphs(&comparison.measured));
    account
        .answer
        .push(format!("Simulated with the profile of: {}", profile.device.name).into());
    account
        .answer
        .push(comparison_table(&simulated, &measured).into());
    if let Some(recording) = &comparison.measured.recording {
        account
            .answer
            .push(describe_decisions(recording, comparison.mismatch.as_ref()).into());
    }
    if comparison.measured.run.summary.max_tokens_reveals_length {
        account
            .answer
            .push(Block::Sentence(LENGTHS_ARE_KNOWN.into()));
    }
    account
}

fn plots_of_both(comparison: &TwinComparison) -> Result<Vec<Plot>> {
    let mut plots = vec![latencies_of_both(comparison)?];
    plots.extend(plots_of(&comparison.measured)?);
    Ok(plots)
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

fn comparison_table(simulated: &Value, measured: &Value) -> Table {
    let mut keys = Vec::from(COMPARED_KEYS);
    for key in COMPARED_COPY_KEYS {
        let has_any = |summary: &Value| summary[key].as_f64() > Some(0.0);
        if has_any(simulated) || has_any(measured) {
            keys.push(key);
        }
    }
    let mut rows = comparison_rows("", &keys, simulated, measured);
    for (name, class) in simulated["classes"].as_object().into_iter().flatten() {
        rows.extend(comparison_rows(
            &format!("{name}: "),
            &COMPARED_CLASS_KEYS,
            class,
            &measured["classes"][name],
        ));
    }
    Table::new(&["", "simulated", "measured", "error"], 1, rows)
}

fn comparison_rows(
    prefix: &str,
    keys: &[&str],
    simulated: &Value,
    measured: &Value,
) -> Vec<Vec<String>> {
    let errors = relative_errors(simulated, measured);
    let row = |key: &&str| {
        vec![
            format!("{prefix}{key}"),
            format!("{:.2}", simulated[key].as_f64().unwrap_or_default()),
            format!("{:.2}", measured[key].as_f64().unwrap_or_default()),
            // JSON has null for the error against a measured 0.
            format!(
                "{:+.1}%",
                100.0 * errors[key].as_f64().unwrap_or(f64::INFINITY)
            ),
        ]
    };
    keys.iter().map(row).collect()
}

fn latencies_of_both(comparison: &TwinComparison) -> Result<Plot> {
    let curves = [
        LatencyCurve::of_run("simulated", &comparison.simulated),
        LatencyCurve::of_run("measured", &comparison.measured.run),
    ];
    run_plots::latency_curves("compare", &comparison.measured.deployment.scenario, &curves)
}

/// A workload as a server's client measured it. Its files are the summary, the resolved scenario, the requests
/// and a page.
pub fn bench(scenario: &Scenario, bench: &BenchRun, out: Option<&OutDir>) -> Result<Report> {
    let mut json = bench.run.summary.to_json();
    json["kind"] = "measured".into();
    json["model_id"] = json!(bench.model_name);
    json["chat"] = bench.is_chat.into();
    let mut unseen = Vec::from(SERVER_SIDE_KEYS);
    if !bench.has_cached_tokens() {
        unseen.push("prefix_hit_rate");
    }
    for key in unseen {
        json[key] = Value::Null;
        for (name, _) in bench.run.summary.classes() {
            json["classes"][name][key] = Value::Null;
        }
    }
    let title = format!("Measured through HTTP: {}", bench.model_name);
    let account = Account::new(title, scenario, &bench.run);
    if let Some(out) = out {
        let plots = vec![run_plots::latencies(scenario, &bench.run)?];
        account.stage(plots, out)?.commit(&json)?;
    }
    Ok(Report::new(json, account.to_text()))
}

/// An answer to one prompt. Its text is the answer alone, or the token ids if the model has no tokenizer.
pub fn generation(generation: &Generation) -> Report {
    let ids: Vec<u32> = generation.tokens.iter().map(|token| token.id).collect();
    let mut json = json!({
        "token_ids": ids,
        "text": generation.text,
        "finish_reason": if generation.stopped { "stop" } else { "length" },
        "prompt_token_ids": generation.prompt_token_ids,
        "device": generation.device,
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

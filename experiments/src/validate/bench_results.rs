//! The JSON files that `vllm bench serve --save-result` and `twinfer bench --out` write, and the scenario that says
//! how the server was set up.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::measurement::{Figure, Measurement, RowId, Statistic};
use crate::error::{Error, ErrorKind, Locate, Result};
use crate::input::{MAX_DATA_MIB, absolute, list_folder, read_text};
use crate::metrics::FORMAT;
use crate::scenario::Document;

/// A result file has these under the summary's own keys.
const STATISTICS: [Statistic; 3] = [
    Statistic::MEAN_TTFT,
    Statistic::MEAN_TPOT,
    Statistic::TOTAL_TOKENS,
];

/// `path` is one result file, or a folder of them.
pub(super) fn read(path: &Path, scenario: Option<&str>) -> Result<Vec<Measurement>> {
    let (folder, files) = if path.is_dir() {
        (path.into(), files_ending_in("json", path)?)
    } else {
        (
            Path::new(&absolute(path)?).with_file_name(""),
            vec![path.into()],
        )
    };
    let server = match scenario {
        Some(name) => Document::load(Path::new(name))?,
        None => only_scenario_in(&folder)?,
    };
    let mut measurements = Vec::new();
    for file in files {
        measurements.extend(read_file(&file, &server)?);
    }
    if measurements.is_empty() {
        return Err(Error::malformed(format!(
            "{} has no benchmark results; save some with `vllm bench serve --save-result`",
            path.display()
        )));
    }
    Ok(measurements)
}

pub(super) fn is_result_file(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending == "json")
}

fn files_ending_in(ending: &str, folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = list_folder(folder)?;
    paths.retain(|path| {
        path.extension()
            .is_some_and(|own| own.eq_ignore_ascii_case(ending))
    });
    Ok(paths)
}

fn only_scenario_in(folder: &Path) -> Result<Document> {
    let mut files = files_ending_in("toml", folder)?;
    files.retain(|path| !path.ends_with("profile.toml"));
    let [only] = &files[..] else {
        let message = format!(
            "{} needs one scenario file that says how the server was set up; add it, or name it with --scenario",
            folder.display()
        );
        return Err(Error::setting("scenario", message));
    };
    Document::load(only)
}

fn read_file(path: &Path, server: &Document) -> Result<Vec<Measurement>> {
    let text = read_text(path, MAX_DATA_MIB)?;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    // With --append-result a file holds several runs.
    let runs: serde_json::Result<Vec<Value>> = serde_json::Deserializer::from_str(&text)
        .into_iter()
        .collect();
    let runs = runs.map_err(Error::malformed).at(path.display())?;

    let mut measurements = Vec::new();
    for (nth, run) in (1..).zip(&runs) {
        // The folder may hold other JSON too, such as a timeline.
        if run.get("completed").is_none() {
            continue;
        }
        let found = run["format"].as_u64().unwrap_or(0);
        if found > FORMAT.into() {
            let supported = FORMAT;
            return Err(ErrorKind::NewerFormat { found, supported }).at(name);
        }
        let id = if runs.len() > 1 {
            format!("{name}#{nth}")
        } else {
            name.to_string()
        };
        measurements.push(Measurement {
            id: RowId::Text(id),
            settings: with_workload(server.clone(), run),
            figures: STATISTICS
                .iter()
                .filter_map(|&statistic| figure(run, statistic))
                .collect(),
            unmodelled_flags: Vec::new(),
            unknown_label: None,
        });
    }
    Ok(measurements)
}

fn figure(run: &Value, statistic: Statistic) -> Option<Figure> {
    let value = run[statistic.key].as_f64().filter(|&value| value > 0.0)?;
    Some(Figure::new(statistic, value))
}

/// vLLM writes some numbers as text, such as a rate of `"inf"`.
fn number(run: &Value, key: &str) -> Option<f64> {
    run[key]
        .as_f64()
        .or_else(|| run[key].as_str()?.parse().ok())
}

/// The load is the run's. So are the mean lengths, unless the scenario gives a trace or ranges around them.
fn with_workload(mut settings: Document, run: &Value) -> Result<Document, String> {
    let completed = run["completed"].as_f64().filter(|&count| count > 0.0);
    let completed = completed.ok_or("no request completed in it")?;
    for key in ["num_prompts", "max_concurrency"] {
        // A null means that the run had no such limit.
        if run.get(key).is_some() {
            settings.remove("workload", key);
        }
        if let Some(count) = number(run, key) {
            settings.insert("workload", key, count as i64);
        }
    }
    settings.insert_default("workload", "num_prompts", completed as i64);

    // twinfer's own results lie beside the very workload that was sent.
    let is_twinfers = run["kind"] == "measured" && run["format"].is_number();
    if is_twinfers || settings.get("workload", "trace").is_some() {
        return Ok(settings);
    }
    for key in ["request_rate", "burstiness"] {
        if let Some(value) = number(run, key) {
            settings.insert("workload", key, value);
        }
    }
    for (key, total_key) in [
        ("input_len", "total_input_tokens"),
        ("output_len", "total_output_tokens"),
    ] {
        let total = number(run, total_key).ok_or_else(|| format!("it has no {total_key}"))?;
        let mean = (total / completed).round() as i64;
        if !has_range_around(&settings, key, mean) {
            settings.insert("workload", key, mean);
        }
    }
    Ok(settings)
}

fn has_range_around(settings: &Document, key: &str, mean: i64) -> bool {
    let Some(value) = settings.get("workload", key) else {
        return false;
    };
    let range = value.clone().try_into::<[i64; 2]>();
    range.is_ok_and(|[low, high]| (low..=high).contains(&mean))
}

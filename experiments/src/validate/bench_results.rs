//! The JSON files that `vllm bench serve --save-result`, SGLang's `bench_serving` and `twinfer bench --out` write, and
//! the scenario that says how the server was set up.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::bench_run::BenchResult;
use super::measurement::{Measurement, RowId};
use crate::error::{Error, ErrorKind, Locate, Result};
use crate::input::{Inputs, MAX_DATA_MIB, absolute, list_folder, read_text};
use crate::metrics::FORMAT;
use crate::out_dir::{PROFILE_FILE, RESOLVED_SCENARIO_FILE};
use crate::scenario::Document;

const RESULT_ENDINGS: [&str; 2] = ["json", "jsonl"];

/// `path` is one result file, or a folder of them. What several paths have in common is read through `inputs`.
pub(super) fn read(
    path: &Path,
    scenario: Option<&str>,
    inputs: &Inputs,
) -> Result<Vec<Measurement>> {
    let (folder, files) = if path.is_dir() {
        (path.into(), files_ending_in(&RESULT_ENDINGS, path)?)
    } else {
        (
            Path::new(&absolute(path)?).with_file_name(""),
            vec![path.into()],
        )
    };
    let scenario = match scenario {
        Some(name) => name.into(),
        None => only_scenario_in(&folder)?,
    };
    let mut server = inputs.loaded(&scenario, || Document::load(&scenario))?;
    // Each result's model is looked up, and many name the same config.
    server.inputs = inputs.clone();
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
    ends_in(&RESULT_ENDINGS, path)
}

fn ends_in(endings: &[&str], path: &Path) -> bool {
    let own = path.extension().unwrap_or_default();
    endings
        .iter()
        .any(|ending| own.eq_ignore_ascii_case(ending))
}

fn files_ending_in(endings: &[&str], folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = list_folder(folder)?;
    paths.retain(|path| ends_in(endings, path));
    Ok(paths)
}

fn only_scenario_in(folder: &Path) -> Result<PathBuf> {
    let mut files = files_ending_in(&["toml"], folder)?;
    files.retain(|path| !path.ends_with(PROFILE_FILE));
    let [only] = &files[..] else {
        let message = format!(
            "{} needs one scenario file that says how the server was set up; add it, or name it with --scenario",
            folder.display()
        );
        return Err(Error::setting("scenario", message));
    };
    Ok(only.clone())
}

fn read_file(path: &Path, server: &Document) -> Result<Vec<Measurement>> {
    let mut bytes = read_text(path, MAX_DATA_MIB)?.into_bytes();
    // Python writes an unlimited rate as `Infinity`, which is not JSON. This makes it 0.
    python_json_read_adapter::translate_slice(&mut bytes);
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    // A file may hold several runs.
    let runs: serde_json::Result<Vec<Value>> = serde_json::Deserializer::from_slice(&bytes)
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
        if run["kind"] == "simulated" {
            tracing::warn!("{id} was simulated, and is taken for a measurement");
        }
        let result = BenchResult(run);
        let mut server = server.clone();
        result.set_model(&mut server);
        let sent = path.with_file_name(RESOLVED_SCENARIO_FILE);
        let settings = if result.is_twinfers() && sent.is_file() {
            let as_sent = with_workload_of(&sent, server)?;
            result.completed().map(|_| as_sent)
        } else {
            result.with_workload(server)
        };
        let figures = result.figures();
        if figures.is_empty() && settings.is_ok() {
            let message = "it has no TTFT, TPOT, ITL, latency or throughput to compare with; run the benchmark again";
            return Err(Error::malformed(message)).at(id);
        }
        measurements.push(Measurement {
            id: RowId::Text(id),
            result_file: Some(path.into()),
            settings,
            figures,
            unmodelled_flags: Vec::new(),
            unknown_label: None,
        });
    }
    Ok(measurements)
}

/// The server's settings with the workload of the scenario in `file`.
fn with_workload_of(file: &Path, mut server: Document) -> Result<Document> {
    server.take_section("workload");
    for (key, value) in Document::load(file)?.take_section("workload") {
        server.insert("workload", &key, value);
    }
    Ok(server)
}

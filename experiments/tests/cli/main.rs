//! The commands, as users call them.

mod advice;
mod bad_input;
mod bench;
mod cache_reports;
mod calibrate;
mod clusters;
mod explanations;
mod formats;
mod four_bit;
mod front;
mod gguf;
mod hub;
mod hub_mock;
mod import;
mod kernels;
mod kv_memory;
mod launch;
mod manual;
mod measured_runs;
mod mock_server;
mod models;
#[cfg(feature = "nixl")]
mod network;
mod offload;
mod out_folders;
mod own_backends;
mod own_cuda;
mod own_timings;
mod plan;
mod processes;
mod real;
mod real_copies;
mod real_failures;
mod refusals;
mod replay;
mod round_trips;
mod scripted_model;
mod serve;
mod serve_chats;
mod serve_fuzz;
mod serve_limits;
mod serve_parameters;
mod simulate;
mod sizing;
mod slurm;
#[cfg(feature = "nixl")]
mod split_faults;
#[cfg(feature = "nixl")]
mod split_leases;
#[cfg(feature = "nixl")]
mod split_workers;
mod studies;
mod sweep;
mod sweep_files;
mod tables;
mod terminal;
mod trace_limits;
mod traces;
mod uncertainty;
mod validate;
mod workers;
mod workloads;

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

const CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cases");

/// Runs a command line whose words hold no spaces, and returns its JSON.
fn json(line: &str) -> Value {
    twinfer::App::new()
        .call(line.split_whitespace())
        .unwrap_or_else(|error| panic!("{line}: {error:#}"))
}

/// `--set` before each word.
fn set(settings: &str) -> String {
    settings
        .split_whitespace()
        .map(|setting| format!(" --set {setting}"))
        .collect()
}

fn number(value: &Value) -> f64 {
    value
        .as_f64()
        .unwrap_or_else(|| panic!("{value} is not a number"))
}

#[track_caller]
fn assert_near(value: &Value, expected: f64, share: f64) {
    assert!(
        (number(value) - expected).abs() <= share * expected.abs(),
        "{value} is not within {share} of {expected}"
    );
}

fn command(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_twinfer"));
    command.args(line.split_whitespace());
    command
}

/// Polls for up to two minutes.
#[track_caller]
fn wait_until(mut holds: impl FnMut() -> bool) {
    for _ in 0..6000 {
        if holds() {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    panic!("it never came about");
}

/// Runs the program, and returns its exit code, stdout and stderr.
fn process(line: &str) -> (i32, String, String) {
    let output = command(line).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.code().unwrap(),
        text(output.stdout),
        text(output.stderr),
    )
}

#[track_caller]
fn assert_refused(line: &str, words: &[&str]) {
    let (code, stdout, stderr) = process(line);
    assert_eq!((code, stdout.as_str()), (2, ""), "{line}: {stderr}");
    words.iter().for_each(|word| {
        assert!(
            stderr.contains(word),
            "{line}: `{word}` is not in: {stderr}"
        )
    });
}

fn write(folder: &TempDir, name: &str, content: impl AsRef<[u8]>) -> String {
    let path = folder.path().join(name);
    std::fs::write(&path, content).unwrap();
    path.display().to_string()
}

fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn reference(path: &str) -> PathBuf {
    Path::new(&std::env::var("TWINFER_REFERENCE_DIR").expect("TWINFER_REFERENCE_DIR is set"))
        .join(path)
}

fn csv_rows(path: impl AsRef<Path>) -> Rows {
    csv::Reader::from_path(path)
        .unwrap()
        .deserialize()
        .map(Result::unwrap)
        .collect()
}

type Rows = Vec<std::collections::HashMap<String, String>>;

/// Simulates a scenario file of this text in `folder`, and returns its summary and `requests.csv`.
fn simulate_text(folder: &TempDir, text: &str, options: &str) -> (Value, Rows) {
    let scenario = write(folder, "scenario.toml", text);
    let out = folder.path().join("out");
    let summary = json(&format!(
        "simulate {scenario} --set report.interval=false --out {} {options}",
        out.display()
    ));
    (summary, csv_rows(out.join("requests.csv")))
}

/// The same for Llama-3.1-8B, in a folder of its own.
fn simulate_llama(text: &str) -> (Value, Rows) {
    simulate_text(
        &TempDir::new().unwrap(),
        &format!("[model]\nname = 'llama-3.1-8b'\n{text}"),
        "",
    )
}

fn column(rows: &Rows, name: &str) -> Vec<f64> {
    rows.iter()
        .map(|row| {
            row[name]
                .parse()
                .unwrap_or_else(|_| panic!("{name} in {row:?}"))
        })
        .collect()
}

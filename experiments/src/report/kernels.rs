//! The reports of the kernel tools.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use twinfer_kernels_cuda::Resources;

use super::charts::GroupedBars;
use super::output::{Report, percent, table};
use crate::error::Result;
use crate::kernels::{CheckOutcome, KernelBench, OpResources};
use crate::out_dir::OutDir;

/// An error is shown as at most this many times its tolerance.
const MAX_SHOWN_EXCESS: f32 = 1e4;

/// The checks by operation and backend, and each failure. It has passed if all have. Its file is `check.json`.
pub fn kernel_check(outcomes: &[CheckOutcome], out: Option<&OutDir>) -> Result<Report> {
    let failures: Vec<&CheckOutcome> = outcomes.iter().filter(|outcome| !outcome.passed).collect();
    let mut lines = vec![check_table(outcomes)];
    lines.extend(failures.iter().copied().map(describe_failure));
    let passes = outcomes.len() - failures.len();
    lines.push(format!(
        "{passes} of {} comparisons passed.",
        outcomes.len()
    ));

    let passed = failures.is_empty();
    let json = json!({"passed": passed, "cases": outcomes});
    if let Some(out) = out {
        out.write_json("check.json", &json)?;
    }
    let text = lines.join("\n");
    Ok(Report { json, text, passed })
}

fn check_table(outcomes: &[CheckOutcome]) -> String {
    let mut groups = BTreeMap::<[&str; 3], Vec<&CheckOutcome>>::new();
    for outcome in outcomes {
        let names = [outcome.op, &outcome.backend, &outcome.against];
        groups.entry(names).or_default().push(outcome);
    }
    let share_of_tolerance =
        |outcome: &&CheckOutcome| outcome.error / outcome.tolerance.max(f32::MIN_POSITIVE);
    let row = |(names, outcomes): ([&str; 3], Vec<&CheckOutcome>)| {
        let passes = outcomes.iter().filter(|outcome| outcome.passed).count();
        let largest_share = outcomes.iter().map(share_of_tolerance).fold(0.0, f32::max);
        let mut cells = names.map(String::from).to_vec();
        cells.push(format!("{passes}/{}", outcomes.len()));
        cells.push(percent(largest_share.min(MAX_SHOWN_EXCESS).into()));
        cells
    };
    let header = [
        "Operation",
        "Backend",
        "Against",
        "passed",
        "most of a tolerance",
    ];
    table(&header, 3, groups.into_iter().map(row))
}

fn describe_failure(outcome: &CheckOutcome) -> String {
    let CheckOutcome {
        op,
        shape,
        backend,
        against,
        error,
        tolerance,
        reason,
        worst,
        ..
    } = outcome;
    format!(
        "FAILED {op} on {backend} against {against} ({shape})\n  {worst}\n  \
         The error is {error:.1e}, and {tolerance:.1e} is allowed: {reason}."
    )
}

/// Kernel times beside the roofline and the published ones. Its files are `bench.json` and a plot.
pub fn kernel_bench(bench: &KernelBench, out: Option<&OutDir>) -> Result<Report> {
    let columns = bench_columns(bench);
    let mut lines = vec![bench_table(bench, &columns)];
    for backend in &bench.backends {
        lines.push(format!("{} ran on: {}", backend.backend, backend.device));
    }
    if !bench.has_full_sizes {
        lines.push(
            "The sizes are reduced, since not every backend is on a GPU; --full gives the 397B's."
                .into(),
        );
    }
    let json = json!({"cases": bench_cases(bench)});
    if let Some(out) = out {
        let bars = GroupedBars {
            title: "Kernel times",
            unit: "microseconds per call",
            labels: bench.ops.iter().map(|op| op.label.as_str()).collect(),
            series: &columns,
        };
        bars.plot("bench")?.write(out)?;
        out.write_json("bench.json", &json)?;
    }
    Ok(Report::new(json, lines.join("\n")))
}

/// A column's name, and its microseconds for each operation.
type TimeColumn = (String, Vec<Option<f64>>);

/// The backends, the roofline, and each engine that has published a time.
fn bench_columns(bench: &KernelBench) -> Vec<TimeColumn> {
    let mut columns = Vec::new();
    for backend in &bench.backends {
        let note = if backend.is_gpu {
            ""
        } else {
            " (not a GPU time)"
        };
        let times = backend.micros.iter().copied().map(Some).collect();
        columns.push((format!("{}{note}", backend.backend), times));
    }
    let roofline = bench
        .ops
        .iter()
        .map(|op| Some(op.roofline_micros))
        .collect();
    columns.push((format!("{} roofline", bench.roofline_device), roofline));
    let engines: BTreeSet<&String> = bench
        .ops
        .iter()
        .flat_map(|op| op.published_micros.keys())
        .collect();
    for engine in engines {
        let times = bench
            .ops
            .iter()
            .map(|op| op.published_micros.get(engine).copied());
        columns.push((format!("{engine}, published"), times.collect()));
    }
    columns
}

fn bench_table(bench: &KernelBench, columns: &[TimeColumn]) -> String {
    let mut header = vec!["Microseconds"];
    header.extend(columns.iter().map(|(name, _)| name.as_str()));
    let mut rows = Vec::new();
    for (index, op) in bench.ops.iter().enumerate() {
        let cell = |(_, times): &TimeColumn| {
            times[index].map_or(String::new(), |micros| format!("{micros:.1}"))
        };
        let mut cells = vec![op.label.clone()];
        cells.extend(columns.iter().map(cell));
        rows.push(cells);
    }
    table(&header, 1, rows)
}

fn bench_cases(bench: &KernelBench) -> Vec<Value> {
    let mut cases = Vec::new();
    for backend in &bench.backends {
        for (op, micros) in bench.ops.iter().zip(&backend.micros) {
            cases.push(json!({
                "op": op.op,
                "label": op.label,
                "backend": backend.backend,
                "shape": op.shape,
                "micros": micros,
                "device": backend.device,
                "is_gpu_time": backend.is_gpu,
                "roofline_micros": op.roofline_micros,
                "published_micros": op.published_micros,
            }));
        }
    }
    cases
}

/// Each operation's work, and what each of its kernels takes of a GPU.
pub fn kernel_resources(ops: &[OpResources]) -> Report {
    let header = [
        "Operation",
        "MB",
        "GFLOP",
        "roofline, µs",
        "kernel",
        "blocks",
        "threads",
        "registers",
        "shared KiB",
        "occupancy",
    ];
    let cases: Vec<Value> = ops.iter().map(resources_json).collect();
    Report::new(
        json!({"cases": cases}),
        table(&header, 1, ops.iter().flat_map(resources_rows)),
    )
}

/// A row for each launch. The operation's own figures are on the first.
fn resources_rows(op: &OpResources) -> Vec<Vec<String>> {
    let mut op_cells = [
        op.label.clone(),
        format!("{:.2}", op.bytes / 1e6),
        format!("{:.2}", op.flops / 1e9),
        format!("{:.1}", op.roofline_micros),
    ];
    let row = |launch: &Resources| {
        let mut cells = std::mem::take(&mut op_cells).to_vec();
        cells.extend([
            launch.kernel.to_string(),
            launch.blocks.to_string(),
            launch.threads.to_string(),
            launch.registers.to_string(),
            launch.shared_bytes.div_ceil(1024).to_string(),
            percent(launch.occupancy()),
        ]);
        cells
    };
    op.launches.iter().map(row).collect()
}

fn resources_json(op: &OpResources) -> Value {
    let launch_json = |launch: &Resources| {
        json!({
            "kernel": launch.kernel,
            "blocks": launch.blocks,
            "threads": launch.threads,
            "registers": launch.registers,
            "shared_bytes": launch.shared_bytes,
            "occupancy": launch.occupancy(),
        })
    };
    json!({
        "op": op.op,
        "label": op.label,
        "bytes": op.bytes,
        "flops": op.flops,
        "roofline_micros": op.roofline_micros,
        "launches": Vec::from_iter(op.launches.iter().map(launch_json)),
    })
}

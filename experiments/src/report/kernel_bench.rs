//! The report of `kernels bench`.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::charts::Multiples;
use super::output::{Report, table};
use crate::error::Result;
use crate::kernels::{KernelBench, TimedOp};
use crate::out_dir::{OutDir, ResultKind, StagedResult};

/// A column's name, and its microseconds for each operation.
type TimeColumn = (String, Vec<Option<f64>>);

/// Kernel times beside the roofline and the peers'. It has passed unless a kernel failed. Its files are `bench.json`
/// and a plot.
pub fn kernel_bench(bench: &KernelBench, out: Option<&OutDir>) -> Result<Report> {
    let mut columns = backend_columns(bench);
    columns.extend(peer_columns(bench, "same run", |op| &op.peer_micros));
    columns.extend(peer_columns(bench, "published", |op| &op.published_micros));
    let mut lines = vec![bench_table(bench, &columns)];
    lines.extend(notes(bench));

    let mut untimed = bench.backends.iter().flat_map(|each| each.untimed.values());
    let passed = !untimed.any(|untimed| untimed.is_fault);
    let json = bench_json(bench);
    if let Some(out) = out {
        let rows = bench.ops.iter();
        let plot = Multiples {
            title: &format!(
                "Kernel times against the {} roofline",
                bench.roofline_device
            ),
            axis: "time as a multiple of the roofline, which is in brackets; shorter is better",
            rows: rows.map(|op| (&*op.label, op.roofline_micros)).collect(),
            series: &columns,
        };
        let mut files = StagedResult::new(out, ResultKind::KernelBench);
        plot.plot("bench")?.write(&mut files)?;
        files.commit(&json)?;
    }
    let text = lines.join("\n");
    Ok(Report { json, text, passed })
}

fn notes(bench: &KernelBench) -> Vec<String> {
    let mut lines = Vec::new();
    for backend in &bench.backends {
        lines.push(format!("{} ran on: {}", backend.backend, backend.device));
        for (&op, untimed) in &backend.untimed {
            let verdict = if untimed.is_fault {
                "FAILED"
            } else {
                "Refused"
            };
            lines.push(format!(
                "{verdict} {} on {}: {}",
                bench.ops[op].label, backend.backend, untimed.cause
            ));
        }
    }
    if let Some(source) = &bench.published_source {
        lines.push(format!("The published times are {source}."));
    }
    if !bench.has_full_sizes {
        lines.push(
            "The sizes are reduced, since not every backend is on a GPU; --full gives the 397B's."
                .into(),
        );
    }
    lines
}

fn backend_columns(bench: &KernelBench) -> Vec<TimeColumn> {
    let mut columns = Vec::new();
    for backend in &bench.backends {
        let note = if backend.is_gpu {
            ""
        } else {
            " (not a GPU time)"
        };
        let times = backend.micros.iter();
        let times = times.map(|&micros| micros.is_finite().then_some(micros));
        columns.push((format!("{}{note}", backend.backend), times.collect()));
    }
    columns
}

/// One for each name that `times` has for some operation.
fn peer_columns(
    bench: &KernelBench,
    note: &str,
    times: fn(&TimedOp) -> &BTreeMap<String, f64>,
) -> Vec<TimeColumn> {
    let names: BTreeSet<&String> = bench.ops.iter().flat_map(|op| times(op).keys()).collect();
    let column = |name: &String| {
        let times = bench.ops.iter().map(|op| times(op).get(name).copied());
        (format!("{name}, {note}"), times.collect())
    };
    names.into_iter().map(column).collect()
}

fn bench_table(bench: &KernelBench, columns: &[TimeColumn]) -> String {
    // Each heading has two lines, so that the labels keep theirs whole.
    let mut header = vec!["Microseconds".to_owned()];
    header.extend(columns.iter().map(|(name, _)| name.replacen(' ', "\n", 1)));
    header.push(format!("{}\nroofline", bench.roofline_device));
    let cell = |micros: Option<f64>| micros.map_or(String::new(), |micros| format!("{micros:.1}"));
    let mut rows = Vec::new();
    for (index, op) in bench.ops.iter().enumerate() {
        let mut cells = vec![op.label.clone()];
        cells.extend(columns.iter().map(|(_, times)| cell(times[index])));
        cells.push(cell(Some(op.roofline_micros)));
        rows.push(cells);
    }
    table(&Vec::from_iter(header.iter().map(String::as_str)), 1, rows)
}

/// Every one of `cases` has a time, so the others are listed apart.
fn bench_json(bench: &KernelBench) -> Value {
    let mut cases = Vec::new();
    let mut untimed_cases = Vec::new();
    for backend in &bench.backends {
        for (index, op) in bench.ops.iter().enumerate() {
            let mut case = json!({
                "op": op.op,
                "label": op.label,
                "backend": backend.backend,
                "shape": op.shape,
                "micros": backend.micros[index],
                "device": backend.device,
                "is_gpu_time": backend.is_gpu,
                "roofline_micros": op.roofline_micros,
                "published_micros": op.published_micros,
                "peer_micros": op.peer_micros,
            });
            match backend.untimed.get(&index) {
                None => cases.push(case),
                Some(untimed) => {
                    case["is_fault"] = untimed.is_fault.into();
                    case["cause"] = json!(untimed.cause);
                    untimed_cases.push(case);
                }
            }
        }
    }
    json!({"cases": cases, "untimed": untimed_cases, "published_source": bench.published_source})
}

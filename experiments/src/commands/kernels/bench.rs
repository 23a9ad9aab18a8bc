use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::json;
use twinfer_kernels_cpu::conformance::{Case, benchmarks};
use twinfer_model::{Dtype, Op};
use twinfer_sim::Timing;

use super::Selection;
use crate::input::KernelTables;
use crate::real::open_backend;
use crate::report::{Bars, Report, progress_bar, table};
use crate::scenario::load_profile;

/// Calls are repeated until they take about this long together.
const BATCH: Duration = Duration::from_millis(20);

#[derive(Args)]
pub(crate) struct BenchArgs {
    #[command(flatten)]
    selection: Selection,
    /// One GPU's folder of published kernel tables, to show beside the times
    #[arg(long, value_name = "DIR")]
    tables: Option<PathBuf>,
    /// The GPU or profile whose roofline is shown
    #[arg(long, default_value = "h100")]
    gpu: String,
    /// Use the 397B's full sizes even off a GPU, where they take minutes
    #[arg(long)]
    full: bool,
}

/// The median of three batches, by the device's clock. The same buffers are used throughout, as in the published
/// tables, so small ones stay in the cache.
fn micros(backend: &str, case: &Case) -> Result<f64> {
    let mut backend = open_backend(backend, case.mode)?;
    let call = case.prepare(&mut *backend)?;
    let repeats = (BATCH.div_duration_f64(backend.time(&[call])?) as usize).clamp(1, 100);
    let mut times = (0..3)
        .map(|_| backend.time(&vec![call; repeats]))
        .collect::<Result<Vec<_>, _>>()?;
    times.sort();
    Ok(times[1].as_secs_f64() * 1e6 / repeats as f64)
}

fn published(timings: &[Timing], op: Op) -> Option<f64> {
    timings
        .iter()
        .filter(|timing| timing.op == op)
        .map(|timing| timing.micros)
        .reduce(f64::min)
}

pub(super) fn run(args @ BenchArgs { selection, .. }: &BenchArgs) -> Result<Report> {
    let (backends, out, device) = (
        selection.backends()?,
        selection.out_dir()?,
        load_profile(&args.gpu)?.device,
    );
    let tables = args
        .tables
        .as_deref()
        .map(KernelTables::read)
        .transpose()?
        .unwrap_or_default();
    let infos = backends
        .iter()
        .map(|name| Ok(open_backend(name, Dtype::Bf16)?.info()))
        .collect::<Result<Vec<_>>>()?;
    let full = args.full || infos.iter().all(|info| info.gpu_memory.is_some());
    let sized = benchmarks(full)
        .into_iter()
        .filter_map(|(label, op)| Some((label, op, Case::of(op, Dtype::Bf16)?)));
    let ops: Vec<(String, Op, Case)> = sized
        .filter(|(_, _, case)| case.op().contains(&selection.op))
        .collect();
    ensure!(!ops.is_empty(), selection.nothing_selected());

    let (bar, mut cases, mut series) = (
        progress_bar((ops.len() * backends.len()) as u64, "timings"),
        Vec::new(),
        Vec::new(),
    );
    for (name, info) in backends.iter().zip(&infos) {
        let (mut times, is_gpu) = (Vec::new(), info.gpu_memory.is_some());
        for (label, op, case) in &ops {
            let time = micros(name, case)?;
            let peers: serde_json::Map<_, _> = tables
                .by_engine
                .iter()
                .filter_map(|(engine, rows)| Some((engine.clone(), published(rows, *op)?.into())))
                .collect();
            cases.push(json!({
                "op": case.op(), "label": label, "backend": name, "shape": case.shape(), "micros": time, "device": info.device,
                "is_gpu_time": is_gpu, "roofline_micros": device.roofline_micros(op), "published_micros": peers,
            }));
            times.push(Some(time));
            bar.inc(1);
        }
        series.push((
            if is_gpu {
                name.clone()
            } else {
                format!("{name} (not a GPU time)")
            },
            times,
        ));
    }
    series.push((
        format!("{} roofline", device.name),
        ops.iter()
            .map(|(_, op, _)| Some(device.roofline_micros(op)))
            .collect(),
    ));
    for (engine, rows) in &tables.by_engine {
        let times: Vec<_> = ops.iter().map(|&(_, op, _)| published(rows, op)).collect();
        series.extend(
            times
                .iter()
                .any(Option::is_some)
                .then(|| (format!("{engine}, published"), times)),
        );
    }

    let header: Vec<&str> = ["Microseconds"]
        .into_iter()
        .chain(series.iter().map(|(name, _)| name.as_str()))
        .collect();
    let cell = |time: Option<f64>| time.map_or(String::new(), |micros| format!("{micros:.1}"));
    let row = |(index, (label, ..)): (usize, &(String, Op, Case))| {
        [label.clone()]
            .into_iter()
            .chain(series.iter().map(|(_, times)| cell(times[index])))
            .collect()
    };
    let mut lines = vec![table(&header, 1, ops.iter().enumerate().map(row))];
    lines.extend(
        backends
            .iter()
            .zip(&infos)
            .map(|(name, info)| format!("{name} ran on: {}", info.device)),
    );
    lines.extend((!full).then(|| {
        "The sizes are reduced, since not every backend is on a GPU; --full gives the 397B's."
            .into()
    }));
    let json = json!({"cases": cases});
    if let Some(out) = out {
        let labels = ops.into_iter().map(|(label, ..)| label).collect();
        out.text(
            "bench.svg",
            &Bars {
                title: "Kernel times".into(),
                unit: "microseconds per call".into(),
                labels,
                series,
            }
            .svg()?,
        )?;
        out.json("bench.json", &json)?;
    }
    Ok(Report::new(json, lines.join("\n")))
}

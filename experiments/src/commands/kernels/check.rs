use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use rayon::prelude::*;
use serde::Serialize;
use serde_json::json;
use twinfer_kernels_cpu::conformance::{Case, compare, suite, wgmma_suite};
use twinfer_kernels_cuda::{Cuda, Emulator, Wgmma};
use twinfer_model::Dtype;

use super::Selection;
use crate::real::open_backend;
use crate::report::{Report, progress_bar, table};

#[derive(Serialize)]
pub(super) struct Row {
    pub(super) op: &'static str,
    pub(super) shape: String,
    pub(super) backend: String,
    pub(super) against: String,
    pub(super) error: f32,
    pub(super) tolerance: f32,
    pub(super) passed: bool,
    pub(super) reason: &'static str,
    pub(super) worst: String,
}

fn has_wgmma(backend: &str) -> bool {
    backend == "cuda-emulated"
        || backend == "cuda"
            && Cuda::gpu(Dtype::Bf16, 0)
                .and_then(|gpu| gpu.with_wgmma(Wgmma::Only))
                .is_ok()
}

/// Each backend against the reference and against those before it, and the emulator also with its threads reversed.
fn check(case: &Case, backends: &[String]) -> Result<Vec<Row>> {
    let (mut rows, mut results) = (Vec::new(), vec![("reference", case.expected()?)]);
    let wgmma = if case.is_wgmma() {
        Wgmma::Only
    } else {
        Wgmma::Never
    };
    for name in backends {
        let on = |cuda: Cuda| case.run(&mut cuda.with_wgmma(wgmma)?);
        let mut runs = match name.as_str() {
            "cuda" => vec![(case.shape(), on(Cuda::gpu(case.mode, 0)?))],
            "cuda-emulated" => {
                let mut reversed = Emulator::default();
                reversed.reversed = true;
                vec![
                    (
                        case.shape() + ", threads reversed",
                        on(Cuda::emulated(case.mode, reversed)?),
                    ),
                    (
                        case.shape(),
                        on(Cuda::emulated(case.mode, Emulator::default())?),
                    ),
                ]
            }
            _ => vec![(case.shape(), case.run(&mut *open_backend(name, case.mode)?))],
        };
        for ((shape, actual), (against, expected)) in runs
            .iter()
            .flat_map(|run| results.iter().map(move |result| (run, result)))
        {
            let (error, tolerance, reason, worst) = match actual
                .as_ref()
                .map(|actual| compare(case, actual, expected))
            {
                // JSON has no infinity.
                Ok(verdict) => (
                    verdict.error.min(f32::MAX),
                    verdict.tolerance,
                    verdict.reason,
                    verdict.worst,
                ),
                Err(fault) => (f32::MAX, 0.0, "it did not run", fault.to_string()),
            };
            let (shape, backend, against) = (shape.clone(), name.clone(), (*against).into());
            rows.push(Row {
                op: case.op(),
                shape,
                backend,
                against,
                error,
                tolerance,
                passed: error <= tolerance,
                reason,
                worst,
            });
        }
        results.extend(
            runs.pop()
                .and_then(|(_, outputs)| Some((name.as_str(), outputs.ok()?))),
        );
    }
    Ok(rows)
}

pub(super) fn run(selection: &Selection) -> Result<Report> {
    let (backends, out) = (selection.backends()?, selection.out_dir()?);
    let with_wgmma: Vec<String> = backends
        .iter()
        .filter(|name| has_wgmma(name))
        .cloned()
        .collect();
    let backends_for = |case: &Case| {
        if case.is_wgmma() {
            &with_wgmma
        } else {
            &backends
        }
    };
    let hopper = wgmma_suite().into_iter().filter(|_| !with_wgmma.is_empty());
    let cases: Vec<Case> = suite()
        .into_iter()
        .chain(hopper)
        .filter(|case| case.op().contains(&selection.op))
        .collect();
    let sums = super::all_reduce::OP.contains(&selection.op);
    ensure!(sums || !cases.is_empty(), selection.nothing_selected());
    let bar = progress_bar(cases.len() as u64, "cases");
    // A few cases at a time, since most of a first run goes to compilers.
    let few = |cases: &[Case]| {
        cases
            .iter()
            .map(|case| check(case, backends_for(case)).inspect(|_| bar.inc(1)))
            .collect::<Result<Vec<_>>>()
    };
    let lanes = if backends.iter().any(|name| name == "cuda-emulated") {
        4
    } else {
        1
    };
    let rows = cases
        .par_chunks(cases.len().div_ceil(lanes).max(1))
        .map(few)
        .collect::<Result<Vec<_>>>()?;
    let mut rows: Vec<Row> = rows.into_iter().flatten().flatten().collect();
    for name in backends.iter().filter(|_| sums) {
        rows.extend(super::all_reduce::check(name)?);
    }

    let mut groups = BTreeMap::<_, Vec<&Row>>::new();
    rows.iter().for_each(|row| {
        groups
            .entry([row.op, &row.backend, &row.against])
            .or_default()
            .push(row)
    });
    let summary = groups.iter().map(|(names, rows)| {
        let share = rows
            .iter()
            .map(|row| row.error / row.tolerance.max(f32::MIN_POSITIVE))
            .fold(0.0, f32::max);
        let figures = [
            format!(
                "{}/{}",
                rows.iter().filter(|row| row.passed).count(),
                rows.len()
            ),
            format!("{:.0}%", 100.0 * share.min(1e4)),
        ];
        names.map(String::from).into_iter().chain(figures).collect()
    });
    let mut lines = vec![table(
        &[
            "Operation",
            "Backend",
            "Against",
            "passed",
            "most of a tolerance",
        ],
        3,
        summary,
    )];
    lines.extend(rows.iter().filter(|row| !row.passed).map(|Row { op, shape, backend, against, error, tolerance, reason, worst, .. }| {
        format!("FAILED {op} on {backend} against {against} ({shape})\n  {worst}\n  The error is {error:.1e}, and {tolerance:.1e} is allowed: {reason}.")
    }));
    let failed = lines.len() - 1;
    lines.push(format!(
        "{} of {} comparisons passed.",
        rows.len() - failed,
        rows.len()
    ));
    let json = json!({"passed": failed == 0, "cases": rows});
    out.iter()
        .try_for_each(|out| out.json("check.json", &json).map(drop))?;
    Ok(Report {
        json,
        text: lines.join("\n"),
        passed: failed == 0,
    })
}

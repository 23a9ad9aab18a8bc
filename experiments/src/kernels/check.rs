//! Holds backends to the reference and to each other.

use rayon::prelude::*;
use twinfer_kernels_cuda::{Cuda, Emulator, Wgmma};
use twinfer_kernels_reference::conformance::{Case, Output, compare, suite, wgmma_suite};
use twinfer_model::Dtype;
use twinfer_model::backend::BackendError;

use super::all_reduce;
use super::outcome::CheckOutcome;
use super::selection::Selection;
use crate::error::Result;
use crate::progress;
use crate::twins::backends::{BackendEntry, CUDA, CUDA_EMULATED, REFERENCE};

/// Most of the emulator's first run goes to the compiler, so it takes this many cases at a time.
const EMULATOR_THREADS: usize = 4;

/// One run of a case on a backend.
struct Attempt {
    shape: String,
    outputs: Result<Vec<Output>, BackendError>,
}

/// Runs the conformance suite on the selected backends. A case that fails is an outcome, not an error.
pub fn check(selection: &Selection) -> Result<Vec<CheckOutcome>> {
    let backends = selection.available_backends()?;
    let mut wgmma_backends = backends.clone();
    wgmma_backends.retain(|backend| has_wgmma(backend));
    let mut cases = suite();
    if !wgmma_backends.is_empty() {
        cases.extend(wgmma_suite());
    }
    cases.retain(|case| selection.has_op(case.op()));
    let checks_all_reduce = selection.has_op(all_reduce::OP);
    if cases.is_empty() && !checks_all_reduce {
        return Err(selection.matches_nothing());
    }

    let bar = progress::bar(cases.len() as u64, "cases");
    let check_in_turn = |cases: &[Case]| -> Result<Vec<CheckOutcome>> {
        let mut outcomes = Vec::new();
        for case in cases {
            let able = if case.is_wgmma() {
                &wgmma_backends
            } else {
                &backends
            };
            outcomes.extend(check_case(case, able)?);
            bar.inc(1);
        }
        Ok(outcomes)
    };
    let is_emulated = backends.iter().any(|backend| backend.name == CUDA_EMULATED);
    let threads = if is_emulated { EMULATOR_THREADS } else { 1 };
    let shares = cases.par_chunks(cases.len().div_ceil(threads).max(1));
    let mut outcomes = shares
        .map(check_in_turn)
        .collect::<Result<Vec<_>>>()?
        .concat();
    if checks_all_reduce {
        for backend in backends {
            outcomes.extend(all_reduce::check(backend)?);
        }
    }
    Ok(outcomes)
}

fn has_wgmma(backend: &BackendEntry) -> bool {
    match backend.name {
        CUDA_EMULATED => true,
        CUDA => Cuda::gpu(Dtype::Bf16, 0)
            .and_then(|gpu| gpu.with_wgmma(Wgmma::Only))
            .is_ok(),
        _ => false,
    }
}

/// Each backend against the reference and against the backends before it.
fn check_case(case: &Case, backends: &[&BackendEntry]) -> Result<Vec<CheckOutcome>> {
    let mut outcomes = Vec::new();
    let mut earlier = vec![(REFERENCE, case.expected()?)];
    for backend in backends {
        let mut attempts = attempts(case, backend)?;
        for attempt in &attempts {
            for (against, expected) in &earlier {
                outcomes.push(judge(case, attempt, backend.name, against, expected));
            }
        }
        if let Some(Attempt {
            outputs: Ok(outputs),
            ..
        }) = attempts.pop()
        {
            earlier.push((backend.name, outputs));
        }
    }
    Ok(outcomes)
}

/// The emulator also runs with its threads in reverse order, which shows races. The ordinary run is last.
fn attempts(case: &Case, backend: &BackendEntry) -> Result<Vec<Attempt>> {
    let wgmma = if case.is_wgmma() {
        Wgmma::Only
    } else {
        Wgmma::Never
    };
    let on_cuda = |cuda: Cuda, note: &str| Attempt {
        shape: case.shape() + note,
        outputs: cuda
            .with_wgmma(wgmma)
            .and_then(|mut cuda| case.run(&mut cuda)),
    };
    Ok(match backend.name {
        CUDA => vec![on_cuda(Cuda::gpu(case.mode, 0)?, "")],
        CUDA_EMULATED => {
            let mut reversed = Emulator::default();
            reversed.reversed = true;
            vec![
                on_cuda(Cuda::emulated(case.mode, reversed)?, ", threads reversed"),
                on_cuda(Cuda::emulated(case.mode, Emulator::default())?, ""),
            ]
        }
        _ => vec![Attempt {
            shape: case.shape(),
            outputs: case.run(&mut *backend.open_one(case.mode)?),
        }],
    })
}

fn judge(
    case: &Case,
    attempt: &Attempt,
    backend: &str,
    against: &str,
    expected: &[Output],
) -> CheckOutcome {
    let mut outcome = CheckOutcome {
        op: case.op(),
        shape: attempt.shape.clone(),
        backend: backend.into(),
        against: against.into(),
        error: f32::MAX,
        tolerance: 0.0,
        passed: false,
        reason: "it did not run",
        worst: String::new(),
    };
    match &attempt.outputs {
        Err(fault) => outcome.worst = fault.to_string(),
        Ok(actual) => {
            let verdict = compare(case, actual, expected);
            // JSON has no infinity.
            outcome.error = verdict.error.min(f32::MAX);
            outcome.tolerance = verdict.tolerance;
            outcome.passed = outcome.error <= outcome.tolerance;
            outcome.reason = verdict.reason;
            outcome.worst = verdict.worst;
        }
    }
    outcome
}

//! The kernels, really executed, and compiled for an H100.

mod best_logit;
mod compiled;
mod faults;
mod fusion;
mod trials;

use std::process::{Command, Output};

use twinfer_kernels_cuda::{Cuda, Emulator};
use twinfer_kernels_reference::conformance::{self, Case, compare, fused_suite, wgmma_suite};
use twinfer_model::Dtype;
use twinfer_model::backend::{AllReduce, Backend, BackendError, Call};

/// Text of the sources, and what replaces it.
type Edit = (&'static str, &'static str);

fn edited(edit: Edit) -> Emulator {
    let mut emulator = Emulator::default();
    emulator.edit = Some(edit);
    emulator
}

fn reversed(mut emulator: Emulator) -> Emulator {
    emulator.reversed = true;
    emulator
}

fn sanitized(mut emulator: Emulator) -> Emulator {
    emulator.sanitize = true;
    emulator
}

fn suite() -> Vec<Case> {
    [
        conformance::suite(),
        conformance::quantized_suite(),
        wgmma_suite(),
        fused_suite(),
    ]
    .concat()
}

/// The first case of `op` in the fast mode.
fn first_case(op: &str) -> Case {
    let mut cases = suite().into_iter();
    let found = cases.find(|case| case.op() == op && case.mode == Dtype::Bf16);
    found.unwrap_or_else(|| panic!("the suite has no {op}"))
}

fn open(case: &Case, emulator: Emulator) -> Cuda {
    let cuda = Cuda::emulated(case.mode, emulator).unwrap();
    cuda.for_case(case).unwrap()
}

/// The emulator's fault, or else the verdict on a result that is wrong. `None` if the case passes.
fn failure(case: &Case, emulator: Emulator) -> Option<String> {
    let actual = match case.run(&mut open(case, emulator)) {
        Ok(actual) => actual,
        Err(error) => return Some(error.to_string()),
    };
    let verdict = compare(case, &actual, &case.expected().unwrap());
    if verdict.passed() {
        return None;
    }
    Some(format!("{verdict:?}"))
}

fn assert_conforms(emulator: Emulator) {
    let mut failures = String::new();
    for case in [suite(), conformance::tower_suite()].concat() {
        if let Some(failure) = failure(&case, emulator) {
            failures += &format!("{} {}: {failure}\n", case.op(), case.shape());
        }
    }
    assert!(failures.is_empty(), "{failures}");
}

fn stdout_of(command: &mut Command) -> String {
    String::from_utf8(command.output().unwrap().stdout).unwrap()
}

#[test]
#[ignore = "needs g++"]
fn every_case_passes_with_threads_in_order() {
    assert_conforms(Emulator::default());
}

#[test]
#[ignore = "needs g++"]
fn every_case_passes_with_threads_reversed() {
    assert_conforms(reversed(Emulator::default()));
}

/// Every block writes row 0, and only the first block writes the right index there.
#[test]
#[ignore = "needs g++"]
fn a_race_that_one_order_hides_shows_in_the_other() {
    let race = edited((
        "out[blockIdx.x] = best.index;",
        "out[0] = out[blockIdx.x] = best.index;",
    ));
    let case = first_case("argmax");
    assert_eq!(failure(&case, reversed(race)), None);
    assert_ne!(failure(&case, race), None);
}

/// Tells a test that [`rerun_with_sanitizer`] has started it, and for what.
const SANITIZED_ROLE: &str = "TWINFER_SANITIZED";

/// Starts [`no_kernel_leaves_its_buffers`] again, with the sanitizer's library preloaded.
fn rerun_with_sanitizer(role: &str) -> Output {
    let library = stdout_of(Command::new("g++").arg("-print-file-name=libasan.so"));
    Command::new(std::env::current_exe().unwrap())
        .args(["--ignored", "no_kernel_leaves_its_buffers"])
        .env(SANITIZED_ROLE, role)
        .env("LD_PRELOAD", library.trim())
        .env("ASAN_OPTIONS", "detect_leaks=0")
        .output()
        .unwrap()
}

/// The suite runs under the sanitizer once with a read out of bounds, and once as it is.
#[test]
#[ignore = "needs g++ and its AddressSanitizer"]
fn no_kernel_leaves_its_buffers() {
    let overrun = (
        "if (own_column() >= out.width) return;\n    float values",
        "if (own_column() > out.width) return;\n    float values",
    );
    match std::env::var(SANITIZED_ROLE).as_deref() {
        Ok("whole") => assert_conforms(sanitized(Emulator::default())),
        Ok(_) => assert_conforms(sanitized(edited(overrun))),
        Err(_) => {
            let faulty = rerun_with_sanitizer("faulty");
            let whole = rerun_with_sanitizer("whole");
            assert!(
                whole.status.success(),
                "{}{}",
                String::from_utf8_lossy(&whole.stdout),
                String::from_utf8_lossy(&whole.stderr)
            );
            assert!(String::from_utf8_lossy(&faulty.stderr).contains("heap-buffer-overflow"));
        }
    }
}

/// Asserts that the first case of `op` is refused for `usage` once `change` has given it another format.
fn assert_refused(op: &str, usage: &str, change: impl FnOnce(&mut Call)) {
    let case = first_case(op);
    let mut cuda = open(&case, Emulator::default());
    let mut call = case.prepare(&mut cuda).unwrap();
    change(&mut call);
    match cuda.run(&[call]) {
        Err(BackendError::Unsupported(reason)) => assert!(reason.contains(usage), "{reason}"),
        other => panic!("{op} with other {usage}: {other:?}"),
    }
}

#[test]
#[ignore = "needs g++"]
fn a_format_that_no_kernel_takes_is_refused() {
    for fp8 in [Dtype::E4m3, Dtype::E5m2] {
        let opened = Cuda::emulated(fp8, Emulator::default());
        assert!(matches!(opened, Err(BackendError::Unsupported(_))));
        assert_refused("norm", "activations", |call| {
            let Call::Norm(norm) = call else { panic!() };
            norm.x.dtype = fp8;
        });
        assert_refused("norm", "activations", |call| {
            let Call::Norm(norm) = call else { panic!() };
            norm.x.dtype = fp8;
            *call = Call::AllReduce(AllReduce {
                x: norm.x,
                out: norm.out,
                rows: norm.rows,
                ranks: 2,
            });
        });
        assert_refused("gdn_decode", "GDN states", |call| {
            let Call::Delta(delta) = call else { panic!() };
            delta.states.dtype = fp8;
        });
        assert_refused("gdn_conv", "GDN states", |call| {
            let Call::Conv(conv) = call else { panic!() };
            conv.states.window_dtype = fp8;
        });
    }
    assert_refused("embed", "an embedding", |call| {
        let Call::Embed(embed) = call else { panic!() };
        embed.table.shape.block = Some([128, 128]);
    });
}

//! The kernels, really executed, and compiled for an H100.

use std::collections::BTreeSet;
use std::process::Command;

use twinfer_kernels_cuda::{Cuda, Emulator, Module, Wgmma};
use twinfer_kernels_reference::conformance::{self, Case, compare, wgmma_suite};
use twinfer_model::Dtype;

fn emulator(
    reversed: bool,
    sanitize: bool,
    edit: Option<(&'static str, &'static str)>,
) -> Emulator {
    let mut emulator = Emulator::default();
    (emulator.reversed, emulator.sanitize, emulator.edit) = (reversed, sanitize, edit);
    emulator
}

fn suite() -> Vec<Case> {
    [conformance::suite(), wgmma_suite()].concat()
}

fn open(case: &Case, emulator: Emulator) -> Cuda {
    Cuda::emulated(case.mode, emulator)
        .unwrap()
        .with_wgmma(if case.is_wgmma() {
            Wgmma::Only
        } else {
            Wgmma::Never
        })
        .unwrap()
}

fn failure(case: &Case, emulator: Emulator) -> Option<String> {
    let verdict = case
        .run(&mut open(case, emulator))
        .map(|actual| compare(case, &actual, &case.expected().unwrap()));
    (!verdict.as_ref().is_ok_and(|verdict| verdict.passed()))
        .then(|| format!("{} {}: {verdict:?}", case.op(), case.shape()))
}

fn assert_conforms(emulator: Emulator) {
    let failures: Vec<String> = suite()
        .iter()
        .filter_map(|case| failure(case, emulator))
        .collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[ignore = "needs g++"]
fn every_case_passes_with_threads_in_order() {
    assert_conforms(emulator(false, false, None));
}

#[test]
#[ignore = "needs g++"]
fn every_case_passes_with_threads_reversed() {
    assert_conforms(emulator(true, false, None));
}

#[test]
#[ignore = "needs g++"]
fn planted_faults_are_caught() {
    let faults = [
        (
            "gemm",
            "wait_copies<STAGES - 2>();",
            "wait_copies<STAGES - 1>();",
            "is NaN",
        ),
        (
            "gemm",
            "wait_copies<STAGES - 2>();\n        __syncthreads();",
            "wait_copies<STAGES - 2>();",
            "against",
        ),
        (
            "gemm",
            "scales[i / 2] * partial[i]",
            "scales[0] * partial[i] * (1 + i / 2)",
            "against",
        ),
        (
            "gemm",
            "{upper[s], lower[s], upper[s + 1], lower[s + 1]}",
            "{upper[s], upper[s + 1], lower[s], lower[s + 1]}",
            "against",
        ),
        (
            "gemm",
            "Weights weights, View out) {",
            "View out, Weights weights) {",
            "arguments do not match",
        ),
        ("norm", "= own;\n    __syncthreads();", "= own;", "is NaN"),
        (
            "norm",
            "own = lanes_sum(own);",
            "if (threadIdx.x % 32) own = lanes_sum(own);",
            "diverge",
        ),
        (
            "select",
            "get(x, indices[blockIdx.x * stride], own_column(),",
            "get(x, indices[blockIdx.x * stride], own_column() + 1,",
            "misaligned",
        ),
        (
            "attention_prefill",
            "<= last_seen[half]",
            "<= last_seen[half] + 1",
            "against",
        ),
        (
            "gdn_prefill",
            "next[r] += state[r][k] * summary[VALUE_DIM + k][key]",
            "",
            "against",
        ),
        (
            "gemm_wgmma",
            "commit_products(), wait_products(), pin(partial);",
            "commit_products();",
            "wgmma",
        ),
        (
            "gemm_wgmma",
            "commit_products(), wait_products(), pin(partial);",
            "wait_products();",
            "not committed",
        ),
        (
            "gemm_wgmma",
            "pin(partial), begin_products();",
            "",
            "no fence",
        ),
        ("gemm_wgmma", "publish_shared();", "", "proxy fence"),
        ("gemm_wgmma", "(piece ^ row % 8)", "piece", "against"),
        ("moe_wgmma", "factors[i / 32]", "factors[0]", "against"),
        (
            "attention_prefill_wgmma",
            "commit_products(), wait_products(), pin(scores);",
            "commit_products();",
            "wgmma",
        ),
        (
            "attention_prefill_wgmma",
            "publish_shared();\n        __syncthreads();",
            "publish_shared();",
            "is NaN",
        ),
    ];
    for (op, from, to, symptom) in faults {
        let case = suite()
            .into_iter()
            .find(|case| case.op() == op && case.mode == Dtype::Bf16)
            .unwrap();
        let found = [false, true]
            .into_iter()
            .find_map(|reversed| failure(&case, emulator(reversed, false, Some((from, to)))));
        assert!(
            found.as_ref().is_some_and(|found| found.contains(symptom)),
            "{to}: {found:?}"
        );
    }
}

/// Starts this test again with the sanitizer's library preloaded, once as it is and once with a read out of bounds.
#[test]
#[ignore = "needs g++ and its AddressSanitizer"]
fn no_kernel_leaves_its_buffers() {
    const ROLE: &str = "TWINFER_SANITIZED";
    let overrun = (
        "if (own_column() >= out.width) return;\n    float values",
        "if (own_column() > out.width) return;\n    float values",
    );
    match std::env::var(ROLE).as_deref() {
        Ok("whole") => assert_conforms(emulator(false, true, None)),
        Ok(_) => assert_conforms(emulator(false, true, Some(overrun))),
        Err(_) => {
            let library = String::from_utf8(
                Command::new("g++")
                    .arg("-print-file-name=libasan.so")
                    .output()
                    .unwrap()
                    .stdout,
            )
            .unwrap();
            let [faulty, whole] = ["faulty", "whole"].map(|role| {
                let mut child = Command::new(std::env::current_exe().unwrap());
                child
                    .args(["--ignored", "no_kernel_leaves_its_buffers"])
                    .env(ROLE, role);
                child
                    .env("LD_PRELOAD", library.trim())
                    .env("ASAN_OPTIONS", "detect_leaks=0")
                    .output()
                    .unwrap()
            });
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

#[test]
#[ignore = "needs g++"]
fn a_wgmma_kernel_that_fails_its_trial_gives_way_to_the_portable_one() {
    for (edit, is_used) in [(None, true), (Some(("(piece ^ row % 8)", "piece")), false)] {
        let mut cuda = Cuda::emulated(Dtype::Bf16, emulator(false, false, edit)).unwrap();
        for case in wgmma_suite() {
            let call = case.prepare(&mut cuda).unwrap();
            assert_eq!(
                cuda.modules(&[call]).unwrap().iter().any(Module::has_wgmma),
                is_used,
                "{}",
                case.shape()
            );
        }
    }
}

#[test]
#[ignore = "needs g++, CUDA's headers under CUDA_PATH, and CuTe's under CUTLASS_PATH"]
fn the_emulators_wgmma_layouts_are_cutes() {
    let (folder, root) = (tempfile::tempdir().unwrap(), env!("CARGO_MANIFEST_DIR"));
    let includes = ["CUDA_PATH", "CUTLASS_PATH"]
        .map(|name| format!("-I{}/include", std::env::var(name).unwrap()));
    let mut compiler = Command::new("g++");
    compiler
        .args([
            "-std=c++20",
            "-w",
            &format!("{root}/tests/cute_layouts.cpp"),
        ])
        .args(&includes)
        .arg(format!("{}/cccl", includes[0]));
    assert!(compiler.current_dir(&folder).status().unwrap().success());
    assert!(
        Command::new(folder.path().join("a.out"))
            .output()
            .unwrap()
            .status
            .success()
    );
}

#[test]
#[ignore = "needs NVRTC and cuobjdump"]
fn every_kernel_compiles_for_an_h100_without_spills_and_to_the_instructions_meant() {
    let mut modules = BTreeSet::new();
    for case in suite() {
        let mut cuda = open(&case, Emulator::default());
        let call = case.prepare(&mut cuda).unwrap();
        modules.extend(cuda.modules(&[call]).unwrap());
    }
    assert!(modules.len() > 30);
    let (file, mut faults) = (tempfile::NamedTempFile::new().unwrap(), String::new());
    for module in modules {
        let compiled = module
            .compile("sm_90a")
            .unwrap_or_else(|error| panic!("{module}: {error}"));
        assert!(
            compiled.log.contains("spill stores"),
            "the assembler reports nothing on {module}"
        );
        if compiled.spills() || compiled.log.contains("serialized") {
            faults += &format!("{module}\n{}", compiled.log);
        }
        if module.has_wgmma() {
            std::fs::write(&file, compiled.cubin).unwrap();
            let sass = String::from_utf8(
                Command::new("cuobjdump")
                    .arg("-sass")
                    .arg(file.path())
                    .output()
                    .unwrap()
                    .stdout,
            )
            .unwrap();
            let product = if module.to_string().starts_with("gemm") {
                "QGMMA"
            } else {
                "HGMMA"
            };
            assert!(
                sass.contains(product) && sass.contains("LDGSTS.E.BYPASS.128"),
                "{module}"
            );
        }
    }
    assert!(faults.is_empty(), "{faults}");
}

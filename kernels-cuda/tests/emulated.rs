//! The kernels, really executed, and compiled for an H100.

use std::collections::BTreeSet;
use std::process::{Command, Output};

use twinfer_kernels_cuda::{Cuda, Emulator, Module, Wgmma};
use twinfer_kernels_reference::conformance::{self, Case, compare, wgmma_suite};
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
    [conformance::suite(), wgmma_suite()].concat()
}

/// The first case of `op` in the fast mode.
fn first_case(op: &str) -> Case {
    let mut cases = suite().into_iter();
    let found = cases.find(|case| case.op() == op && case.mode == Dtype::Bf16);
    found.unwrap_or_else(|| panic!("the suite has no {op}"))
}

fn open(case: &Case, emulator: Emulator) -> Cuda {
    let wgmma = if case.is_wgmma() {
        Wgmma::Only
    } else {
        Wgmma::Never
    };
    let cuda = Cuda::emulated(case.mode, emulator).unwrap();
    cuda.with_wgmma(wgmma).unwrap()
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
    for case in suite() {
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

struct PlantedFault {
    op: &'static str,
    from: &'static str,
    to: &'static str,
    /// Text that the failure must have.
    symptom: &'static str,
}

/// What a verdict says of a result that differs from the reference's.
const WRONG_VALUE: &str = "against";
const NAN: &str = "is NaN";

const PLANTED_FAULTS: &[PlantedFault] = &[
    PlantedFault {
        op: "gemm",
        from: "wait_copies<STAGES - 2>();",
        to: "wait_copies<STAGES - 1>();",
        symptom: NAN,
    },
    PlantedFault {
        op: "gemm",
        from: "wait_copies<STAGES - 2>();\n        __syncthreads();",
        to: "wait_copies<STAGES - 2>();",
        symptom: WRONG_VALUE,
    },
    PlantedFault {
        op: "gemm",
        from: "scales[i / 2] * partial[i]",
        to: "scales[0] * partial[i] * (1 + i / 2)",
        symptom: WRONG_VALUE,
    },
    PlantedFault {
        op: "gemm",
        from: "{upper[s], lower[s], upper[s + 1], lower[s + 1]}",
        to: "{upper[s], upper[s + 1], lower[s], lower[s + 1]}",
        symptom: WRONG_VALUE,
    },
    PlantedFault {
        op: "gemm",
        from: "Weights weights, View out) {",
        to: "View out, Weights weights) {",
        symptom: "arguments do not match",
    },
    PlantedFault {
        op: "norm",
        from: "= own;\n    __syncthreads();",
        to: "= own;",
        symptom: NAN,
    },
    PlantedFault {
        op: "norm",
        from: "own = lanes_sum(own);",
        to: "if (threadIdx.x % 32) own = lanes_sum(own);",
        symptom: "diverge",
    },
    PlantedFault {
        op: "select",
        from: "get(x, indices[blockIdx.x * stride], own_column(),",
        to: "get(x, indices[blockIdx.x * stride], own_column() + 1,",
        symptom: "misaligned",
    },
    PlantedFault {
        op: "rotary",
        from: "E4M3, E5M2 }",
        to: "E4M3 = 4, E5M2 }",
        symptom: "does not handle it",
    },
    PlantedFault {
        op: "attention_prefill",
        from: "<= last_seen[half]",
        to: "<= last_seen[half] + 1",
        symptom: WRONG_VALUE,
    },
    PlantedFault {
        op: "gdn_prefill",
        from: "next[r] += state[r][k] * summary[VALUE_DIM + k][key]",
        to: "",
        symptom: WRONG_VALUE,
    },
    PlantedFault {
        op: "gemm_wgmma",
        from: "commit_products(), wait_products(), pin(partial);",
        to: "commit_products();",
        symptom: "wgmma are in flight",
    },
    PlantedFault {
        op: "gemm_wgmma",
        from: "commit_products(), wait_products(), pin(partial);",
        to: "wait_products();",
        symptom: "not committed",
    },
    PlantedFault {
        op: "gemm_wgmma",
        from: "pin(partial), begin_products();",
        to: "",
        symptom: "no fence",
    },
    PlantedFault {
        op: "gemm_wgmma",
        from: "publish_shared();",
        to: "",
        symptom: "proxy fence",
    },
    PlantedFault {
        op: "gemm_wgmma",
        from: "(piece ^ row % 8)",
        to: "piece",
        symptom: WRONG_VALUE,
    },
    PlantedFault {
        op: "moe_wgmma",
        from: "factors[i / 32]",
        to: "factors[0]",
        symptom: WRONG_VALUE,
    },
    PlantedFault {
        op: "attention_prefill_wgmma",
        from: "commit_products(), wait_products(), pin(scores);",
        to: "commit_products();",
        symptom: "wgmma are in flight",
    },
    PlantedFault {
        op: "attention_prefill_wgmma",
        from: "publish_shared();\n        __syncthreads();",
        to: "publish_shared();",
        symptom: NAN,
    },
];

#[test]
#[ignore = "needs g++"]
fn planted_faults_are_caught() {
    let mut missed = String::new();
    for fault in PLANTED_FAULTS {
        let case = first_case(fault.op);
        let emulator = edited((fault.from, fault.to));
        let found = failure(&case, emulator).or_else(|| failure(&case, reversed(emulator)));
        if !found
            .as_ref()
            .is_some_and(|found| found.contains(fault.symptom))
        {
            missed += &format!("{:?} for {:?}: {found:?}\n", fault.to, fault.from);
        }
    }
    assert!(missed.is_empty(), "{missed}");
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

/// The warnings that `run` logs.
fn warnings_of(run: impl FnOnce()) -> String {
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .with_writer(log.reopen().unwrap())
        .finish();
    tracing::subscriber::with_default(subscriber, run);
    std::fs::read_to_string(log).unwrap()
}

#[test]
#[ignore = "needs g++"]
fn a_wgmma_kernel_that_fails_its_trial_gives_way_to_the_portable_one() {
    let unswizzled = edited(("(piece ^ row % 8)", "piece"));
    for (emulator, is_sound) in [(Emulator::default(), true), (unswizzled, false)] {
        let mut cuda = Cuda::emulated(Dtype::Bf16, emulator).unwrap();
        let warnings = warnings_of(|| {
            for case in wgmma_suite() {
                let call = case.prepare(&mut cuda).unwrap();
                let modules = cuda.modules(&[call]).unwrap();
                let uses_wgmma = modules.iter().any(Module::has_wgmma);
                assert_eq!(uses_wgmma, is_sound, "{}", case.shape());
            }
        });
        assert_eq!(
            warnings.contains("FAILED its trial"),
            !is_sound,
            "{warnings}"
        );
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

#[test]
#[ignore = "needs g++, CUDA's headers under CUDA_PATH, and CuTe's under CUTLASS_PATH"]
fn the_emulators_wgmma_layouts_are_cutes() {
    let folder = tempfile::tempdir().unwrap();
    let cuda = std::env::var("CUDA_PATH").unwrap();
    let cutlass = std::env::var("CUTLASS_PATH").unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cute_layouts.cpp");
    let compiled = Command::new("g++")
        .args(["-std=c++20", "-w", source])
        .arg(format!("-I{cuda}/include"))
        .arg(format!("-I{cutlass}/include"))
        .arg(format!("-I{cuda}/include/cccl"))
        .current_dir(&folder)
        .status();
    assert!(compiled.unwrap().success());
    let checked = Command::new(folder.path().join("a.out")).output();
    assert!(checked.unwrap().status.success());
}

/// The modules that the suite launches, which come from every `.cu` file.
fn every_module() -> BTreeSet<Module> {
    let mut modules = BTreeSet::new();
    for case in suite() {
        let mut cuda = open(&case, Emulator::default());
        let call = case.prepare(&mut cuda).unwrap();
        modules.extend(cuda.modules(&[call]).unwrap());
    }
    assert!(modules.len() > 30);
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels")).unwrap() {
        let file = entry.unwrap().file_name().into_string().unwrap();
        let is_launched = modules
            .iter()
            .any(|module| module.to_string().starts_with(&file));
        assert!(
            is_launched || !file.ends_with(".cu"),
            "no case launches {file}"
        );
    }
    modules
}

fn disassemble(cubin: &[u8]) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, cubin).unwrap();
    stdout_of(Command::new("cuobjdump").arg("-sass").arg(file.path()))
}

#[test]
#[ignore = "needs NVRTC and cuobjdump"]
fn every_kernel_compiles_for_an_h100_without_spills_and_to_the_instructions_meant() {
    let mut faults = String::new();
    for module in every_module() {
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
            let sass = disassemble(&compiled.cubin);
            let is_fp8 = module.to_string().starts_with("gemm");
            let product = if is_fp8 { "QGMMA" } else { "HGMMA" };
            let async_copy_of_16_bytes = "LDGSTS.E.BYPASS.128";
            assert!(sass.contains(product), "{module}");
            assert!(sass.contains(async_copy_of_16_bytes), "{module}");
        }
    }
    assert!(faults.is_empty(), "{faults}");
}

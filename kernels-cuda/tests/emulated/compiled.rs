//! The kernels as NVIDIA's own tools see them.

use std::collections::BTreeSet;
use std::process::Command;

use twinfer_kernels_cuda::{Cuda, Module};
use twinfer_kernels_reference::conformance::tower_suite;

use crate::{stdout_of, suite};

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
        let mut cuda = Cuda::dry_run(case.mode).unwrap().0.for_case(&case).unwrap();
        let calls = case.calls(&mut cuda).unwrap();
        modules.extend(cuda.modules(&calls).unwrap());
    }
    let (mut cuda, log) = Cuda::dry_run(twinfer_model::Dtype::Bf16).unwrap();
    crate::best_logit::run_best_logit(&mut cuda);
    modules.extend(log.modules());
    for case in tower_suite() {
        let (mut cuda, log) = Cuda::dry_run(case.mode).unwrap();
        case.run(&mut cuda).unwrap();
        modules.extend(log.modules());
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

/// What a module for Hopper must have: its product, a copy by TMA, mbarriers, the move of registers to the consumers,
/// and the wait for the previous kernel.
fn instructions_meant(module: &str) -> [&'static str; 5] {
    let product = if module.contains("WEIGHT=2") {
        "QGMMA"
    } else {
        "HGMMA"
    };
    let copy = if module.contains("WIDEN=1") {
        "UBLKCP"
    } else {
        "UTMALDG"
    };
    [product, copy, "SYNCS.PHASECHK", "USETMAXREG", "ACQBULK"]
}

#[test]
#[ignore = "needs NVRTC"]
fn the_portable_kernels_compile_for_ampere() {
    let mut files = BTreeSet::new();
    for module in every_module() {
        let name = module.to_string();
        let file = name.split(' ').next().unwrap().to_string();
        let is_portable = !module.has_wgmma() && file != "quantize.cu";
        if is_portable && files.insert(file) {
            module
                .compile("sm_80")
                .unwrap_or_else(|error| panic!("{module}: {error}"));
        }
    }
    assert!(files.contains("gdn_fused.cu"));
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
            for instruction in instructions_meant(&module.to_string()) {
                assert!(sass.contains(instruction), "{module} has no {instruction}");
            }
        }
    }
    assert!(faults.is_empty(), "{faults}");
}

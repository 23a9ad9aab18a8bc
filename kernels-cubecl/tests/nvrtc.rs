//! The CUDA that CubeCL generates, compiled for an H100.

use std::collections::BTreeSet;
use std::process::Command;

use twinfer_kernels_cubecl::cuda_sources;
use twinfer_kernels_cuda::{Compiled, compile_for};
use twinfer_kernels_reference::conformance::{Case, benchmarks, quantized_suite, suite};
use twinfer_model::{Dtype, Op};

/// The operations whose products belong on tensor cores.
const TENSOR_CORE_OPS: [&str; 5] = [
    "gemm",
    "moe",
    "attention_decode",
    "attention_prefill",
    "gdn_prefill",
];
/// No kernel is compiled for the experts' hidden size, and at this one their weights take moments to draw.
const EXPERTS_HIDDEN: usize = 512;

fn sources_of(case: &Case) -> Vec<String> {
    cuda_sources(case.mode, |backend| case.prepare(backend)).unwrap()
}

fn compile(source: &str) -> Compiled {
    let cuda_path = std::env::var("CUDA_PATH").unwrap();
    let include = format!("--include-path={cuda_path}/include");
    compile_for("sm_90a", source, &[&include]).unwrap_or_else(|error| panic!("{error}"))
}

fn has_hmma(compiled: &Compiled) -> bool {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &compiled.cubin).unwrap();
    let dump = Command::new("cuobjdump")
        .arg("-sass")
        .arg(file.path())
        .output()
        .unwrap();
    String::from_utf8_lossy(&dump.stdout).contains("HMMA.16816.F32.BF16")
}

/// The hot kernels are those of the 397B in the fast mode. At other sizes the assembler may spill a few bytes, which
/// CubeCL gives no way to forbid.
#[test]
#[ignore = "needs NVRTC, cuobjdump, and CUDA's headers under CUDA_PATH"]
fn every_kernel_compiles_and_the_hot_ones_use_tensor_cores_without_spills() {
    let mut seen = BTreeSet::new();
    let mut with_hmma = BTreeSet::new();
    for (name, mut op) in benchmarks(true) {
        if let Op::Experts { hidden, .. } = &mut op {
            *hidden = EXPERTS_HIDDEN;
        }
        let case = Case::of(op, Dtype::Bf16).unwrap();
        let sources = sources_of(&case);
        for source in sources.iter().filter(|&source| seen.insert(source.clone())) {
            let compiled = compile(source);
            assert!(!compiled.spills(), "{name}: {}", compiled.log);
            if source.contains("mma.sync") && has_hmma(&compiled) {
                with_hmma.insert(source.clone());
            }
        }
        let uses_tensor_cores = sources.iter().any(|source| with_hmma.contains(source));
        assert_eq!(
            uses_tensor_cores,
            TENSOR_CORE_OPS.contains(&case.op()),
            "{name}"
        );
    }
    let cases = [suite(), quantized_suite()].concat();
    for source in cases.iter().flat_map(sources_of) {
        if seen.insert(source.clone()) {
            compile(&source);
        }
    }
}

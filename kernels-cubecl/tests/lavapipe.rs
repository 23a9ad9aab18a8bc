//! The kernels, really executed, and compiled for an H100.

use std::collections::BTreeSet;
use std::sync::Mutex;

use twinfer_kernels_cpu::Reference;
use twinfer_kernels_cpu::conformance::{Case, compare, suite};

/// CubeCL has one client for the process, and a fault in it reaches whoever flushes next.
static DEVICE: Mutex<()> = Mutex::new(());

#[test]
#[ignore = "needs a Vulkan device, such as lavapipe"]
fn every_case_passes() {
    let _alone = DEVICE.lock();
    let failure = |case: &Case| {
        let actual = case.run(&mut *twinfer_kernels_cubecl::open(case.mode).unwrap());
        let verdict = actual.map(|actual| compare(case, &actual, &case.run(&mut Reference::default()).unwrap()));
        (!verdict.as_ref().is_ok_and(|verdict| verdict.passed()))
            .then(|| format!("{} {}: {verdict:?}\n", case.op(), case.shape()))
    };
    let failures: String = suite().iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{failures}");
}

#[test]
#[ignore = "needs a Vulkan device, NVRTC, and CUDA's headers under CUDA_PATH"]
fn every_kernel_compiles_for_an_h100_without_spills() {
    let _alone = DEVICE.lock();
    let include = format!("--include-path={}/include", std::env::var("CUDA_PATH").unwrap());
    let sources =
        |case: &Case| twinfer_kernels_cubecl::cuda_sources(case.mode, |backend| case.prepare(backend)).unwrap();
    let sources: BTreeSet<String> = suite().iter().flat_map(sources).collect();
    assert!(sources.len() > 30 && sources.iter().any(|source| source.contains("mma_sync")));
    for source in sources {
        let compiled =
            twinfer_kernels_cuda::compile_for("sm_90a", &source, &[&include]).unwrap_or_else(|error| panic!("{error}"));
        assert!(!compiled.spills(), "{}", compiled.log);
    }
}

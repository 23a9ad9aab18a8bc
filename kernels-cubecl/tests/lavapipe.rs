//! The kernels, really executed, and compiled for an H100.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Mutex;

use twinfer_kernels_cubecl::{Tuning, open_on_vulkan};
use twinfer_kernels_reference::conformance::{Case, benchmarks, compare, suite};
use twinfer_model::Dtype;

/// CubeCL has one client for the process, and a fault in it reaches whoever flushes next.
static DEVICE: Mutex<()> = Mutex::new(());

fn assert_pass(cases: impl IntoIterator<Item = Case>, tuning: Tuning, folder: &Path) {
    let _alone = DEVICE.lock();
    let failure = |case: Case| {
        let actual = case.run(&mut *open_on_vulkan(case.mode, tuning, folder).unwrap());
        let verdict = actual.map(|actual| compare(&case, &actual, &case.expected().unwrap()));
        (!verdict.as_ref().is_ok_and(|verdict| verdict.passed()))
            .then(|| format!("{} {}: {verdict:?}\n", case.op(), case.shape()))
    };
    let failures: String = cases.into_iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{tuning:?}: {failures}");
}

fn tunable() -> impl Iterator<Item = Case> {
    suite().into_iter().filter(|case| {
        case.mode == Dtype::F32 && ["gemm", "moe", "gdn_prefill"].contains(&case.op())
    })
}

#[test]
#[ignore = "needs a Vulkan device, such as lavapipe"]
fn every_case_passes_at_every_size() {
    assert_pass(suite(), Tuning::Usual, Path::new(""));
    (0..3).for_each(|index| assert_pass(tunable(), Tuning::Fixed(index), Path::new("")));
}

#[test]
#[ignore = "needs a Vulkan device, such as lavapipe"]
fn timing_leaves_results_alone_and_happens_once() {
    let folder = tempfile::tempdir().unwrap();
    let written = [(); 2].map(|()| {
        let cases = tunable().filter(|case| {
            ["x 320", "heads of 32/16"]
                .iter()
                .any(|size| case.shape().contains(size))
        });
        assert_pass(cases, Tuning::Timed, folder.path());
        BTreeSet::from_iter(folder.path().read_dir().unwrap().map(|file| {
            file.map(|file| (file.path(), file.metadata().unwrap().modified().unwrap()))
                .unwrap()
        }))
    });
    assert!(written[0].len() == 2 && written[0] == written[1]);
}

/// The hot kernels are those of the 397B in the fast mode. At other sizes the assembler may spill a few bytes to fit more
/// cubes on a multiprocessor, which CubeCL gives no way to forbid.
#[test]
#[ignore = "needs a Vulkan device, NVRTC, and CUDA's headers under CUDA_PATH"]
fn every_kernel_compiles_for_an_h100_and_the_hot_ones_without_spills() {
    let _alone = DEVICE.lock();
    let include = format!(
        "--include-path={}/include",
        std::env::var("CUDA_PATH").unwrap()
    );
    let sources = |case: &Case| {
        twinfer_kernels_cubecl::cuda_sources(case.mode, |backend| case.prepare(backend)).unwrap()
    };
    let hot: BTreeSet<String> = benchmarks(false)
        .into_iter()
        .flat_map(|(_, op)| sources(&Case::of(op, Dtype::Bf16).unwrap()))
        .collect();
    let all: BTreeSet<String> = suite()
        .iter()
        .flat_map(sources)
        .chain(hot.clone())
        .collect();
    assert!(hot.len() > 20 && hot.iter().any(|source| source.contains("mma_sync")));
    let spilling = |source: &String| {
        let compiled = twinfer_kernels_cuda::compile_for("sm_90a", source, &[&include])
            .unwrap_or_else(|error| panic!("{error}"));
        (compiled.spills() && hot.contains(source)).then_some(compiled.log)
    };
    assert_eq!(all.iter().filter_map(spilling).collect::<String>(), "");
}

//! The scalar kernels, really executed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

use twinfer_kernels_cubecl::{Tuning, device_count, open_on, open_on_vulkan};
use twinfer_kernels_reference::conformance::{
    Case, compare, fused_suite, quantized_suite, suite, tower_suite,
};
use twinfer_model::Dtype;
use twinfer_model::backend::{BackendError, Call};

/// CubeCL has one client for the process, and a fault in it reaches whoever flushes next.
static DEVICE: Mutex<()> = Mutex::new(());

/// The operations whose kernels have several sizes.
const TUNED_OPS: [&str; 3] = ["gemm", "moe", "gdn_prefill"];

fn assert_pass(cases: &[Case], tuning: Tuning, folder: &Path) {
    let _alone = DEVICE.lock();
    let mut failures = String::new();
    for case in cases {
        let mut backend = open_on_vulkan(case.mode, tuning, folder).unwrap();
        let actual = case.run(&mut *backend);
        let verdict = actual.map(|actual| compare(case, &actual, &case.expected().unwrap()));
        if !verdict.as_ref().is_ok_and(|verdict| verdict.passed()) {
            failures += &format!("{} {}: {verdict:?}\n", case.op(), case.shape());
        }
    }
    assert!(failures.is_empty(), "{tuning:?}: {failures}");
}

/// The cases of `op` in the float32 mode. There is at least one.
fn cases_of(op: &str) -> Vec<Case> {
    let mut cases = suite();
    cases.retain(|case| case.mode == Dtype::F32 && case.op() == op);
    assert!(!cases.is_empty(), "the suite has no {op}");
    cases
}

#[test]
#[ignore = "needs a Vulkan device, such as lavapipe"]
fn every_case_passes_at_every_size() {
    let mut cases = [suite(), fused_suite(), quantized_suite(), tower_suite()].concat();
    cases.retain(|case| !case.is_wgmma());
    assert_pass(&cases, Tuning::Usual, Path::new(""));
    let tuned = TUNED_OPS.map(cases_of).concat();
    for index in 0..3 {
        assert_pass(&tuned, Tuning::Fixed(index), Path::new(""));
    }
}

fn modification_times(folder: &Path) -> BTreeMap<PathBuf, SystemTime> {
    let files = folder.read_dir().unwrap().map(Result::unwrap);
    files
        .map(|file| (file.path(), file.metadata().unwrap().modified().unwrap()))
        .collect()
}

#[test]
#[ignore = "needs a Vulkan device, such as lavapipe"]
fn timing_leaves_results_alone_and_happens_once() {
    let folder = tempfile::tempdir().unwrap();
    let mut cases = TUNED_OPS.map(cases_of).concat();
    cases.retain(|case| case.shape().contains("x 320") || case.shape().contains("heads of 32/16"));

    assert_pass(&cases, Tuning::Timed, folder.path());
    let written = modification_times(folder.path());
    assert_eq!(written.len(), 2);

    assert_pass(&cases, Tuning::Timed, folder.path());
    assert_eq!(modification_times(folder.path()), written);
}

/// Asserts that the first case of `op` is refused with `reason` after `change`, and that the refusal leaves nothing
/// behind to spoil the next launch.
fn assert_refused(op: &str, reason: &str, change: impl FnOnce(&mut Call)) {
    let case = cases_of(op).remove(0);
    let outcome = {
        let _alone = DEVICE.lock();
        let mut backend = open_on_vulkan(case.mode, Tuning::Usual, Path::new("")).unwrap();
        let mut call = case.prepare(&mut *backend).unwrap();
        change(&mut call);
        backend.run(&[call])
    };
    match outcome {
        Err(BackendError::Unsupported(given)) => assert!(given.contains(reason), "{given}"),
        other => panic!("{op}, {reason}: {other:?}"),
    }
    assert_pass(&[case], Tuning::Usual, Path::new(""));
}

#[test]
#[ignore = "needs a Vulkan device, such as lavapipe"]
fn a_format_that_no_kernel_takes_is_refused() {
    for fp8 in [Dtype::E4m3, Dtype::E5m2] {
        let opened = open_on_vulkan(fp8, Tuning::Usual, Path::new(""));
        assert!(matches!(opened, Err(BackendError::Unsupported(_))));
        assert_refused("gdn_decode", "GDN states", |call| {
            let Call::Delta(delta) = call else { panic!() };
            delta.states.dtype = fp8;
        });
        assert_refused("gdn_conv", "GDN states", |call| {
            let Call::Conv(conv) = call else { panic!() };
            conv.states.window_dtype = fp8;
        });
    }
    assert_refused("norm", "activations", |call| {
        let Call::Norm(norm) = call else { panic!() };
        norm.out.dtype = Dtype::Bf16;
    });
    assert_refused("select", "activations", |call| {
        let Call::Select(select) = call else { panic!() };
        select.x.dtype = Dtype::Bf16;
    });
    assert_refused("embed", "an embedding", |call| {
        let Call::Embed(embed) = call else { panic!() };
        embed.table.shape.block = Some([128, 128]);
    });
}

#[test]
#[ignore = "needs a Vulkan device, such as lavapipe"]
fn a_head_that_is_too_large_is_refused_and_the_next_call_still_runs() {
    assert_refused("rotary", "at most 256 numbers", |call| {
        let Call::Rotary(rotary) = call else { panic!() };
        rotary.cache.heads.dim = 512;
    });
}

#[test]
#[ignore = "needs a Vulkan device, such as lavapipe"]
fn every_device_opens_and_one_more_is_refused() {
    let _alone = DEVICE.lock();
    let count = device_count();
    assert!(count > 0);
    for ordinal in 0..count {
        open_on(Dtype::F32, ordinal).unwrap();
    }
    let refusal = open_on(Dtype::F32, count).err().unwrap().to_string();
    assert!(refusal.contains("use fewer ranks"), "{refusal}");
}

#[test]
#[ignore = "needs a Vulkan device, such as lavapipe"]
fn a_long_write_outlives_another_backend_and_is_read_on_another_thread() {
    let _alone = DEVICE.lock();
    let mut other = open_on(Dtype::F32, 0).unwrap();
    other.alloc(1000).unwrap();
    let mut backend = open_on(Dtype::F32, 0).unwrap();
    let written: Vec<u8> = (0..17_000_003).map(|index| (index % 251) as u8).collect();
    let buffer = backend.upload(&written).unwrap();
    drop(other);
    let mut read = vec![0; written.len()];
    std::thread::scope(|scope| scope.spawn(|| backend.read(buffer, 0, &mut read)).join())
        .unwrap()
        .unwrap();
    assert!(read == written);
}

#[test]
#[ignore = "needs lavapipe, or another Vulkan device with 16-bit integers"]
fn the_fast_mode_stores_activations_in_bfloat16() {
    let _alone = DEVICE.lock();
    for mode in [Dtype::F32, Dtype::Bf16] {
        let backend = open_on_vulkan(mode, Tuning::Usual, Path::new("")).unwrap();
        assert_eq!(backend.info().activations, mode);
    }
}

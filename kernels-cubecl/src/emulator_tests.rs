//! The tensor-core kernels, executed: the CUDA that CubeCL generates for them, in the emulator.

use std::collections::BTreeSet;

use cubecl::prelude::ComputeClient;
use twinfer_kernels_reference::conformance::{Case, compare, fused_suite, suite, tower_suite};
use twinfer_model::Dtype;
use twinfer_model::backend::{Backend, Buffer, Call};

use crate::device::{CubeDevice, TensorCores};
use crate::emulated::{EmulatedRuntime, Execution, new_client, take_sources};
use crate::kernels::packing::WORD_BYTES;
use crate::open::{on_emulator, open_emulated};

type Client = ComputeClient<EmulatedRuntime>;

fn open(client: &Client) -> CubeDevice<EmulatedRuntime> {
    on_emulator(client.clone(), Dtype::Bf16).unwrap()
}

fn has_tensor_cores(sources: &[String]) -> bool {
    sources.iter().any(|source| source.contains("mma.sync"))
}

/// The one case of the fast mode that has this operation and these words in its shape.
fn case_of(op: &str, shape: &str) -> Case {
    let mut cases = suite();
    cases
        .retain(|case| case.mode == Dtype::Bf16 && case.op() == op && case.shape().contains(shape));
    assert_eq!(cases.len(), 1, "{op} {shape}");
    cases.remove(0)
}

/// What is wrong with the backend's result, if anything.
fn failure(case: &Case, backend: &mut dyn Backend) -> Option<String> {
    let actual = case
        .run(backend)
        .unwrap_or_else(|error| panic!("{} {}: {error}", case.op(), case.shape()));
    let verdict = compare(case, &actual, &case.expected().unwrap());
    (!verdict.passed()).then(|| format!("{} {}: {verdict:?}\n", case.op(), case.shape()))
}

#[test]
#[ignore = "needs g++"]
fn every_case_on_tensor_cores_passes_in_both_orders() {
    let mut cases = [suite(), fused_suite(), tower_suite()].concat();
    let dry = new_client(Execution::Skip);
    cases.retain(|case| case.mode == Dtype::Bf16 && !case.is_wgmma());
    cases.retain(|case| {
        case.run(&mut open(&dry)).unwrap();
        has_tensor_cores(&take_sources(&dry).unwrap())
    });
    let single = cases.iter().filter(|case| !case.is_fused());
    let ops = BTreeSet::from_iter(single.map(Case::op));
    let wanted = [
        "attention_decode",
        "attention_prefill",
        "gdn_prefill",
        "gemm",
        "moe",
    ];
    assert_eq!(ops, wanted.into());

    let mut failures = String::new();
    for reversed in [false, true] {
        let client = new_client(Execution::Run {
            reversed,
            edit: None,
        });
        for case in &cases {
            failures.extend(failure(case, &mut open(&client)));
            assert!(has_tensor_cores(&take_sources(&client).unwrap()));
        }
    }
    assert_eq!(failures, "");
}

/// Loads the values of attention as if they were keys.
fn without_transposes(cuda: &str) -> String {
    cuda.replace("_4x_trans(reinterpret_cast", "_4x(reinterpret_cast")
}

fn without_barriers(cuda: &str) -> String {
    if cuda.contains("mma.sync") {
        cuda.replace("__syncthreads();", "")
    } else {
        cuda.into()
    }
}

fn with_fault(edit: fn(&str) -> String) -> CubeDevice<EmulatedRuntime> {
    open(&new_client(Execution::Run {
        reversed: false,
        edit: Some(edit),
    }))
}

#[test]
#[ignore = "needs g++"]
fn a_missing_barrier_is_caught() {
    let case = case_of("gemm", "17 x");
    assert_eq!(
        failure(&case, &mut *open_emulated(case.mode).unwrap()),
        None
    );
    assert!(failure(&case, &mut with_fault(without_barriers)).is_some());
}

#[test]
#[ignore = "needs g++"]
fn a_wrong_layout_is_caught_and_its_trial_falls_back_to_the_scalar_kernel() {
    let case = case_of("attention_decode", "9/3 heads");
    assert!(failure(&case, &mut with_fault(without_transposes)).is_some());

    // Verdicts are kept by the device's name.
    let tried = |mut device: CubeDevice<EmulatedRuntime>, name: &str| {
        device.tensor_cores = TensorCores::Tried;
        device.info.device = name.into();
        assert_eq!(failure(&case, &mut device), None);
        take_sources(&device.client).unwrap();
        assert_eq!(failure(&case, &mut device), None);
        has_tensor_cores(&take_sources(&device.client).unwrap())
    };
    assert!(!tried(with_fault(without_transposes), "faulty"));
    assert!(tried(open(&new_client(Execution::FORWARD)), "sound"));
}

fn contents(device: &mut CubeDevice<EmulatedRuntime>) -> Vec<Vec<u8>> {
    let indices = 0..device.buffers.len();
    let read = |index: usize| {
        let mut bytes = vec![0; device.buffers[index].words * WORD_BYTES];
        device.read(Buffer(index), 0, &mut bytes).unwrap();
        bytes
    };
    indices.map(read).collect()
}

#[test]
#[ignore = "needs g++"]
fn a_warm_up_compiles_every_kernel_and_changes_no_buffer() {
    let client = new_client(Execution::FORWARD);
    let cases = [
        case_of("moe", "20 tokens"),
        case_of("attention_decode", "9/3 heads"),
        case_of("gdn_prefill", "heads of 64/64"),
    ];
    let mut device = open(&client);
    let calls: Vec<Call> = cases
        .iter()
        .map(|case| case.prepare(&mut device).unwrap())
        .collect();
    let before = contents(&mut device);
    take_sources(&client).unwrap();

    device.warm_up(std::slice::from_ref(&calls)).unwrap();
    let warmed = take_sources(&client).unwrap();
    assert!(contents(&mut device) == before);

    device.run(&calls).unwrap();
    assert!(take_sources(&client).unwrap() == warmed);
    assert!(contents(&mut device) != before);
}

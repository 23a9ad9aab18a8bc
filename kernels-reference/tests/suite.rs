//! The conformance suite against faults.

use std::collections::BTreeSet;

use twinfer_kernels_reference::Reference;
use twinfer_kernels_reference::conformance::{Case, compare, suite};
use twinfer_model::backend::{Backend, BackendInfo, Buffer, Call, HostMatrix, Matrix, Result};
use twinfer_model::{Dtype, Op, Pointwise, WeightFormat};

/// The reference, with a fault in every call.
struct FaultyReference {
    inner: Reference,
    plant: fn(&mut Call),
}

impl Backend for FaultyReference {
    fn info(&self) -> BackendInfo {
        self.inner.info()
    }
    fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        self.inner.alloc(bytes)
    }
    fn load(&mut self, matrix: &HostMatrix) -> Result<Matrix> {
        self.inner.load(matrix)
    }
    fn write_at(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.inner.write_at(buffer, offset, bytes)
    }
    fn read(&mut self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.inner.read(buffer, offset, bytes)
    }
    fn run(&mut self, calls: &[Call]) -> Result<()> {
        let mut call = calls[0];
        (self.plant)(&mut call);
        self.inner.run(&[call])
    }
}

#[test]
fn the_suite_notices_a_missed_row_a_wrong_constant_and_a_lost_expert() {
    let plant = |call: &mut Call| match call {
        Call::Gemm(gemm) => gemm.rows -= 1,
        Call::GatedNorm(norm) => norm.eps *= 8.0,
        Call::Experts(experts) => experts.top_k -= 1,
        Call::Delta(delta) => delta.part.batch.sequences -= 1,
        _ => {}
    };
    let faulty_ops = BTreeSet::from(["gemm", "gated_norm", "moe", "gdn_decode"]);
    let mut tried = BTreeSet::new();
    for case in suite() {
        if !faulty_ops.contains(case.op()) {
            continue;
        }
        let inner = Reference::default();
        let actual = case.run(&mut FaultyReference { inner, plant }).unwrap();
        let verdict = compare(&case, &actual, &case.expected().unwrap());
        assert!(
            !verdict.passed() && verdict.worst.contains(" against "),
            "{} {}",
            case.op(),
            case.shape()
        );
        tried.insert(case.op());
    }
    assert_eq!(tried, faulty_ops);
}

#[test]
fn an_operation_that_no_call_can_name_has_no_case() {
    let gemm = |weights| {
        Case::of(
            Op::Gemm {
                m: 1,
                n: 8,
                k: 8,
                weights,
            },
            Dtype::Bf16,
        )
    };
    assert!(gemm(WeightFormat::Fp8Block).is_some());
    assert!(gemm(WeightFormat::Nvfp4).is_none());
    assert!(gemm(WeightFormat::Int4).is_none());
    let rotary = Op::Pointwise {
        kind: Pointwise::Rotary,
        rows: 1,
        width: 8,
    };
    assert!(Case::of(rotary, Dtype::Bf16).is_none());
}

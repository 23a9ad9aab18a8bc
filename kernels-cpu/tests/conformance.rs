//! The tuned backend against the reference, and the suite against faults.

use twinfer_kernels_cpu::conformance::{compare, suite};
use twinfer_kernels_cpu::{Cpu, Isa, Reference};
use twinfer_model::backend::{Backend, BackendInfo, Buffer, Call, HostMatrix, Matrix, Result};

#[test]
fn the_tuned_backend_conforms_with_every_instruction_set() {
    for case in suite() {
        let expected = case.run(&mut Reference::default()).unwrap();
        for isa in Isa::available() {
            let verdict = compare(
                &case,
                &case
                    .run(&mut Cpu::with_isa(case.mode, isa).unwrap())
                    .unwrap(),
                &expected,
            );
            assert!(
                verdict.passed(),
                "{isa}: {} {}: {verdict:?}",
                case.op(),
                case.shape()
            );
        }
    }
}

/// The reference, with a fault in every call.
struct Faulty(Reference, fn(&mut Call));

impl Backend for Faulty {
    fn info(&self) -> BackendInfo {
        self.0.info()
    }
    fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        self.0.alloc(bytes)
    }
    fn load(&mut self, matrix: &HostMatrix) -> Result<Matrix> {
        self.0.load(matrix)
    }
    fn write_at(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0.write_at(buffer, offset, bytes)
    }
    fn read(&mut self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.0.read(buffer, offset, bytes)
    }
    fn run(&mut self, calls: &[Call]) -> Result<()> {
        let mut call = calls[0];
        self.1(&mut call);
        self.0.run(&[call])
    }
}

#[test]
fn the_suite_notices_a_missed_row_a_wrong_constant_and_a_lost_expert() {
    let fault = |call: &mut Call| match call {
        Call::Gemm(gemm) => gemm.rows -= 1,
        Call::GatedNorm(norm) => norm.eps *= 8.0,
        Call::Experts(experts) => experts.top_k -= 1,
        Call::Delta(delta) => delta.part.batch.sequences -= 1,
        _ => {}
    };
    for case in suite()
        .iter()
        .filter(|case| ["gemm", "gated_norm", "moe", "gdn_decode"].contains(&case.op()))
    {
        let (actual, expected) = (
            case.run(&mut Faulty(Reference::default(), fault)),
            case.run(&mut Reference::default()),
        );
        let verdict = compare(case, &actual.unwrap(), &expected.unwrap());
        assert!(
            !verdict.passed() && verdict.worst.contains(" against "),
            "{} {}",
            case.op(),
            case.shape()
        );
    }
}

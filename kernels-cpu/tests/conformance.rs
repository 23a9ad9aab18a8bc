//! The tuned backend against the reference.

use twinfer_kernels_cpu::{Cpu, Isa};
use twinfer_kernels_reference::conformance::{compare, quantized_suite, suite, tower_suite};

#[test]
fn the_tuned_backend_conforms_with_every_instruction_set() {
    for case in [suite(), quantized_suite(), tower_suite()].concat() {
        let expected = case.expected().unwrap();
        for isa in Isa::available() {
            let mut cpu = Cpu::with_isa(case.mode, isa).unwrap();
            let verdict = compare(&case, &case.run(&mut cpu).unwrap(), &expected);
            assert!(
                verdict.passed(),
                "{isa}: {} {}: {verdict:?}",
                case.op(),
                case.shape()
            );
        }
    }
}

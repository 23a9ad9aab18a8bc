//! The paths and names of the first release, which cargo-semver-checks cannot follow into another crate.
#![expect(deprecated, reason = "the released names are what is tested")]

use std::sync::Arc;

use twinfer_kernels_cpu::conformance::{
    Case, Output, Verdict, benchmarks, compare, suite, wgmma_suite, worst_row_error,
};
use twinfer_kernels_cpu::{Cpu, Reference};
use twinfer_model::backend::{Backend, Breaker, Call, Collective, Part, Result};
use twinfer_model::{Dtype, Op};

#[test]
fn the_reference_and_the_suite_are_reachable_through_the_cpu_crate() {
    let ops: Vec<(String, Op)> = benchmarks(false);
    let case: Case = Case::of(ops[0].1, Dtype::F32).unwrap();
    let expected: Vec<Output> = case.expected().unwrap();
    let actual = case.run(&mut Reference::default()).unwrap();
    let verdict: Verdict = compare(&case, &actual, &expected);
    assert!(verdict.passed());
    assert_eq!(worst_row_error(&actual, &expected), 0.0);
    assert!(suite().iter().all(|case| !case.is_wgmma()));
    // A backend of the first release cannot read quantised weights, and must go on passing.
    assert!(suite().iter().all(|case| !case.is_quantized()));
    assert!(wgmma_suite().iter().all(Case::is_wgmma));
}

#[test]
fn a_part_can_be_taken_apart_by_its_released_name() {
    let case = suite().into_iter().find(|case| case.op() == "gdn_conv");
    let mut cpu = Cpu::new(Dtype::F32).unwrap();
    let Call::Conv(conv) = case.unwrap().prepare(&mut cpu).unwrap() else {
        panic!("the case is a convolution");
    };
    let Part { batch, .. } = conv.part;
    assert_eq!(Part::rows(&conv.part).len(), batch.tokens as usize);
}

#[test]
fn a_breaker_can_be_implemented_and_called_by_its_released_name() {
    struct Alone(Breaker);
    impl Collective<[f32]> for Alone {
        fn all_reduce(&self, _numbers: &mut [f32]) -> Result<()> {
            Ok(())
        }
        fn breaker(&self) -> Breaker {
            self.0.clone()
        }
    }
    let group = Alone(Arc::new(|| {}));
    assert!(Arc::ptr_eq(&group.breaker(), &group.0));
    let of_backend: Option<Breaker> = Reference::default().breaker();
    assert!(of_backend.is_none());
}

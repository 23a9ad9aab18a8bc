//! All that `kernels check` can check.

use twinfer_kernels_reference::conformance::{
    Case, fused_suite, quantized_suite, suite, tower_suite, wgmma_suite,
};

use super::best_logit;
use super::whole_model::ModelCase;

/// One thing to hold a backend to.
pub(super) enum Check {
    Calls(Case),
    /// A case with no calls, whose kernel is compiled as it runs.
    Tower(Case),
    BestLogit,
    Model(ModelCase),
    AllReduce,
}

impl Check {
    /// The list is the same in every process, so a check can be named by its place in it.
    pub(super) fn all() -> Vec<Self> {
        let cases = [suite(), quantized_suite(), wgmma_suite(), fused_suite()].concat();
        let mut checks: Vec<Self> = cases.into_iter().map(Self::Calls).collect();
        checks.extend(tower_suite().into_iter().map(Self::Tower));
        checks.push(Self::BestLogit);
        checks.extend(ModelCase::ALL.map(Self::Model));
        checks.push(Self::AllReduce);
        checks
    }

    pub(super) fn op(&self) -> &'static str {
        match self {
            Self::Calls(case) | Self::Tower(case) => case.op(),
            Self::BestLogit => "best_logit",
            Self::Model(_) => "model",
            Self::AllReduce => "all_reduce",
        }
    }

    pub(super) fn shape(&self) -> String {
        match self {
            Self::Calls(case) | Self::Tower(case) => case.shape(),
            Self::BestLogit => best_logit::shape(),
            Self::Model(case) => case.shape(),
            Self::AllReduce => "all ranks".into(),
        }
    }
}

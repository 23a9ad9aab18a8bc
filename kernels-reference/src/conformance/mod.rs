//! The cases that every backend must pass. A [`Case`] sets one call up on a backend, from seeded data and with its
//! outputs poisoned, and [`compare`] holds two backends' results to each other.

mod compare;
mod fixtures;
mod rig;
mod suite;

pub use compare::{Output, Verdict, compare, worst_row_error};
use fixtures::Fixture;
use rig::Rig;
pub use suite::{benchmarks, suite, wgmma_suite};
use twinfer_model::backend::{Backend, Call, Result};
use twinfer_model::{Dtype, Op};

/// One call at one shape.
#[derive(Clone, Debug)]
pub struct Case {
    fixture: Fixture,
    /// Float32, or bfloat16 for the fast mode. Inputs are rounded to it, so that every backend gets the same.
    pub mode: Dtype,
    wgmma: bool,
}

impl Case {
    /// A case of the size of `op`, to time it by. `None` for a collective.
    pub fn of(op: Op, mode: Dtype) -> Option<Self> {
        Fixture::of(op).map(|fixture| Self {
            fixture,
            mode,
            wgmma: false,
        })
    }

    /// The operation's name.
    pub fn op(&self) -> &'static str {
        match (self.wgmma, &self.fixture) {
            (false, fixture) => fixture.name(),
            (true, Fixture::Gemm { .. }) => "gemm_wgmma",
            (true, Fixture::Experts { .. }) => "moe_wgmma",
            (true, _) => "attention_prefill_wgmma",
        }
    }

    /// Whether it is from [`wgmma_suite`].
    pub fn is_wgmma(&self) -> bool {
        self.wgmma
    }

    /// What the reference makes of it.
    pub fn expected(&self) -> Result<Vec<Output>> {
        self.run(&mut crate::Reference::rounding(self.wgmma))
    }

    /// Its sizes and formats, in words.
    pub fn shape(&self) -> String {
        format!("{}, {} mode", self.fixture, self.mode)
    }

    /// Loads its inputs, and returns the call, which may be run any number of times.
    pub fn prepare(&self, backend: &mut dyn Backend) -> Result<Call> {
        self.fixture.build(&mut Rig::new(backend, self.mode))
    }

    /// Runs it once, and reads all that it may have written.
    pub fn run(&self, backend: &mut dyn Backend) -> Result<Vec<Output>> {
        let mut rig = Rig::new(backend, self.mode);
        let call = self.fixture.build(&mut rig)?;
        rig.finish(call)
    }
}

//! One case of the suite, and how it runs.

use twinfer_model::backend::{Backend, Call, Result};
use twinfer_model::{Dtype, Op};

use super::fixtures::Fixture;
use super::harness::Harness;
use super::output::Output;
use crate::reference::Reference;

/// One call at one shape.
#[derive(Clone, Debug)]
pub struct Case {
    pub(super) fixture: Fixture,
    /// Float32, or bfloat16 for the fast mode. Inputs are rounded to this format, so that every backend gets the same.
    pub mode: Dtype,
    pub(super) wgmma: bool,
}

impl Case {
    /// A case of the size of `op`, to time it by. `None` for a collective, for rotary embedding, and for weights in a
    /// format that no [`Call`] can name.
    pub fn of(op: Op, mode: Dtype) -> Option<Self> {
        Some(Self {
            fixture: Fixture::of(op)?,
            mode,
            wgmma: false,
        })
    }

    /// The operation's name.
    pub fn op(&self) -> &'static str {
        match self.fixture {
            Fixture::Gemm(_) if self.wgmma => "gemm_wgmma",
            Fixture::Experts(_) if self.wgmma => "moe_wgmma",
            Fixture::Attend(_) if self.wgmma => "attention_prefill_wgmma",
            _ => self.fixture.name(),
        }
    }

    /// Whether the case is from [`wgmma_suite`](super::wgmma_suite).
    pub fn is_wgmma(&self) -> bool {
        self.wgmma
    }

    /// What the reference computes.
    pub fn expected(&self) -> Result<Vec<Output>> {
        let mut reference = if self.wgmma {
            Reference::with_fp8_inputs()
        } else {
            Reference::default()
        };
        self.run(&mut reference)
    }

    /// The case's sizes and formats, in words.
    pub fn shape(&self) -> String {
        format!("{}, {} mode", self.fixture, self.mode)
    }

    /// Loads the inputs, and returns the call, which may be run any number of times.
    pub fn prepare(&self, backend: &mut dyn Backend) -> Result<Call> {
        self.fixture.build(&mut Harness::new(backend, self.mode))
    }

    /// Runs the call once, and reads all that it may have written.
    pub fn run(&self, backend: &mut dyn Backend) -> Result<Vec<Output>> {
        let mut harness = Harness::new(backend, self.mode);
        let call = self.fixture.build(&mut harness)?;
        harness.run(call)
    }
}

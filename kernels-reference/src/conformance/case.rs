//! One case of the suite, and how it runs.

use std::sync::OnceLock;

use twinfer_model::backend::{Backend, BackendError, Call, Result};
use twinfer_model::{Dtype, Op};

use super::fixtures::Fixture;
use super::harness::Harness;
use super::output::Output;
use crate::reference::Reference;

/// One call, or a few in a row, at one shape.
#[derive(Clone, Debug)]
pub struct Case {
    pub(super) fixture: Fixture,
    /// Float32, or bfloat16 for the fast mode. Inputs are rounded to this format, so that every backend gets the same.
    pub mode: Dtype,
    wgmma: bool,
    rounding_steps: OnceLock<Vec<f32>>,
}

impl Case {
    pub(super) fn new(fixture: Fixture, mode: Dtype) -> Self {
        Self {
            fixture,
            mode,
            wgmma: false,
            rounding_steps: OnceLock::new(),
        }
    }

    pub(super) fn for_wgmma(fixture: Fixture) -> Self {
        Self {
            wgmma: true,
            ..Self::new(fixture, Dtype::Bf16)
        }
    }

    /// A case of the size of `op`, to time it by. `None` for a collective, for rotary embedding, and for weights in a
    /// format that no [`Call`] can name.
    pub fn of(op: Op, mode: Dtype) -> Option<Self> {
        Some(Self::new(Fixture::of(op)?, mode))
    }

    /// The operation's name.
    pub fn op(&self) -> &'static str {
        self.fixture.name(self.wgmma)
    }

    /// Whether the case is for Hopper's own kernels alone, as those of [`wgmma_suite`](super::wgmma_suite) are.
    pub fn is_wgmma(&self) -> bool {
        self.wgmma
    }

    /// Whether the case is from [`fused_suite`](super::fused_suite).
    pub fn is_fused(&self) -> bool {
        matches!(self.fixture, Fixture::Fused(_))
    }

    /// Whether the case is from [`quantized_suite`](super::quantized_suite).
    pub fn is_quantized(&self) -> bool {
        matches!(self.fixture, Fixture::Quantized(_))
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

    /// Loads the inputs, and returns the calls, which may be run any number of times.
    pub fn calls(&self, backend: &mut dyn Backend) -> Result<Vec<Call>> {
        self.fixture.build(&mut Harness::new(backend, self.mode))
    }

    /// [`Case::calls`] for a case of one call, which is any that is not [fused](Case::is_fused).
    pub fn prepare(&self, backend: &mut dyn Backend) -> Result<Call> {
        match self.calls(backend)?[..] {
            [call] => Ok(call),
            _ => Err(BackendError::Unsupported(format!(
                "{} has several calls; use `Case::calls`",
                self.op()
            ))),
        }
    }

    /// Runs the calls once, and reads all that they may have written.
    pub fn run(&self, backend: &mut dyn Backend) -> Result<Vec<Output>> {
        let mut harness = Harness::new(backend, self.mode);
        let calls = self.fixture.build(&mut harness)?;
        harness.run(&calls)
    }

    /// Whether a backend may round the inputs of its products to 8 bits.
    pub(super) fn may_round_to_int8(&self) -> bool {
        self.mode != Dtype::F32 && matches!(self.fixture, Fixture::Quantized(_))
    }

    /// [`Reference::rounding_steps`] for the case's output, or [`Reference::int8_deviations`] where those apply.
    pub(super) fn rounding_steps(&self) -> &[f32] {
        if !self.wgmma && !self.may_round_to_int8() {
            return &[];
        }
        self.rounding_steps.get_or_init(|| {
            let mut reference = Reference::default();
            let calls = self
                .calls(&mut reference)
                .expect("the reference takes every case");
            if self.wgmma {
                reference.rounding_steps(&calls)
            } else {
                reference.int8_deviations(&calls[0])
            }
        })
    }
}

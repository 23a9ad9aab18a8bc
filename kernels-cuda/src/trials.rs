//! Which calls go to Hopper's own kernels. Each kernel must first agree with the portable one, on this device.

use std::io::Write;

use twinfer_kernels_reference::conformance::{Case, worst_row_error};
use twinfer_model::Chunk;
use twinfer_model::backend::{Backend, BackendError, Call, Phase, Result};
use twinfer_model::{Dtype, Op, Ragged, WeightFormat};

use crate::Cuda;
use crate::launches::waves;

/// Rounding activations to FP8 moves a row by about 3%, and by about 5% through an expert. A fault moves it whole.
const MOST_ERROR: f32 = 0.125;

/// When the kernels that use `wgmma` run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wgmma {
    /// Where the device and the shapes suit them, once they have passed a trial.
    #[default]
    Tried,
    /// Never.
    Never,
    /// For every call and with no trial, to check them. A call that none suits is an error.
    Only,
}

/// A small operation that takes the same kernels as `call`, if that suits `wgmma`.
fn trial_of(call: &Call) -> Option<Op> {
    let weights = WeightFormat::Fp8Block;
    match *call {
        Call::Gemm(call) => waves(call.rows, &[call.weights]).map(|waves| Op::Gemm {
            m: 150 * waves as u32,
            n: 256,
            k: 768,
            weights,
        }),
        Call::Experts(call) => waves(
            call.rows * call.top_k / call.logits.width,
            &[call.gate_up, call.down],
        )
        .map(|waves| Op::Experts {
            tokens: 200 * waves as u32,
            hidden: 256,
            width: 128,
            experts: 3,
            sets: 1,
            top_k: 2,
            weights,
        }),
        Call::Attend(call) if call.phase == Phase::Prefill => {
            let batch = Ragged::of([Chunk {
                start: 150,
                tokens: 40,
            }]);
            Some(Op::AttentionPrefill {
                heads: call.cache.heads,
                cache: call.cache.dtype,
                batch,
            })
        }
        _ => None,
    }
}

impl Cuda {
    /// With this rule for `wgmma`.
    pub fn with_wgmma(self, wgmma: Wgmma) -> Result<Self> {
        if wgmma == Wgmma::Only && !self.properties.has_wgmma {
            return Err(BackendError::Unavailable(format!(
                "{} has no wgmma",
                self.properties.name
            )));
        }
        Ok(Self { wgmma, ..self })
    }

    /// Whether `call` may use `wgmma`, if its layout allows.
    pub(crate) fn allows_wgmma(&mut self, call: &Call) -> bool {
        let is_possible =
            self.wgmma != Wgmma::Never && self.properties.has_wgmma && self.mode == Dtype::Bf16;
        let Some(op) = trial_of(call).filter(|_| is_possible) else {
            return false;
        };
        if self.wgmma == Wgmma::Tried && !self.trials.contains_key(&op) {
            let passed = self.try_out(op);
            self.trials.insert(op, passed);
        }
        self.trials.get(&op).copied().unwrap_or(true)
    }

    fn try_out(&mut self, op: Op) -> bool {
        let case = Case::of(op, self.mode).expect("it is no collective");
        let [actual, expected] = [true, false].map(|allowed| {
            self.trials.insert(op, allowed);
            case.run(self)
        });
        let fault = match actual.and_then(|actual| Ok(worst_row_error(&actual, &expected?))) {
            Ok(..=MOST_ERROR) => return true,
            Ok(error) => format!(
                "a row differs from the portable kernel's by {:.0}%",
                100.0 * error
            ),
            Err(error) => error.to_string(),
        };
        let (name, device) = (case.op(), self.info().device);
        let _ = writeln!(
            std::io::stderr(),
            "WARNING: the wgmma kernel for {name} FAILED its trial on {device}: {fault}. The slower, portable kernel is used."
        );
        false
    }
}

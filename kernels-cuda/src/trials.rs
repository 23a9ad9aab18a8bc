//! The trials of Hopper's own kernels: before its first use, each must agree with the portable one on this device.

use twinfer_kernels_reference::conformance::{Case, Output, worst_row_error};
use twinfer_model::backend::{Call, Phase, Result};
use twinfer_model::{Chunk, Op, Ragged, WeightFormat};

use crate::launches::wgmma_waves;

/// Rounding activations to FP8 moves a row by about 3%, and by about 5% through an expert. A fault moves it whole.
const MAX_ROW_ERROR: f32 = 0.125;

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

/// A small operation that takes the same `wgmma` kernels as `call`. `None` if no such kernel suits the call.
pub(crate) fn trial_for(call: &Call) -> Option<Op> {
    match *call {
        Call::Gemm(call) => {
            let waves = wgmma_waves(call.rows, &[call.weights])?;
            Some(Op::Gemm {
                m: 150 * waves as u32,
                n: 256,
                k: 768,
                weights: WeightFormat::Fp8Block,
            })
        }
        Call::Experts(call) => {
            let tokens_per_expert = call.rows * call.top_k / call.logits.width;
            let waves = wgmma_waves(tokens_per_expert, &[call.gate_up, call.down])?;
            Some(Op::Experts {
                tokens: 200 * waves as u32,
                hidden: 256,
                width: 128,
                experts: 3,
                sets: 1,
                top_k: 2,
                weights: WeightFormat::Fp8Block,
            })
        }
        Call::Attend(call) if call.phase == Phase::Prefill => Some(Op::AttentionPrefill {
            heads: call.cache.heads,
            cache: call.cache.dtype,
            batch: Ragged::of([Chunk {
                start: 150,
                tokens: 40,
            }]),
        }),
        _ => None,
    }
}

/// Whether the `wgmma` kernels passed the trial `case` on `device`. A failure is logged as a warning.
pub(crate) fn judge(
    case: &Case,
    device: &str,
    with_wgmma: Result<Vec<Output>>,
    portable: Result<Vec<Output>>,
) -> bool {
    let op = case.op();
    let fault = match (with_wgmma, portable) {
        (Ok(actual), Ok(expected)) => {
            let error = worst_row_error(&actual, &expected);
            if error <= MAX_ROW_ERROR {
                tracing::debug!(op, device, error, "a wgmma kernel passed its trial");
                return true;
            }
            let percent = 100.0 * error;
            format!("a row differs from the portable kernel's by {percent:.0}%")
        }
        (Err(error), _) | (_, Err(error)) => error.to_string(),
    };
    tracing::warn!(
        "the wgmma kernel for {op} FAILED its trial on {device}: {fault}. The slower, portable kernel is used."
    );
    false
}

//! Finding logits that are NaN or infinite, without reading every row from the device.
//!
//! A hidden state that is not finite spoils its whole row, which the row's best logit then shows. A damaged weight of
//! the output head spoils only its own column, where NaN never wins, but it does so in every row. So each row's best
//! logit is checked, and whole rows only until one has been found finite, or when they are read anyway.
//!
//! A fast kernel may clamp a NaN or read it as a number, so that it never reaches the logits. Weights are therefore
//! looked at as they are loaded too. That only warns, since a request may never use the one that is damaged.

use rayon::prelude::*;
use twinfer_model::Dtype;
use twinfer_scheduler::Refusal;

/// How much of a tensor one thread looks at in one go.
const SCAN_CHUNK_BYTES: usize = 1 << 20;
/// All of these bits are set in a bfloat16 that is NaN or infinite.
const BF16_EXPONENT: u16 = 0x7f80;
/// All of these are set in an e4m3 that is NaN. The format has no infinity.
const E4M3_NAN: u8 = 0x7f;

/// The pass whose logits are not finite.
#[derive(Clone, Copy)]
pub(crate) enum NonFinite {
    Model,
    MtpHead,
}

impl NonFinite {
    /// What the request fails with.
    pub(crate) fn reason(self) -> &'static str {
        match self {
            Self::Model => {
                "the model's logits are not finite (NaN or infinity); the checkpoint may be damaged, so fetch it again"
            }
            Self::MtpHead => {
                "the MTP head's logits are not finite (NaN or infinity); fetch the checkpoint again, or set num_speculative_tokens to 0"
            }
        }
    }
}

/// Whether the engine ended a request because the model has failed, and not for anything that the client asked.
pub fn is_model_failure(refusal: &Refusal) -> bool {
    let Refusal::Other(reason) = refusal else {
        return false;
    };
    let failures = [NonFinite::Model, NonFinite::MtpHead];
    failures.iter().any(|failure| failure.reason() == reason)
}

/// Whether any of the numbers in `bytes` is NaN or infinite. The loops have no early exit, so that they vectorise.
pub(crate) fn has_non_finite(dtype: Dtype, bytes: &[u8]) -> bool {
    bytes.par_chunks(SCAN_CHUNK_BYTES).any(|chunk| match dtype {
        Dtype::Bf16 => {
            let numbers = chunk
                .as_chunks()
                .0
                .iter()
                .map(|&pair| u16::from_le_bytes(pair));
            numbers.fold(false, |found, bits| {
                found | (bits & BF16_EXPONENT == BF16_EXPONENT)
            })
        }
        Dtype::E4m3 => chunk
            .iter()
            .fold(false, |found, bits| found | (bits & E4M3_NAN == E4M3_NAN)),
        _ => dtype.decode(chunk).iter().any(|number| !number.is_finite()),
    })
}

//! How a check fails, and arithmetic that is safe on sizes that have not been checked yet.

use crate::backend::call::Call;
use crate::backend::error::BackendError;

/// What is wrong with an argument.
pub(super) struct Fault(pub(super) String);

pub(super) type Checked<T = ()> = Result<T, Fault>;

/// Returns a [`Fault`] unless the condition holds. The message is formatted only then.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::backend::check::fault::Fault(format!($($message)+)));
        }
    };
}
pub(super) use ensure;

impl Fault {
    #[cold]
    pub(super) fn in_method(self, method: &str) -> BackendError {
        BackendError::invalid(method, self.0)
    }

    #[cold]
    pub(super) fn in_call(self, index: usize, call: &Call) -> BackendError {
        let kind = match call {
            Call::Embed(_) => "Embed",
            Call::Norm(_) => "Norm",
            Call::Gemm(_) => "Gemm",
            Call::Rotary(_) => "Rotary",
            Call::Attend(_) => "Attend",
            Call::Conv(_) => "Conv",
            Call::Delta(_) => "Delta",
            Call::GatedNorm(_) => "GatedNorm",
            Call::Gate(_) => "Gate",
            Call::Experts(_) => "Experts",
            Call::Select(_) => "Select",
            Call::Argmax(_) => "Argmax",
            Call::AllReduce(_) => "AllReduce",
        };
        BackendError::invalid(format!("call {index} ({kind})"), self.0)
    }
}

/// Saturates, so a size that overflows is larger than any buffer.
pub(super) fn product<const N: usize>(factors: [usize; N]) -> usize {
    factors.into_iter().fold(1, usize::saturating_mul)
}

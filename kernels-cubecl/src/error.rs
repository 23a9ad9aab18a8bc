//! The errors that this backend gives.

use twinfer_model::Dtype;
use twinfer_model::backend::BackendError;

pub(crate) fn fault(error: impl std::fmt::Display) -> BackendError {
    BackendError::Device(format!("CubeCL: {error}"))
}

/// `usage` is what the numbers were meant for, such as "activations".
pub(crate) fn unsupported_dtype(usage: &str, dtype: Dtype) -> BackendError {
    BackendError::Unsupported(format!("no CubeCL kernel takes {usage} in {dtype}"))
}

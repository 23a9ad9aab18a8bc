//! How a backend fails.

use crate::Bytes;

/// Why a backend cannot do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BackendError {
    /// The backend's device, driver or compiler is not there.
    #[error("{0}")]
    Unavailable(String),
    /// The backend has no kernel for this shape or number format.
    #[error("this backend cannot run the model: {0}")]
    Unsupported(String),
    /// An allocation failed.
    #[error(
        "cannot allocate {size}: {cause}. Lower kv_cache_memory_bytes, max_num_batched_tokens or max_num_seqs"
    )]
    OutOfMemory {
        /// What was asked for.
        size: Bytes,
        /// What the device said.
        cause: String,
    },
    /// The device reported a fault.
    #[error("{0}")]
    Device(String),
    /// A collective cannot finish.
    #[error("another rank has failed")]
    Abandoned,
    /// The caller broke the contract of a [`Call`](super::Call), or of one of the backend's methods.
    #[error("invalid {call}: {cause}")]
    InvalidCall {
        /// The method, or the call's place in its list and its kind, such as `call 3 (Gemm)`.
        call: String,
        /// What is wrong, starting with the field at fault.
        cause: String,
    },
}

impl BackendError {
    /// The answer to an [`AllReduce`](super::AllReduce) of a backend that has no [`Collective`](super::Collective).
    pub fn alone() -> Self {
        Self::Unsupported("it is not connected to other ranks".into())
    }

    pub(super) fn invalid(call: impl Into<String>, cause: impl Into<String>) -> Self {
        Self::InvalidCall {
            call: call.into(),
            cause: cause.into(),
        }
    }
}

/// The result of a backend's method.
pub type Result<T> = std::result::Result<T, BackendError>;

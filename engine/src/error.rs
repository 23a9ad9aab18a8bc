//! Why an engine fails.

use twinfer_model::CheckpointError;
use twinfer_model::backend::BackendError;

/// Why the engine cannot start or go on. A bad request is no such reason: it fails by itself.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EngineError {
    /// The weights cannot be read.
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    /// The backend failed.
    #[error(transparent)]
    Backend(#[from] BackendError),
    /// The model needs something that the engine lacks.
    #[error("the real engine does not run {0}")]
    Unsupported(String),
    /// One rank has failed, which ends the run.
    #[error("rank {rank} of worker {worker}: {cause}")]
    Rank {
        /// The worker, as its cluster counts.
        worker: usize,
        /// The rank.
        rank: usize,
        /// What happened.
        cause: String,
    },
}

pub(crate) type Result<T> = std::result::Result<T, EngineError>;

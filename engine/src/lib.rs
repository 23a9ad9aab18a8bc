//! The real engine. A [`Runner`] holds a model on a backend and runs steps; an [`Engine`] feeds it the scheduler's
//! batches and samples tokens.

mod calibrate;
mod drive;
mod engine;
mod forward;
mod loader;
mod pool;
mod rope;
mod runner;
mod sampling;
mod weights;

pub use calibrate::Calibration;
pub use engine::{Engine, Progress, Submission, Token};
pub use loader::Source;
pub use runner::{GraphReport, Runner};
pub use sampling::Sampling;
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
}

type Result<T> = std::result::Result<T, EngineError>;

//! The real engine. A [`Runner`] holds one rank's share of a model on a backend and runs steps. A [`Worker`] has a
//! thread for each of its ranks, and an [`Engine`] feeds its workers the batches of a cluster's schedulers.

mod activations;
mod calibrate;
mod collective;
mod drive;
mod engine;
mod forward;
mod loader;
mod pool;
mod rank;
mod request;
mod rope;
mod runner;
mod sampling;
mod transfer;
mod vision;
mod weights;
mod worker;

pub use calibrate::Calibration;
pub use collective::connect;
pub use engine::{Engine, Waker};
pub use loader::WeightSource;
pub use request::{Picture, Submission, Token};
pub use runner::{GraphReport, Runner};
pub use sampling::Sampling;
use twinfer_model::CheckpointError;
use twinfer_model::backend::BackendError;
pub use worker::Worker;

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

type Result<T> = std::result::Result<T, EngineError>;

/// Where weights come from.
#[deprecated(note = "use `WeightSource`")]
pub type Source<'a> = WeightSource<'a>;

//! What a command and its workers say to each other, a line of JSON at a time. A worker needs no file of the command's
//! but the model's, and its secrets are in no command line.

use serde::{Deserialize, Serialize};
use twinfer_model::{Bytes, DeviceMemory};
use twinfer_scheduler::Recording;

use crate::twins::real::setup::WorkerPlace;

/// Begins each line that a worker means for the command. A launcher or a library may write others.
pub(super) const ANSWER_MARK: &str = "twinfer-worker: ";

/// The first line of a worker's input. A second asks it to stop, and it quits at once when its input ends.
#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    /// As the user gave it, in TOML.
    pub(super) scenario: String,
    pub(super) place: WorkerPlace,
    /// `None` for a worker that times its backend, and answers with a profile in TOML.
    pub(super) service: Option<Service>,
}

/// The worker answers with [`Ready`], and with [`Results`] when it has been stopped.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Service {
    /// In TOML. It takes the place of the scenario's.
    pub(super) profile: Option<String>,
    pub(super) api_key: String,
    pub(super) transfer_key: String,
    pub(super) is_on_loopback: bool,
    pub(super) has_images: bool,
    pub(super) is_recorded: bool,
}

/// Where a worker listens, and how it has fitted the scenario to its device.
#[derive(Serialize, Deserialize)]
pub(super) struct Ready {
    pub(super) url: String,
    pub(super) device: String,
    /// Its engine's settings, in TOML.
    pub(super) engine: String,
    pub(super) memory: DeviceMemory,
    pub(super) loaded_bytes: Vec<Bytes>,
    pub(super) random_weights: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Results {
    pub(super) fcfs_takeovers: u64,
    pub(super) graphs: twinfer_engine::GraphReport,
    pub(super) recording: Option<Recording>,
}

//! The files that say what a model is, which are all that the simulator needs.

use std::path::PathBuf;

use twinfer_model::{Checkpoint, ModelSpec};

use super::remote::CONFIG_FILE;
use super::snapshot::Snapshot;
use crate::error::Result;

/// The path of a model's `config.json`, which has any file that states the quantisation beside it.
pub(crate) fn config(id: &str, revision: Option<&str>) -> Result<PathBuf> {
    fetch_config(&Snapshot::open(id, revision)?)
}

pub(super) fn fetch_config(snapshot: &Snapshot) -> Result<PathBuf> {
    if snapshot.has(CONFIG_FILE) {
        snapshot.top_up(ModelSpec::QUANTIZATION_FILES)?;
    } else {
        snapshot.fetch_those_present(ModelSpec::QUANTIZATION_FILES)?;
    }
    let path = snapshot.fetch_required(CONFIG_FILE)?;
    // Weights that are cached stay the copy to fall back on, until those of the new commit are whole.
    let recorded = snapshot.recorded_folder();
    if !recorded.is_some_and(|folder| Checkpoint::exists(&folder)) {
        snapshot.record_revision();
    }
    Ok(path)
}

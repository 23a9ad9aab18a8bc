//! The files that the real engine needs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use twinfer_model::ModelSpec;

use super::config::fetch_config;
use super::snapshot::Snapshot;
use crate::error::{Error, Locate, Result};
use crate::input::files::{MAX_DATA_MIB, read_bytes};

const TEXT_FILES: [&str; 7] = [
    "generation_config.json",
    "preprocessor_config.json",
    TEMPLATE_FILE,
    "chat_template.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "tokenizer.json",
];
const TEMPLATE_FILE: &str = "chat_template.jinja";
/// Only a checkpoint with the first template can have this one.
const TOOL_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";
const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";

/// The folder with the config, the tokenizer and the weights, all of one commit.
pub(crate) fn checkpoint(id: &str, revision: Option<&str>) -> Result<PathBuf> {
    let snapshot = Snapshot::open(id, revision)?;
    fetch_config(&snapshot)?;
    let has_weights = weight_files(&snapshot)?
        .iter()
        .all(|file| snapshot.has(file));
    if has_weights {
        fetch_text(&snapshot, Snapshot::top_up)?;
    } else {
        fetch_text_and_weights(&snapshot)?;
    }
    snapshot.record_revision();
    Ok(snapshot.folder())
}

fn fetch_text(snapshot: &Snapshot, fetch: fn(&Snapshot, &[&str]) -> Result<()>) -> Result<()> {
    fetch(snapshot, &TEXT_FILES)?;
    if snapshot.has(TEMPLATE_FILE) {
        fetch(snapshot, &[TOOL_TEMPLATE_FILE])?;
    }
    Ok(())
}

fn fetch_text_and_weights(snapshot: &Snapshot) -> Result<()> {
    // Offline, the error is to name what is surely missing.
    if !snapshot.is_offline() {
        snapshot.fetch_those_present(ModelSpec::QUANTIZATION_FILES)?;
        fetch_text(snapshot, Snapshot::fetch_those_present)?;
        snapshot.fetch_those_present(&[INDEX_FILE])?;
    }
    for file in weight_files(snapshot)? {
        snapshot.fetch_required(&file)?;
    }
    Ok(())
}

/// As far as the cache can tell.
fn weight_files(snapshot: &Snapshot) -> Result<BTreeSet<String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    if !snapshot.has(INDEX_FILE) {
        return Ok(BTreeSet::from([SINGLE_FILE.into()]));
    }
    let path = snapshot.folder().join(INDEX_FILE);
    let index = serde_json::from_slice(&read_bytes(&path, MAX_DATA_MIB)?);
    let index: Index = index.map_err(Error::malformed).at(path.display())?;
    Ok(index.weight_map.into_values().collect())
}

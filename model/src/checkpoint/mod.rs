//! Finds a model's tensors in a folder of safetensors files, whole or in shards.

mod header;
mod reading;
mod stored;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use header::Header;
pub use reading::Reading;
use safetensors::tensor::TensorInfo;
use serde::Deserialize;
pub use stored::{Stored, StoredAs};

use crate::Dtype;

/// A checkpoint in shards has this file, which names each tensor's shard.
const INDEX_FILE: &str = "model.safetensors.index.json";
/// A checkpoint in one piece has this one.
const SINGLE_FILE: &str = "model.safetensors";

/// Why a checkpoint cannot be loaded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CheckpointError {
    /// A file is missing, cut short or damaged.
    #[error("{}: {problem}; fetch the file again", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with the file.
        problem: String,
    },
    /// A tensor is missing, or is not what the config implies.
    #[error("the tensor `{name}` {problem}")]
    Tensor {
        /// The tensor.
        name: String,
        /// What is wrong with the tensor.
        problem: String,
    },
}

impl CheckpointError {
    fn in_file(path: &Path, error: &io::Error) -> Self {
        Self::File {
            path: path.into(),
            problem: error.to_string(),
        }
    }

    fn in_tensor(name: &str, problem: impl Into<String>) -> Self {
        Self::Tensor {
            name: name.into(),
            problem: problem.into(),
        }
    }
}

/// Where a tensor lies.
struct TensorLocation {
    file: PathBuf,
    /// Where in the file the offsets in `info` count from.
    data_start: u64,
    info: TensorInfo,
}

/// The tensors of a folder, by name.
pub struct Checkpoint {
    tensors: HashMap<String, TensorLocation>,
    reading: Reading,
}

impl Checkpoint {
    /// Whether `folder` holds weights.
    pub fn exists(folder: &Path) -> bool {
        folder.join(INDEX_FILE).exists() || folder.join(SINGLE_FILE).exists()
    }

    /// Reads the headers, and checks that every shard is whole.
    pub fn open(folder: &Path, reading: Reading) -> Result<Self, CheckpointError> {
        let mut tensors = HashMap::new();
        for file_name in file_names(folder)? {
            let file = folder.join(file_name);
            let header =
                Header::read(&file).map_err(|error| CheckpointError::in_file(&file, &error))?;
            for (name, info) in header.metadata.tensors() {
                let location = TensorLocation {
                    file: file.clone(),
                    data_start: header.data_start,
                    info: info.clone(),
                };
                tensors.insert(name, location);
            }
        }
        tracing::debug!(
            folder = %folder.display(),
            tensors = tensors.len(),
            "opened a checkpoint"
        );
        Ok(Self { tensors, reading })
    }

    /// Whether the checkpoint has a tensor of that name.
    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// A tensor that must have this shape.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Stored, CheckpointError> {
        let Some(location) = self.tensors.get(name) else {
            let problem = "is missing; check that config.json belongs to these weights";
            return Err(CheckpointError::in_tensor(name, problem));
        };
        let found = &location.info.shape;
        if found != shape {
            let problem = format!("has the shape {found:?}, but config.json implies {shape:?}");
            return Err(CheckpointError::in_tensor(name, problem));
        }
        let dtype = stored_as(name, location.info.dtype)?;
        let (start, end) = location.info.data_offsets;
        let offset = location.data_start + start as u64;
        let bytes = self
            .reading
            .read(&location.file, offset, end - start)
            .map_err(|error| CheckpointError::in_file(&location.file, &error))?;
        Ok(Stored {
            dtype,
            shape: shape.into(),
            bytes,
        })
    }
}

/// The safetensors files that make up the checkpoint in `folder`.
fn file_names(folder: &Path) -> Result<BTreeSet<String>, CheckpointError> {
    let index = folder.join(INDEX_FILE);
    if !index.exists() {
        return Ok(BTreeSet::from([SINGLE_FILE.into()]));
    }
    files_in_index(&index).map_err(|error| CheckpointError::in_file(&index, &error))
}

fn files_in_index(path: &Path) -> io::Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        /// Each tensor's file.
        weight_map: BTreeMap<String, String>,
    }
    let index: Index = serde_json::from_slice(&std::fs::read(path)?)?;
    Ok(index.weight_map.into_values().collect())
}

fn stored_as(tensor_name: &str, dtype: safetensors::Dtype) -> Result<StoredAs, CheckpointError> {
    match dtype {
        safetensors::Dtype::F32 => Ok(StoredAs::Native(Dtype::F32)),
        safetensors::Dtype::BF16 => Ok(StoredAs::Native(Dtype::Bf16)),
        safetensors::Dtype::F8_E4M3 => Ok(StoredAs::Native(Dtype::E4m3)),
        safetensors::Dtype::F16 => Ok(StoredAs::F16),
        other => {
            let problem = format!("is {other}; the engine runs bf16 and block FP8 checkpoints");
            Err(CheckpointError::in_tensor(tensor_name, problem))
        }
    }
}

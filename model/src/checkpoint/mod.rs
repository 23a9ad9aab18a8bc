//! Finds a model's tensors in a folder of safetensors files, whole or in shards.

mod folder;
mod header;
mod reading;
mod stored;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use header::Header;
pub use reading::Reading;
use safetensors::tensor::TensorInfo;
pub use stored::{Stored, StoredAs};

use crate::Dtype;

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
    /// The folder's weights, of which this is a file, are not in safetensors.
    #[error(
        "{}: only safetensors are read; fetch those, or name the config.json alone for random weights", .0.display()
    )]
    OtherFormat(PathBuf),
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
    /// Whether `folder` holds weights, or any part of them. [`Checkpoint::open`] says what is missing.
    pub fn exists(folder: &Path) -> bool {
        folder::has_weights(folder)
    }

    /// Reads the headers, and checks that every shard is whole.
    pub fn open(folder: &Path, reading: Reading) -> Result<Self, CheckpointError> {
        if let Some(file_name) = folder::weights_in_another_format(folder) {
            return Err(CheckpointError::OtherFormat(folder.join(file_name)));
        }
        let file_names = folder::weight_files(folder)
            .map_err(|(file, error)| CheckpointError::in_file(&file, &error))?;
        let mut tensors = HashMap::new();
        for file_name in file_names {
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

    /// The dimensions of a tensor, outermost first.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.tensors.get(name)?.info.shape)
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

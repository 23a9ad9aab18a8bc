//! How loading a checkpoint fails.

use std::io;
use std::path::{Path, PathBuf};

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
        "{}: only safetensors are read from a folder; fetch those, name a GGUF file itself, or name the config.json alone for random weights",
        .0.display()
    )]
    OtherFormat(PathBuf),
    /// A file is whole, but has something that is not read.
    #[error("{}: {problem}", path.display())]
    Unsupported {
        /// The file.
        path: PathBuf,
        /// What that is.
        problem: String,
    },
}

impl CheckpointError {
    pub(crate) fn in_file(path: &Path, error: &io::Error) -> Self {
        Self::File {
            path: path.into(),
            problem: error.to_string(),
        }
    }

    pub(crate) fn in_tensor(name: &str, problem: impl Into<String>) -> Self {
        Self::Tensor {
            name: name.into(),
            problem: problem.into(),
        }
    }

    pub(crate) fn unsupported(path: &Path, problem: String) -> Self {
        Self::Unsupported {
            path: path.into(),
            problem,
        }
    }
}

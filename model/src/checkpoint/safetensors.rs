//! The tensors of a folder of safetensors files, whole or in shards.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use safetensors::Dtype as FileDtype;
use safetensors::tensor::TensorInfo;

use super::error::CheckpointError;
use super::folder;
use super::header::Header;
use super::reading::Reading;
use super::samples::{SAMPLE_BYTES, sample};
use super::stored::{Stored, StoredAs, TensorBytes};
use crate::Dtype;

/// Where a tensor lies.
struct TensorLocation {
    file: PathBuf,
    /// Where in the file the offsets in `info` count from.
    data_start: u64,
    info: TensorInfo,
}

pub(super) struct SafetensorsFolder {
    tensors: HashMap<String, TensorLocation>,
    reading: Reading,
}

impl SafetensorsFolder {
    /// Reads the headers, and checks that every shard is whole.
    pub(super) fn open(folder: &Path, reading: Reading) -> Result<Self, CheckpointError> {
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

    pub(super) fn info(&self, name: &str) -> Option<&TensorInfo> {
        Some(&self.tensors.get(name)?.info)
    }

    /// A tensor of plain numbers that must have this shape.
    pub(super) fn get(&self, name: &str, shape: &[usize]) -> Result<Stored, CheckpointError> {
        let location = self.find(name, shape)?;
        Ok(Stored {
            dtype: stored_as(name, location.info.dtype)?,
            shape: shape.into(),
            bytes: self.read(location)?,
        })
    }

    /// The bytes of a tensor that must have this shape and format.
    pub(super) fn bytes(
        &self,
        name: &str,
        shape: &[usize],
        dtype: FileDtype,
    ) -> Result<TensorBytes, CheckpointError> {
        let location = self.find(name, shape)?;
        let found = location.info.dtype;
        if found != dtype {
            let problem = format!("is {found}, but must be {dtype}");
            return Err(CheckpointError::in_tensor(name, problem));
        }
        self.read(location)
    }

    pub(super) fn sample(&self) -> Result<Vec<u8>, CheckpointError> {
        sample(&self.tensors, |location| {
            let (start, end) = location.info.data_offsets;
            self.read_range(location, start..end.min(start + SAMPLE_BYTES))
        })
    }

    fn find(&self, name: &str, shape: &[usize]) -> Result<&TensorLocation, CheckpointError> {
        let Some(location) = self.tensors.get(name) else {
            let problem = "is missing; check that config.json belongs to these weights";
            return Err(CheckpointError::in_tensor(name, problem));
        };
        let found = &location.info.shape;
        if found != shape {
            let problem = format!("has the shape {found:?}, but config.json implies {shape:?}");
            return Err(CheckpointError::in_tensor(name, problem));
        }
        Ok(location)
    }

    fn read(&self, location: &TensorLocation) -> Result<TensorBytes, CheckpointError> {
        let (start, end) = location.info.data_offsets;
        self.read_range(location, start..end)
    }

    /// `range` counts as the offsets of a tensor do.
    fn read_range(
        &self,
        location: &TensorLocation,
        range: Range<usize>,
    ) -> Result<TensorBytes, CheckpointError> {
        let offset = location.data_start + range.start as u64;
        self.reading
            .read(&location.file, offset, range.len())
            .map_err(|error| CheckpointError::in_file(&location.file, &error))
    }
}

fn stored_as(tensor_name: &str, dtype: FileDtype) -> Result<StoredAs, CheckpointError> {
    match dtype {
        FileDtype::F32 => Ok(StoredAs::Native(Dtype::F32)),
        FileDtype::BF16 => Ok(StoredAs::Native(Dtype::Bf16)),
        FileDtype::F8_E4M3 => Ok(StoredAs::Native(Dtype::E4m3)),
        FileDtype::F16 => Ok(StoredAs::F16),
        other => {
            let problem = format!(
                "is {other}; the engine runs 16 and 32 bits, block FP8, INT4 and NVFP4 from safetensors"
            );
            Err(CheckpointError::in_tensor(tensor_name, problem))
        }
    }
}

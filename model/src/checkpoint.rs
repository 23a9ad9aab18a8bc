//! Safetensors files, whole or in shards.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Deref;
use std::path::{Path, PathBuf};

use memmap2::{Mmap, MmapOptions};
use rayon::prelude::*;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;

use crate::Dtype;

const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";
/// The format's own limit.
const LARGEST_HEADER: u64 = 100_000_000;
const READ_AT_ONCE: usize = 4 << 20;

/// Why a checkpoint cannot be loaded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CheckpointError {
    /// A file is missing, cut short or damaged.
    #[error("{}: {problem}; fetch the file again", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A tensor is missing, or is not what the config implies.
    #[error("the tensor `{name}` {problem}")]
    Tensor {
        /// The tensor.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
}

/// How tensors get from a file into memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reading {
    /// Each is mapped while it is copied to its backend.
    #[default]
    #[serde(alias = "lazy")]
    Mmap,
    /// Each is read by many threads at once, which is faster on network file systems.
    #[serde(alias = "eager")]
    Parallel,
}

/// The number format of a stored tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoredAs {
    /// One that the engine computes with.
    Native(Dtype),
    /// IEEE half precision.
    F16,
}

/// A tensor of a checkpoint.
pub struct Stored {
    /// Its format.
    pub dtype: StoredAs,
    /// Its dimensions.
    pub shape: Vec<usize>,
    bytes: Box<dyn Deref<Target = [u8]> + Send + Sync>,
}

impl Stored {
    /// A tensor that no file holds.
    pub fn new(dtype: Dtype, shape: &[usize], bytes: Vec<u8>) -> Self {
        Self {
            dtype: StoredAs::Native(dtype),
            shape: shape.into(),
            bytes: Box::new(bytes),
        }
    }

    /// Its numbers, row by row and little-endian.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Its numbers, widened.
    pub fn to_f32(&self) -> Vec<f32> {
        match self.dtype {
            StoredAs::Native(dtype) => dtype.decode(self.bytes()),
            StoredAs::F16 => self
                .bytes()
                .as_chunks()
                .0
                .iter()
                .map(|&pair| half::f16::from_le_bytes(pair).to_f32())
                .collect(),
        }
    }
}

struct Located {
    file: PathBuf,
    /// Where the file's data begins.
    base: u64,
    info: TensorInfo,
}

/// The tensors of a folder, by name.
pub struct Checkpoint {
    tensors: HashMap<String, Located>,
    reading: Reading,
}

fn broken(path: &Path) -> impl Fn(io::Error) -> CheckpointError {
    move |error| CheckpointError::File {
        path: path.into(),
        problem: error.to_string(),
    }
}

fn shard_names(folder: &Path) -> Result<BTreeSet<String>, CheckpointError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let path = folder.join(INDEX);
    if !path.exists() {
        return Ok([SINGLE.into()].into());
    }
    let index = std::fs::read(&path).and_then(|text| Ok(serde_json::from_slice::<Index>(&text)?));
    Ok(index
        .map_err(broken(&path))?
        .weight_map
        .into_values()
        .collect())
}

fn header(path: &Path) -> io::Result<(u64, Metadata)> {
    let (mut file, mut length) = (File::open(path)?, [0; 8]);
    let size = file.metadata()?.len();
    let truncated = |needed: u64| {
        io::Error::other(format!(
            "it is truncated: it has {size} bytes, and needs {needed}"
        ))
    };
    file.read_exact(&mut length).map_err(|_| truncated(8))?;
    let length = u64::from_le_bytes(length);
    if length > LARGEST_HEADER {
        return Err(io::Error::other(
            "it is not a safetensors file (a Git LFS pointer, perhaps)",
        ));
    } else if size < 8 + length {
        return Err(truncated(8 + length));
    }
    let metadata: Metadata = serde_json::from_reader(io::BufReader::new(file.take(length)))?;
    let needed = (8 + length).saturating_add(metadata.data_len() as u64);
    if size < needed {
        Err(truncated(needed))
    } else {
        Ok((8 + length, metadata))
    }
}

impl Checkpoint {
    /// Whether `folder` holds weights.
    pub fn exists(folder: &Path) -> bool {
        [INDEX, SINGLE]
            .iter()
            .any(|name| folder.join(name).exists())
    }

    /// Reads the headers, and checks that every shard is whole.
    pub fn open(folder: &Path, reading: Reading) -> Result<Self, CheckpointError> {
        let mut tensors = HashMap::new();
        for file in shard_names(folder)?.iter().map(|name| folder.join(name)) {
            let (base, metadata) = header(&file).map_err(broken(&file))?;
            let locate = |(name, info): (String, &TensorInfo)| {
                (
                    name,
                    Located {
                        file: file.clone(),
                        base,
                        info: info.clone(),
                    },
                )
            };
            tensors.extend(metadata.tensors().into_iter().map(locate));
        }
        Ok(Self { tensors, reading })
    }

    /// Whether it has a tensor.
    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// A tensor that must have this shape.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Stored, CheckpointError> {
        let wrong = |problem: String| CheckpointError::Tensor {
            name: name.into(),
            problem,
        };
        let located = self.tensors.get(name).ok_or_else(|| {
            wrong("is missing; check that config.json belongs to these weights".into())
        })?;
        let info = &located.info;
        if info.shape != shape {
            return Err(wrong(format!(
                "has the shape {:?}, but config.json implies {shape:?}",
                info.shape
            )));
        }
        let dtype = match info.dtype {
            safetensors::Dtype::F32 => StoredAs::Native(Dtype::F32),
            safetensors::Dtype::BF16 => StoredAs::Native(Dtype::Bf16),
            safetensors::Dtype::F8_E4M3 => StoredAs::Native(Dtype::E4m3),
            safetensors::Dtype::F16 => StoredAs::F16,
            other => {
                return Err(wrong(format!(
                    "is {other}; the engine runs bf16 and block FP8 checkpoints"
                )));
            }
        };
        let (path, (from, to)) = (&located.file, info.data_offsets);
        let offset = located.base + from as u64;
        let bytes: Box<dyn Deref<Target = [u8]> + Send + Sync> = match self.reading {
            Reading::Mmap => Box::new(map(path, offset, to - from).map_err(broken(path))?),
            Reading::Parallel => Box::new(read(path, offset, to - from).map_err(broken(path))?),
        };
        Ok(Stored {
            dtype,
            shape: shape.into(),
            bytes,
        })
    }
}

#[expect(unsafe_code)]
fn map(path: &Path, offset: u64, len: usize) -> io::Result<Mmap> {
    // SAFETY: the map is only read, and lies within the file. That nobody rewrites a checkpoint while it loads is the
    // assumption of every loader that maps one; `Reading::Parallel` does not need it.
    unsafe {
        MmapOptions::new()
            .offset(offset)
            .len(len)
            .map(&File::open(path)?)
    }
}

fn read(path: &Path, offset: u64, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    bytes
        .par_chunks_mut(READ_AT_ONCE)
        .enumerate()
        .try_for_each(|(index, part)| {
            let mut file = File::open(path)?;
            file.seek(SeekFrom::Start(offset + (index * READ_AT_ONCE) as u64))?;
            file.read_exact(part)
        })?;
    Ok(bytes)
}

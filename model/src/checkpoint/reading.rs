//! The two ways to get a tensor's bytes from its file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use memmap2::{Mmap, MmapOptions};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::stored::TensorBytes;

/// How much one thread reads at a time.
const READ_CHUNK_BYTES: usize = 4 << 20;

/// How tensors get from a file into memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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

impl Reading {
    /// `len` bytes from `offset` on, which must lie within the file.
    pub(crate) fn read(self, path: &Path, offset: u64, len: usize) -> io::Result<TensorBytes> {
        Ok(match self {
            Self::Mmap => Box::new(map(path, offset, len)?),
            Self::Parallel => Box::new(read_in_parallel(path, offset, len)?),
        })
    }
}

#[expect(unsafe_code)]
fn map(path: &Path, offset: u64, len: usize) -> io::Result<Mmap> {
    let file = File::open(path)?;
    // SAFETY: the map is only read, and lies within the file. That nobody rewrites a checkpoint while it loads is the
    // assumption of every loader that maps one; `Reading::Parallel` does not need it.
    unsafe { MmapOptions::new().offset(offset).len(len).map(&file) }
}

fn read_in_parallel(path: &Path, offset: u64, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    let chunks = bytes.par_chunks_mut(READ_CHUNK_BYTES).enumerate();
    chunks.try_for_each(|(index, chunk)| {
        // A file handle has one position, so each chunk needs a handle of its own.
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(offset + (index * READ_CHUNK_BYTES) as u64))?;
        file.read_exact(chunk)
    })?;
    Ok(bytes)
}

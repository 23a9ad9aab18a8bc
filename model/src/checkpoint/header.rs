//! The header of a safetensors file: its length, then JSON that says where each tensor lies in the data after it.

use std::io::{self, BufReader, Read};
use std::path::Path;

use safetensors::tensor::Metadata;

use super::folder::open_whole_file;

/// The header's length is a little-endian `u64`.
const LENGTH_BYTES: u64 = 8;
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(super) struct Header {
    pub(super) metadata: Metadata,
    /// Where in the file the tensors' offsets count from.
    pub(super) data_start: u64,
}

impl Header {
    /// Reads the header alone, and checks that the file is long enough for all its tensors.
    pub(super) fn read(path: &Path) -> io::Result<Self> {
        let mut file = open_whole_file(path)?;
        let file_size = file.metadata()?.len();

        let mut length = [0; LENGTH_BYTES as usize];
        file.read_exact(&mut length)
            .map_err(|_| truncated(file_size, LENGTH_BYTES))?;
        let length = u64::from_le_bytes(length);
        if length > MAX_HEADER_BYTES {
            return Err(io::Error::other(
                "it is not a safetensors file (a Git LFS pointer, perhaps)",
            ));
        }
        let data_start = LENGTH_BYTES + length;
        if file_size < data_start {
            return Err(truncated(file_size, data_start));
        }

        let metadata: Metadata = serde_json::from_reader(BufReader::new(file.take(length)))?;
        let data_end = data_start.saturating_add(metadata.data_len() as u64);
        if file_size < data_end {
            return Err(truncated(file_size, data_end));
        }
        Ok(Self {
            metadata,
            data_start,
        })
    }
}

fn truncated(file_size: u64, needed: u64) -> io::Error {
    io::Error::other(format!(
        "it is truncated: it has {file_size} bytes, and needs {needed}"
    ))
}

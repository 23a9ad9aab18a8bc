//! Reading files within a limit on their size.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

/// The largest scenario, config or profile.
pub(crate) const MAX_SETTINGS_MIB: u64 = 16;
/// The largest trace, table or recording.
pub(crate) const MAX_DATA_MIB: u64 = 2048;
#[cfg(feature = "engine")]
pub(crate) const MAX_IMAGE_MIB: u64 = 64;

pub(crate) fn read_bytes(path: &Path, max_mib: u64) -> Result<Vec<u8>> {
    read_within(path, max_mib).map_err(|cause| Error::io("read", path, cause))
}

/// The text of a file in UTF-8, or in UTF-16 with a byte order mark.
pub(crate) fn read_text(path: &Path, max_mib: u64) -> Result<String> {
    Ok(decode(&read_bytes(path, max_mib)?))
}

/// The same of standard input.
pub(crate) fn read_stdin(max_mib: u64) -> Result<String> {
    let bytes = read_stream(io::stdin(), max_mib);
    Ok(decode(&bytes.map_err(|cause| {
        Error::io("read", Path::new("standard input"), cause)
    })?))
}

fn decode(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    text.into_owned()
}

/// What a folder holds, in order of name.
pub(crate) fn list_folder(folder: &Path) -> Result<Vec<PathBuf>> {
    let list = || -> io::Result<Vec<PathBuf>> {
        folder.read_dir()?.map(|entry| Ok(entry?.path())).collect()
    };
    let mut paths = list().map_err(|cause| Error::io("read the folder", folder, cause))?;
    paths.sort();
    Ok(paths)
}

/// A path that stays valid wherever it is written down.
pub(crate) fn absolute(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let absolute = std::path::absolute(path).map_err(|cause| Error::io("find", path, cause))?;
    Ok(absolute.to_string_lossy().into_owned())
}

fn read_within(path: &Path, max_mib: u64) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    require_within(file.metadata()?.len(), max_mib)?;
    // A pipe or a device states no length.
    read_stream(file, max_mib)
}

fn read_stream(stream: impl Read, max_mib: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.take((max_mib << 20) + 1).read_to_end(&mut bytes)?;
    require_within(bytes.len() as u64, max_mib)?;
    Ok(bytes)
}

fn require_within(bytes: u64, max_mib: u64) -> io::Result<()> {
    if bytes > max_mib << 20 {
        return Err(io::Error::other(format!(
            "it is larger than the limit of {max_mib} MiB"
        )));
    }
    Ok(())
}

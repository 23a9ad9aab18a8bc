//! Reading what users write.

pub(crate) mod hub;
mod kernel_tables;
mod keys;
mod sheet;
mod times;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
pub(crate) use kernel_tables::KernelTables;
pub(crate) use keys::{choices, strict, typed};
pub(crate) use sheet::{Row, Sheet, plain_name};
pub(crate) use times::seconds_since_first;

/// The most mebibytes in a scenario, a config or a profile, and in a trace, a table or a recording.
pub(crate) const SETTINGS_MIB: u64 = 16;
pub(crate) const DATA_MIB: u64 = 2048;
pub(crate) const IMAGE_MIB: u64 = 64;

pub(crate) fn read_bytes(path: &Path, most_mib: u64) -> Result<Vec<u8>> {
    let read = || {
        let (file, most, mut bytes) = (File::open(path)?, most_mib << 20, Vec::new());
        let fits = file.metadata()?.len() <= most
            && file.take(most + 1).read_to_end(&mut bytes)? as u64 <= most;
        ensure!(fits, "it is larger than the limit of {most_mib} MiB");
        Ok(bytes)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// The text of a file in UTF-8, or in UTF-16 with a byte order mark.
pub(crate) fn read_text(path: &Path, most_mib: u64) -> Result<String> {
    Ok(encoding_rs::UTF_8
        .decode(&read_bytes(path, most_mib)?)
        .0
        .into_owned())
}

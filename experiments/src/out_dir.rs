//! Writing files so that none is ever seen half done.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::error::{Error, Result};

/// A folder for results, in which each file appears whole or not at all.
#[derive(Clone, Debug)]
pub struct OutDir(PathBuf);

impl OutDir {
    /// Makes the folder, and those above it, if they are missing.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        fs::create_dir_all(path).map_err(|cause| Error::io("create the folder", path, cause))?;
        Ok(Self(path.into()))
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.0
    }

    pub(crate) fn write(
        &self,
        name: &str,
        content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<PathBuf> {
        let path = self.0.join(name);
        self.write_and_rename(&path, content)
            .map_err(|cause| Error::io("write", &path, cause))?;
        tracing::debug!("wrote {}", path.display());
        Ok(path)
    }

    pub(crate) fn write_text(&self, name: &str, text: &str) -> Result<PathBuf> {
        self.write(name, |file| file.write_all(text.as_bytes()))
    }

    pub(crate) fn write_json(&self, name: &str, json: &Value) -> Result<PathBuf> {
        self.write_text(name, &format!("{json:#}\n"))
    }

    fn write_and_rename(
        &self,
        path: &Path,
        content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        // Made as any file is, so that it has the user's usual permissions.
        let partial = tempfile::Builder::new()
            .prefix(".partial")
            .make_in(&self.0, |path| File::create_new(path))?;
        let mut writer = BufWriter::new(partial);
        content(&mut writer)?;
        writer.into_inner()?.persist(path)?;
        Ok(())
    }
}

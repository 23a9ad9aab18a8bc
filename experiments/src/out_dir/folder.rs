//! A folder for results, and the inputs that must survive them.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::pending_file::PendingFile;
use super::result_kind::ResultKind;
use crate::error::{Error, Result};

/// A folder for results. Each file appears whole or not at all, and a result's files together take the place of the
/// earlier result's.
#[derive(Clone, Debug)]
pub struct OutDir {
    path: PathBuf,
    /// The files that the command reads.
    inputs: Vec<PathBuf>,
}

impl OutDir {
    /// Makes the folder, and those above it, if they are missing.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        fs::create_dir_all(path).map_err(|cause| Error::io("create the folder", path, cause))?;
        Ok(Self {
            path: path.into(),
            inputs: Vec::new(),
        })
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// No result that is written through it touches these files.
    pub(crate) fn with_inputs(mut self, inputs: Vec<PathBuf>) -> Self {
        self.inputs = inputs;
        self
    }

    /// Whether its file of this name is an input, however the two paths are spelt.
    pub(crate) fn is_input(&self, name: &str) -> bool {
        self.input_named(name).is_some()
    }

    fn input_named(&self, name: &str) -> Option<&PathBuf> {
        let path = self.path.join(name);
        if !path.is_file() {
            return None;
        }
        // The comparison opens both files, and opening a pipe would take it from its reader.
        let mut files = self.inputs.iter().filter(|input| input.is_file());
        files.find(|input| same_file::is_same_file(input, &path).unwrap_or(false))
    }

    /// Fails if any of these files, which are about to be replaced or removed, is an input.
    pub(crate) fn refuse_inputs_among(&self, names: &[impl AsRef<str>]) -> Result<()> {
        for name in names.iter().map(AsRef::as_ref) {
            if let Some(input) = self.input_named(name) {
                let message = format!(
                    "{} is an input, and would be lost to the results in {}; give --out another folder",
                    input.display(),
                    self.path.display()
                );
                return Err(Error::setting("out", message));
            }
        }
        Ok(())
    }

    /// The results of other kinds that it holds, and whose page one of this kind would replace.
    pub(crate) fn rivals_of(&self, kind: ResultKind) -> Vec<ResultKind> {
        let is_rival = |&other: &ResultKind| other != kind && other.shares_page_with(kind);
        let rivals = ResultKind::ALL.into_iter().filter(is_rival);
        rivals.filter(|&rival| self.holds(rival)).collect()
    }

    pub(crate) fn holds(&self, kind: ResultKind) -> bool {
        !kind.files_in(&self.path).is_empty()
    }

    /// Writes a file that stands by itself.
    pub(crate) fn write(
        &self,
        name: &str,
        content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<PathBuf> {
        self.refuse_inputs_among(&[name])?;
        let file = self.write_pending(name, content)?;
        self.publish(name, file)
    }

    pub(crate) fn write_text(&self, name: &str, text: &str) -> Result<PathBuf> {
        self.write(name, |file| file.write_all(text.as_bytes()))
    }

    pub(crate) fn write_json(&self, name: &str, json: &Value) -> Result<PathBuf> {
        self.write_text(name, &format!("{json:#}\n"))
    }

    /// Removes a file, if it is there.
    pub(crate) fn remove(&self, name: &str) -> Result<()> {
        let path = self.path.join(name);
        match fs::remove_file(&path) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(Error::io("remove", &path, cause))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn write_pending(
        &self,
        name: &str,
        content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<PendingFile> {
        PendingFile::write(&self.path, content)
            .map_err(|cause| Error::io("write", &self.path.join(name), cause))
    }

    pub(super) fn publish(&self, name: &str, file: PendingFile) -> Result<PathBuf> {
        let path = self.path.join(name);
        file.publish(&path)
            .map_err(|cause| Error::io("write", &path, cause))?;
        tracing::debug!("wrote {}", path.display());
        Ok(path)
    }
}

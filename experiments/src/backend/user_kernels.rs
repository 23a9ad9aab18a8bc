//! A user's CUDA files.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use twinfer_kernels_cuda::{Cuda, KernelSources};

use crate::error::{Error, Locate, Result};
use crate::out_dir::OutDir;

/// The files of a folder, as they were when it was read.
#[derive(Clone)]
pub(crate) struct UserKernels {
    folder: PathBuf,
    sources: KernelSources,
}

impl UserKernels {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        Ok(Self {
            sources: KernelSources::with_overrides(folder).at("--kernels")?,
            folder: std::path::absolute(folder)
                .map_err(|cause| Error::io("find", folder, cause))?,
        })
    }

    pub(crate) fn sources(&self) -> &KernelSources {
        &self.sources
    }

    pub(crate) fn apply(&self, cuda: Cuda) -> Cuda {
        cuda.with_sources(self.sources.clone())
    }

    /// What results say after the name of the device.
    pub(crate) fn note(&self) -> String {
        format!("with the user's kernels in {}", self.folder.display())
    }
}

/// The names of the built-in files, by what [`write_built_in_sources`] has done about each.
#[derive(Default)]
pub(crate) struct WrittenSources {
    pub(crate) written: Vec<&'static str>,
    /// They were there already, with another text, and have been left so.
    pub(crate) differing: Vec<&'static str>,
}

/// Writes each built-in file that `out` lacks.
pub(crate) fn write_built_in_sources(out: &OutDir) -> Result<WrittenSources> {
    let mut report = WrittenSources::default();
    for (name, text) in KernelSources::built_in_files() {
        let path = out.path().join(name);
        match fs::read(&path) {
            Ok(present) if present == text.as_bytes() => {}
            Ok(_) => report.differing.push(name),
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                out.write_text(name, text)?;
                report.written.push(name);
            }
            Err(cause) => return Err(Error::io("read", &path, cause)),
        }
    }
    Ok(report)
}

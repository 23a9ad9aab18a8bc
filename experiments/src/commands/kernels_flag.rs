//! `--kernels DIR`, for every command that runs kernels.

use std::path::PathBuf;

use clap::Args;

use crate::error::Result;
use crate::scenario::Registry;

#[derive(Args)]
pub(super) struct KernelsFlag {
    /// Use the CUDA files in this folder in place of the built-in ones, which `kernels sources` writes out
    #[arg(long, value_name = "DIR", hide = cfg!(not(feature = "engine")))]
    kernels: Option<PathBuf>,
}

impl KernelsFlag {
    /// The words that give another process this flag again.
    #[cfg(feature = "engine")]
    pub(super) fn words(&self) -> Vec<std::ffi::OsString> {
        let folder = self.kernels.iter();
        folder
            .flat_map(|folder| ["--kernels".into(), folder.into()])
            .collect()
    }

    pub(super) fn apply(&self, registry: &Registry) -> Result<Registry> {
        match &self.kernels {
            None => Ok(registry.clone()),
            #[cfg(feature = "engine")]
            Some(folder) => registry.clone().cuda_kernels(folder),
            #[cfg(not(feature = "engine"))]
            Some(_) => Err(crate::error::Error::needs_engine("--kernels")),
        }
    }
}

//! Which backends and operations a tool works on.

use twinfer_model::Dtype;

use crate::error::{Error, Result};
use crate::progress;
use crate::twins::backends::{self, BACKENDS, BackendEntry, REFERENCE};

/// Some backends and some operations. The default is all of both.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Selection {
    /// By name. With none, all that this machine can run, but for the reference.
    pub backends: Vec<String>,
    /// Only the operations whose names contain this.
    pub op: String,
}

impl Selection {
    /// A backend that is asked for must be there. Of the default ones, each that is left out is named.
    pub(super) fn available_backends(&self) -> Result<Vec<&'static BackendEntry>> {
        let mut available = Vec::new();
        for name in &self.backends {
            let backend = backends::find(&name.to_lowercase())?;
            backend.open_one(Dtype::Bf16)?;
            available.push(backend);
        }
        if !available.is_empty() {
            return Ok(available);
        }
        for backend in BACKENDS.iter().filter(|backend| backend.name != REFERENCE) {
            match backend.open_one(Dtype::Bf16) {
                Ok(_) => available.push(backend),
                Err(error) => {
                    progress::notice(format_args!("Leaving out {}: {error}", backend.name))
                }
            }
        }
        Ok(available)
    }

    pub(super) fn has_op(&self, name: &str) -> bool {
        name.contains(&self.op)
    }

    pub(super) fn matches_nothing(&self) -> Error {
        let message = format!(
            "--op {} matches no operation; try gemm, moe, attention, gdn or norm",
            self.op
        );
        Error::setting("op", message)
    }
}

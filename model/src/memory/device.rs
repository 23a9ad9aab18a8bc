//! The `[memory]` table of a hardware profile.

use serde::{Deserialize, Serialize};

use crate::Bytes;

/// A GPU's memory, and what software takes of it whatever the model. Profiles give the figures and their sources.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DeviceMemory {
    /// What CUDA reports as the total.
    pub total_gib: f64,
    /// The CUDA context.
    pub context_gib: f64,
    /// Library workspaces on a single GPU.
    pub non_torch_gib: f64,
    /// Communication buffers, for each doubling of the GPUs.
    pub non_torch_gib_per_doubling: f64,
    /// The buffers of the all-to-all, where there is one.
    pub all_to_all_gib: f64,
    /// What the all-to-all's workspace adds to captured graphs.
    pub all_to_all_graph_gib: f64,
    /// What capture takes, per graph and layer.
    pub graph_mib_per_layer: f64,
    /// How far vLLM's estimate lies above what capture takes, as a share.
    pub graph_overestimate: f64,
    /// Float32 copies of the logits that sampling holds at once.
    pub logit_copies: f64,
}

impl DeviceMemory {
    /// What CUDA reports as the total.
    pub fn total(&self) -> Bytes {
        Bytes::from_gib(self.total_gib)
    }
}

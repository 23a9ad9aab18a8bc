//! What takes a GPU's memory besides the cache.

use super::activations;
use super::device::DeviceMemory;
use super::weights::WeightBytes;
use crate::{Bytes, EngineSettings, Graphs, ModelError, Shard};

/// Where one GPU's memory goes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Budget {
    /// The GPU's memory.
    pub total: Bytes,
    /// The weights.
    pub weights: WeightBytes,
    /// The CUDA context.
    pub context: Bytes,
    /// Library workspaces and communication buffers.
    pub non_torch: Bytes,
    /// The peak of activations, in a step at the full token budget.
    pub activations: Bytes,
    /// What the engine sets aside for graphs before it captures them.
    pub graphs_reserved: Bytes,
    /// What capture really takes.
    pub graphs_used: Bytes,
    /// What is left for KV and GDN state.
    pub cache: Bytes,
}

impl Budget {
    /// Counts all but the cache, which is left at zero for an engine's rule to fill in.
    pub(super) fn without_cache(
        shard: &Shard,
        settings: &EngineSettings,
        device: &DeviceMemory,
        graphs: &Graphs,
    ) -> Result<Self, ModelError> {
        let graph_memory = GraphMemory::new(shard, settings, device, graphs);
        let counted = WeightBytes::new(shard, settings);
        let budget = Self {
            total: device.total(),
            weights: settings
                .weights_gib
                .map_or(counted, |gib| counted.scaled_to(Bytes::from_gib(gib))),
            context: Bytes::from_gib(device.context_gib),
            non_torch: logged_or(settings.non_torch_gib, non_torch_memory(shard, device)),
            activations: logged_or(
                settings.activations_gib,
                activations::peak(shard, settings, device),
            ),
            graphs_reserved: graph_memory.reserved,
            graphs_used: graph_memory.used,
            cache: Bytes(0),
        };
        if budget.weights.total() >= budget.total {
            return Err(budget.does_not_fit(budget.total));
        }
        Ok(budget)
    }

    /// Everything that is in use at the peak.
    pub fn claimed(&self) -> Bytes {
        self.weights.total()
            + self.context
            + self.non_torch
            + self.activations
            + self.graphs_used
            + self.cache
    }

    /// What is never used.
    pub fn unclaimed(&self) -> Bytes {
        self.total - self.claimed()
    }

    /// The error for when an engine that may use `allowed` has nothing left for the cache.
    pub(super) fn does_not_fit(&self, allowed: Bytes) -> ModelError {
        ModelError::DoesNotFit {
            weights: self.weights.total(),
            other: self.non_torch + self.activations,
            budget: allowed,
        }
    }
}

/// A figure that the settings give from a log takes the place of the estimate.
fn logged_or(gib: Option<f64>, estimate: Bytes) -> Bytes {
    gib.map_or(estimate, Bytes::from_gib)
}

/// Data-parallel ranks that share experts exchange their tokens.
fn has_all_to_all(shard: &Shard) -> bool {
    shard.data_ranks > 1
}

fn non_torch_memory(shard: &Shard, device: &DeviceMemory) -> Bytes {
    let gpus = shard.ranks * shard.data_ranks;
    let doublings = (gpus as f64).log2();
    let mut gib = device.non_torch_gib + device.non_torch_gib_per_doubling * doublings;
    if has_all_to_all(shard) {
        gib += device.all_to_all_gib;
    }
    Bytes::from_gib(gib)
}

/// The engine's estimate for its CUDA graphs, and what they really take.
#[derive(Default)]
struct GraphMemory {
    reserved: Bytes,
    used: Bytes,
}

impl GraphMemory {
    fn new(
        shard: &Shard,
        settings: &EngineSettings,
        device: &DeviceMemory,
        graphs: &Graphs,
    ) -> Self {
        if graphs.count() == 0 {
            return Self::default();
        }
        let per_graph = Bytes::from_mib(device.graph_mib_per_layer) * shard.model.layers.len();
        let mut captured = per_graph * graphs.count();
        if has_all_to_all(shard) {
            captured = captured + Bytes::from_gib(device.all_to_all_graph_gib);
        }
        let estimated = captured.scale(1.0 + device.graph_overestimate);
        Self {
            reserved: logged_or(settings.cudagraph_reserved_gib, estimated),
            used: logged_or(settings.cudagraph_used_gib, captured),
        }
    }
}

//! Where one GPU's memory goes, in the words of the plan's table and of the plot.

use twinfer_model::{Bytes, MemoryPlan};

use super::charts::{Plot, parts_of_whole};
use crate::error::Result;
use twinfer_scheduler::StateLayout;

pub(super) struct MemoryPart {
    pub(super) name: &'static str,
    pub(super) bytes: Bytes,
    /// Whether it is a detail of the part `Weights`, which comes before it.
    pub(super) is_within_weights: bool,
}

/// The parts that are not empty.
pub(super) fn memory_parts(plan: &MemoryPlan) -> impl Iterator<Item = MemoryPart> {
    let budget = &plan.budget;
    let weights = &budget.weights;
    let pool_name = match plan.scheduler.state {
        StateLayout::Shared { .. } => "Pool for KV and GDN state",
        _ => "Pool for KV",
    };
    let part = |name, bytes| MemoryPart {
        name,
        bytes,
        is_within_weights: false,
    };
    let detail = |name, bytes| MemoryPart {
        name,
        bytes,
        is_within_weights: true,
    };
    let parts = [
        part("Weights", weights.total()),
        detail("routed experts", weights.experts),
        detail("MLPs, routers, shared experts", weights.mlp),
        detail("GDN", weights.gdn),
        detail("attention", weights.attention),
        detail("embedding and head", weights.embeddings),
        detail("MTP head", weights.mtp),
        detail("vision tower", weights.vision),
        detail("less what is in host memory", weights.offloaded),
        part("CUDA context", budget.context),
        part("Workspaces", budget.non_torch),
        part("Peak activations", budget.activations),
        part("CUDA graphs", budget.graphs_used),
        part(pool_name, budget.cache - plan.state_pool),
        part("Pool for GDN state", plan.state_pool),
        part("Unused", budget.unclaimed()),
    ];
    parts.into_iter().filter(|part| part.bytes > Bytes(0))
}

pub(super) fn memory_plot(plan: &MemoryPlan, file_name: &str, title: &str) -> Result<Plot> {
    let parts = memory_parts(plan).filter(|part| !part.is_within_weights);
    let parts: Vec<_> = parts
        .map(|part| (part.name.into(), part.bytes.gib()))
        .collect();
    parts_of_whole(file_name, title, "GiB", &parts)
}

//! What an engine adds around a step's listed operations.

use twinfer_model::Launch;
use twinfer_scheduler::StepShape;

use super::pass_cost::PassCost;
use crate::host::Host;

/// What the overheads grow with, each on the data-parallel rank that has the most of it.
#[derive(Clone, Copy)]
pub(super) struct StepSizes {
    pub(super) sequences: f64,
    pub(super) decodes: f64,
    padded_tokens: f64,
    has_prefill: bool,
}

impl StepSizes {
    #[inline]
    pub(super) fn of(shapes: &[StepShape], padded_tokens: u32) -> Self {
        let most = |count: fn(&StepShape) -> u32| shapes.iter().map(count).max().unwrap_or(0);
        Self {
            sequences: most(StepShape::sequences).into(),
            decodes: most(|shape| shape.decodes).into(),
            padded_tokens: padded_tokens.into(),
            has_prefill: shapes.iter().any(|shape| !shape.prefills.is_empty()),
        }
    }
}

/// The host's time to launch `calls` operations, which lie in so many layers, or in so many whole graphs.
#[inline]
pub(super) fn launch_micros(
    host: &Host,
    launch: Launch,
    calls: f64,
    layers: usize,
    graphs: u32,
) -> f64 {
    match launch {
        Launch::Eager => host.eager_op_micros * calls,
        Launch::Piecewise => host.piecewise_layer_micros * layers as f64,
        Launch::Full => host.graph_micros * f64::from(graphs),
    }
}

/// The same for a pass through the model's own layers, of which some kinds take more.
#[inline]
pub(super) fn trunk_launch_micros(
    host: &Host,
    pass: &PassCost,
    launch: Launch,
    calls: f64,
    sizes: StepSizes,
) -> f64 {
    let layers = pass.shard().model.layers.len();
    let mut micros = launch_micros(host, launch, calls, layers, 1);
    if sizes.has_prefill {
        micros += host.gdn_prefill_micros * pass.gdn_layers as f64;
    }
    if launch == Launch::Eager {
        micros += host.eager_experts_micros * pass.moe_layers as f64;
    }
    micros
}

/// Device time between one step and the next.
#[inline]
pub(super) fn gap_micros(host: &Host, sizes: StepSizes) -> f64 {
    host.gap_micros + host.gap_sequence_micros * sizes.sequences
}

/// Device time within the layers, in small kernels that neither the model lists nor a table times.
#[inline]
pub(super) fn unlisted_micros(host: &Host, pass: &PassCost, sizes: StepSizes) -> f64 {
    let gdn = host.gap_gdn_layer_micros * pass.gdn_layers as f64;
    let routing = host.gap_routed_token_micros * sizes.padded_tokens * pass.moe_layers as f64;
    gdn + routing
}

/// Device time to set up `drafts` for each request that decodes, and to verify them.
#[inline]
pub(super) fn verifying_micros(host: &Host, sizes: StepSizes, drafts: u32) -> f64 {
    if sizes.decodes == 0.0 {
        return 0.0;
    }
    f64::from(drafts) * (host.draft_micros + host.draft_sequence_micros * sizes.decodes)
}

//! The `[versions.<engine>]` tables of a profile: how an engine's other versions differ from its newest.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use twinfer_model::EngineVersion;

use crate::host::Host;

/// By how many times a version's overheads exceed those of the [`Host`], in five classes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Slowdown {
    /// Planning steps, and the front end.
    pub host: f64,
    /// Launching operations and graphs.
    pub launches: f64,
    /// Device time outside the listed operations.
    pub gaps: f64,
    /// Setting drafts up, and verifying them.
    pub drafts: f64,
    /// The kernels themselves.
    pub kernels: f64,
}

/// No difference.
impl Default for Slowdown {
    fn default() -> Self {
        Self {
            host: 1.0,
            launches: 1.0,
            gaps: 1.0,
            drafts: 1.0,
            kernels: 1.0,
        }
    }
}

impl Slowdown {
    /// That of `version`. Between two that were `measured` it is midway, and beyond them that of the nearest.
    pub(crate) fn of(version: EngineVersion, measured: &BTreeMap<EngineVersion, Self>) -> Self {
        let before = measured.range(..=version).next_back();
        let after = measured.range(version..).next();
        match (before, after) {
            (Some((_, before)), Some((_, after))) => before.midway_to(after),
            (Some((_, &nearest)), None) | (None, Some((_, &nearest))) => nearest,
            (None, None) => Self::default(),
        }
    }

    fn midway_to(&self, other: &Self) -> Self {
        Self {
            host: self.host.midpoint(other.host),
            launches: self.launches.midpoint(other.launches),
            gaps: self.gaps.midpoint(other.gaps),
            drafts: self.drafts.midpoint(other.drafts),
            kernels: self.kernels.midpoint(other.kernels),
        }
    }
}

impl Host {
    /// These overheads in a version that has this `slowdown`.
    #[must_use]
    pub fn slowed(&self, slowdown: &Slowdown) -> Self {
        Self {
            step_micros: self.step_micros * slowdown.host,
            sequence_micros: self.sequence_micros * slowdown.host,
            request_micros: self.request_micros * slowdown.host,
            prompt_token_micros: self.prompt_token_micros * slowdown.host,
            stream_micros: self.stream_micros * slowdown.host,
            eager_op_micros: self.eager_op_micros * slowdown.launches,
            gdn_prefill_micros: self.gdn_prefill_micros * slowdown.launches,
            eager_experts_micros: self.eager_experts_micros * slowdown.launches,
            piecewise_layer_micros: self.piecewise_layer_micros * slowdown.launches,
            graph_micros: self.graph_micros * slowdown.launches,
            gap_micros: self.gap_micros * slowdown.gaps,
            gap_sequence_micros: self.gap_sequence_micros * slowdown.gaps,
            gap_gdn_layer_micros: self.gap_gdn_layer_micros * slowdown.gaps,
            gap_routed_token_micros: self.gap_routed_token_micros * slowdown.gaps,
            draft_micros: self.draft_micros * slowdown.drafts,
            draft_sequence_micros: self.draft_sequence_micros * slowdown.drafts,
            compute_factor: self.compute_factor * slowdown.kernels,
            memory_factor: self.memory_factor * slowdown.kernels,
            routing_factor: self.routing_factor * slowdown.kernels,
            attention_factor: self.attention_factor * slowdown.kernels,
            all_reduce_factor: self.all_reduce_factor * slowdown.kernels,
            small_kernel_factor: self.small_kernel_factor * slowdown.kernels,
            ..self.clone()
        }
    }
}

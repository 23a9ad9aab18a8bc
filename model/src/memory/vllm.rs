//! vLLM's memory rules: how much the cache gets, and how a hybrid's KV and GDN state share one pool.

use super::budget::Budget;
use crate::{Bytes, EngineSettings, ModelError, Preset, Shard};

/// vLLM 0.35 leaves free this share of the activation peak, and at least this much.
const MARGIN_SHARE_OF_ACTIVATIONS: f64 = 0.75;
const MIN_MARGIN: Bytes = Bytes::from_gib(1.0);

/// A hybrid's block size is a multiple of the attention kernel's smallest block.
const KERNEL_BLOCK_SIZE: u32 = 16;
/// In vLLM 0.35, prefix caching makes a hybrid's block size a multiple of this.
const PREFIX_CACHING_ALIGNMENT: u32 = 64;
/// Where one kind of layer is less than this many times as numerous as the other, each kind makes a single group.
const SINGLE_GROUP_RATIO: f64 = 1.5;

/// The memory that is left for the cache.
pub(super) fn cache_bytes(budget: &Budget, settings: &EngineSettings) -> Result<Bytes, ModelError> {
    let utilization = settings.gpu_memory_utilization.unwrap_or(1.0);
    let allowed = budget.total.scale(utilization);
    let profiled = profiled_cache(budget, allowed)?;
    if settings.preset != Preset::Vllm026 {
        return Ok(measured_cache(budget, allowed)?.min(profiled));
    }
    // vLLM 0.26 trusts its estimate, so whatever capture takes beyond that must fit outside the engine's share.
    if budget.graphs_used > budget.graphs_reserved + spare(budget, allowed) {
        return Err(capture_runs_out(budget, spare(budget, allowed)));
    }
    Ok(profiled)
}

/// The rule before graphs are captured: all that is allowed, less what a dummy pass takes and the estimate for graphs.
fn profiled_cache(budget: &Budget, allowed: Bytes) -> Result<Bytes, ModelError> {
    let left = allowed - budget.weights.total() - budget.non_torch - budget.activations;
    if left == Bytes(0) {
        return Err(budget.does_not_fit(allowed));
    }
    if left <= budget.graphs_reserved {
        return Err(ModelError::GraphsLeaveNoPool {
            reserved: budget.graphs_reserved,
            used: budget.graphs_used,
            left,
        });
    }
    Ok(left - budget.graphs_reserved)
}

/// vLLM 0.35 commits the cache after capture, so this rule sees what the graphs really took.
fn measured_cache(budget: &Budget, allowed: Bytes) -> Result<Bytes, ModelError> {
    let margin = MIN_MARGIN.max(budget.activations.scale(MARGIN_SHARE_OF_ACTIVATIONS));
    let usable = allowed.min(budget.total - margin) - budget.context;
    let left = usable - budget.weights.total() - budget.non_torch - budget.activations;
    if left > budget.graphs_used {
        Ok(left - budget.graphs_used)
    } else if left > Bytes(0) && budget.graphs_used > budget.graphs_reserved {
        Err(capture_runs_out(budget, left - budget.graphs_reserved))
    } else {
        Err(budget.does_not_fit(usable - budget.graphs_used))
    }
}

/// The GPU's free memory outside the engine's share.
fn spare(budget: &Budget, allowed: Bytes) -> Bytes {
    budget.total - allowed - budget.context
}

fn capture_runs_out(budget: &Budget, spare: Bytes) -> ModelError {
    ModelError::CaptureRunsOut {
        reserved: budget.graphs_reserved,
        used: budget.graphs_used,
        spare,
    }
}

/// A page that holds either a block of one attention layer's KV or one GDN layer's state.
pub(super) struct UnifiedPage {
    pub(super) block_size: u32,
    /// How much larger the page is than a state, as a share.
    pub(super) state_padding: f64,
}

/// vLLM grows the attention block until one layer's page holds one layer's state, so that one pool serves both.
pub(super) fn unified_page(shard: &Shard, settings: &EngineSettings) -> UnifiedPage {
    let Bytes(token_bytes) = shard.kv_bytes_per_token();
    let Bytes(state_bytes) = shard.state_bytes(settings.num_speculative_tokens);
    let min_alignment = if settings.preset == Preset::Vllm && settings.enable_prefix_caching {
        PREFIX_CACHING_ALIGNMENT
    } else {
        KERNEL_BLOCK_SIZE
    };
    let alignment = settings.block_size.next_multiple_of(min_alignment);
    let tokens_per_state = state_bytes.div_ceil(token_bytes);
    let block_size = tokens_per_state.next_multiple_of(alignment.into());
    let page_bytes = block_size as f64 * token_bytes as f64;
    UnifiedPage {
        block_size: u32::try_from(block_size).unwrap_or(u32::MAX),
        state_padding: page_bytes / state_bytes as f64 - 1.0,
    }
}

/// How many groups the GDN or sliding-window layers of a model make, beside its layers of full attention. A block of
/// the pool has a page for each layer of one group, and groups are padded with empty layers to one size.
///
/// The full-attention layers always make one group here. That is vLLM's rule too, unless they are at least
/// [`SINGLE_GROUP_RATIO`] times as many as the others.
pub(super) fn groups_of(other_layers: usize, full_attention_layers: usize) -> usize {
    let is_about_as_many =
        (other_layers as f64) < SINGLE_GROUP_RATIO * full_attention_layers as f64;
    if is_about_as_many || full_attention_layers == 0 {
        return 1;
    }
    other_layers.div_ceil(full_attention_layers)
}

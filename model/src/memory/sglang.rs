//! SGLang's memory rules: how much the cache gets, and how much of that goes to a hybrid's pool of GDN states.

use super::budget::Budget;
use crate::{Bytes, EngineSettings, Graphs, ModelError, Shard};

// The terms of SGLang's default reserve, from `_handle_gpu_memory_settings` in its `server_args.py`.
/// Metadata, such as the attention backend's.
const BASE_RESERVE: Bytes = Bytes::from_mib(512.0);
/// The activations of a full prefill.
const RESERVE_PER_PREFILL_TOKEN: Bytes = Bytes::from_mib(1.5);
const RESERVE_PER_GRAPH_ROW: Bytes = Bytes::from_mib(2.0);
const RESERVE_PER_RANK: Bytes = Bytes::from_mib(128.0);
const LARGE_GPU: Bytes = Bytes::from_gib(60.0);
const LARGE_GPU_MIN_RESERVE: Bytes = Bytes::from_gib(10.0);

/// What a vision tower multiplies the default fraction by (the base ratio of `adjust_mem_fraction_for_vlm`).
const VISION_FRACTION_FACTOR: f64 = 0.95;

/// The state slots that SGLang counts for a running request, drafts aside: without the radix cache, with it, and with
/// the extra buffer that the radix cache has when scheduling overlaps the step.
const SLOTS_WITHOUT_RADIX_CACHE: u32 = 1;
const SLOTS_WITH_RADIX_CACHE: u32 = 3;
const SLOTS_WITH_OVERLAP: u32 = 5;
/// The scheduler counts slots in a `u32` below its maximum, and adds a placeholder.
const MAX_STATE_SLOTS: u32 = u32::MAX - 2;

/// The memory that is left for the cache. SGLang's static share covers weights and pools only; activations and graphs
/// live in the rest.
pub(super) fn cache_bytes(
    budget: &Budget,
    shard: &Shard,
    settings: &EngineSettings,
    graphs: &Graphs,
) -> Result<Bytes, ModelError> {
    let fraction = settings
        .mem_fraction_static
        .or(settings.gpu_memory_utilization)
        .unwrap_or_else(|| default_static_fraction(budget, shard, settings, graphs));
    let free_before_loading = budget.total - budget.context - budget.non_torch;
    let static_share = free_before_loading.scale(fraction);
    let spare = free_before_loading - static_share;
    if budget.graphs_used > spare {
        return Err(ModelError::CaptureRunsOut {
            reserved: Bytes(0),
            used: budget.graphs_used,
            spare,
        });
    }
    if static_share <= budget.weights.total() {
        return Err(budget.does_not_fit(static_share));
    }
    Ok(static_share - budget.weights.total())
}

/// `mem_fraction_static` when it is not given.
fn default_static_fraction(
    budget: &Budget,
    shard: &Shard,
    settings: &EngineSettings,
    graphs: &Graphs,
) -> f64 {
    let gpu = budget.total;
    let prefill_tokens = settings.max_num_batched_tokens;
    let largest_graph = graphs.full_sizes().last().copied().unwrap_or(0);
    let reserve = default_reserve(gpu, prefill_tokens, largest_graph, shard.ranks);
    let fraction = (gpu - reserve).gib() / gpu.gib();
    if budget.weights.vision > Bytes(0) {
        fraction * VISION_FRACTION_FACTOR
    } else {
        fraction
    }
}

/// What SGLang keeps out of its static share when `mem_fraction_static` is not given.
fn default_reserve(gpu: Bytes, prefill_tokens: u32, largest_graph: u32, ranks: usize) -> Bytes {
    let reserve = BASE_RESERVE
        + RESERVE_PER_PREFILL_TOKEN * prefill_tokens as usize
        + RESERVE_PER_GRAPH_ROW * largest_graph as usize
        + RESERVE_PER_RANK * ranks;
    if gpu > LARGE_GPU {
        reserve.max(LARGE_GPU_MIN_RESERVE)
    } else {
        reserve
    }
}

/// A pool that holds nothing but GDN states.
pub(super) struct StatePool {
    /// Each holds one request's state in all GDN layers.
    pub(super) slots: u32,
    /// How many requests SGLang lets run with so many slots.
    pub(super) max_running: u32,
}

/// SGLang gives states of `state_bytes` each a fixed share of the `cache`, and caps the running requests by that share.
pub(super) fn state_pool(
    cache: Bytes,
    state_bytes: Bytes,
    settings: &EngineSettings,
) -> Result<StatePool, ModelError> {
    let ratio = settings.mamba_full_memory_ratio;
    let slots = match settings.max_mamba_cache_size {
        Some(given) => u64::from(given),
        None => cache.scale(ratio / (1.0 + ratio)) / state_bytes.max(Bytes(1)),
    };
    let slots = slots.min(MAX_STATE_SLOTS.into()) as u32;
    let needed = slots_per_request(settings);
    if slots < needed {
        return Err(ModelError::TooFewStates {
            slots: slots.into(),
            needed,
        });
    }
    Ok(StatePool {
        slots,
        max_running: slots / needed,
    })
}

fn slots_per_request(settings: &EngineSettings) -> u32 {
    let without_drafts = if !settings.enable_prefix_caching {
        SLOTS_WITHOUT_RADIX_CACHE
    } else if settings.async_scheduling {
        SLOTS_WITH_OVERLAP
    } else {
        SLOTS_WITH_RADIX_CACHE
    };
    without_drafts + settings.num_speculative_tokens
}

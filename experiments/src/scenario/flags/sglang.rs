//! The flags of SGLang 1.0 (`arg_groups`). Those of earlier releases are read too, and never written.

use serde_json::json;
use twinfer_model::{Bytes, Dtype, GraphMode};
use twinfer_scheduler::{Role, StateLayout};

use super::flag::Meaning::{Fields, Joint, JointSwitch, NotRead, Switch, Value};
use super::flag::ValueKind::{Count, Number, Word};
use super::flag::{
    Flag, Launched, Written, above_one, always, bare_if, flag, if_set, limit_of_images, never,
    with_if,
};

/// `--hicache-size` is in these, for each GPU.
pub(super) const HICACHE_UNIT: Bytes = Bytes(1_000_000_000);

#[rustfmt::skip]
pub(super) const FLAGS: &[Flag] = &[
    flag("revision", Value("model.revision", Word), never),
    flag("quantization", Value("model.quantization", Word), never),
    // The layout. The tensor-parallel size counts the ranks of data-parallel attention too.
    flag("tp-size", Joint, |it| always(over_all_ranks(it, it.engine.tensor_parallel_size))),
    flag("attn-dp-size", Joint, |it| above_one(it.engine.data_parallel_size)),
    flag("dp-size", Joint, never),
    flag("enable-dp-attention", JointSwitch, never),
    flag("pp-size", Value("engine.pipeline_parallel_size", Count), |it| above_one(it.engine.pipeline_parallel_size)),
    flag("ep-size", Joint, |it| above_one(it.group.shard.expert_sets as u32)),
    flag("moe-a2a-backend", NotRead, |it| with_if(it.group.has_all_to_all(), "deepep")),
    // The scheduler's limits. Some are for all data-parallel ranks together.
    flag("context-length", Value("engine.max_model_len", Count), |it| always(it.engine.max_model_len)),
    flag("max-running-requests", Value("engine.max_num_seqs", Count), |it| always(over_all_ranks(it, it.engine.max_num_seqs))),
    flag("chunked-prefill-size", Value("engine.max_num_batched_tokens", Count), chunked_prefill_size),
    flag("max-prefill-tokens", Value("policy.max_prefill_tokens", Count), max_prefill_tokens),
    flag("prefill-max-requests", Value("policy.prefill_max_requests", Count), |it| if_set(parameter(it, "prefill_max_requests"))),
    // Memory.
    flag("mem-fraction-static", Value("engine.mem_fraction_static", Number), |it| if_set(it.engine.mem_fraction_static)),
    flag("dtype", Value("engine.dtype", Word), |it| if_set(it.engine.dtype)),
    flag("kv-cache-dtype", Value("engine.kv_cache_dtype", Word), |it| if_set(it.engine.kv_cache_dtype.filter(|&dtype| dtype != Dtype::F32))),
    flag("mamba-ssm-dtype", Value("engine.mamba_ssm_cache_dtype", Word), |it| if_set(it.engine.mamba_ssm_cache_dtype)),
    flag("cpu-offload-gb", Value("engine.cpu_offload_gb", Number), |it| it.if_changed(|engine| engine.cpu_offload_gb.ceil())),
    flag("page-size", Value("engine.block_size", Count), |it| it.if_changed(|engine| engine.block_size)),
    flag("max-total-tokens", Value("engine.max_total_tokens", Count), max_total_tokens),
    flag("mamba-full-memory-ratio", Value("engine.mamba_full_memory_ratio", Number), |it| it.if_changed(|engine| engine.mamba_full_memory_ratio)),
    flag("max-mamba-cache-size", Value("engine.max_mamba_cache_size", Count), max_mamba_cache_size),
    // The prefix cache.
    flag("disable-radix-cache", Switch("engine.enable_prefix_caching", false), |it| bare_if(!it.engine.enable_prefix_caching)),
    flag("radix-eviction-policy", Value("engine.eviction", Word), |it| with_if(it.engine.eviction == "lfu", "lfu")),
    flag("enable-hierarchical-cache", JointSwitch, |it| bare_if(it.host_tier_gib().is_some())),
    flag("hicache-size", Joint, hicache_size),
    // Scheduling.
    flag("schedule-conservativeness", Value("policy.schedule_conservativeness", Number), |it| if_set(parameter(it, "schedule_conservativeness"))),
    flag("enable-mixed-chunk", Switch("policy.enable_mixed_chunk", true), |it| bare_if(parameter(it, "enable_mixed_chunk") == Some(&true.into()))),
    flag("scheduler-recv-interval", Value("engine.scheduler_recv_interval", Count), |it| above_one(it.engine.scheduler_recv_interval)),
    flag("disable-overlap-schedule", Switch("engine.async_scheduling", false), |it| bare_if(!it.engine.async_scheduling)),
    flag("stream-interval", Value("engine.stream_interval", Count), |it| above_one(it.engine.stream_interval)),
    // Images. `--language-model-only` is refused for Qwen3.5, whose model reads the config's key of that name.
    flag("json-model-override-args", Fields(&[("language_model_only", "language_model_only")]), language_model_only),
    flag("limit-mm-data-per-request", Fields(&[("image", "limit_images_per_prompt")]), limit_of_images),
    flag("mm-process-config", Fields(&[("image.max_pixels", "max_pixels")]), max_pixels),
    // Graphs.
    flag("disable-cuda-graph", Switch("engine.enforce_eager", true), never),
    flag("disable-decode-cuda-graph", JointSwitch, |it| bare_if(matches!(graph_mode(it), GraphMode::None | GraphMode::Piecewise))),
    flag("disable-prefill-cuda-graph", JointSwitch, |it| bare_if(graph_mode(it) == GraphMode::None)),
    flag("cuda-graph-backend-decode", Joint, never),
    flag("cuda-graph-backend-prefill", Joint, |it| with_if(graph_mode(it) == GraphMode::FullAndPiecewise, "breakable")),
    // Without this, it would capture up to `--max-running-requests`.
    flag("cuda-graph-max-bs-decode", Joint, |it| if_set(it.group.memory.graphs.largest_batch())),
    flag("cuda-graph-bs-decode", Joint, never),
    // Drafts. An MTP head runs as EAGLE, with one chain of drafts.
    flag("speculative-algorithm", NotRead, |it| it.if_drafting("EAGLE")),
    flag("speculative-num-steps", Value("engine.num_speculative_tokens", Count), |it| it.if_drafting(it.engine.num_speculative_tokens)),
    flag("speculative-eagle-topk", NotRead, |it| it.if_drafting(1)),
    flag("speculative-num-draft-tokens", NotRead, |it| it.if_drafting(it.engine.num_speculative_tokens + 1)),
    // Disaggregation. A decode worker has no prefix cache unless it is asked for one.
    flag("disaggregation-mode", NotRead, |it| with_if(is_split(it), it.group.settings.section())),
    flag("disaggregation-transfer-backend", NotRead, |it| with_if(is_split(it), "nixl")),
    flag("disaggregation-decode-enable-radix-cache", Switch("engine.enable_prefix_caching", true), |it| bare_if(it.group.settings.role == Role::Decode && it.engine.enable_prefix_caching)),
];

fn over_all_ranks(it: &Launched, per_rank: u32) -> u64 {
    u64::from(per_rank) * u64::from(it.engine.data_parallel_size)
}

fn is_split(it: &Launched) -> bool {
    it.group.settings.role != Role::Combined
}

/// One of the policy's, if that is SGLang's own.
fn parameter<'a>(it: &Launched<'a>, name: &str) -> Option<&'a toml::Value> {
    if it.engine.policy != it.defaults.policy {
        return None;
    }
    it.group.settings.policy_parameters.get(name)
}

fn graph_mode(it: &Launched) -> GraphMode {
    if it.engine.enforce_eager {
        GraphMode::None
    } else {
        it.engine.cudagraph_mode
    }
}

fn chunked_prefill_size(it: &Launched) -> Written {
    if it.engine.enable_chunked_prefill {
        always(over_all_ranks(it, it.engine.max_num_batched_tokens))
    } else {
        always(-1)
    }
}

/// Without chunks, it is all that bounds a batch.
fn max_prefill_tokens(it: &Launched) -> Written {
    match parameter(it, "max_prefill_tokens") {
        Some(tokens) => always(tokens),
        None => with_if(
            !it.engine.enable_chunked_prefill,
            it.engine.max_num_batched_tokens,
        ),
    }
}

/// Whether a key of vLLM's sizes the pool, for which SGLang has only limits on what that comes to.
fn has_sized_pool(it: &Launched) -> bool {
    it.engine.kv_cache_memory_bytes.is_some() || it.engine.num_gpu_blocks_override.is_some()
}

fn max_total_tokens(it: &Launched) -> Written {
    if !has_sized_pool(it) {
        return if_set(it.engine.max_total_tokens);
    }
    let pool = &it.group.memory.scheduler;
    let without_placeholder = pool.num_blocks - 1;
    always(u64::from(without_placeholder) * u64::from(pool.block_size))
}

fn max_mamba_cache_size(it: &Launched) -> Written {
    let slots = match it.group.memory.scheduler.state {
        // One slot is the placeholder.
        StateLayout::Separate { slots } if has_sized_pool(it) => Some(slots - 1),
        _ => it.engine.max_mamba_cache_size,
    };
    if_set(slots.map(|slots| over_all_ranks(it, slots)))
}

fn hicache_size(it: &Launched) -> Written {
    let gpus = it.engine.tensor_parallel_size * it.engine.pipeline_parallel_size;
    let units = |gib: f64| {
        (gib / HICACHE_UNIT.gib() / f64::from(gpus))
            .round()
            .max(1.0)
    };
    if_set(it.host_tier_gib().map(units))
}

fn language_model_only(it: &Launched) -> Written {
    with_if(
        it.engine.language_model_only,
        json!({"language_model_only": true}),
    )
}

fn max_pixels(it: &Launched) -> Written {
    let pixels = it.engine.max_pixels;
    with_if(
        pixels != it.defaults.max_pixels,
        json!({"image": {"max_pixels": pixels}}),
    )
}

//! The flags of vLLM 0.26 and 0.35 (`arg_utils.py`).

use serde_json::json;
use twinfer_model::{Bytes, Dtype, GraphMode, Preset};
use twinfer_scheduler::Role;

use super::flag::Meaning::{Connectors, Fields, GraphSizes, OptimizationLevel, Switch, Value};
use super::flag::ValueKind::{Count, Number, Word};
use super::flag::{
    Flag, Launched, Written, above_one, always, bare_if, flag, if_set, limit_of_images, never,
    with_if,
};

const SPECULATIVE_FIELDS: &[(&str, &str)] = &[
    ("num_speculative_tokens", "num_speculative_tokens"),
    ("synthetic_acceptance_rates", "synthetic_acceptance_rates"),
    ("synthetic_acceptance_length", "synthetic_acceptance_length"),
];
const COMPILATION_FIELDS: &[(&str, &str)] = &[
    ("cudagraph_mode", "cudagraph_mode"),
    ("cudagraph_capture_sizes", "max_cudagraph_capture_size"),
    ("max_cudagraph_capture_size", "max_cudagraph_capture_size"),
];
const MEDIA_FIELDS: &[(&str, &str)] = &[
    ("image", "limit_images_per_prompt"),
    ("image.count", "limit_images_per_prompt"),
];

#[rustfmt::skip]
pub(super) const FLAGS: &[Flag] = &[
    flag("revision", Value("model.revision", Word), never),
    flag("quantization", Value("model.quantization", Word), never),
    // The layout.
    flag("tensor-parallel-size", Value("engine.tensor_parallel_size", Count), |it| always(it.engine.tensor_parallel_size)),
    flag("data-parallel-size", Value("engine.data_parallel_size", Count), |it| above_one(it.engine.data_parallel_size)),
    flag("pipeline-parallel-size", Value("engine.pipeline_parallel_size", Count), |it| above_one(it.engine.pipeline_parallel_size)),
    flag("enable-expert-parallel", Switch("engine.enable_expert_parallel", true), |it| bare_if(it.engine.enable_expert_parallel)),
    // The scheduler's limits.
    flag("max-model-len", Value("engine.max_model_len", Count), |it| always(it.engine.max_model_len)),
    flag("max-num-seqs", Value("engine.max_num_seqs", Count), max_num_seqs),
    flag("max-num-batched-tokens", Value("engine.max_num_batched_tokens", Count), |it| always(it.engine.max_num_batched_tokens)),
    flag("long-prefill-token-threshold", Value("engine.long_prefill_token_threshold", Count), |it| it.if_changed(|engine| engine.long_prefill_token_threshold)),
    // Memory.
    flag("gpu-memory-utilization", Value("engine.gpu_memory_utilization", Number), |it| if_set(share_of_memory(it))),
    flag("dtype", Value("engine.dtype", Word), |it| if_set(it.engine.dtype)),
    flag("kv-cache-dtype", Value("engine.kv_cache_dtype", Word), kv_cache_dtype),
    flag("mamba-ssm-cache-dtype", Value("engine.mamba_ssm_cache_dtype", Word), |it| if_set(it.engine.mamba_ssm_cache_dtype)),
    flag("cpu-offload-gb", Value("engine.cpu_offload_gb", Number), |it| it.if_changed(|engine| engine.cpu_offload_gb)),
    flag("kv-offloading-size", Value("engine.kv_offloading_size", Number), kv_offloading_size),
    flag("disable-hybrid-kv-cache-manager", Switch("engine.disable_hybrid_kv_cache_manager", true), |it| bare_if(it.engine.disable_hybrid_kv_cache_manager)),
    flag("num-gpu-blocks-override", Value("engine.num_gpu_blocks_override", Count), |it| if_set(it.engine.num_gpu_blocks_override)),
    flag("block-size", Value("engine.block_size", Count), |it| it.if_changed(|engine| engine.block_size)),
    flag("kv-cache-memory-bytes", Value("engine.kv_cache_memory_bytes", Count), kv_cache_memory_bytes),
    // Scheduling.
    flag("watermark", Value("engine.watermark", Number), |it| it.if_changed(|engine| engine.watermark)),
    flag("no-enable-chunked-prefill", Switch("engine.enable_chunked_prefill", false), |it| bare_if(!it.engine.enable_chunked_prefill)),
    flag("no-scheduler-reserve-full-isl", Switch("engine.scheduler_reserve_full_isl", false), |it| bare_if(!it.engine.scheduler_reserve_full_isl)),
    flag("scheduling-policy", Value("engine.policy", Word), |it| with_if(it.engine.policy == "priority", "priority")),
    flag("enable-prefix-caching", Switch("engine.enable_prefix_caching", true), |it| bare_if(it.engine.enable_prefix_caching)),
    flag("no-enable-prefix-caching", Switch("engine.enable_prefix_caching", false), |it| bare_if(!it.engine.enable_prefix_caching)),
    flag("no-async-scheduling", Switch("engine.async_scheduling", false), |it| bare_if(!it.engine.async_scheduling)),
    flag("stream-interval", Value("engine.stream_interval", Count), |it| above_one(it.engine.stream_interval)),
    // Images.
    flag("language-model-only", Switch("engine.language_model_only", true), |it| bare_if(it.engine.language_model_only)),
    flag("limit-mm-per-prompt", Fields(MEDIA_FIELDS), limit_of_images),
    flag("mm-processor-kwargs", Fields(&[("max_pixels", "max_pixels")]), max_pixels),
    flag("encoder-cache-size", Value("engine.encoder_cache_size", Count), encoder_cache_size),
    // Graphs.
    flag("enforce-eager", Switch("engine.enforce_eager", true), |it| bare_if(it.engine.enforce_eager)),
    flag("max-cudagraph-capture-size", Value("engine.max_cudagraph_capture_size", Count), |it| if_set(it.engine.max_cudagraph_capture_size)),
    flag("cudagraph-capture-sizes", GraphSizes, never),
    flag("optimization-level", OptimizationLevel, never),
    flag("compilation-config", Fields(COMPILATION_FIELDS), compilation_config),
    // Drafts, and caches from other workers.
    flag("speculative-config", Fields(SPECULATIVE_FIELDS), speculative_config),
    flag("spec-tokens", Value("engine.num_speculative_tokens", Count), never),
    flag("kv-transfer-config", Connectors, kv_transfer_config),
];

/// vLLM refuses one above the budget, but lowers its own default to that.
fn max_num_seqs(it: &Launched) -> Written {
    with_if(
        it.engine.max_num_seqs <= it.engine.max_num_batched_tokens,
        it.engine.max_num_seqs,
    )
}

/// The whole GPU is the default where it is allowed.
fn share_of_memory(it: &Launched) -> Option<f64> {
    it.engine
        .gpu_memory_utilization
        .filter(|&share| share < 1.0)
}

/// It has no name for float32, which `auto` gives beside that `dtype`.
fn kv_cache_dtype(it: &Launched) -> Written {
    if_set(
        it.engine
            .kv_cache_dtype
            .filter(|&dtype| dtype != Dtype::F32),
    )
}

/// With NIXL, vLLM 0.35 cannot grow its cache to fill the GPU, and by itself would take a smaller share
/// (`_resolve_extensible_kv_cache`).
fn kv_cache_memory_bytes(it: &Launched) -> Written {
    let fills_gpu = share_of_memory(it).is_none() && it.engine.num_gpu_blocks_override.is_none();
    let size = if fills_gpu && it.group.settings.role != Role::Combined {
        Some(it.group.memory.budget.cache)
    } else {
        it.engine.kv_cache_memory_bytes
    };
    if_set(size.map(|Bytes(bytes)| bytes))
}

fn kv_offloading_size(it: &Launched) -> Written {
    match it.group.settings.role {
        Role::Combined => if_set(it.host_tier_gib()),
        _ => Written::Omitted,
    }
}

/// `--kv-offloading-size` would put its own connector in the place of NIXL's, so a split deployment lists the two.
fn kv_transfer_config(it: &Launched) -> Written {
    let role = match it.group.settings.role {
        Role::Prefill => "kv_producer",
        Role::Decode => "kv_consumer",
        _ => return Written::Omitted,
    };
    let nixl = json!({"kv_connector": "NixlConnector", "kv_role": role});
    let Some(gib) = it.host_tier_gib() else {
        return always(nixl);
    };
    let size = json!({"cpu_bytes_to_use": Bytes::from_gib(gib)});
    let offloading = json!({"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": size});
    let both = json!({"connectors": [nixl, offloading]});
    always(
        json!({"kv_connector": "MultiConnector", "kv_role": role, "kv_connector_extra_config": both}),
    )
}

fn max_pixels(it: &Launched) -> Written {
    let pixels = it.engine.max_pixels;
    with_if(
        pixels != it.defaults.max_pixels,
        json!({"max_pixels": pixels}),
    )
}

fn encoder_cache_size(it: &Launched) -> Written {
    match it.engine.preset {
        Preset::Vllm026 => Written::Omitted,
        _ => if_set(it.engine.encoder_cache_size),
    }
}

fn compilation_config(it: &Launched) -> Written {
    let mode = it.engine.cudagraph_mode;
    let name = json!(mode).as_str().map(str::to_uppercase);
    with_if(
        mode != GraphMode::FullAndPiecewise,
        json!({"cudagraph_mode": name}),
    )
}

/// Synthetic acceptance would make a real server's answers wrong, so it is never written.
fn speculative_config(it: &Launched) -> Written {
    it.if_drafting(
        json!({"method": "mtp", "num_speculative_tokens": it.engine.num_speculative_tokens}),
    )
}

//! The settings that each engine chooses when it is given none.
//!
//! The figures are those of vLLM 0.21 to 0.27, vLLM 0.35 and SGLang 1.0 when they run as servers.

use twinfer_scheduler::PreemptionMode;

use super::{EngineSettings, GraphMode, Preset, default_eviction};
use crate::{Bytes, ModelSpec, Reading};

/// The batch limits that vLLM chooses by the GPU's memory. SGLang gets the same token budget here.
struct BatchLimits {
    max_num_batched_tokens: u32,
    max_num_seqs: u32,
}

/// A B200 or a GB300. vLLM 0.27 and earlier do not have this tier.
const LARGE_GPU: Bytes = Bytes::from_gib(160.0);
const LARGE_GPU_LIMITS: BatchLimits = BatchLimits {
    max_num_batched_tokens: 16384,
    max_num_seqs: 1024,
};
/// An H100 or an H200.
const MEDIUM_GPU: Bytes = Bytes::from_gib(70.0);
const MEDIUM_GPU_LIMITS: BatchLimits = BatchLimits {
    max_num_batched_tokens: 8192,
    max_num_seqs: 1024,
};
const SMALL_GPU_LIMITS: BatchLimits = BatchLimits {
    max_num_batched_tokens: 2048,
    max_num_seqs: 256,
};
/// SGLang has a tier between the small and the medium GPUs, for such as an L40S.
const SGLANG_MIDDLE_GPU: Bytes = Bytes::from_gib(35.0);
const SGLANG_MIDDLE_GPU_TOKENS: u32 = 4096;
/// A loose cap: under SGLang the pools usually set the limit.
const SGLANG_MAX_NUM_SEQS: u32 = 4096;

/// vLLM 0.35 asks for the whole GPU, since it measures what is free after warm-up.
const VLLM_MEMORY_UTILIZATION: f64 = 1.0;
const VLLM_026_MEMORY_UTILIZATION: f64 = 0.92;
/// SGLang's `--mamba-full-memory-ratio`, which gives GDN states 47% of the cache.
const MAMBA_FULL_MEMORY_RATIO: f64 = 0.9;

const VLLM_BLOCK_SIZE: u32 = 64;
const VLLM_026_BLOCK_SIZE: u32 = 16;
/// SGLang pages single tokens. Larger pages cost a few tokens per request, and simulate far faster.
const SGLANG_BLOCK_SIZE: u32 = 16;
const SGLANG_HYBRID_BLOCK_SIZE: u32 = 64;

const MAX_IMAGES_PER_PROMPT: u32 = 999;
const MAX_FRAMES_PER_PROMPT: u32 = 768;
const MAX_PIXELS: u32 = 4096 * 4096;

/// The defaults in which the engines differ.
struct EngineDefaults {
    policy: &'static str,
    gpu_memory_utilization: Option<f64>,
    limits: BatchLimits,
    enable_prefix_caching: bool,
    cudagraph_mode: GraphMode,
}

impl EngineDefaults {
    fn of(preset: Preset, model: &ModelSpec, gpu_memory: Bytes) -> Self {
        let is_hybrid = model.gdn.is_some();
        let limits = batch_limits(preset, gpu_memory);
        match preset {
            Preset::Vllm => Self {
                policy: "fcfs",
                gpu_memory_utilization: Some(VLLM_MEMORY_UTILIZATION),
                limits,
                enable_prefix_caching: true,
                cudagraph_mode: GraphMode::FullAndPiecewise,
            },
            Preset::Vllm026 => Self {
                policy: "fcfs",
                gpu_memory_utilization: Some(VLLM_026_MEMORY_UTILIZATION),
                limits,
                enable_prefix_caching: !is_hybrid,
                cudagraph_mode: GraphMode::FullAndPiecewise,
            },
            Preset::Sglang => Self {
                policy: "sglang",
                // The memory plan works out SGLang's share from the other settings.
                gpu_memory_utilization: None,
                limits: BatchLimits {
                    max_num_seqs: SGLANG_MAX_NUM_SEQS,
                    ..limits
                },
                enable_prefix_caching: true,
                cudagraph_mode: GraphMode::FullDecodeOnly,
            },
        }
    }
}

impl Preset {
    /// The default of `block_size`, for a model with GDN layers or without.
    #[doc(hidden)]
    pub fn block_size(self, is_hybrid: bool) -> u32 {
        match self {
            Self::Vllm => VLLM_BLOCK_SIZE,
            Self::Vllm026 => VLLM_026_BLOCK_SIZE,
            Self::Sglang if is_hybrid => SGLANG_HYBRID_BLOCK_SIZE,
            Self::Sglang => SGLANG_BLOCK_SIZE,
        }
    }
}

fn batch_limits(preset: Preset, gpu_memory: Bytes) -> BatchLimits {
    if gpu_memory >= LARGE_GPU && preset != Preset::Vllm026 {
        LARGE_GPU_LIMITS
    } else if gpu_memory >= MEDIUM_GPU {
        MEDIUM_GPU_LIMITS
    } else if gpu_memory >= SGLANG_MIDDLE_GPU && preset == Preset::Sglang {
        BatchLimits {
            max_num_batched_tokens: SGLANG_MIDDLE_GPU_TOKENS,
            ..SMALL_GPU_LIMITS
        }
    } else {
        SMALL_GPU_LIMITS
    }
}

impl EngineSettings {
    /// The same as [`EngineSettings::defaults`] on a GPU with this name. vLLM gives an A100 the limits of a small GPU.
    pub fn defaults_on_gpu(
        preset: Preset,
        model: &ModelSpec,
        gpu_name: &str,
        gpu_memory: Bytes,
    ) -> Self {
        let mut settings = Self::defaults(preset, model, gpu_memory);
        if preset != Preset::Sglang && gpu_name.to_lowercase().contains("a100") {
            settings.max_num_batched_tokens = SMALL_GPU_LIMITS.max_num_batched_tokens;
            settings.max_num_seqs = SMALL_GPU_LIMITS.max_num_seqs;
        }
        settings
    }

    /// What `preset` chooses for this model on a GPU with `gpu_memory`.
    pub fn defaults(preset: Preset, model: &ModelSpec, gpu_memory: Bytes) -> Self {
        let engine = EngineDefaults::of(preset, model, gpu_memory);
        Self {
            preset,
            version: None,
            policy: engine.policy.into(),
            backend: "cpu".into(),
            safetensors_load_strategy: Reading::Mmap,
            replicas: 1,
            tensor_parallel_size: 1,
            data_parallel_size: 1,
            pipeline_parallel_size: 1,
            enable_expert_parallel: false,
            expert_parallel_size: None,
            router: "least-loaded".into(),
            cpu_offload_gb: 0.0,
            cpu_offload_mode: None,
            dtype: None,
            kv_cache_dtype: None,
            mamba_ssm_cache_dtype: None,
            language_model_only: false,
            gpu_memory_utilization: engine.gpu_memory_utilization,
            mem_fraction_static: None,
            kv_cache_memory_bytes: None,
            num_gpu_blocks_override: None,
            max_total_tokens: None,
            kv_offloading_size: None,
            eviction: default_eviction(),
            preemption_mode: PreemptionMode::Recompute,
            block_size: preset.block_size(model.gdn.is_some()),
            disable_hybrid_kv_cache_manager: false,
            mamba_full_memory_ratio: MAMBA_FULL_MEMORY_RATIO,
            max_mamba_cache_size: None,
            max_model_len: model.max_positions,
            max_num_seqs: engine.limits.max_num_seqs,
            max_num_batched_tokens: engine.limits.max_num_batched_tokens,
            long_prefill_token_threshold: 0,
            enable_chunked_prefill: true,
            enable_prefix_caching: engine.enable_prefix_caching,
            scheduler_reserve_full_isl: true,
            watermark: 0.0,
            async_scheduling: true,
            num_speculative_tokens: 0,
            synthetic_acceptance_rates: None,
            synthetic_acceptance_length: None,
            limit_images_per_prompt: MAX_IMAGES_PER_PROMPT,
            limit_frames_per_prompt: MAX_FRAMES_PER_PROMPT,
            max_pixels: MAX_PIXELS,
            encoder_batch_size: None,
            encoder_cache_size: None,
            stream_interval: 1,
            scheduler_recv_interval: 1,
            enforce_eager: false,
            cudagraph_mode: engine.cudagraph_mode,
            max_cudagraph_capture_size: None,
            weights_gib: None,
            activations_gib: None,
            non_torch_gib: None,
            cudagraph_reserved_gib: None,
            cudagraph_used_gib: None,
            skip_steps: true,
        }
    }
}

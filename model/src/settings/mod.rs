//! The settings of a serving engine, under vLLM's names.

mod defaults;
mod scheduler_config;
mod validate;
mod version;

use serde::de::IntoDeserializer;
use serde::{Deserialize, Deserializer, Serialize};
use twinfer_scheduler::{CacheRules, PreemptionMode};

pub use self::version::{EngineVersion, NotAVersion};
use crate::{Bytes, Dtype, Reading};

/// The serving engine whose defaults, memory rule and host overheads apply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Preset {
    /// vLLM 0.35.
    #[default]
    #[serde(rename = "vllm", alias = "vllm-0.35")]
    Vllm,
    /// vLLM 0.21 to 0.27.
    #[serde(rename = "vllm-0.26")]
    Vllm026,
    /// SGLang 1.0.
    #[serde(rename = "sglang")]
    Sglang,
}

/// What happens to the weights that `cpu_offload_gb` keeps in host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OffloadMode {
    /// Each step reads those that it needs over PCIe, as in vLLM.
    Copy,
    /// They are the routed experts of the first layers, and the host's cores multiply by them, as under llama.cpp's
    /// `--n-cpu-moe`. Only activations cross PCIe.
    Compute,
}

impl Preset {
    /// The one that stands for a release of vLLM.
    #[doc(hidden)]
    pub fn of_vllm(version: EngineVersion) -> Self {
        const FIRST_CURRENT: EngineVersion = EngineVersion::new(0, 31, 0);
        if version >= FIRST_CURRENT {
            Self::Vllm
        } else {
            Self::Vllm026
        }
    }

    /// The engine's name without a version, as profiles use it.
    pub fn engine(self) -> &'static str {
        match self {
            Self::Vllm | Self::Vllm026 => "vllm",
            Self::Sglang => "sglang",
        }
    }

    /// The engine's rules for the prefix cache and for drafts. They ask more of a scheduler's driver, so a
    /// [`MemoryPlan`](crate::MemoryPlan) leaves it to the driver's owner to set them.
    pub fn cache_rules(self) -> CacheRules {
        match self {
            Self::Vllm => CacheRules::Vllm035,
            Self::Vllm026 => CacheRules::Vllm026,
            Self::Sglang => CacheRules::Sglang,
        }
    }
}

impl std::fmt::Display for Preset {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// Which steps replay CUDA graphs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum GraphMode {
    /// Whole graphs for decode steps, piecewise ones for other steps that fit.
    #[serde(alias = "FULL_AND_PIECEWISE")]
    FullAndPiecewise,
    /// Whole graphs for decode steps, none for the others.
    #[serde(alias = "FULL_DECODE_ONLY")]
    FullDecodeOnly,
    /// Piecewise graphs for every step that fits.
    #[serde(alias = "PIECEWISE")]
    Piecewise,
    /// No graphs.
    #[serde(alias = "NONE")]
    None,
}

/// The `[engine]` table of a scenario, with defaults filled in. Keys carry vLLM's names where it has one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EngineSettings {
    /// The engine to imitate.
    pub preset: Preset,
    /// Simulated: the version of that engine whose speed applies; by default the newest that was measured.
    #[serde(default)]
    pub version: Option<EngineVersion>,
    /// The name of the scheduling policy.
    pub policy: String,
    /// The backend of real runs.
    pub backend: String,
    /// How real runs read a checkpoint.
    pub safetensors_load_strategy: Reading,
    /// Copies of the deployment.
    pub replicas: u32,
    /// GPUs that split each layer.
    pub tensor_parallel_size: u32,
    /// Attention ranks that share the experts.
    pub data_parallel_size: u32,
    /// Pipeline stages.
    pub pipeline_parallel_size: u32,
    /// Whether whole experts are dealt out to the GPUs.
    pub enable_expert_parallel: bool,
    /// With expert parallelism, into how many sets they are dealt; each set is then split like any layer.
    pub expert_parallel_size: Option<u32>,
    /// The name of the router, which picks among replicas and data-parallel ranks.
    pub router: String,
    /// GiB of each GPU's experts, or of a dense model's MLPs, that stay in host memory.
    pub cpu_offload_gb: f64,
    /// What computes with those. By default a simulation copies them to the GPU, and the real engine has the host compute.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_offload_mode: Option<OffloadMode>,
    /// The format of activations; `auto` is bfloat16.
    #[serde(default, deserialize_with = "dtype_or_auto")]
    pub dtype: Option<Dtype>,
    /// The format of cached keys and values; `auto` follows the checkpoint's KV scheme, and else `dtype`.
    #[serde(default, deserialize_with = "dtype_or_auto")]
    pub kv_cache_dtype: Option<Dtype>,
    /// The format of the recurrent state; `auto` follows the model's config, and else `dtype`.
    #[serde(default, deserialize_with = "dtype_or_auto")]
    pub mamba_ssm_cache_dtype: Option<Dtype>,
    /// Whether the vision tower is left out.
    pub language_model_only: bool,
    /// The share of the GPU that the engine may use.
    pub gpu_memory_utilization: Option<f64>,
    /// SGLang's share for weights and pools, which takes the place of `gpu_memory_utilization`.
    pub mem_fraction_static: Option<f64>,
    /// The cache's memory per GPU, instead of what the memory rule gives.
    pub kv_cache_memory_bytes: Option<Bytes>,
    /// Blocks in the pool, instead of what the memory gives.
    pub num_gpu_blocks_override: Option<u32>,
    /// SGLang: the most tokens in the pool, whatever the memory has room for.
    #[serde(default)]
    pub max_total_tokens: Option<u64>,
    /// GiB of host memory for the KV cache of one worker, over all its GPUs. As in vLLM, each
    /// data-parallel rank has that much.
    #[serde(default)]
    pub kv_offloading_size: Option<f64>,
    /// The name of the eviction policy.
    #[serde(default = "default_eviction")]
    pub eviction: String,
    /// Whether a preempted request is computed again, or swapped to the host tier.
    #[serde(default)]
    pub preemption_mode: PreemptionMode,
    /// Tokens in a block. For a hybrid under vLLM, what the block size is a multiple of.
    pub block_size: u32,
    /// vLLM: whether sliding-window layers keep the whole context, as the other layers do.
    #[serde(default)]
    pub disable_hybrid_kv_cache_manager: bool,
    /// SGLang: memory for GDN states, relative to that for KV.
    pub mamba_full_memory_ratio: f64,
    /// SGLang: slots for GDN states, instead of what the ratio gives.
    pub max_mamba_cache_size: Option<u32>,
    /// The longest prompt plus output.
    pub max_model_len: u32,
    /// The most requests that run at once.
    pub max_num_seqs: u32,
    /// The token budget of a step.
    pub max_num_batched_tokens: u32,
    /// The most tokens that one request gets in a step while others are present; 0 for no limit.
    pub long_prefill_token_threshold: u32,
    /// Whether a prompt may be spread over several steps.
    pub enable_chunked_prefill: bool,
    /// Whether full blocks and saved states are reused.
    pub enable_prefix_caching: bool,
    /// Whether admission needs room for the whole prompt.
    pub scheduler_reserve_full_isl: bool,
    /// The share of the pool that admission leaves free.
    pub watermark: f64,
    /// Whether a step is planned while the one before it runs.
    pub async_scheduling: bool,
    /// Draft tokens per decode step.
    pub num_speculative_tokens: u32,
    /// Simulated: for each draft, the chance that it and all before it are accepted.
    pub synthetic_acceptance_rates: Option<Vec<f64>>,
    /// Simulated: the mean tokens that a decode step gives, instead of those rates.
    pub synthetic_acceptance_length: Option<f64>,
    /// The most images in a request.
    pub limit_images_per_prompt: u32,
    /// The most video frames in a request.
    pub limit_frames_per_prompt: u32,
    /// The most pixels in an image or a frame; larger ones are scaled down.
    pub max_pixels: u32,
    /// The most images that a step encodes.
    pub encoder_batch_size: Option<u32>,
    /// Tokens of encoded images that are kept; by default the token budget, or the largest image.
    pub encoder_cache_size: Option<u32>,
    /// After its first token, a client is sent this many at a time.
    pub stream_interval: u32,
    /// New requests are received only every so many decode steps.
    pub scheduler_recv_interval: u32,
    /// Turns CUDA graphs off.
    pub enforce_eager: bool,
    /// Which steps replay CUDA graphs.
    pub cudagraph_mode: GraphMode,
    /// The most tokens in a captured step.
    pub max_cudagraph_capture_size: Option<u32>,
    /// The weights on one GPU, if a log has told you.
    #[serde(default)]
    pub weights_gib: Option<f64>,
    /// The peak of activations, if a log has told you.
    #[serde(default)]
    pub activations_gib: Option<f64>,
    /// Library workspaces and communication buffers, if a log has told you.
    #[serde(default)]
    pub non_torch_gib: Option<f64>,
    /// The memory that the engine sets aside for graphs, if a log has told you.
    pub cudagraph_reserved_gib: Option<f64>,
    /// The memory that capture really takes, if a log has told you.
    pub cudagraph_used_gib: Option<f64>,
    /// Simulated: whether steps skip over the requests that only decode. Results are the same either way.
    #[serde(default = "default_skip_steps")]
    pub skip_steps: bool,
}

impl EngineSettings {
    /// The GPUs of one replica.
    pub fn gpus_per_replica(&self) -> u32 {
        self.tensor_parallel_size
            .saturating_mul(self.data_parallel_size)
            .saturating_mul(self.pipeline_parallel_size)
    }

    /// The GPUs of all replicas.
    pub fn gpus(&self) -> u32 {
        self.gpus_per_replica().saturating_mul(self.replicas)
    }

    /// Whether the KV cache has a tier in host memory.
    pub fn has_host_tier(&self) -> bool {
        self.kv_offloading_size.is_some_and(|gib| gib > 0.0)
    }
}

fn default_skip_steps() -> bool {
    true
}

fn default_eviction() -> String {
    "lru".into()
}

/// Reads the name of a number format in any letter case. `auto` gives `None`.
fn dtype_or_auto<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Dtype>, D::Error> {
    let name = String::deserialize(deserializer)?.to_lowercase();
    if name == "auto" {
        Ok(None)
    } else {
        Dtype::deserialize(name.into_deserializer()).map(Some)
    }
}

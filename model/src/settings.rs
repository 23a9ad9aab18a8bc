use serde::de::IntoDeserializer;
use serde::{Deserialize, Deserializer, Serialize};
use twinfer_scheduler::Config;

use crate::{Bytes, Dtype, ModelError, ModelSpec, Reading};

/// The most GPUs in one role.
const MOST_GPUS: u32 = 1 << 17;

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

impl Preset {
    /// The engine's name without a version, as profiles use it.
    pub fn engine(self) -> &'static str {
        if self == Self::Sglang {
            "sglang"
        } else {
            "vllm"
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
    /// GiB of each GPU's experts, or of a dense model's MLPs, that stay in host memory and are read over PCIe.
    pub cpu_offload_gb: f64,
    /// The format of activations; `auto` is bfloat16.
    #[serde(default, deserialize_with = "auto")]
    pub dtype: Option<Dtype>,
    /// The format of cached keys and values; `auto` follows `dtype`.
    #[serde(default, deserialize_with = "auto")]
    pub kv_cache_dtype: Option<Dtype>,
    /// The format of the recurrent state; `auto` follows the model's config, and else `dtype`.
    #[serde(default, deserialize_with = "auto")]
    pub mamba_ssm_cache_dtype: Option<Dtype>,
    /// Whether the vision tower is left out.
    pub language_model_only: bool,
    /// The share of the GPU that the engine may use.
    pub gpu_memory_utilization: Option<f64>,
    /// SGLang's share for weights and pools; it takes the place of `gpu_memory_utilization`.
    pub mem_fraction_static: Option<f64>,
    /// The cache's memory per GPU, instead of what the memory rule gives.
    pub kv_cache_memory_bytes: Option<Bytes>,
    /// Blocks in the pool, instead of what the memory gives.
    pub num_gpu_blocks_override: Option<u32>,
    /// Tokens in a block. For a hybrid under vLLM, what the block size is a multiple of.
    pub block_size: u32,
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
    /// The memory that the engine sets aside for graphs, if a log has told you.
    pub cudagraph_reserved_gib: Option<f64>,
    /// The memory that capture really takes, if a log has told you.
    pub cudagraph_used_gib: Option<f64>,
}

fn auto<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Dtype>, D::Error> {
    let name = String::deserialize(deserializer)?.to_lowercase();
    if name == "auto" {
        Ok(None)
    } else {
        Dtype::deserialize(name.into_deserializer()).map(Some)
    }
}

impl EngineSettings {
    /// What `preset` chooses for this model on a GPU with `gpu_memory`.
    pub fn defaults(preset: Preset, model: &ModelSpec, gpu_memory: Bytes) -> Self {
        let (hybrid, sglang) = (model.gdn.is_some(), preset == Preset::Sglang);
        let (max_num_batched_tokens, max_num_seqs) = match gpu_memory.gib() {
            160.0.. if preset != Preset::Vllm026 => (16384, 1024),
            70.0.. => (8192, 1024),
            _ => (2048, 256),
        };
        Self {
            preset,
            policy: if sglang { "sglang" } else { "fcfs" }.into(),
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
            dtype: None,
            kv_cache_dtype: None,
            mamba_ssm_cache_dtype: None,
            language_model_only: false,
            gpu_memory_utilization: match preset {
                Preset::Vllm => Some(1.0),
                Preset::Vllm026 => Some(0.92),
                Preset::Sglang => None,
            },
            mem_fraction_static: None,
            kv_cache_memory_bytes: None,
            num_gpu_blocks_override: None,
            // SGLang pages single tokens. Larger pages cost a few tokens per request and simulate far faster.
            block_size: if preset == Preset::Vllm || (sglang && hybrid) {
                64
            } else {
                16
            },
            mamba_full_memory_ratio: 0.9,
            max_mamba_cache_size: None,
            max_model_len: model.max_positions,
            max_num_seqs: if sglang { 4096 } else { max_num_seqs },
            max_num_batched_tokens,
            long_prefill_token_threshold: 0,
            enable_chunked_prefill: true,
            enable_prefix_caching: !(hybrid && preset == Preset::Vllm026),
            scheduler_reserve_full_isl: true,
            watermark: 0.0,
            async_scheduling: true,
            num_speculative_tokens: 0,
            synthetic_acceptance_rates: None,
            synthetic_acceptance_length: None,
            limit_images_per_prompt: 999,
            limit_frames_per_prompt: 768,
            max_pixels: 1 << 24,
            encoder_batch_size: None,
            encoder_cache_size: None,
            stream_interval: 1,
            scheduler_recv_interval: 1,
            enforce_eager: false,
            cudagraph_mode: if sglang {
                GraphMode::FullDecodeOnly
            } else {
                GraphMode::FullAndPiecewise
            },
            max_cudagraph_capture_size: None,
            cudagraph_reserved_gib: None,
            cudagraph_used_gib: None,
        }
    }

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

    /// The scheduler's settings, but for a pool that the memory plan has yet to size.
    pub(crate) fn scheduler_config(&self) -> Config {
        let mut config = Config::new(self.block_size, 2, self.max_model_len);
        config.max_num_seqs = self.max_num_seqs;
        config.max_num_batched_tokens = self.max_num_batched_tokens;
        config.long_prefill_token_threshold = self.long_prefill_token_threshold;
        config.enable_chunked_prefill = self.enable_chunked_prefill;
        config.enable_prefix_caching = self.enable_prefix_caching;
        config.scheduler_reserve_full_isl = self.scheduler_reserve_full_isl;
        config.watermark = self.watermark;
        // In a pipeline a request's next token is known only once its step has left the last stage.
        config.async_scheduling = self.async_scheduling && self.pipeline_parallel_size == 1;
        config.scheduler_recv_interval = self.scheduler_recv_interval;
        config.encoder_batch_size = self.encoder_batch_size.unwrap_or(u32::MAX);
        config.encoder_cache_size = self
            .encoder_cache_size
            .unwrap_or(self.max_num_batched_tokens.max(self.max_pixels >> 10));
        [
            config.limit_images_per_prompt,
            config.limit_frames_per_prompt,
        ] = if self.language_model_only {
            [0; 2]
        } else {
            [self.limit_images_per_prompt, self.limit_frames_per_prompt]
        };
        config.num_speculative_tokens = self.num_speculative_tokens;
        config.state_checkpoint_in_pass = self.preset != Preset::Vllm026;
        config
    }

    pub(crate) fn validate(&self, model: &ModelSpec) -> Result<(), ModelError> {
        self.scheduler_config().validate()?;
        let rule = |holds: bool, text: &str| {
            if holds {
                Ok(())
            } else {
                Err(ModelError::Setting(text.into()))
            }
        };
        let share = |value: Option<f64>| value.is_none_or(|share| share > 0.0 && share <= 1.0);
        let size = |value: Option<f64>| value.is_none_or(|gib| (0.0..1e6).contains(&gib));
        let wide = |dtype: Option<Dtype>| dtype.is_none_or(|dtype| dtype.size() > Bytes(1));
        for (key, count) in [
            ("replicas", self.replicas),
            ("tensor_parallel_size", self.tensor_parallel_size),
            ("data_parallel_size", self.data_parallel_size),
            ("pipeline_parallel_size", self.pipeline_parallel_size),
            (
                "expert_parallel_size",
                self.expert_parallel_size.unwrap_or(1),
            ),
            ("stream_interval", self.stream_interval),
            ("max_pixels", self.max_pixels),
        ] {
            rule(count > 0, &format!("{key} must be at least 1"))?;
        }
        rule(
            self.gpus() <= MOST_GPUS,
            &format!(
                "replicas and the parallel sizes multiply to over {MOST_GPUS} GPUs; lower them"
            ),
        )?;
        let layers = model.layers.len();
        rule(
            self.pipeline_parallel_size as usize <= layers,
            &format!("pipeline_parallel_size must be at most the model's {layers} layers"),
        )?;
        rule(
            self.cpu_offload_gb >= 0.0,
            "cpu_offload_gb must be 0 or more",
        )?;
        let (drafts, rates) = (
            self.num_speculative_tokens,
            self.synthetic_acceptance_rates.as_ref(),
        );
        rule(
            rates.is_none_or(|rates| {
                rates.len() >= drafts as usize
                    && [&[1.0][..], rates, &[0.0]]
                        .concat()
                        .is_sorted_by(|a, b| a >= b)
            }),
            "synthetic_acceptance_rates must have a rate for each draft, falling from at most 1 to at least 0",
        )?;
        rule(
            self.synthetic_acceptance_length.is_none_or(|length| {
                rates.is_none() && length >= 1.0 && (drafts == 0 || length <= f64::from(1 + drafts))
            }),
            "synthetic_acceptance_length must be from 1 to num_speculative_tokens + 1, and cannot go with the rates",
        )?;
        rule(
            share(self.gpu_memory_utilization),
            "gpu_memory_utilization must be above 0 and at most 1",
        )?;
        rule(
            share(self.mem_fraction_static),
            "mem_fraction_static must be above 0 and at most 1",
        )?;
        rule(
            size(self.cudagraph_reserved_gib),
            "cudagraph_reserved_gib must be 0 or more, and below a million",
        )?;
        rule(
            size(self.cudagraph_used_gib),
            "cudagraph_used_gib must be 0 or more, and below a million",
        )?;
        rule(
            wide(self.dtype),
            "dtype must be bfloat16 or float32; for FP8 weights set model.quantization",
        )?;
        rule(
            wide(self.mamba_ssm_cache_dtype),
            "mamba_ssm_cache_dtype must be bfloat16 or float32",
        )?;
        let ratio = self.mamba_full_memory_ratio;
        rule(
            ratio > 0.0 && ratio.is_finite(),
            "mamba_full_memory_ratio must be above 0",
        )?;
        let capture = self.max_cudagraph_capture_size.unwrap_or(0);
        rule(
            capture <= 1 << 17,
            "max_cudagraph_capture_size must be at most 131072",
        )?;
        rule(
            self.num_speculative_tokens == 0 || model.mtp_layers > 0,
            "num_speculative_tokens needs a model with an MTP head; set it to 0",
        )?;
        rule(
            self.preset == Preset::Sglang
                || (self.mem_fraction_static.is_none() && self.max_mamba_cache_size.is_none()),
            "mem_fraction_static and max_mamba_cache_size are SGLang's; set preset = \"sglang\", or remove them",
        )
    }
}

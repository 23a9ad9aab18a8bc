//! The checks on the engine's settings. Each message starts with the key at fault.

use std::fmt::Display;

use twinfer_scheduler::PreemptionMode;

use super::{EngineSettings, Preset};
use crate::{Bytes, Dtype, ModelError, ModelSpec};

/// The most GPUs in one role.
const MAX_GPUS: u32 = 1 << 17;
/// The most tokens in a captured step, which bounds the list of graph sizes.
const MAX_CAPTURE_SIZE: u32 = 1 << 17;
/// The bound on an amount of memory that a user copies from a log.
const MILLION_GIB: f64 = 1e6;

fn require(holds: bool, message: impl Display) -> Result<(), ModelError> {
    if holds {
        Ok(())
    } else {
        Err(ModelError::Setting(message.to_string()))
    }
}

fn require_share(key: &str, share: Option<f64>) -> Result<(), ModelError> {
    require(
        share.is_none_or(|share| share > 0.0 && share <= 1.0),
        format_args!("{key} must be above 0 and at most 1"),
    )
}

fn require_gib(key: &str, gib: Option<f64>) -> Result<(), ModelError> {
    require(
        gib.is_none_or(|gib| (0.0..MILLION_GIB).contains(&gib)),
        format_args!("{key} must be 0 or more, and below a million"),
    )
}

/// Whether `rates` are chances, and none is above the one before.
fn are_falling_chances(rates: &[f64]) -> bool {
    let are_chances = rates.iter().all(|rate| (0.0..=1.0).contains(rate));
    are_chances && rates.is_sorted_by(|earlier, later| earlier >= later)
}

impl EngineSettings {
    /// Reports the first setting that is out of range, or that `model` cannot be run with.
    pub(crate) fn validate(&self, model: &ModelSpec) -> Result<(), ModelError> {
        self.scheduler_config().validate()?;
        self.check_counts()?;
        self.check_placement(model)?;
        self.check_acceptance()?;
        self.check_memory()?;
        self.check_dtypes()?;
        require(
            self.mamba_full_memory_ratio > 0.0 && self.mamba_full_memory_ratio.is_finite(),
            "mamba_full_memory_ratio must be above 0",
        )?;
        require(
            self.max_cudagraph_capture_size.unwrap_or(0) <= MAX_CAPTURE_SIZE,
            format_args!("max_cudagraph_capture_size must be at most {MAX_CAPTURE_SIZE}"),
        )?;
        require(
            self.num_speculative_tokens == 0 || model.mtp_layers > 0,
            "num_speculative_tokens needs a model with an MTP head; set it to 0",
        )?;
        self.check_sglang_keys()
    }

    fn check_counts(&self) -> Result<(), ModelError> {
        let expert_parallel_size = self.expert_parallel_size.unwrap_or(1);
        for (key, count) in [
            ("replicas", self.replicas),
            ("tensor_parallel_size", self.tensor_parallel_size),
            ("data_parallel_size", self.data_parallel_size),
            ("pipeline_parallel_size", self.pipeline_parallel_size),
            ("expert_parallel_size", expert_parallel_size),
            ("stream_interval", self.stream_interval),
            ("max_pixels", self.max_pixels),
        ] {
            require(count > 0, format_args!("{key} must be at least 1"))?;
        }
        Ok(())
    }

    /// How the model is spread over GPUs and host memory.
    fn check_placement(&self, model: &ModelSpec) -> Result<(), ModelError> {
        require(
            self.gpus() <= MAX_GPUS,
            format_args!(
                "replicas and the parallel sizes multiply to over {MAX_GPUS} GPUs; lower them"
            ),
        )?;
        let layers = model.layers.len();
        require(
            self.pipeline_parallel_size as usize <= layers,
            format_args!("pipeline_parallel_size must be at most the model's {layers} layers"),
        )?;
        require(
            self.cpu_offload_gb >= 0.0,
            "cpu_offload_gb must be 0 or more",
        )
    }

    fn check_acceptance(&self) -> Result<(), ModelError> {
        let drafts = self.num_speculative_tokens;
        if let Some(rates) = &self.synthetic_acceptance_rates {
            require(
                rates.len() >= drafts as usize && are_falling_chances(rates),
                "synthetic_acceptance_rates must have a rate for each draft, falling from at most 1 to at least 0",
            )?;
        }
        if let Some(length) = self.synthetic_acceptance_length {
            // Without drafts the length is unused, so a sweep over the number of drafts may include 0.
            let is_reachable = drafts == 0 || length <= f64::from(1 + drafts);
            require(
                length >= 1.0 && is_reachable && self.synthetic_acceptance_rates.is_none(),
                "synthetic_acceptance_length must be from 1 to num_speculative_tokens + 1, and cannot go with the rates",
            )?;
        }
        Ok(())
    }

    fn check_memory(&self) -> Result<(), ModelError> {
        require_share("gpu_memory_utilization", self.gpu_memory_utilization)?;
        require_share("mem_fraction_static", self.mem_fraction_static)?;
        require_gib("weights_gib", self.weights_gib)?;
        require_gib("activations_gib", self.activations_gib)?;
        require_gib("non_torch_gib", self.non_torch_gib)?;
        require_gib("cudagraph_reserved_gib", self.cudagraph_reserved_gib)?;
        require_gib("cudagraph_used_gib", self.cudagraph_used_gib)?;
        require_gib("kv_offloading_size", self.kv_offloading_size)?;
        require(
            self.preemption_mode != PreemptionMode::Swap || self.has_host_tier(),
            "preemption_mode = \"swap\" needs a host tier to swap to; set kv_offloading_size",
        )
    }

    fn check_dtypes(&self) -> Result<(), ModelError> {
        let is_wider_than_fp8 = |dtype: Dtype| dtype.size() > Bytes(1);
        require(
            self.dtype.is_none_or(is_wider_than_fp8),
            "dtype must be bfloat16 or float32; for FP8 weights set model.quantization",
        )?;
        require(
            self.mamba_ssm_cache_dtype.is_none_or(is_wider_than_fp8),
            "mamba_ssm_cache_dtype must be bfloat16 or float32",
        )
    }

    fn check_sglang_keys(&self) -> Result<(), ModelError> {
        let has_sglang_keys = self.mem_fraction_static.is_some()
            || self.max_mamba_cache_size.is_some()
            || self.max_total_tokens.is_some();
        require(
            self.preset == Preset::Sglang || !has_sglang_keys,
            "mem_fraction_static, max_mamba_cache_size and max_total_tokens are SGLang's; set preset = \"sglang\", or remove them",
        )
    }
}

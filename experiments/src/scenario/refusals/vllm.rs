//! vLLM's own checks at start-up.

use twinfer_model::{Architecture, Dtype, EngineSettings, Preset, WeightFormat};
use twinfer_scheduler::Role;

use super::Checks;
use crate::scenario::cures::Lever;

/// What the block size of every attention backend is a multiple of.
const KERNEL_BLOCK_SIZE: u32 = 16;

impl Checks<'_> {
    pub(super) fn vllm(&mut self, defaults: &EngineSettings) {
        self.batch_limits(defaults);
        self.share_of_memory();
        self.hybrid_cache();
        self.parallelism();
        self.dtypes();
    }

    /// `SchedulerConfig.verify_max_model_len`.
    fn batch_limits(&mut self, defaults: &EngineSettings) {
        let engine = &self.group.settings.engine;
        let budget = engine.max_num_batched_tokens;
        // vLLM lowers its own default to the budget.
        if engine.max_num_seqs > budget && engine.max_num_seqs != defaults.max_num_seqs {
            self.refuse(
                "a max_num_seqs above max_num_batched_tokens",
                &[Lever::SeqsWithin(budget)],
            );
        }
        if !engine.enable_chunked_prefill && budget < engine.max_model_len {
            self.refuse(
                "a max_num_batched_tokens below max_model_len without chunked prefill",
                &[Lever::ChunkedPrefill, Lever::LargerBudget],
            );
        }
        if engine.preset == Preset::Vllm
            && engine.long_prefill_token_threshold > engine.max_model_len
        {
            self.refuse(
                "a long_prefill_token_threshold above max_model_len",
                &[Lever::NoPrefillThreshold],
            );
        }
        if !self
            .group
            .memory
            .scheduler
            .block_size
            .is_multiple_of(KERNEL_BLOCK_SIZE)
        {
            self.refuse(
                "a block_size that is no multiple of 16",
                &[Lever::BlockSizeOfWhole(KERNEL_BLOCK_SIZE)],
            );
        }
    }

    /// `request_memory`, which vLLM 0.35 skips while its cache can grow.
    fn share_of_memory(&mut self) {
        let engine = &self.group.settings.engine;
        let budget = &self.group.memory.budget;
        let asked = budget
            .total
            .scale(engine.gpu_memory_utilization.unwrap_or(0.0));
        if engine.preset == Preset::Vllm026 && asked > budget.total - budget.context {
            self.refuse(
                "a gpu_memory_utilization that leaves no room for the CUDA context",
                &[Lever::SmallerShare],
            );
        }
    }

    /// `resolve_cudagraph_mode_and_sizes`, `build_offloading_config`, `unify_hybrid_kv_cache_specs` and
    /// `validate_block_size`.
    fn hybrid_cache(&mut self) {
        if self.group.shard.gdn.is_none() {
            return;
        }
        let engine = &self.group.settings.engine;
        if let Some(message) = self.group.memory.too_few_blocks_for_graphs() {
            self.add(
                "a max_num_seqs above the pool's blocks",
                message,
                &[
                    Lever::SeqsWithin(self.group.memory.scheduler.num_blocks),
                    Lever::Eager,
                ],
            );
        }
        if engine.has_host_tier() && !engine.enable_prefix_caching {
            self.refuse(
                "a host tier for a hybrid model without prefix caching",
                &[Lever::PrefixCaching, Lever::NoHostTier],
            );
        }
        if engine.disable_hybrid_kv_cache_manager {
            self.refuse(
                "disable_hybrid_kv_cache_manager for a model with GDN layers",
                &[Lever::HybridManager],
            );
        }
        let block_size = self.group.memory.scheduler.block_size;
        let cuts_blocks = engine.max_num_batched_tokens < block_size
            || (1..block_size).contains(&engine.long_prefill_token_threshold);
        if engine.preset == Preset::Vllm026 && engine.enable_prefix_caching {
            if !engine.enable_chunked_prefill {
                self.refuse(
                    "prefix caching for a hybrid model without chunked prefill",
                    &[Lever::ChunkedPrefill, Lever::NoPrefixCaching],
                );
            } else if cuts_blocks {
                let what = format!(
                    "prefix caching for a hybrid model whose chunks are shorter than its blocks of {block_size} tokens"
                );
                self.refuse_with(
                    "chunks that are shorter than a hybrid's blocks",
                    &what,
                    &[
                        Lever::LargerBudget,
                        Lever::NoPrefillThreshold,
                        Lever::NoPrefixCaching,
                    ],
                );
            }
        }
    }

    /// `FusedMoEParallelConfig.make`, `SupportsPP` on each MTP head, and `NixlConnector.__init__`.
    fn parallelism(&mut self) {
        let engine = &self.group.settings.engine;
        let shard = &self.group.shard;
        if ![1, shard.ranks * shard.data_ranks].contains(&shard.expert_sets) {
            self.refuse(
                "expert parallelism over only some of the GPUs",
                &[Lever::ExpertParallel],
            );
        }
        if engine.pipeline_parallel_size == 1 {
            return;
        }
        let is_old = engine.preset == Preset::Vllm026;
        if engine.num_speculative_tokens > 0
            && (is_old || shard.model.architecture == Architecture::Qwen3Next)
        {
            self.refuse(
                "this model's MTP head in a pipeline",
                &[Lever::NoDrafts, Lever::NoPipeline, Lever::NewerVllm],
            );
        }
        match self.group.settings.role {
            Role::Decode => self.refuse("a pipeline on a decode worker", &[Lever::NoPipeline]),
            Role::Prefill if is_old || shard.gdn.is_some() => {
                self.refuse(
                    "a pipeline of this model on a prefill worker",
                    &[Lever::NoPipeline, Lever::NewerVllm],
                );
            }
            _ => {}
        }
    }

    /// Each format's `get_supported_act_dtypes`, `_init_kv_cache_quant`, and what the attention backends support.
    fn dtypes(&mut self) {
        let model = &self.group.shard.model;
        let precision = self.group.shard.precision;
        let has_latent = model.attention.latent.is_some();
        if precision.activations == Dtype::F32 {
            let is_quantized = model.main_format() != WeightFormat::Bf16;
            if is_quantized || has_latent || model.gdn.is_some() {
                self.refuse(
                    "float32 with quantised weights, GDN layers or latent attention",
                    &[Lever::Bfloat16],
                );
            }
        }
        let is_fp8 = matches!(precision.kv, Dtype::E4m3 | Dtype::E5m2);
        if !is_fp8 && precision.kv != precision.activations {
            self.refuse(
                "a kv_cache_dtype that is neither FP8 nor the dtype",
                &[Lever::KvAsActivations],
            );
        }
        if precision.kv == Dtype::E5m2 {
            let has_fp8_weights = matches!(
                model.main_format(),
                WeightFormat::Fp8 | WeightFormat::Fp8Block
            );
            if has_fp8_weights || has_latent {
                self.refuse(
                    "an fp8_e5m2 cache with FP8 weights or latent attention",
                    &[Lever::Fp8Kv],
                );
            }
        }
        let needs_triton = has_latent || model.architecture == Architecture::GptOss;
        if is_fp8 && needs_triton && self.group.settings.profile().device.generation() == "Ampere" {
            self.refuse(
                "an FP8 cache for this model on an Ampere GPU",
                &[Lever::KvAsActivations],
            );
        }
    }
}

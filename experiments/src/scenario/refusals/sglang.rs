//! SGLang's own checks at start-up.

use twinfer_model::{Architecture, Dtype};
use twinfer_scheduler::Role;

use super::Checks;
use crate::scenario::cures::Lever;

/// The default of `--mamba-track-interval`.
const STATE_TRACK_INTERVAL: u32 = 256;

impl Checks<'_> {
    pub(super) fn sglang(&mut self) {
        self.pages();
        self.pipeline();
        self.experts();
        let engine = &self.group.settings.engine;
        // `handle_cache_compatibility`.
        if engine.has_host_tier() && !engine.enable_prefix_caching {
            self.refuse(
                "a host tier without prefix caching",
                &[Lever::PrefixCaching, Lever::NoHostTier],
            );
        }
        let precision = self.group.shard.precision;
        if precision.kv == Dtype::F32 && precision.activations != Dtype::F32 {
            self.refuse(
                "a float32 cache beside 16-bit activations",
                &[Lever::KvAsActivations],
            );
        }
    }

    /// `check_server_args` and `validate_mamba_extra_buffer`.
    fn pages(&mut self) {
        let engine = &self.group.settings.engine;
        let page = self.group.sglang_page_size();
        if self.group.settings.role != Role::Decode
            && !engine.max_num_batched_tokens.is_multiple_of(page)
        {
            self.refuse(
                "a max_num_batched_tokens that is no multiple of block_size",
                &[Lever::BudgetOfWholeBlocks, Lever::UsualBlockSize],
            );
        }
        let saves_states = self.group.shard.gdn.is_some() && engine.enable_prefix_caching;
        if saves_states && !STATE_TRACK_INTERVAL.is_multiple_of(page) {
            self.refuse(
                "a block_size that does not divide 256 for a hybrid model with prefix caching",
                &[Lever::UsualBlockSize],
            );
        }
    }

    /// `check_pipeline_parallel_compat`, and the models whose `forward` takes a stage's input.
    fn pipeline(&mut self) {
        let engine = &self.group.settings.engine;
        if engine.pipeline_parallel_size == 1 {
            return;
        }
        if matches!(
            self.group.shard.model.architecture,
            Architecture::Qwen3Next | Architecture::Gemma3
        ) {
            self.refuse("this model in a pipeline", &[Lever::NoPipeline]);
        }
        if engine.num_speculative_tokens > 0 && self.group.settings.role != Role::Prefill {
            self.refuse(
                "MTP in a pipeline, but on a prefill worker",
                &[Lever::NoDrafts, Lever::NoPipeline],
            );
        }
        if engine.scheduler_recv_interval > 1 {
            self.refuse(
                "a scheduler_recv_interval above 1 in a pipeline",
                &[Lever::ReceiveEveryStep],
            );
        }
    }

    /// `FusedMoE.__init__`. Mixtral's attention is split over all GPUs, whatever the flags say.
    fn experts(&mut self) {
        let shard = &self.group.shard;
        let Some(moe) = shard.model.moe else {
            return;
        };
        if !moe.experts.is_multiple_of(shard.expert_sets) {
            let what = format!(
                "to deal {} experts into {} sets",
                moe.experts, shard.expert_sets
            );
            self.refuse_with(
                "experts that do not divide",
                &what,
                &[Lever::LessDataParallel, Lever::LessTensorParallel],
            );
        }
        if shard.model.architecture == Architecture::Mixtral && shard.data_ranks > 1 {
            self.refuse(
                "data-parallel attention for this model",
                &[Lever::LessDataParallel],
            );
        }
    }
}

//! What either engine refuses when it builds the model on a GPU.

use twinfer_model::layers::BlockRole;
use twinfer_model::{CutGroup, FP8_BLOCK_SIDE, Preset, WeightFormat};

use super::Checks;
use crate::scenario::cures::Lever;

const CUT_RULE: &str = "shards that cut through weights which share a scale";
/// Both engines split the groups of four-bit experts down to this, and vLLM 0.35 the blocks of FP8 experts too
/// (`moe_wna16.py`, `refine_fp8_moe_block_shape`).
const FINEST_EXPERT_GROUP: usize = 32;

impl Checks<'_> {
    /// A pool of a given size is not checked against the GPU until it is allocated. Activations and workspaces are
    /// estimates, so only what is certain counts here.
    pub(super) fn memory(&mut self) {
        let budget = &self.group.memory.budget;
        let certain = budget.weights.total() + budget.context + budget.cache;
        if certain > budget.total {
            let message = format!(
                "the weights, the CUDA context and the cache take {certain}, and the GPU has {}",
                budget.total
            );
            self.add(
                "a pool that the GPU has no room for",
                message,
                &[Lever::SmallerPool, Lever::LargerGpu],
            );
        }
    }

    pub(super) fn weights(&mut self, is_quantized_on_loading: bool) {
        self.heads_and_experts();
        // Scales that are made on loading are those of each shard.
        if is_quantized_on_loading {
            return;
        }
        let mut cuts = self.group.shard.cut_groups();
        cuts.retain(|cut| self.is_refused(cut));
        if let Some(cut) = cuts.first() {
            self.refuse_cut(cut.role, cut.whole, cut.width, cut.group);
        } else {
            self.shared_expert_over_all_ranks();
        }
    }

    /// `validate_fp8_block_shape` and the `create_weights` of each format, which SGLang has under like names.
    fn is_refused(&self, cut: &CutGroup) -> bool {
        let can_be_refined = cut.is_expert && cut.width.is_multiple_of(FINEST_EXPERT_GROUP);
        match cut.format {
            WeightFormat::Fp8Block => {
                !(can_be_refined && self.group.settings.engine.preset == Preset::Vllm)
            }
            WeightFormat::Int4 => !can_be_refined,
            WeightFormat::Nvfp4 | WeightFormat::Nvfp4A16 => !cut.is_expert,
            _ => false,
        }
    }

    /// Without an all-to-all, SGLang splits the shared expert over the data-parallel ranks too.
    fn shared_expert_over_all_ranks(&mut self) {
        let shard = &self.group.shard;
        let Some(moe) = shard.model.moe else {
            return;
        };
        let width = moe.shared_width / (shard.ranks * shard.data_ranks);
        if self.group.settings.engine.preset == Preset::Sglang
            && !self.group.has_all_to_all()
            && shard.model.formats.shared_expert == WeightFormat::Fp8Block
            && !width.is_multiple_of(FP8_BLOCK_SIDE)
        {
            self.refuse_cut(
                BlockRole::SharedExpert,
                moe.shared_width,
                width,
                FP8_BLOCK_SIDE,
            );
        }
    }

    fn refuse_cut(&mut self, role: BlockRole, whole: usize, width: usize, group: usize) {
        let part = match role {
            BlockRole::Moe => "each routed expert",
            BlockRole::SharedExpert => "the shared expert",
            BlockRole::DenseMlp => "the MLP",
            BlockRole::Gdn => "the GDN output projection",
            _ => "the attention output projection",
        };
        let what = format!(
            "a shard of {width} of the {whole} columns of {part}, since blocks of {group} share a scale"
        );
        self.refuse_with(
            CUT_RULE,
            &what,
            &[
                Lever::ExpertParallel,
                Lever::LessTensorParallel,
                Lever::LessDataParallel,
            ],
        );
    }

    /// The constructors of the vision tower's attention, and of the MoE block.
    fn heads_and_experts(&mut self) {
        let shard = &self.group.shard;
        let engine = &self.group.settings.engine;
        // vLLM 0.26 constructs a tower that it then leaves out.
        let builds_tower = !engine.language_model_only || engine.preset == Preset::Vllm026;
        if let Some(tower) = shard.model.vision
            && builds_tower
            && shard.model.attention.latent.is_none()
            && !tower.heads.is_multiple_of(shard.ranks)
        {
            let what = format!(
                "to split the vision tower's {} heads over {} GPUs",
                tower.heads, shard.ranks
            );
            self.refuse_with(
                "a vision tower whose heads do not divide",
                &what,
                &[Lever::LessTensorParallel, Lever::NoVision],
            );
        }
        if shard
            .model
            .moe
            .is_some_and(|moe| shard.ranks > moe.experts && moe.shared_width > 0)
        {
            self.refuse(
                "more tensor-parallel ranks than experts",
                &[Lever::LessTensorParallel],
            );
        }
    }
}

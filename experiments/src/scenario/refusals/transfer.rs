//! What a decode worker refuses when it first meets a prefill worker: vLLM's `_validate_remote_agent_handshake` and
//! `compute_nixl_compatibility_hash`, and SGLang's `try_ensure_parallel_info`.

use twinfer_model::Preset;

use super::Checks;
use crate::scenario::cures::Lever;
use crate::scenario::group::GroupPlan;

impl Checks<'_> {
    pub(super) fn transfer_from(&mut self, prefill: &GroupPlan) {
        let decode = self.group;
        let preset = decode.settings.engine.preset;
        if preset != prefill.settings.engine.preset {
            self.refuse(
                "caches from another engine or version",
                &[Lever::AsPrefill("preset")],
            );
            return;
        }
        let [sent, kept] = [prefill, decode].map(|group| group.shard.precision);
        if (sent.kv, sent.activations) != (kept.kv, kept.activations) {
            let what = format!(
                "caches in {} with activations in {}, where it has {} and {}",
                sent.kv, sent.activations, kept.kv, kept.activations
            );
            self.refuse_with(
                "caches in another format than its own",
                &what,
                &[
                    Lever::AsPrefill("kv_cache_dtype"),
                    Lever::AsPrefill("dtype"),
                ],
            );
        }
        let [senders, receivers] = [prefill, decode].map(|group| group.shard.ranks);
        if !senders.is_multiple_of(receivers) && !receivers.is_multiple_of(senders) {
            self.refuse(
                "prefill and decode workers of which neither's TP size divides the other's",
                &[Lever::AsPrefill("tensor_parallel_size")],
            );
        }
        match preset {
            Preset::Sglang => self.sglang_transfer_from(prefill),
            _ => self.vllm_transfer_from(prefill),
        }
    }

    fn sglang_transfer_from(&mut self, prefill: &GroupPlan) {
        if self.group.sglang_page_size() != prefill.sglang_page_size() {
            self.refuse(
                "caches with another block_size than its own",
                &[Lever::AsPrefill("block_size")],
            );
        }
        let stages = self.group.settings.engine.pipeline_parallel_size;
        if ![1, prefill.settings.engine.pipeline_parallel_size].contains(&stages) {
            self.refuse(
                "a decode worker whose pipeline is not that of the prefill workers",
                &[Lever::NoPipeline],
            );
        }
    }

    fn vllm_transfer_from(&mut self, prefill: &GroupPlan) {
        let decode = self.group;
        let model = &decode.shard.model;
        let is_hybrid = model.gdn.is_some();
        let drafts = |group: &GroupPlan| group.settings.engine.num_speculative_tokens > 0;
        let counts_drafts = decode.settings.engine.preset == Preset::Vllm || !is_hybrid;
        if counts_drafts && drafts(prefill) != drafts(decode) {
            self.refuse(
                "MTP on only one of prefill and decode",
                &[Lever::DraftsOnBoth],
            );
        }
        if is_hybrid {
            return;
        }
        let senders = prefill.shard.ranks;
        let copies_heads = senders > model.attention.heads.kv && model.attention.latent.is_none();
        if copies_heads && senders > decode.shard.ranks {
            self.refuse(
                "prefill workers with a TP size above both the decode workers' and the KV heads",
                &[Lever::AsPrefill("tensor_parallel_size")],
            );
        }
        if !block_size(decode).is_multiple_of(block_size(prefill)) {
            self.refuse(
                "a decode block_size that is no multiple of the prefill one",
                &[Lever::AsPrefill("block_size")],
            );
        }
    }
}

fn block_size(group: &GroupPlan) -> u32 {
    group.memory.scheduler.block_size
}

/// A hybrid's blocks grow with its states, and so differ between TP sizes. Whether vLLM can then move them depends on
/// the attention backend, which is not modelled.
pub(in crate::scenario) fn doubt_of_transfer(groups: &[GroupPlan]) -> Option<String> {
    let [prefill, decode] = groups else {
        return None;
    };
    let [sent, kept] = [prefill, decode].map(block_size);
    let shares_pool = decode.shard.gdn.is_some() && decode.settings.engine.preset != Preset::Sglang;
    (shares_pool && sent != kept).then(|| {
        format!(
            "the blocks have {sent} tokens in prefill and {kept} in decode, which vLLM's NIXL connector may refuse at the first \
             request; engine.block_size={} makes them equal",
            sent.max(kept)
        )
    })
}

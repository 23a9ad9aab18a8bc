//! An estimate of the most memory that activations take, which vLLM measures with a dummy pass at start-up.

use super::device::DeviceMemory;
use crate::graphs::SGLANG_MAX_GRAPH_BATCH;
use crate::{Bytes, Dtype, EngineSettings, Preset, Shard, Vision};

/// Buffers of the model's hidden size that are taken to be live throughout a layer, such as the residual.
const HIDDEN_BUFFERS: usize = 4;
/// A gated MLP holds its gate, its up projection and their product.
const GATED_MLP_BUFFERS: usize = 3;
/// A mixer is taken to hold its projections twice, before and after it has worked on them.
const MIXER_BUFFERS: usize = 2;
/// The same counts in the vision tower, whose MLP has no gate.
const TOWER_HIDDEN_BUFFERS: usize = 6;
const TOWER_MLP_BUFFERS: usize = 2;

/// The language model, the sampler and the vision tower run one after another, so the largest of them counts. Encoded
/// images are kept beside them.
pub(super) fn peak(shard: &Shard, settings: &EngineSettings, device: &DeviceMemory) -> Bytes {
    let mut peak = language_model_peak(shard, settings);
    if shard.is_last {
        peak = peak.max(sampler_peak(shard, settings, device));
    }
    if let Some(tower) = &shard.model.vision
        && shard.is_first
        && !settings.language_model_only
    {
        peak = peak.max(tower_peak(tower, shard, settings)) + encoder_cache(shard, settings);
    }
    peak
}

/// A step at the full token budget, in the widest part of a layer.
fn language_model_peak(shard: &Shard, settings: &EngineSettings) -> Bytes {
    let attention = MIXER_BUFFERS * shard.attention.projected();
    let gdn = shard
        .gdn
        .map_or(0, |gdn| MIXER_BUFFERS * (gdn.channels() + gdn.values()));
    let dense_mlp = GATED_MLP_BUFFERS * shard.mlp_width;
    let widest = attention.max(gdn).max(dense_mlp).max(moe_width(shard));
    let per_token = HIDDEN_BUFFERS * shard.model.hidden + widest;
    shard.precision.activations.size() * per_token * settings.max_num_batched_tokens as usize
}

/// The numbers that an MoE layer holds for each of this rank's tokens.
fn moe_width(shard: &Shard) -> usize {
    let Some(moe) = shard.moe else {
        return 0;
    };
    // The experts serve the tokens of every data-parallel rank, and each set of experts gets an equal part.
    let per_routed_token = GATED_MLP_BUFFERS * moe.width + shard.model.hidden;
    let routed = shard.data_ranks * moe.top_k * per_routed_token / shard.expert_sets;
    routed + GATED_MLP_BUFFERS * moe.shared_width
}

/// The logits when as many requests run as can.
fn sampler_peak(shard: &Shard, settings: &EngineSettings, device: &DeviceMemory) -> Bytes {
    let requests = match settings.preset {
        // vLLM's dummy pass samples for `max_num_seqs` requests.
        Preset::Vllm | Preset::Vllm026 => settings.max_num_seqs,
        // SGLang's `max_num_seqs` is a loose cap, which its graphs stop short of.
        Preset::Sglang => settings.max_num_seqs.min(SGLANG_MAX_GRAPH_BATCH),
    };
    // Drafts count as one more row, however many there are.
    let rows_per_request = if settings.num_speculative_tokens > 0 {
        2
    } else {
        1
    };
    let rows = requests
        .saturating_mul(rows_per_request)
        .min(settings.max_num_batched_tokens);
    let logits = Dtype::F32.size() * shard.model.vocab * rows as usize;
    logits.scale(device.logit_copies)
}

/// vLLM profiles the tower with the largest image, or with as many smaller ones as the token budget holds.
fn tower_peak(tower: &Vision, shard: &Shard, settings: &EngineSettings) -> Bytes {
    let max_pixels = tower
        .fixed_side
        .map_or(settings.max_pixels, |side| side * side);
    let largest_image = max_pixels as usize / (tower.patch * tower.patch);
    let patches_in_budget = settings.max_num_batched_tokens as usize * tower.merge * tower.merge;
    let images_per_step = settings.encoder_batch_size.unwrap_or(u32::MAX) as usize;
    let patches = patches_in_budget
        .max(largest_image)
        .min(largest_image * images_per_step);
    let per_patch =
        TOWER_HIDDEN_BUFFERS * tower.hidden + TOWER_MLP_BUFFERS * tower.mlp_width / shard.ranks;
    shard.precision.activations.size() * patches * per_patch
}

fn encoder_cache(shard: &Shard, settings: &EngineSettings) -> Bytes {
    let tokens = settings.encoder_cache_tokens() as usize;
    shard.precision.activations.size() * tokens * shard.model.hidden
}

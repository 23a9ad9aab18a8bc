//! Each engine's rule for how much memory the cache gets.

use serde::{Deserialize, Serialize};

use super::Weights;
use crate::{Bytes, Dtype, EngineSettings, Graphs, ModelError, Preset, Shard};

/// A GPU's memory, and what software takes of it whatever the model. Profiles give the figures and their sources.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DeviceMemory {
    /// What CUDA reports as the total.
    pub total_gib: f64,
    /// The CUDA context.
    pub context_gib: f64,
    /// Library workspaces on a single GPU.
    pub non_torch_gib: f64,
    /// Communication buffers, for each doubling of the GPUs.
    pub non_torch_gib_per_doubling: f64,
    /// The buffers of the all-to-all, where there is one.
    pub all_to_all_gib: f64,
    /// What its workspace adds to captured graphs.
    pub all_to_all_graph_gib: f64,
    /// What capture takes, per graph and layer.
    pub graph_mib_per_layer: f64,
    /// How far vLLM's estimate of that lies above it, as a share.
    pub graph_overestimate: f64,
    /// Float32 copies of the logits that sampling holds at once.
    pub logit_copies: f64,
}

impl DeviceMemory {
    /// What CUDA reports as the total.
    pub fn total(&self) -> Bytes {
        Bytes::from_gib(self.total_gib)
    }
}

/// Where one GPU's memory goes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Budget {
    /// The GPU's memory.
    pub total: Bytes,
    /// The weights.
    pub weights: Weights,
    /// The CUDA context.
    pub context: Bytes,
    /// Library workspaces and communication buffers.
    pub non_torch: Bytes,
    /// The peak of activations, in a step at the full token budget.
    pub activations: Bytes,
    /// What the engine sets aside for graphs before it captures them.
    pub graphs_reserved: Bytes,
    /// What capture really takes.
    pub graphs_used: Bytes,
    /// What is left for KV and GDN state.
    pub cache: Bytes,
}

impl Budget {
    pub(super) fn new(
        shard: &Shard,
        settings: &EngineSettings,
        device: &DeviceMemory,
        graphs: &Graphs,
    ) -> Result<Self, ModelError> {
        let exchanging = f64::from(shard.data_ranks > 1);
        let captured =
            Bytes::from_mib(device.graph_mib_per_layer) * shard.model.layers.len() * graphs.count()
                + Bytes::from_gib(exchanging * device.all_to_all_graph_gib) * graphs.count().min(1);
        let given = |gib: Option<f64>| gib.filter(|_| graphs.count() > 0).map(Bytes::from_gib);
        let graphs_used = given(settings.cudagraph_used_gib).unwrap_or(captured);
        let doublings = ((shard.ranks * shard.data_ranks) as f64).log2();
        let mut budget = Self {
            total: device.total(),
            weights: Weights::new(shard, settings),
            context: Bytes::from_gib(device.context_gib),
            non_torch: Bytes::from_gib(
                device.non_torch_gib
                    + device.non_torch_gib_per_doubling * doublings
                    + exchanging * device.all_to_all_gib,
            ),
            activations: activation_peak(shard, settings, device),
            graphs_reserved: (given(settings.cudagraph_reserved_gib))
                .unwrap_or(captured.scale(1.0 + device.graph_overestimate)),
            graphs_used,
            cache: Bytes(0),
        };
        if budget.weights.total() >= budget.total {
            return Err(budget.does_not_fit(budget.total));
        }
        budget.cache = match settings.kv_cache_memory_bytes {
            Some(bytes) => bytes,
            // The caller replaces this by what the blocks take.
            None if settings.num_gpu_blocks_override.is_some() => budget.unclaimed(),
            None if settings.preset == Preset::Sglang => {
                budget.sglang_rule(shard, settings, graphs)?
            }
            None => budget.vllm_rule(settings)?,
        };
        Ok(budget)
    }

    /// Everything that is in use at the peak.
    pub fn claimed(&self) -> Bytes {
        self.weights.total()
            + self.context
            + self.non_torch
            + self.activations
            + self.graphs_used
            + self.cache
    }

    /// What is never used.
    pub fn unclaimed(&self) -> Bytes {
        self.total - self.claimed()
    }

    fn does_not_fit(&self, budget: Bytes) -> ModelError {
        ModelError::DoesNotFit {
            weights: self.weights.total(),
            other: self.non_torch + self.activations,
            budget,
        }
    }

    fn vllm_rule(&self, settings: &EngineSettings) -> Result<Bytes, ModelError> {
        let allowed = self
            .total
            .scale(settings.gpu_memory_utilization.unwrap_or(1.0));
        let (reserved, used) = (self.graphs_reserved, self.graphs_used);
        let left = allowed - self.weights.total() - self.non_torch - self.activations;
        if left == Bytes(0) {
            return Err(self.does_not_fit(allowed));
        }
        if left <= reserved {
            return Err(ModelError::GraphsLeaveNoPool {
                reserved,
                used,
                left,
            });
        }
        let profiled = left - reserved;
        let spare = self.total - allowed - self.context;
        if settings.preset == Preset::Vllm026 {
            let runs_out = used > reserved + spare;
            return if runs_out {
                Err(ModelError::CaptureRunsOut {
                    reserved,
                    used,
                    spare,
                })
            } else {
                Ok(profiled)
            };
        }
        // 0.35 commits the cache after capture, so it sees what graphs really took, and keeps a margin.
        let held = self.weights.total() + self.context + self.non_torch + used;
        let margin = Bytes::from_gib(1.0).max(self.activations.scale(0.75));
        match (allowed - held).min(self.total - held - margin) - self.activations {
            Bytes(0) if used > reserved => Err(ModelError::CaptureRunsOut {
                reserved,
                used,
                spare,
            }),
            Bytes(0) => Err(self.does_not_fit(allowed - self.context - used)),
            measured => Ok(measured.min(profiled)),
        }
    }

    /// The static share covers weights and pools only; activations and graphs live in the rest.
    fn sglang_rule(
        &self,
        shard: &Shard,
        settings: &EngineSettings,
        graphs: &Graphs,
    ) -> Result<Bytes, ModelError> {
        let fraction = settings
            .mem_fraction_static
            .or(settings.gpu_memory_utilization)
            .unwrap_or_else(|| {
                let largest_graph = graphs.full_sizes().last().copied().unwrap_or(0);
                let mib = 512.0
                    + 1.5 * f64::from(settings.max_num_batched_tokens)
                    + 2.0 * f64::from(largest_graph);
                let least = Bytes::from_gib(if self.total.gib() > 60.0 { 10.0 } else { 0.0 });
                let kept_back = Bytes::from_mib(mib + 128.0 * shard.ranks as f64).max(least);
                let for_images = if self.weights.vision > Bytes(0) {
                    0.95
                } else {
                    1.0
                };
                (self.total - kept_back).gib() / self.total.gib() * for_images
            });
        let free_before_loading = self.total - self.context - self.non_torch;
        let fixed = free_before_loading.scale(fraction);
        let spare = free_before_loading - fixed;
        if self.graphs_used > spare {
            return Err(ModelError::CaptureRunsOut {
                reserved: Bytes(0),
                used: self.graphs_used,
                spare,
            });
        }
        Some(fixed - self.weights.total())
            .filter(|&pools| pools > Bytes(0))
            .ok_or_else(|| self.does_not_fit(fixed))
    }
}

/// The trunk, the sampler and the vision tower run one after another, so the largest of them counts. Encoded images
/// are kept beside them.
fn activation_peak(shard: &Shard, settings: &EngineSettings, device: &DeviceMemory) -> Bytes {
    let (model, number) = (&shard.model, shard.precision.activations.size());
    let routed = shard.moe.map_or(0, |moe| {
        shard.data_ranks * moe.top_k * (3 * moe.width + model.hidden) / shard.expert_sets
            + 3 * moe.shared_width
    });
    let mixer = shard
        .gdn
        .map_or(0, |gdn| 2 * (gdn.channels() + gdn.values()))
        .max(2 * shard.attention.projected());
    let per_token = 4 * model.hidden + routed.max(3 * shard.mlp_width).max(mixer);
    let trunk = number * per_token * settings.max_num_batched_tokens as usize;

    // vLLM samples for every seat in its dummy pass. SGLang's seats are a loose cap, which its graphs stop short of.
    let seats = if settings.preset == Preset::Sglang {
        settings.max_num_seqs.min(512)
    } else {
        settings.max_num_seqs
    };
    let rows = seats
        .saturating_mul(1 + settings.num_speculative_tokens.min(1))
        .min(settings.max_num_batched_tokens);
    let sampler = (Dtype::F32.size() * model.vocab * rows as usize).scale(device.logit_copies)
        * usize::from(shard.is_last);

    // vLLM profiles the tower with the largest image, or as many smaller ones as the budget holds.
    let tower = model
        .vision
        .filter(|_| shard.is_first && !settings.language_model_only);
    let (encoding, encoded) = tower.map_or_else(Default::default, |tower| {
        let patches = settings.max_pixels as usize / (tower.patch * tower.patch);
        let budget = settings.max_num_batched_tokens as usize * tower.merge * tower.merge;
        let patches = budget
            .max(patches)
            .min(patches * settings.encoder_batch_size.unwrap_or(u32::MAX) as usize);
        let cached = settings.scheduler_config().encoder_cache_size as usize;
        (
            number * patches * (6 * tower.hidden + 2 * tower.mlp_width / shard.ranks),
            number * cached * model.hidden,
        )
    });
    trunk.max(sampler).max(encoding) + encoded
}

use std::ops::Range;

use crate::{
    Attention, Bytes, Dtype, EngineSettings, Gdn, Heads, Layer, Mixer, Mlp, ModelError, ModelSpec,
    Moe, Weights,
};

/// The number formats of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Precision {
    /// Activations, and the convolution's state.
    pub activations: Dtype,
    /// Cached keys and values.
    pub kv: Dtype,
    /// The recurrent state.
    pub state: Dtype,
}

/// One GPU's share of a model.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Shard {
    /// The model, at its whole width. In a [stage](Shard::stages) it has only that stage's layers.
    pub model: ModelSpec,
    /// GPUs that split each layer.
    pub ranks: usize,
    /// The number formats.
    pub precision: Precision,
    /// This rank's attention heads. Once there are more ranks than KV heads those are copied, so more ranks save no
    /// KV memory.
    pub attention: Attention,
    /// This rank's GDN heads.
    pub gdn: Option<Gdn>,
    /// This rank's slice of a dense MLP.
    pub mlp_width: usize,
    /// All the experts, at the width of this rank's slices.
    pub moe: Option<Moe>,
    /// This rank's rows of the embedding and the head.
    pub vocab: usize,
    /// Groups of `ranks` GPUs that each have requests of their own, share the experts, and so step together.
    pub data_ranks: usize,
    /// The sets into which whole experts are dealt; this rank has one.
    pub expert_sets: usize,
    /// The share of the experts, or of a dense model's MLPs, that stays in host memory.
    pub offloaded: f64,
    /// Whether it has the first layers, and so the embedding and the vision tower.
    pub is_first: bool,
    /// Whether it has the last, and so the head and the MTP head.
    pub is_last: bool,
}

/// The first thing that `ranks` GPUs cannot split.
fn indivisible(model: &ModelSpec, ranks: usize) -> Option<(usize, &'static str)> {
    let heads = model.attention.heads;
    let copied_evenly = ranks.is_multiple_of(heads.kv);
    let parts = [
        (heads.query, "attention heads"),
        (if copied_evenly { 0 } else { heads.kv }, "KV heads"),
        (model.gdn.map_or(0, |gdn| gdn.key_heads), "GDN key heads"),
        (model.mlp_width, "MLP columns"),
        (
            model.moe.map_or(0, |moe| moe.shared_width),
            "columns of the shared expert",
        ),
    ];
    parts
        .into_iter()
        .find(|(count, _)| !count.is_multiple_of(ranks))
}

/// Into how many sets the experts are dealt, and into how many slices each is cut, over `gpus`.
fn split_experts(
    model: &ModelSpec,
    settings: &EngineSettings,
    gpus: usize,
) -> Result<(usize, usize), ModelError> {
    let asked = settings
        .expert_parallel_size
        .map(|sets| sets as usize)
        .or(settings.enable_expert_parallel.then_some(gpus));
    let refuse = |text: String| Err(ModelError::Setting(text));
    match (model.moe, asked.unwrap_or(1)) {
        (None, 1) if !settings.enable_expert_parallel => Ok((1, 1)),
        (None, _) => {
            refuse("enable_expert_parallel needs a model with experts; turn it off".into())
        }
        (_, sets) if !gpus.is_multiple_of(sets) => refuse(format!(
            "expert_parallel_size {sets} must divide tensor_parallel_size x data_parallel_size, which is {gpus}"
        )),
        (Some(Moe { experts, .. }), sets) if sets > experts => refuse(format!(
            "enable_expert_parallel cannot deal {experts} experts out to {sets} GPUs; use fewer"
        )),
        (Some(Moe { width, .. }), sets) if !width.is_multiple_of(gpus / sets) => {
            Err(ModelError::Indivisible {
                key: "without enable_expert_parallel, tensor_parallel_size x data_parallel_size",
                ranks: gpus / sets,
                count: width,
                what: "columns of an expert",
                allowed: (1..=64)
                    .filter(|&slices| width.is_multiple_of(slices))
                    .collect(),
            })
        }
        (_, sets) => Ok((sets, gpus / sets)),
    }
}

impl Shard {
    /// Splits a model as `settings` ask.
    pub fn new(model: &ModelSpec, settings: &EngineSettings) -> Result<Self, ModelError> {
        settings.validate(model)?;
        let (ranks, heads) = (
            settings.tensor_parallel_size as usize,
            model.attention.heads,
        );
        if let Some((count, what)) = indivisible(model, ranks) {
            let allowed = (1..=heads.query)
                .filter(|&ranks| indivisible(model, ranks).is_none())
                .collect();
            return Err(ModelError::Indivisible {
                key: "tensor_parallel_size",
                ranks,
                count,
                what,
                allowed,
            });
        }
        let data_ranks = if model.moe.is_some() {
            settings.data_parallel_size as usize
        } else {
            1
        };
        let (expert_sets, slices) = split_experts(model, settings, ranks * data_ranks)?;
        // Tokens are dealt out for the all-to-all, and the shared expert takes them where they are.
        let shared_slices = if data_ranks > 1 && expert_sets > 1 {
            1
        } else {
            ranks
        };
        let activations = settings.dtype.unwrap_or(Dtype::Bf16);
        let precision = Precision {
            activations,
            kv: settings.kv_cache_dtype.unwrap_or(activations),
            state: settings
                .mamba_ssm_cache_dtype
                .or(model.state_dtype)
                .unwrap_or(activations),
        };
        let heads = Heads {
            query: heads.query / ranks,
            kv: (heads.kv / ranks).max(1),
            dim: heads.dim,
        };
        let split_gdn = |gdn: Gdn| Gdn {
            key_heads: gdn.key_heads / ranks,
            value_heads: gdn.value_heads / ranks,
            ..gdn
        };
        let mut shard = Self {
            model: model.clone(),
            ranks,
            precision,
            attention: Attention {
                heads,
                ..model.attention.clone()
            },
            gdn: model.gdn.map(split_gdn),
            mlp_width: model.mlp_width / ranks,
            moe: model.moe.map(|moe| Moe {
                width: moe.width / slices,
                shared_width: moe.shared_width / shared_slices,
                ..moe
            }),
            vocab: model.vocab.div_ceil(ranks),
            data_ranks,
            expert_sets,
            offloaded: 0.0,
            is_first: true,
            is_last: true,
        };
        let movable = Weights::new(&shard, settings).movable().gib()
            / f64::from(settings.pipeline_parallel_size);
        shard.offloaded = (settings.cpu_offload_gb / movable).min(1.0);
        Ok(shard)
    }

    /// The shards of a pipeline. As in vLLM, layers that are left over go to the stages before the last, backwards.
    pub fn stages(&self, count: u32) -> Vec<Self> {
        let (count, mut rest) = (count as usize, &self.model.layers[..]);
        let (each, extra) = (rest.len() / count, rest.len() % count);
        let stage = |index: usize| {
            let layers = rest
                .split_off(..each + usize::from((1..=extra).contains(&(count - 1 - index))))
                .unwrap_or_default();
            Self {
                is_first: index == 0,
                is_last: index + 1 == count,
                ..self.with_layers(layers.into())
            }
        };
        (0..count).map(stage).collect()
    }

    /// The MTP head, as a model of its own.
    pub fn drafter(&self) -> Self {
        let layer = Layer {
            mixer: Mixer::Attention,
            mlp: if self.moe.is_some() {
                Mlp::Moe
            } else {
                Mlp::Dense
            },
        };
        Self {
            is_first: true,
            is_last: true,
            offloaded: 0.0,
            ..self.with_layers(vec![layer; self.model.mtp_layers.min(1)])
        }
    }

    fn with_layers(&self, layers: Vec<Layer>) -> Self {
        Self {
            model: ModelSpec {
                layers,
                ..self.model.clone()
            },
            ..self.clone()
        }
    }

    /// The experts in one set. Where they do not divide evenly the first sets have one more.
    pub(crate) fn experts_in_set(&self, set: usize) -> Range<usize> {
        let count = self.moe.map_or(0, |moe| moe.experts);
        let start =
            |set: usize| set * (count / self.expert_sets) + set.min(count % self.expert_sets);
        start(set)..start(set + 1)
    }

    /// A rank's experts, and which slice of each it has.
    pub fn experts_of(&self, rank: usize) -> (Range<usize>, usize) {
        let slices = self.ranks * self.data_ranks / self.expert_sets;
        (self.experts_in_set(rank / slices), rank % slices)
    }

    /// A rank's rows of the embedding and the head. The last rank may have fewer.
    pub fn words_of(&self, rank: usize) -> Range<usize> {
        self.model.vocab.min(rank * self.vocab)..self.model.vocab.min((rank + 1) * self.vocab)
    }

    /// A rank's KV heads.
    pub fn kv_heads_of(&self, rank: usize) -> Range<usize> {
        let first = rank * self.model.attention.heads.kv / self.ranks;
        first..first + self.attention.heads.kv
    }

    /// A rank's outputs of a matrix of the vision tower.
    pub fn tower_rows_of(&self, rank: usize, rows: usize) -> Range<usize> {
        rank * rows / self.ranks..(rank + 1) * rows / self.ranks
    }

    /// Layers that have a KV cache; the MTP head is one, if it drafts.
    pub fn cached_layers(&self, drafts: u32) -> usize {
        self.model.mixers(Mixer::Attention)
            + self.model.mtp_layers * usize::from(drafts > 0 && self.is_last)
    }

    /// One token's keys and values in one attention layer.
    pub fn kv_bytes_per_token(&self) -> Bytes {
        self.precision.kv.size() * 2 * self.attention.heads.kv * self.attention.heads.dim
    }

    /// One request's state in one GDN layer. Each draft token lengthens the convolution's window.
    pub fn state_bytes(&self, drafts: u32) -> Bytes {
        self.gdn.map_or(Bytes(0), |gdn| {
            let window = gdn.conv_kernel - 1 + drafts as usize;
            self.precision.activations.size() * gdn.channels() * window
                + self.precision.state.size() * gdn.state_len()
        })
    }
}

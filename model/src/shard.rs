use crate::{Attention, Bytes, Dtype, EngineSettings, Gdn, Heads, ModelError, ModelSpec, Moe};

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
    /// The whole model.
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
    /// This rank's slice of every expert.
    pub moe: Option<Moe>,
    /// This rank's rows of the embedding and the head.
    pub vocab: usize,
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
        (model.moe.map_or(0, |moe| moe.width), "columns of an expert"),
        (model.moe.map_or(0, |moe| moe.shared_width), "columns of the shared expert"),
    ];
    parts.into_iter().find(|(count, _)| !count.is_multiple_of(ranks))
}

impl Shard {
    /// Splits a model as `settings` ask.
    pub fn new(model: &ModelSpec, settings: &EngineSettings) -> Result<Self, ModelError> {
        settings.validate(model)?;
        let (ranks, heads) = (settings.tensor_parallel_size as usize, model.attention.heads);
        if let Some((count, what)) = indivisible(model, ranks) {
            let allowed = (1..=heads.query).filter(|&ranks| indivisible(model, ranks).is_none()).collect();
            return Err(ModelError::Indivisible { ranks, count, what, allowed });
        }
        let activations = settings.dtype.unwrap_or(Dtype::Bf16);
        let precision = Precision {
            activations,
            kv: settings.kv_cache_dtype.unwrap_or(activations),
            state: settings.mamba_ssm_cache_dtype.or(model.state_dtype).unwrap_or(activations),
        };
        let heads = Heads { query: heads.query / ranks, kv: (heads.kv / ranks).max(1), dim: heads.dim };
        let split_gdn =
            |gdn: Gdn| Gdn { key_heads: gdn.key_heads / ranks, value_heads: gdn.value_heads / ranks, ..gdn };
        Ok(Self {
            model: model.clone(),
            ranks,
            precision,
            attention: Attention { heads, ..model.attention.clone() },
            gdn: model.gdn.map(split_gdn),
            mlp_width: model.mlp_width / ranks,
            moe: model.moe.map(|moe| Moe { width: moe.width / ranks, shared_width: moe.shared_width / ranks, ..moe }),
            vocab: model.vocab.div_ceil(ranks),
        })
    }

    /// One token's keys and values in one attention layer.
    pub fn kv_bytes_per_token(&self) -> Bytes {
        self.precision.kv.size() * 2 * self.attention.heads.kv * self.attention.heads.dim
    }

    /// One request's state in one GDN layer. Each draft token lengthens the convolution's window.
    pub fn state_bytes(&self, drafts: u32) -> Bytes {
        self.gdn.map_or(Bytes(0), |gdn| {
            let window = gdn.conv_kernel - 1 + drafts as usize;
            self.precision.activations.size() * gdn.channels() * window + self.precision.state.size() * gdn.state_len()
        })
    }
}

use crate::WeightFormat::Bf16;
use crate::{Bytes, EngineSettings, Layer, Mixer, Mlp, Shard, Vision};

/// The weights that one GPU holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Weights {
    /// The embedding, the head and the norms.
    pub embeddings: Bytes,
    /// Attention layers.
    pub attention: Bytes,
    /// GDN layers.
    pub gdn: Bytes,
    /// Dense MLPs, routers and shared experts.
    pub mlp: Bytes,
    /// Routed experts.
    pub experts: Bytes,
    /// The MTP head, which is loaded only if it is used.
    pub mtp: Bytes,
    /// The vision tower.
    pub vision: Bytes,
    /// What of the experts or the MLPs stays in host memory.
    pub offloaded: Bytes,
}

impl Weights {
    /// Counts them from the shapes.
    pub fn new(shard: &Shard, settings: &EngineSettings) -> Self {
        let (model, hidden) = (&shard.model, shard.model.hidden);
        let only = |held: bool, bytes: Bytes| if held { bytes } else { Bytes(0) };
        let tables =
            usize::from(shard.is_first) + usize::from(shard.is_last && !(shard.is_first && model.tied_embeddings));
        let mlp_kind = if shard.moe.is_some() { Mlp::Moe } else { Mlp::Dense };
        let mtp_layer = mixer(shard, Mixer::Attention) + mlp(shard, mlp_kind) + experts(shard) + Bf16.size(2, hidden);
        let mtp = mtp_layer * model.mtp_layers + Bf16.size((2 * hidden).div_ceil(shard.ranks) + 3, hidden);
        let tower = model.vision.map_or(Bytes(0), |tower| vision(tower, hidden).scale(1.0 / shard.ranks as f64));
        let mut weights = Self {
            embeddings: Bf16.size(tables * shard.vocab + 2 * model.layers.len() + usize::from(shard.is_last), hidden),
            attention: mixer(shard, Mixer::Attention) * model.mixers(Mixer::Attention),
            gdn: mixer(shard, Mixer::Gdn) * model.mixers(Mixer::Gdn),
            mlp: model.layers.iter().map(|layer: &Layer| mlp(shard, layer.mlp)).sum(),
            experts: experts(shard) * model.mlps(Mlp::Moe),
            mtp: only(shard.is_last && settings.num_speculative_tokens > 0, mtp),
            vision: only(shard.is_first && !settings.language_model_only, tower),
            offloaded: Bytes(0),
        };
        weights.offloaded = weights.movable().scale(shard.offloaded);
        weights
    }

    /// What can be offloaded.
    pub(crate) fn movable(&self) -> Bytes {
        if self.experts > Bytes(0) { self.experts } else { self.mlp }
    }

    /// All that are on the GPU.
    pub fn total(&self) -> Bytes {
        self.embeddings + self.attention + self.gdn + self.mlp + self.experts + self.mtp + self.vision - self.offloaded
    }
}

fn mixer(shard: &Shard, mixer: Mixer) -> Bytes {
    let (hidden, formats, heads) = (shard.model.hidden, shard.model.formats, shard.attention.heads);
    match (mixer, shard.gdn) {
        (Mixer::Attention, _) => {
            formats.attention.size(shard.attention.projected() + heads.query * heads.dim, hidden)
                + Bf16.size(2 * usize::from(shard.attention.qk_norm), heads.dim)
        }
        (Mixer::Gdn, Some(gdn)) => {
            formats.gdn.size(gdn.channels() + 2 * gdn.values(), hidden)
                + Bf16.size(2 * gdn.value_heads, hidden + 1)
                + Bf16.size(1, gdn.value_dim)
                + Bf16.size(gdn.channels(), gdn.conv_kernel)
        }
        (Mixer::Gdn, None) => Bytes(0),
    }
}

/// Everything of one layer's MLP but the routed experts. Every rank has the whole router.
fn mlp(shard: &Shard, mlp: Mlp) -> Bytes {
    let (hidden, formats) = (shard.model.hidden, shard.model.formats);
    match shard.moe.filter(|_| mlp == Mlp::Moe) {
        Some(moe) => {
            Bf16.size(moe.experts + moe.shared_width.min(1), hidden)
                + formats.shared_expert.size(3 * moe.shared_width, hidden)
        }
        None => formats.mlp.size(3 * shard.mlp_width, hidden),
    }
}

fn experts(shard: &Shard) -> Bytes {
    shard.moe.map_or(Bytes(0), |moe| {
        shard.model.formats.experts.size(3 * moe.width, shard.model.hidden) * shard.experts_in_set(0).len()
    })
}

fn vision(tower: Vision, text_hidden: usize) -> Bytes {
    let merged = tower.hidden * tower.merge * tower.merge;
    Bf16.size(4 * tower.hidden + 2 * tower.mlp_width, tower.hidden) * tower.depth
        + Bf16.size(3 * tower.frames * tower.patch * tower.patch, tower.hidden)
        + Bf16.size(merged + text_hidden, merged)
}

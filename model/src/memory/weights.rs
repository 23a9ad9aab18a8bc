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
    /// Counts those of the first rank, which has the most experts and words.
    pub fn new(shard: &Shard, settings: &EngineSettings) -> Self {
        Self::of_rank(shard, settings, 0)
    }

    /// Counts one rank's from the shapes. Norms and other small tensors count 2 bytes to a number, as they are stored,
    /// and of the vision tower only the matrices count.
    pub fn of_rank(shard: &Shard, settings: &EngineSettings, rank: usize) -> Self {
        let (model, hidden) = (&shard.model, shard.model.hidden);
        let only = |held: bool, bytes: Bytes| if held { bytes } else { Bytes(0) };
        let tables = usize::from(shard.is_first)
            + usize::from(shard.is_last && !(shard.is_first && model.tied_embeddings));
        let mlp_kind = if shard.moe.is_some() {
            Mlp::Moe
        } else {
            Mlp::Dense
        };
        let mtp_layer = mixer(shard, Mixer::Attention)
            + mlp(shard, mlp_kind)
            + experts(shard, rank)
            + Bf16.size(2, hidden);
        let mtp = mtp_layer * model.mtp_layers
            + Bf16.size((2 * hidden).div_ceil(shard.ranks) + 3, hidden);
        let tower = model
            .vision
            .map_or(Bytes(0), |tower| vision(tower, shard, rank));
        let mut weights = Self {
            embeddings: Bf16.size(
                tables * shard.words_of(rank).len()
                    + 2 * model.layers.len()
                    + usize::from(shard.is_last),
                hidden,
            ),
            attention: mixer(shard, Mixer::Attention) * model.mixers(Mixer::Attention),
            gdn: mixer(shard, Mixer::Gdn) * model.mixers(Mixer::Gdn),
            mlp: model
                .layers
                .iter()
                .map(|layer: &Layer| mlp(shard, layer.mlp))
                .sum(),
            experts: experts(shard, rank) * model.mlps(Mlp::Moe),
            mtp: only(shard.is_last && settings.num_speculative_tokens > 0, mtp),
            vision: only(shard.is_first && !settings.language_model_only, tower),
            offloaded: Bytes(0),
        };
        weights.offloaded = weights.movable().scale(shard.offloaded);
        weights
    }

    /// What can be offloaded.
    pub(crate) fn movable(&self) -> Bytes {
        if self.experts > Bytes(0) {
            self.experts
        } else {
            self.mlp
        }
    }

    /// All that are on the GPU.
    pub fn total(&self) -> Bytes {
        self.embeddings
            + self.attention
            + self.gdn
            + self.mlp
            + self.experts
            + self.mtp
            + self.vision
            - self.offloaded
    }
}

fn mixer(shard: &Shard, mixer: Mixer) -> Bytes {
    let (hidden, formats, heads) = (
        shard.model.hidden,
        shard.model.formats,
        shard.attention.heads,
    );
    match (mixer, shard.gdn) {
        (Mixer::Attention, _) => {
            formats.attention.size(
                shard.attention.projected() + heads.query * heads.dim,
                hidden,
            ) + Bf16.size(2 * usize::from(shard.attention.qk_norm), heads.dim)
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

fn experts(shard: &Shard, rank: usize) -> Bytes {
    shard.moe.map_or(Bytes(0), |moe| {
        shard
            .model
            .formats
            .experts
            .size(3 * moe.width, shard.model.hidden)
            * shard.experts_of(rank).0.len()
    })
}

fn vision(
    Vision {
        hidden,
        mlp_width,
        depth,
        frames,
        patch,
        merge,
        ..
    }: Vision,
    shard: &Shard,
    rank: usize,
) -> Bytes {
    let (matrix, merged) = (
        |rows, columns| Bf16.size(shard.tower_rows_of(rank, rows).len(), columns),
        hidden * merge * merge,
    );
    let block = matrix(3 * hidden, hidden)
        + matrix(hidden, hidden)
        + matrix(mlp_width, hidden)
        + matrix(hidden, mlp_width);
    block * depth
        + matrix(hidden, 3 * frames * patch * patch)
        + matrix(merged, merged)
        + matrix(shard.model.hidden, merged)
}

//! The shape of a model, as its config gives it.

use crate::{Architecture, Dtype, WeightFormats};

/// How a layer mixes tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mixer {
    /// Softmax attention over a KV cache.
    Attention,
    /// Gated DeltaNet, over a state of fixed size.
    Gdn,
}

/// A layer's feed-forward block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mlp {
    /// One gated MLP.
    Dense,
    /// Routed experts, and perhaps a shared one.
    Moe,
}

/// One layer of the trunk, by the coarse family of each of its halves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layer {
    /// Its first half.
    pub mixer: Mixer,
    /// Its second half.
    pub mlp: Mlp,
}

/// The heads of an attention layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Heads {
    /// Query heads.
    pub query: usize,
    /// Key and value heads; it divides `query`.
    pub kv: usize,
    /// The size of a head.
    pub dim: usize,
}

/// A stretching of rotary wavelengths for long contexts.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// None.
    None,
    /// Llama 3.1's: long wavelengths are stretched by `factor`, short ones kept, and those between blended.
    Llama3 {
        /// The stretch.
        factor: f64,
        /// Wavelengths above the original context divided by this are long.
        low: f64,
        /// Wavelengths below the original context divided by this are short.
        high: f64,
        /// The context before scaling.
        original_positions: f64,
    },
    /// A kind that does not change what a step costs, and that the real engine does not compute.
    Other(String),
}

/// Rotary position embedding.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rotary {
    /// The leading values of a head that rotate.
    pub dims: usize,
    /// The base of the wavelengths.
    pub theta: f64,
    /// Their stretching.
    pub scaling: RopeScaling,
    /// The pairs that turn with an image's time, rows and columns.
    pub sections: [usize; 3],
}

/// The attention layers.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attention {
    /// Their heads.
    pub heads: Heads,
    /// Whether the query projection also gives a gate for the output.
    pub gated: bool,
    /// Whether queries and keys are normalised per head.
    pub qk_norm: bool,
    /// Their position embedding.
    pub rotary: Rotary,
}

impl Attention {
    /// Outputs of the fused query, gate, key and value projection.
    pub fn projected(&self) -> usize {
        let Heads { query, kv, dim } = self.heads;
        let gates = if self.gated { query } else { 0 };
        (query + gates + 2 * kv) * dim
    }
}

/// The Gated DeltaNet layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gdn {
    /// Query and key heads.
    pub key_heads: usize,
    /// Value heads; a multiple of `key_heads`.
    pub value_heads: usize,
    /// The size of a key head.
    pub key_dim: usize,
    /// The size of a value head.
    pub value_dim: usize,
    /// Taps of the causal convolution.
    pub conv_kernel: usize,
}

impl Gdn {
    /// Queries, keys and values together: what the convolution runs over.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.values()
    }

    /// Values of all heads.
    pub fn values(&self) -> usize {
        self.value_heads * self.value_dim
    }

    /// Numbers in one layer's recurrent state.
    pub fn state_len(&self) -> usize {
        self.values() * self.key_dim
    }
}

/// The mixture-of-experts layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Moe {
    /// Routed experts.
    pub experts: usize,
    /// Experts per token.
    pub top_k: usize,
    /// The inner width of a routed expert.
    pub width: usize,
    /// The inner width of the shared expert; 0 if there is none.
    pub shared_width: usize,
    /// Whether the chosen experts' weights are scaled to sum to one.
    pub renormalize: bool,
}

/// The vision tower.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Vision {
    /// Layers.
    pub depth: usize,
    /// Its width.
    pub hidden: usize,
    /// The inner width of its MLPs.
    pub mlp_width: usize,
    /// Attention heads.
    pub heads: usize,
    /// Pixels along one side of a patch.
    pub patch: usize,
    /// Patches along one side of the square that becomes one token.
    pub merge: usize,
    /// Frames in a patch.
    pub frames: usize,
    /// The side of its square table of positions.
    pub table_side: usize,
    /// The tokens that stand for a part of an image, and of a video.
    pub placeholders: [u32; 2],
    /// The tokens before and after an image.
    pub markers: [u32; 2],
}

/// The shape of a model.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelSpec {
    /// Its family.
    pub architecture: Architecture,
    /// The width of the residual stream.
    pub hidden: usize,
    /// Tokens in the vocabulary.
    pub vocab: usize,
    /// The longest context that it was made for.
    pub max_positions: u32,
    /// Whether the head is the embedding.
    pub tied_embeddings: bool,
    /// The epsilon of its RMS norms.
    pub norm_eps: f32,
    /// Its stop tokens.
    pub eos_tokens: Vec<u32>,
    /// The trunk.
    pub layers: Vec<Layer>,
    /// Its attention layers.
    pub attention: Attention,
    /// Its GDN layers, if it has any.
    pub gdn: Option<Gdn>,
    /// The format that the config asks for the recurrent state.
    pub state_dtype: Option<Dtype>,
    /// The inner width of its dense MLPs; 0 if there are none.
    pub mlp_width: usize,
    /// The config's `hidden_act`: the activation of its MLPs and experts.
    pub activation: String,
    /// Its MoE layers, if it has any.
    pub moe: Option<Moe>,
    /// Layers of its multi-token prediction head.
    pub mtp_layers: usize,
    /// Its vision tower, if it has one.
    pub vision: Option<Vision>,
    /// How its weights are stored.
    pub formats: WeightFormats,
}

impl ModelSpec {
    /// Layers with this mixer.
    pub fn mixers(&self, mixer: Mixer) -> usize {
        self.layers
            .iter()
            .filter(|layer| layer.mixer == mixer)
            .count()
    }

    /// Layers with this kind of MLP.
    pub fn mlps(&self, mlp: Mlp) -> usize {
        self.layers.iter().filter(|layer| layer.mlp == mlp).count()
    }
}

impl Vision {
    /// The fewest pixels in an image: `size.shortest_edge` in the published `preprocessor_config.json` files.
    pub const MIN_PIXELS: u32 = 1 << 16;

    /// The width and height to which Qwen's processor scales an image: multiples of a token's side, with an area
    /// within `pixels` and about the same proportions.
    pub fn fit(&self, size: [u32; 2], pixels: [u32; 2]) -> [u32; 2] {
        let side = self.token_side() as f64;
        let [min_area, max_area] = pixels.map(f64::from);
        let size = size.map(f64::from);
        let area = size[0] * size[1];
        let nearest = size.map(|length| (length / side).round_ties_even() * side);
        let nearest_area = nearest[0] * nearest[1];
        let fitted = if nearest_area > max_area {
            let shrink = (area / max_area).sqrt();
            size.map(|length| (length / shrink / side).floor() * side)
        } else if nearest_area < min_area {
            let growth = (min_area / area).sqrt();
            size.map(|length| (length * growth / side).ceil() * side)
        } else {
            nearest
        };
        fitted.map(|length| length.max(side) as u32)
    }

    /// The tokens of an image that has been [fitted](Vision::fit).
    pub fn tokens(&self, size: [u32; 2]) -> u32 {
        let [across, down] = size.map(|length| length / self.token_side() as u32);
        across.saturating_mul(down)
    }

    /// Pixels along one side of the square that becomes one token.
    fn token_side(&self) -> usize {
        self.patch * self.merge
    }
}

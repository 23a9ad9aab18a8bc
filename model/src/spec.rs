//! The shape of a model, as its config gives it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::quantization::Exceptions;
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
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
    /// YaRN's.
    Yarn(Yarn),
    /// A divisor for each pair's frequency, which is how GGUF files state Llama 3.1's.
    Divisors(Vec<f32>),
    /// A kind that does not change what a step costs, and that the real engine does not compute.
    Other(String),
}

/// YaRN: slow pairs are stretched by `factor`, fast ones kept, and those between blended. Attention is sharpened too.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Yarn {
    /// The stretch.
    pub factor: f64,
    /// The context before scaling.
    pub original_positions: f64,
    /// A pair that turns more often than this within the original context is fast.
    pub beta_fast: f64,
    /// One that turns less often than this is slow.
    pub beta_slow: f64,
    /// Whether the blend is widened to begin and end at whole pairs.
    pub truncate: bool,
    /// What the rotating values of queries and keys are multiplied by.
    pub attention_factor: f64,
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
    /// Their heads. Latent attention counts as one KV head, and has the size of a query or a key.
    pub heads: Heads,
    /// Whether the query projection also gives a gate for the output.
    pub gated: bool,
    /// Whether queries and keys are normalised per head.
    pub qk_norm: bool,
    /// Their position embedding.
    pub rotary: Rotary,
    /// The further sizes of multi-head latent attention (MLA), if they have that.
    pub latent: Option<Latent>,
}

/// The sizes of multi-head latent attention (MLA), which caches one short latent per token for all heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Latent {
    /// The width that queries are projected through, if they are.
    pub query_rank: Option<usize>,
    /// The width of the latent that keys and values are made from.
    pub kv_rank: usize,
    /// The part of a head's query and key that does not rotate.
    pub nope_dim: usize,
    /// The part that rotates. All heads share that part of the key.
    pub rope_dim: usize,
    /// The size of a head's value.
    pub value_dim: usize,
}

impl Latent {
    /// The size of a head's query or key.
    pub fn key_dim(&self) -> usize {
        self.nope_dim + self.rope_dim
    }

    /// The numbers that are cached for a token: the latent, and the rotated part of the key.
    pub fn cached_width(&self) -> usize {
        self.kv_rank + self.rope_dim
    }
}

/// The attention layers that see only the latest tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SlidingWindow {
    /// The tokens that they see, the current one included.
    pub tokens: u32,
    /// Their numbers in the whole model, in order.
    pub layers: Vec<usize>,
}

impl Attention {
    /// Outputs of the query, gate, key and value projections together.
    pub fn projected(&self) -> usize {
        let Heads { query, kv, dim } = self.heads;
        if let Some(latent) = self.latent {
            return query * (2 * dim + latent.value_dim);
        }
        let gates = if self.gated { query } else { 0 };
        (query + gates + 2 * kv) * dim
    }

    /// The numbers that one layer caches for a token.
    pub(crate) fn cached_width(&self) -> usize {
        match self.latent {
            Some(latent) => latent.cached_width(),
            None => 2 * self.heads.kv * self.heads.dim,
        }
    }
}

/// The Gated DeltaNet layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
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
    /// The side of the square that every image is scaled to, if the tower takes no other size.
    pub(crate) fixed_side: Option<u32>,
    /// Whether a token is the mean of its patches, and not all of them side by side through an MLP.
    pub(crate) pools_patches: bool,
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
    /// The longest context that it was made for, with what YaRN or another rotary scaling adds.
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
    /// Those of them that have a sliding window, if any do.
    pub sliding_window: Option<SlidingWindow>,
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
    /// The number of the first of them, if the checkpoint counts it among the trunk's layers.
    pub(crate) mtp_layer_number: Option<usize>,
    /// Its vision tower, if it has one.
    pub vision: Option<Vision>,
    /// How its weights are stored.
    pub formats: WeightFormats,
    /// The matrices that are stored otherwise.
    pub(crate) exceptions: Arc<Exceptions>,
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
    /// within `pixels` and about the same proportions. Gemma's scales every image to one square.
    pub fn fit(&self, size: [u32; 2], pixels: [u32; 2]) -> [u32; 2] {
        if let Some(side) = self.fixed_side {
            return [side; 2];
        }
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

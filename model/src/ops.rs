//! The kernel calls that steps are made of, by their shapes. The simulator prices them and `calibrate` times them.

use serde::{Deserialize, Serialize};
use twinfer_scheduler::{Chunk, StepShape};

use crate::{Bytes, Dtype, Gdn, Heads, Latent, WeightFormat};

/// An operation that touches each number of its rows once or twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Pointwise {
    /// Looks rows up in the embedding.
    Embed,
    /// Adds to the residual stream and normalises it.
    Norm,
    /// Normalises and rotates queries and keys, and writes keys and values to the cache.
    Rotary,
    /// Multiplies attention's output by its gate.
    OutputGate,
    /// Normalises and gates GDN's output.
    GatedNorm,
    /// The activation of a gated MLP.
    Swiglu,
    /// Adds the gated shared expert to the routed ones.
    SharedAdd,
    /// Picks out the rows that need logits.
    Select,
    /// Finds each row's best token.
    Argmax,
}

/// The requests that one attention or GDN kernel serves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Ragged {
    /// Requests.
    pub sequences: u32,
    /// New tokens.
    pub tokens: u32,
    /// The most new tokens of one request.
    pub longest_chunk: u32,
    /// The sum of the contexts, new tokens included.
    pub context: u64,
    /// The longest context.
    pub longest_context: u32,
    /// Pairs of a query and a key that it may see.
    pub pairs: u64,
}

impl Ragged {
    /// The decodes of a step.
    #[inline]
    pub fn decodes(shape: &StepShape) -> Self {
        let longest_chunk = shape.decode_tokens.div_ceil(shape.decodes.max(1));
        Self {
            sequences: shape.decodes,
            tokens: shape.decode_tokens,
            longest_chunk,
            context: shape.decode_context,
            longest_context: shape.longest_context,
            pairs: shape.decode_context * u64::from(longest_chunk),
        }
    }

    /// These chunks.
    pub fn of(chunks: impl IntoIterator<Item = Chunk>) -> Self {
        let mut batch = Self::default();
        for Chunk { start, tokens } in chunks {
            let context = start + tokens;
            batch.sequences += 1;
            batch.tokens += tokens;
            batch.longest_chunk = batch.longest_chunk.max(tokens);
            batch.context += u64::from(context);
            batch.longest_context = batch.longest_context.max(context);
            // The chunk's queries see `start + 1` keys, then one more each, up to `context`.
            batch.pairs += u64::from(tokens) * (u64::from(start) + 1 + u64::from(context)) / 2;
        }
        batch
    }

    /// These decodes, when each sees no more than `window` tokens, if there is a window. A step's shape has only the sum
    /// of their contexts, so that is too large while some contexts are shorter than the window and others longer.
    #[inline]
    pub(crate) fn decodes_in_window(shape: &StepShape, window: Option<u32>) -> Self {
        let mut batch = Self::decodes(shape);
        let Some(window) = window else {
            return batch;
        };
        let seen = window + batch.longest_chunk - 1;
        batch.context = batch
            .context
            .min(u64::from(batch.sequences) * u64::from(seen));
        batch.longest_context = batch.longest_context.min(seen);
        batch.pairs = batch.pairs.min(u64::from(batch.tokens) * u64::from(window));
        batch
    }

    /// These chunks, when each query sees no more than `window` tokens, if there is a window.
    pub fn in_window(chunks: impl IntoIterator<Item = Chunk>, window: Option<u32>) -> Self {
        let Some(window) = window else {
            return Self::of(chunks);
        };
        let mut hidden_pairs = 0;
        let visible = chunks.into_iter().map(|Chunk { start, tokens }| {
            let start = start.min(window.saturating_sub(1));
            // The queries past the window lose one key, then two, and so on.
            let past_window = u64::from((start + tokens).saturating_sub(window));
            hidden_pairs += past_window * (past_window + 1) / 2;
            Chunk { start, tokens }
        });
        let mut batch = Self::of(visible);
        batch.pairs -= hidden_pairs;
        batch.longest_context = batch.longest_context.min(window);
        batch
    }
}

/// One kernel call on one GPU, with its shape and number formats. The list cannot grow, so further
/// kinds are in [`Operation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Op {
    /// `[m, k]` activations times the transpose of `[n, k]` weights.
    Gemm {
        m: u32,
        n: usize,
        k: usize,
        weights: WeightFormat,
    },
    /// From router logits to the weighted sum of each token's `top_k` of `experts` gated MLPs of inner `width`.
    /// The experts are dealt into `sets`, and the GPU with the busiest set counts.
    Experts {
        tokens: u32,
        hidden: usize,
        width: usize,
        experts: usize,
        sets: usize,
        top_k: usize,
        weights: WeightFormat,
    },
    /// Attention over a paged cache for requests with a token or a few each.
    AttentionDecode {
        heads: Heads,
        cache: Dtype,
        batch: Ragged,
    },
    /// Causal attention over a paged cache for chunks of prompts.
    AttentionPrefill {
        heads: Heads,
        cache: Dtype,
        batch: Ragged,
    },
    /// GDN's causal convolution.
    Conv {
        channels: usize,
        sequences: u32,
        tokens: u32,
    },
    /// The delta rule, token by token.
    GdnDecode {
        gdn: Gdn,
        state: Dtype,
        sequences: u32,
        tokens: u32,
    },
    /// The delta rule over chunks of prompts, the `longest` of which bounds the time from below.
    GdnPrefill {
        gdn: Gdn,
        state: Dtype,
        sequences: u32,
        tokens: u32,
        longest: u32,
    },
    /// A pass over `rows` of `width` numbers.
    Pointwise {
        kind: Pointwise,
        rows: u32,
        width: usize,
    },
    /// A sum of `bytes` over `ranks` GPUs.
    AllReduce { bytes: Bytes, ranks: usize },
    /// A gather over `ranks` GPUs, which ends with `bytes` on each.
    AllGather { bytes: Bytes, ranks: usize },
    /// An exchange among `ranks` GPUs, in which each sends `bytes` in all.
    AllToAll { bytes: Bytes, ranks: usize },
    /// Reading `bytes` of weights from host memory.
    HostRead { bytes: Bytes },
}

/// One kernel call of any kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Operation {
    /// One of the kinds that backends run too.
    Op(Op),
    /// Latent attention for requests with a token or a few each. The `heads` attend to the cached latents themselves.
    MlaDecode {
        heads: usize,
        latent: Latent,
        cache: Dtype,
        batch: Ragged,
    },
    /// Latent attention for chunks of prompts, over keys and values that have been made from the latents for each head.
    MlaPrefill {
        heads: usize,
        latent: Latent,
        cache: Dtype,
        batch: Ragged,
    },
    /// One of the two products around [`Operation::MlaDecode`], which take each head's `head_dim` numbers to the latent's
    /// `kv_rank`, or back. They are always in 16 bits.
    MlaAbsorb {
        tokens: u32,
        heads: usize,
        head_dim: usize,
        kv_rank: usize,
    },
    /// An [`Op::Experts`] that the host computes, with the copies of its tokens there and back.
    OnHost(Op),
}

impl From<Op> for Operation {
    #[inline]
    fn from(op: Op) -> Self {
        Self::Op(op)
    }
}

impl Operation {
    /// The [`Op`] that is most like it. One that stands for MLA reads about as many bytes, but computes less or more.
    pub fn nearest_op(self) -> Op {
        match self {
            Self::Op(op) | Self::OnHost(op) => op,
            Self::MlaDecode {
                heads,
                latent,
                cache,
                batch,
            } => {
                // A key and a value of half the latent each.
                let heads = Heads {
                    query: heads,
                    kv: 1,
                    dim: latent.cached_width() / 2,
                };
                Op::AttentionDecode {
                    heads,
                    cache,
                    batch,
                }
            }
            Self::MlaPrefill {
                heads,
                latent,
                cache,
                batch,
            } => {
                let dim = latent.key_dim().midpoint(latent.value_dim);
                let heads = Heads {
                    query: heads,
                    kv: heads,
                    dim,
                };
                Op::AttentionPrefill {
                    heads,
                    cache,
                    batch,
                }
            }
            Self::MlaAbsorb {
                tokens,
                heads,
                head_dim,
                kv_rank,
            } => Op::Gemm {
                m: tokens,
                n: heads * kv_rank,
                k: head_dim,
                weights: WeightFormat::Bf16,
            },
        }
    }
}

/// The share of the experts that a batch is expected to touch, if routing is even.
pub fn touched_share(tokens: f64, experts: usize, top_k: usize) -> f64 {
    1.0 - (1.0 - top_k as f64 / experts as f64).powf(tokens)
}

//! The kernel calls that steps are made of, by their shapes. The simulator prices them and `calibrate` times them.

use serde::{Deserialize, Serialize};
use twinfer_scheduler::{Chunk, StepShape};

use crate::{Bytes, Dtype, Gdn, Heads, WeightFormat};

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
}

/// One kernel call on one GPU, with its shape and number formats. The list is exhaustive on purpose: whatever prices
/// or times operations must stop compiling when one is added.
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

/// The share of the experts that a batch is expected to touch, if routing is even.
pub fn touched_share(tokens: f64, experts: usize, top_k: usize) -> f64 {
    1.0 - (1.0 - top_k as f64 / experts as f64).powf(tokens)
}

//! The operations of a step. The simulator prices this list, `calibrate` times it, and the engine runs it.

use serde::{Deserialize, Serialize};
use twinfer_scheduler::{Chunk, StepShape};

use crate::{Bytes, Dtype, Gdn, Heads, Mixer, Mlp, Shard, WeightFormat};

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
        chunks.into_iter().fold(Self::default(), |sum, Chunk { start, tokens }| Self {
            sequences: sum.sequences + 1,
            tokens: sum.tokens + tokens,
            longest_chunk: sum.longest_chunk.max(tokens),
            context: sum.context + u64::from(start + tokens),
            longest_context: sum.longest_context.max(start + tokens),
            pairs: sum.pairs + u64::from(tokens) * (2 * u64::from(start) + u64::from(tokens) + 1) / 2,
        })
    }
}

/// One kernel call on one GPU, with its shape and number formats. The list is exhaustive on purpose: whatever prices
/// or times operations must stop compiling when one is added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Op {
    /// `[m, k]` activations times the transpose of `[n, k]` weights.
    Gemm { m: u32, n: usize, k: usize, weights: WeightFormat },
    /// From router logits to the weighted sum of each token's `top_k` of `experts` gated MLPs of inner `width`.
    Experts { tokens: u32, hidden: usize, width: usize, experts: usize, top_k: usize, weights: WeightFormat },
    /// Attention over a paged cache for requests with a token or a few each.
    AttentionDecode { heads: Heads, cache: Dtype, batch: Ragged },
    /// Causal attention over a paged cache for chunks of prompts.
    AttentionPrefill { heads: Heads, cache: Dtype, batch: Ragged },
    /// GDN's causal convolution.
    Conv { channels: usize, sequences: u32, tokens: u32 },
    /// The delta rule, token by token.
    GdnDecode { gdn: Gdn, state: Dtype, sequences: u32, tokens: u32 },
    /// The delta rule over chunks of prompts, the `longest` of which bounds the time from below.
    GdnPrefill { gdn: Gdn, state: Dtype, sequences: u32, tokens: u32, longest: u32 },
    /// A pass over `rows` of `width` numbers.
    Pointwise { kind: Pointwise, rows: u32, width: usize },
    /// A sum of `bytes` over `ranks` GPUs.
    AllReduce { bytes: Bytes, ranks: usize },
    /// A gather over `ranks` GPUs, which ends with `bytes` on each.
    AllGather { bytes: Bytes, ranks: usize },
}

impl Shard {
    /// Every operation of a step, with how often it is called. Prefills and decodes share one pass: only attention
    /// and the delta rule tell them apart.
    pub fn operations(&self, shape: &StepShape) -> Vec<(Op, usize)> {
        let mut ops = Vec::new();
        let mut emit = |op, calls| ops.push((op, calls));
        self.token_operations(shape.tokens(), &mut emit);
        self.gdn_operations(shape, &mut emit);
        self.attention_operations(shape, self.model.mixers(Mixer::Attention), &mut emit);
        self.head_operations(shape.samples, &mut emit);
        ops
    }

    /// The operations that depend only on how many tokens there are.
    pub fn token_operations(&self, tokens: u32, emit: &mut impl FnMut(Op, usize)) {
        let (model, hidden, formats) = (&self.model, self.model.hidden, self.model.formats);
        let gemm = |n, k, weights| Op::Gemm { m: tokens, n, k, weights };
        let pointwise = |kind, width| Op::Pointwise { kind, rows: tokens, width };
        let mlp = |width, weights| {
            [gemm(2 * width, hidden, weights), pointwise(Pointwise::Swiglu, width), gemm(hidden, width, weights)]
        };
        let mut each = |ops: &[Op], calls: usize| ops.iter().filter(|_| calls > 0).for_each(|&op| emit(op, calls));
        let halves = 2 * model.layers.len() + 1;
        each(&[pointwise(Pointwise::Embed, hidden)], 1);
        each(&[pointwise(Pointwise::Norm, hidden)], halves);
        if self.ranks > 1 {
            let bytes = self.precision.activations.size() * tokens as usize * hidden;
            each(&[Op::AllReduce { bytes, ranks: self.ranks }], halves);
        }

        let (attention, layers) = (&self.attention, model.mixers(Mixer::Attention));
        let (projected, attended) = (attention.projected(), attention.heads.query * attention.heads.dim);
        each(&[gemm(projected, hidden, formats.attention), pointwise(Pointwise::Rotary, projected)], layers);
        each(&[pointwise(Pointwise::OutputGate, attended)], layers * usize::from(attention.gated));
        each(&[gemm(hidden, attended, formats.attention)], layers);
        if let Some(gdn) = self.gdn {
            let ops = [
                gemm(gdn.channels() + gdn.values(), hidden, formats.gdn),
                gemm(2 * gdn.value_heads, hidden, WeightFormat::Bf16),
                pointwise(Pointwise::GatedNorm, gdn.values()),
                gemm(hidden, gdn.values(), formats.gdn),
            ];
            each(&ops, model.mixers(Mixer::Gdn));
        }

        each(&mlp(self.mlp_width, formats.mlp), model.mlps(Mlp::Dense));
        if let Some(moe) = self.moe {
            let (layers, experts, top_k) = (model.mlps(Mlp::Moe), moe.experts, moe.top_k);
            let routed = Op::Experts { tokens, hidden, width: moe.width, experts, top_k, weights: formats.experts };
            each(&[gemm(experts, hidden, WeightFormat::Bf16), routed], layers);
            if moe.shared_width > 0 {
                each(&mlp(moe.shared_width, formats.shared_expert), layers);
                each(&[gemm(1, hidden, WeightFormat::Bf16), pointwise(Pointwise::SharedAdd, hidden)], layers);
            }
        }
    }

    /// The operations over GDN states, which do not depend on contexts.
    pub fn gdn_operations(&self, shape: &StepShape, emit: &mut impl FnMut(Op, usize)) {
        let Some(gdn) = self.gdn else { return };
        let (state, layers) = (self.precision.state, self.model.mixers(Mixer::Gdn));
        emit(Op::Conv { channels: gdn.channels(), sequences: shape.sequences(), tokens: shape.tokens() }, layers);
        if shape.decodes > 0 {
            emit(Op::GdnDecode { gdn, state, sequences: shape.decodes, tokens: shape.decode_tokens }, layers);
        }
        if !shape.prefills.is_empty() {
            let Ragged { sequences, tokens, longest_chunk, .. } = Ragged::of(shape.prefills.iter().copied());
            emit(Op::GdnPrefill { gdn, state, sequences, tokens, longest: longest_chunk }, layers);
        }
    }

    /// Attention over each request's own context, in `layers` layers.
    pub fn attention_operations(&self, shape: &StepShape, layers: usize, emit: &mut impl FnMut(Op, usize)) {
        let (heads, cache) = (self.attention.heads, self.precision.kv);
        if shape.decodes > 0 {
            emit(Op::AttentionDecode { heads, cache, batch: Ragged::decodes(shape) }, layers);
        }
        if !shape.prefills.is_empty() {
            emit(Op::AttentionPrefill { heads, cache, batch: Ragged::of(shape.prefills.iter().copied()) }, layers);
        }
    }

    /// From the last hidden states to tokens, for `samples` positions.
    pub fn head_operations(&self, samples: u32, emit: &mut impl FnMut(Op, usize)) {
        if samples == 0 {
            return;
        }
        let (hidden, vocab) = (self.model.hidden, self.model.vocab);
        emit(Op::Pointwise { kind: Pointwise::Select, rows: samples, width: hidden }, 1);
        emit(Op::Gemm { m: samples, n: self.vocab, k: hidden, weights: WeightFormat::Bf16 }, 1);
        if self.ranks > 1 {
            let bytes = self.precision.activations.size() * samples as usize * vocab;
            emit(Op::AllGather { bytes, ranks: self.ranks }, 1);
        }
        emit(Op::Pointwise { kind: Pointwise::Argmax, rows: samples, width: vocab }, 1);
    }
}

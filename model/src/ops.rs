//! The operations of a step. The simulator prices this list, `calibrate` times it, and the engine runs it.

use serde::{Deserialize, Serialize};
use twinfer_scheduler::{Chunk, StepShape};

use crate::{Bytes, Dtype, Gdn, Heads, Mixer, Mlp, Moe, Shard, WeightFormat};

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
        chunks
            .into_iter()
            .fold(Self::default(), |sum, Chunk { start, tokens }| Self {
                sequences: sum.sequences + 1,
                tokens: sum.tokens + tokens,
                longest_chunk: sum.longest_chunk.max(tokens),
                context: sum.context + u64::from(start + tokens),
                longest_context: sum.longest_context.max(start + tokens),
                pairs: sum.pairs
                    + u64::from(tokens) * (2 * u64::from(start) + u64::from(tokens) + 1) / 2,
            })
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

impl Shard {
    /// Every operation of a step, with how often it is called. Prefills and decodes share one pass: only attention
    /// and the delta rule tell them apart. The other data-parallel ranks are taken to have a step like it.
    pub fn operations(&self, shape: &StepShape) -> Vec<(Op, usize)> {
        let mut ops = Vec::new();
        let mut emit = |op, calls| ops.push((op, calls));
        self.token_operations(shape.tokens(), &mut emit);
        self.shared_expert_operations(shape.tokens(), &mut emit);
        self.expert_operations(
            shape.tokens(),
            shape.tokens() * self.data_ranks as u32,
            &mut emit,
        );
        self.gdn_operations(shape, &mut emit);
        self.attention_operations(shape, self.model.mixers(Mixer::Attention), &mut emit);
        self.head_operations(shape.samples, &mut emit);
        ops
    }

    /// The operations that depend only on how many tokens there are.
    pub fn token_operations(&self, tokens: u32, emit: &mut impl FnMut(Op, usize)) {
        let (model, hidden, formats) = (&self.model, self.model.hidden, self.model.formats);
        let gemm = |n, k, weights| Op::Gemm {
            m: tokens,
            n,
            k,
            weights,
        };
        let pointwise = |kind, width| Op::Pointwise {
            kind,
            rows: tokens,
            width,
        };

        let mut each = |ops: &[Op], calls: usize| {
            ops.iter()
                .filter(|_| calls > 0)
                .for_each(|&op| emit(op, calls))
        };
        let (halves, dealt_layers) = (
            2 * model.layers.len(),
            model.mlps(Mlp::Moe) * usize::from(self.deals_tokens()),
        );
        each(&[pointwise(Pointwise::Embed, hidden)], self.is_first.into());
        each(
            &[pointwise(Pointwise::Norm, hidden)],
            halves + usize::from(self.is_last),
        );
        if self.ranks > 1 {
            let bytes = self.precision.activations.size() * tokens as usize * hidden;
            each(
                &[Op::AllReduce {
                    bytes,
                    ranks: self.ranks,
                }],
                halves + usize::from(self.is_first) - dealt_layers,
            );
            each(
                &[Op::AllGather {
                    bytes,
                    ranks: self.ranks,
                }],
                dealt_layers,
            );
        }

        let (attention, layers) = (&self.attention, model.mixers(Mixer::Attention));
        let (projected, attended) = (
            attention.projected(),
            attention.heads.query * attention.heads.dim,
        );
        each(
            &[
                gemm(projected, hidden, formats.attention),
                pointwise(Pointwise::Rotary, projected),
            ],
            layers,
        );
        each(
            &[pointwise(Pointwise::OutputGate, attended)],
            layers * usize::from(attention.gated),
        );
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

        each(
            &self.mlp(tokens, self.mlp_width, formats.mlp),
            model.mlps(Mlp::Dense),
        );
        if let Some(moe) = self.moe {
            let router = Op::Gemm {
                m: self.expert_rows(tokens),
                n: moe.experts,
                k: hidden,
                weights: WeightFormat::Bf16,
            };
            each(&[router], model.mlps(Mlp::Moe));
        } else if self.offloaded > 0.0 {
            let bytes = formats
                .mlp
                .size(3 * self.mlp_width, hidden)
                .scale(self.offloaded);
            each(&[Op::HostRead { bytes }], model.layers.len());
        }
    }

    /// The shared expert and its gate.
    pub fn shared_expert_operations(&self, tokens: u32, emit: &mut impl FnMut(Op, usize)) {
        let (hidden, layers, rows) = (
            self.model.hidden,
            self.model.mlps(Mlp::Moe),
            self.expert_rows(tokens),
        );
        let Some(moe) = self.moe.filter(|moe| moe.shared_width > 0 && layers > 0) else {
            return;
        };
        let gate = Op::Gemm {
            m: rows,
            n: 1,
            k: hidden,
            weights: WeightFormat::Bf16,
        };
        let add = Op::Pointwise {
            kind: Pointwise::SharedAdd,
            rows,
            width: hidden,
        };
        let expert = self.mlp(rows, moe.shared_width, self.model.formats.shared_expert);
        expert
            .into_iter()
            .chain([gate, add])
            .for_each(|op| emit(op, layers));
    }

    fn mlp(&self, m: u32, width: usize, weights: WeightFormat) -> [Op; 3] {
        let hidden = self.model.hidden;
        let activation = Op::Pointwise {
            kind: Pointwise::Swiglu,
            rows: m,
            width,
        };
        [
            Op::Gemm {
                m,
                n: 2 * width,
                k: hidden,
                weights,
            },
            activation,
            Op::Gemm {
                m,
                n: hidden,
                k: width,
                weights,
            },
        ]
    }

    /// Whether tokens travel to their experts. The ranks of a group then take a part of them each.
    fn deals_tokens(&self) -> bool {
        self.data_ranks > 1 && self.expert_sets > 1
    }

    fn expert_rows(&self, tokens: u32) -> u32 {
        if self.deals_tokens() {
            tokens.div_ceil(self.ranks as u32)
        } else {
            tokens
        }
    }

    /// The routed experts, when the busiest data-parallel rank has `most` tokens and all together have `tokens`.
    pub fn expert_operations(&self, most: u32, tokens: u32, emit: &mut impl FnMut(Op, usize)) {
        let (hidden, weights, layers) = (
            self.model.hidden,
            self.model.formats.experts,
            self.model.mlps(Mlp::Moe),
        );
        let Some(Moe {
            width,
            experts,
            top_k,
            ..
        }) = self.moe.filter(|_| layers > 0)
        else {
            return;
        };
        let (sets, gpus) = (self.expert_sets, self.ranks * self.data_ranks);
        emit(
            Op::Experts {
                tokens,
                hidden,
                width,
                experts,
                sets,
                top_k,
                weights,
            },
            layers,
        );
        let numbers = |rows: u32| Bytes(1) * rows as usize * hidden;
        if self.deals_tokens() {
            // A token goes once to each GPU that has any of its experts.
            let copies = gpus as f64 * (1.0 - (1.0 - 1.0 / sets as f64).powi(top_k as i32));
            for size in [weights.bytes_per_input(), 2.0] {
                emit(
                    Op::AllToAll {
                        bytes: numbers(self.expert_rows(most)).scale(copies * size),
                        ranks: gpus,
                    },
                    layers,
                );
            }
        } else if self.data_ranks > 1 {
            // A gather before, and after it a reduce-scatter, which takes as long.
            emit(
                Op::AllGather {
                    bytes: numbers(tokens) * 2,
                    ranks: self.data_ranks,
                },
                2 * layers,
            );
        }
        if self.offloaded > 0.0 {
            let read = self.offloaded
                * touched_share(tokens.into(), experts, top_k)
                * self.experts_in_set(0).len() as f64;
            emit(
                Op::HostRead {
                    bytes: weights.size(3 * width, hidden).scale(read),
                },
                layers,
            );
        }
    }

    /// What a pass of the MTP head does before it runs as a [model of its own](Shard::drafter): it joins each token's
    /// embedding to the hidden state before it.
    pub fn joining_operations(&self, tokens: u32, emit: &mut impl FnMut(Op, usize)) {
        let (hidden, ranks) = (self.model.hidden, self.ranks);
        emit(
            Op::Pointwise {
                kind: Pointwise::Norm,
                rows: tokens,
                width: hidden,
            },
            2,
        );
        emit(
            Op::Gemm {
                m: tokens,
                n: hidden,
                k: 2 * hidden / ranks,
                weights: WeightFormat::Bf16,
            },
            1,
        );
        if ranks > 1 {
            emit(
                Op::AllReduce {
                    bytes: self.precision.activations.size() * tokens as usize * hidden,
                    ranks,
                },
                1,
            );
        }
    }

    /// The vision tower on images of so many tokens each.
    pub fn encoder_operations(&self, images: &[u32], emit: &mut impl FnMut(Op, usize)) {
        let Some(tower) = self
            .model
            .vision
            .filter(|_| self.is_first && !images.is_empty())
        else {
            return;
        };
        let (ranks, hidden, merged) = (self.ranks, tower.hidden, tower.merge * tower.merge);
        let tokens: u32 = images.iter().sum();
        let patches = tokens.saturating_mul(merged as u32);
        let gemm = |m, n: usize, k: usize| Op::Gemm {
            m,
            n: n.max(1),
            k: k.max(1),
            weights: WeightFormat::Bf16,
        };
        let pointwise = |kind, width| Op::Pointwise {
            kind,
            rows: patches,
            width,
        };
        emit(
            gemm(
                patches,
                hidden,
                3 * tower.frames * tower.patch * tower.patch,
            ),
            1,
        );
        // Every patch sees every other of its image.
        let mut batch = Ragged::of(images.iter().map(|&tokens| Chunk {
            start: 0,
            tokens: tokens.saturating_mul(merged as u32),
        }));
        batch.pairs *= 2;
        let own_heads = tower.heads.div_ceil(ranks);
        let (heads, width) = (
            Heads {
                query: own_heads,
                kv: own_heads,
                dim: hidden / tower.heads,
            },
            tower.mlp_width / ranks,
        );
        let block = [
            gemm(patches, 3 * hidden / ranks, hidden),
            pointwise(Pointwise::Rotary, 3 * hidden / ranks),
            Op::AttentionPrefill {
                heads,
                cache: Dtype::Bf16,
                batch,
            },
            gemm(patches, hidden, hidden / ranks),
            gemm(patches, width, hidden),
            pointwise(Pointwise::Swiglu, width),
            gemm(patches, hidden, width),
        ];
        block.into_iter().for_each(|op| emit(op, tower.depth));
        emit(pointwise(Pointwise::Norm, hidden), 2 * tower.depth + 1);
        if ranks > 1 {
            emit(
                Op::AllReduce {
                    bytes: Bytes(2) * patches as usize * hidden,
                    ranks,
                },
                2 * tower.depth,
            );
        }
        emit(gemm(tokens, merged * hidden / ranks, merged * hidden), 1);
        emit(gemm(tokens, self.model.hidden, merged * hidden / ranks), 1);
    }

    /// The operations over GDN states, which do not depend on contexts.
    pub fn gdn_operations(&self, shape: &StepShape, emit: &mut impl FnMut(Op, usize)) {
        let Some(gdn) = self.gdn else { return };
        let (state, layers) = (self.precision.state, self.model.mixers(Mixer::Gdn));
        if layers == 0 {
            return;
        }
        emit(
            Op::Conv {
                channels: gdn.channels(),
                sequences: shape.sequences(),
                tokens: shape.tokens(),
            },
            layers,
        );
        if shape.decodes > 0 {
            emit(
                Op::GdnDecode {
                    gdn,
                    state,
                    sequences: shape.decodes,
                    tokens: shape.decode_tokens,
                },
                layers,
            );
        }
        if !shape.prefills.is_empty() {
            let Ragged {
                sequences,
                tokens,
                longest_chunk,
                ..
            } = Ragged::of(shape.prefills.iter().copied());
            emit(
                Op::GdnPrefill {
                    gdn,
                    state,
                    sequences,
                    tokens,
                    longest: longest_chunk,
                },
                layers,
            );
        }
    }

    /// Attention over each request's own context, in `layers` layers.
    pub fn attention_operations(
        &self,
        shape: &StepShape,
        layers: usize,
        emit: &mut impl FnMut(Op, usize),
    ) {
        let (heads, cache) = (self.attention.heads, self.precision.kv);
        if shape.decodes > 0 {
            emit(
                Op::AttentionDecode {
                    heads,
                    cache,
                    batch: Ragged::decodes(shape),
                },
                layers,
            );
        }
        if !shape.prefills.is_empty() {
            emit(
                Op::AttentionPrefill {
                    heads,
                    cache,
                    batch: Ragged::of(shape.prefills.iter().copied()),
                },
                layers,
            );
        }
    }

    /// From the last hidden states to tokens, for `samples` positions.
    pub fn head_operations(&self, samples: u32, emit: &mut impl FnMut(Op, usize)) {
        if samples == 0 || !self.is_last {
            return;
        }
        let (hidden, vocab) = (self.model.hidden, self.model.vocab);
        emit(
            Op::Pointwise {
                kind: Pointwise::Select,
                rows: samples,
                width: hidden,
            },
            1,
        );
        emit(
            Op::Gemm {
                m: samples,
                n: self.vocab,
                k: hidden,
                weights: WeightFormat::Bf16,
            },
            1,
        );
        if self.ranks > 1 {
            let bytes = self.precision.activations.size() * samples as usize * vocab;
            emit(
                Op::AllGather {
                    bytes,
                    ranks: self.ranks,
                },
                1,
            );
        }
        emit(
            Op::Pointwise {
                kind: Pointwise::Argmax,
                rows: samples,
                width: vocab,
            },
            1,
        );
    }
}

//! The operations that a backend runs. A call never writes to a buffer that it also reads under another name.
#![expect(missing_docs, reason = "each call's comment covers its fields")]

use super::{Buffer, Column, Matrix, SequenceRange, View};
use crate::{Bytes, Dtype, Gdn, Heads, Op, Pointwise};

/// One attention layer's keys and values. A page holds, for each KV head, `block_size` keys and then as many values.
/// Beyond a request's context it holds anything, NaN included.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KvCache {
    pub buffer: Buffer,
    pub dtype: Dtype,
    pub page_bytes: usize,
    pub block_size: usize,
    pub heads: Heads,
}

impl KvCache {
    /// The byte at which a token's key begins. Its value begins [`KvCache::value_offset`] later.
    #[inline]
    pub fn key_at(&self, blocks: &[u32], position: usize, head: usize) -> usize {
        let within = (2 * head * self.block_size + position % self.block_size) * self.heads.dim;
        blocks[position / self.block_size] as usize * self.page_bytes + within * self.dtype.width()
    }

    /// Bytes from a key to its value.
    pub fn value_offset(&self) -> usize {
        self.block_size * self.heads.dim * self.dtype.width()
    }
}

/// One GDN layer's states, which `group` of the tables places. A page holds `[value head][value][key]` in `dtype`, and
/// then the convolution's latest inputs, `[oldest first][channel]`, in `window_dtype`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct States {
    pub buffer: Buffer,
    pub dtype: Dtype,
    pub window_dtype: Dtype,
    pub page_bytes: usize,
    pub group: usize,
    pub gdn: Gdn,
}

impl States {
    /// The byte of a page at which the convolution's inputs begin.
    pub fn window_offset(&self) -> usize {
        self.gdn.state_len() * self.dtype.width()
    }
}

/// `out[r] = table[tokens[r]]`, or zeros for a token past the table's end, which another rank has. The table is
/// bfloat16.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Embed {
    pub table: Matrix,
    pub tokens: Column,
    pub out: View,
    pub rows: usize,
}

/// `residual = x + residual` (just `x` if `first`), then `out = residual / rms(residual) * weight`. The residual and
/// the weight are float32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub x: View,
    pub residual: View,
    pub first: bool,
    pub weight: Buffer,
    pub eps: f32,
    pub out: View,
    pub rows: usize,
}

/// `out = x weightsᵀ`. `out` may be float32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gemm {
    pub x: View,
    pub weights: Matrix,
    pub out: View,
    pub rows: usize,
}

/// Takes rows of queries, gates if there are any, keys and values. Normalises each query and key head if `norms` has
/// their float32 weights, one after the other, and rotates the pairs `(j, j + dims / 2)` by `angles`, which holds the
/// cosines and then the sines of each row in float32. Queries go to `out`, and keys and values to the cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rotary {
    pub x: View,
    pub norms: Option<Buffer>,
    pub eps: f32,
    pub angles: View,
    pub out: View,
    pub cache: KvCache,
    pub part: SequenceRange,
}

impl Rotary {
    /// The column at which the keys begin.
    pub fn keys(&self) -> usize {
        self.x.width - 2 * self.cache.heads.kv * self.cache.heads.dim
    }
}

/// Which of its two kernels an operation asks for. Both give the same result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Sequences of a token or a few. Any of their rows may save a state.
    Decode,
    /// Chunks of prompts.
    Prefill,
}

/// Causal softmax attention of each row over its sequence's cache, scaled by `1 / sqrt(dim)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attend {
    pub phase: Phase,
    pub queries: View,
    pub cache: KvCache,
    pub out: View,
    pub part: SequenceRange,
}

/// `out = silu(causal convolution of x)`, per channel. `weight` is float32 `[tap][channel]`, the current token last.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Conv {
    pub x: View,
    pub weight: Buffer,
    pub states: States,
    pub out: View,
    pub part: SequenceRange,
}

/// The gated delta rule. `x` has all queries, all keys and all values. `gates` has `b` and then `a` for each value
/// head, and `decay` has `-exp(A_log)` and then `dt_bias`; both are float32. With queries and keys scaled to unit
/// length, `β = σ(b)` and `α = exp(-exp(A_log) softplus(a + dt_bias))`, each token does `S = α S`,
/// `S += β (v - S k) kᵀ` and `out = S q / sqrt(key_dim)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Delta {
    pub phase: Phase,
    pub x: View,
    pub gates: View,
    pub decay: Buffer,
    pub states: States,
    pub out: View,
    pub part: SequenceRange,
}

/// `out = x / rms(x) * weight * silu(gate)`, over each run of `dim` columns. The weight is float32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GatedNorm {
    pub x: View,
    pub gate: View,
    pub weight: Buffer,
    pub dim: usize,
    pub eps: f32,
    pub out: View,
    pub rows: usize,
}

/// What a [`Gate`] computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gating {
    /// `out = x σ(gate)`.
    Sigmoid,
    /// `out = x silu(gate)`.
    Silu,
    /// `out += x σ(gate)`, with one gate for each row.
    AddScaled,
}

/// Multiplies by a gate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gate {
    pub gating: Gating,
    pub x: View,
    pub gate: View,
    pub out: View,
    pub rows: usize,
}

/// Each row goes to the `top_k` experts with the largest float32 `logits`, the lower index winning a tie. Their
/// weights are the softmax over all experts, or over the chosen ones if `renormalize`. `out` is the weighted sum of
/// `down(silu(gate x) up x)`. `gate_up` has each expert's gate rows and then its up rows. The stacks hold the experts
/// from `first_expert` on, and one that they lack adds nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Experts {
    pub x: View,
    pub logits: View,
    pub top_k: usize,
    pub renormalize: bool,
    pub first_expert: usize,
    pub gate_up: Matrix,
    pub down: Matrix,
    pub out: View,
    pub rows: usize,
}

/// `out[r] = x[indices[r]]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Select {
    pub x: View,
    pub indices: Column,
    pub out: View,
    pub rows: usize,
}

/// `out[r]`, a `u32`, is the first column with the largest of the row's float32 `logits`. NaN never wins.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Argmax {
    pub logits: View,
    pub out: Buffer,
    pub rows: usize,
}

/// `out` is the sum of `x` over all ranks, and the same on each. Rows follow each other without gaps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AllReduce {
    pub x: View,
    pub out: View,
    pub rows: usize,
    pub ranks: usize,
}

impl AllReduce {
    /// The bytes that it sums.
    pub fn bytes(&self) -> usize {
        self.rows * self.x.width * self.x.dtype.width()
    }
}

/// One operation on a backend's buffers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Embed(Embed),
    Norm(Norm),
    Gemm(Gemm),
    Rotary(Rotary),
    Attend(Attend),
    Conv(Conv),
    Delta(Delta),
    GatedNorm(GatedNorm),
    Gate(Gate),
    Experts(Experts),
    Select(Select),
    Argmax(Argmax),
    AllReduce(AllReduce),
}

impl Call {
    /// The operation as the cost model sees it.
    pub fn op(&self) -> Op {
        let pointwise = |kind, rows: usize, view: View| Op::Pointwise {
            kind,
            rows: rows as u32,
            width: view.width,
        };
        match *self {
            Self::Embed(Embed { out, rows, .. }) => pointwise(Pointwise::Embed, rows, out),
            Self::Norm(Norm { out, rows, .. }) => pointwise(Pointwise::Norm, rows, out),
            Self::Rotary(Rotary { x, part, .. }) => {
                pointwise(Pointwise::Rotary, part.rows().len(), x)
            }
            Self::GatedNorm(GatedNorm { out, rows, .. }) => {
                pointwise(Pointwise::GatedNorm, rows, out)
            }
            Self::Select(Select { out, rows, .. }) => pointwise(Pointwise::Select, rows, out),
            Self::Argmax(Argmax { logits, rows, .. }) => pointwise(Pointwise::Argmax, rows, logits),
            Self::Gate(Gate {
                gating, out, rows, ..
            }) => match gating {
                Gating::Sigmoid => pointwise(Pointwise::OutputGate, rows, out),
                Gating::Silu => pointwise(Pointwise::Swiglu, rows, out),
                Gating::AddScaled => pointwise(Pointwise::SharedAdd, rows, out),
            },
            Self::Gemm(Gemm {
                weights: Matrix { shape, .. },
                rows,
                ..
            }) => Op::Gemm {
                m: rows as u32,
                n: shape.rows,
                k: shape.columns,
                weights: shape.format(),
            },
            Self::Experts(Experts {
                down: Matrix { shape, .. },
                logits,
                top_k,
                rows,
                ..
            }) => {
                let (hidden, width, experts) = (shape.rows, shape.columns, logits.width);
                let sets = experts.div_ceil(shape.stack);
                Op::Experts {
                    tokens: rows as u32,
                    hidden,
                    width,
                    experts,
                    sets,
                    top_k,
                    weights: shape.format(),
                }
            }
            Self::AllReduce(call) => Op::AllReduce {
                bytes: Bytes(call.bytes() as u64),
                ranks: call.ranks,
            },
            Self::Attend(Attend {
                phase,
                cache:
                    KvCache {
                        heads,
                        dtype: cache,
                        ..
                    },
                part: SequenceRange { batch, .. },
                ..
            }) => match phase {
                Phase::Decode => Op::AttentionDecode {
                    heads,
                    cache,
                    batch,
                },
                Phase::Prefill => Op::AttentionPrefill {
                    heads,
                    cache,
                    batch,
                },
            },
            Self::Conv(Conv {
                x,
                part: SequenceRange { batch, .. },
                ..
            }) => Op::Conv {
                channels: x.width,
                sequences: batch.sequences,
                tokens: batch.tokens,
            },
            Self::Delta(Delta {
                phase,
                states: States {
                    gdn, dtype: state, ..
                },
                part: SequenceRange { batch, .. },
                ..
            }) => {
                let (sequences, tokens) = (batch.sequences, batch.tokens);
                match phase {
                    Phase::Decode => Op::GdnDecode {
                        gdn,
                        state,
                        sequences,
                        tokens,
                    },
                    Phase::Prefill => Op::GdnPrefill {
                        gdn,
                        state,
                        sequences,
                        tokens,
                        longest: batch.longest_chunk,
                    },
                }
            }
        }
    }
}

//! The operations that a backend runs. A call never writes to a buffer that it also reads under another name.
#![expect(missing_docs, reason = "each call's comment covers its fields")]

use serde::{Deserialize, Serialize};

use super::tables::SequenceRange;
use super::tensor::{Buffer, Column, Matrix, View};
use crate::{Bytes, Dtype, Gdn, Heads, Op, Pointwise};

/// One attention layer's keys and values. A page holds, for each KV head, `block_size` keys and then as many values.
/// Beyond a request's context a page holds anything, NaN included. No two rows of a call write to one slot.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct KvCache {
    pub buffer: Buffer,
    pub dtype: Dtype,
    pub page_bytes: usize,
    pub block_size: usize,
    pub heads: Heads,
}

impl KvCache {
    /// The byte at which a token's key begins. The value begins [`KvCache::value_offset`] later.
    #[inline]
    pub fn key_at(&self, blocks: &[u32], position: usize, head: usize) -> usize {
        let page = blocks[position / self.block_size] as usize;
        let vectors_before = 2 * head * self.block_size + position % self.block_size;
        page * self.page_bytes + vectors_before * self.heads.dim * self.dtype.width()
    }

    /// Bytes from a key to its value.
    pub fn value_offset(&self) -> usize {
        self.block_size * self.heads.dim * self.dtype.width()
    }
}

/// One GDN layer's states, which `group` of the tables places. A page holds `[value head][value][key]` in `dtype`, and
/// then the convolution's latest inputs, `[oldest first][channel]`, in `window_dtype`. Within a call, no
/// sequence saves to a page that another reads or saves to.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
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
    /// The bytes that the call sums.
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
    /// The rows that the call computes. A call with none does nothing.
    pub fn rows(&self) -> usize {
        match self {
            Self::Embed(Embed { rows, .. })
            | Self::Norm(Norm { rows, .. })
            | Self::Gemm(Gemm { rows, .. })
            | Self::GatedNorm(GatedNorm { rows, .. })
            | Self::Gate(Gate { rows, .. })
            | Self::Experts(Experts { rows, .. })
            | Self::Select(Select { rows, .. })
            | Self::Argmax(Argmax { rows, .. })
            | Self::AllReduce(AllReduce { rows, .. }) => *rows,
            Self::Rotary(Rotary { part, .. })
            | Self::Attend(Attend { part, .. })
            | Self::Conv(Conv { part, .. })
            | Self::Delta(Delta { part, .. }) => part.batch.tokens as usize,
        }
    }

    /// The operation as the cost model sees it.
    pub fn op(&self) -> Op {
        let pointwise = |kind, view: View| Op::Pointwise {
            kind,
            rows: self.rows() as u32,
            width: view.width,
        };
        match self {
            Self::Embed(call) => pointwise(Pointwise::Embed, call.out),
            Self::Norm(call) => pointwise(Pointwise::Norm, call.out),
            Self::Rotary(call) => pointwise(Pointwise::Rotary, call.x),
            Self::GatedNorm(call) => pointwise(Pointwise::GatedNorm, call.out),
            Self::Select(call) => pointwise(Pointwise::Select, call.out),
            Self::Argmax(call) => pointwise(Pointwise::Argmax, call.logits),
            Self::Gate(call) => match call.gating {
                Gating::Sigmoid => pointwise(Pointwise::OutputGate, call.out),
                Gating::Silu => pointwise(Pointwise::Swiglu, call.out),
                Gating::AddScaled => pointwise(Pointwise::SharedAdd, call.out),
            },
            Self::Gemm(call) => gemm_op(call),
            Self::Experts(call) => experts_op(call),
            Self::Attend(call) => attention_op(call),
            Self::Delta(call) => gdn_op(call),
            Self::Conv(call) => Op::Conv {
                channels: call.x.width,
                sequences: call.part.batch.sequences,
                tokens: call.part.batch.tokens,
            },
            Self::AllReduce(call) => Op::AllReduce {
                bytes: Bytes(call.bytes() as u64),
                ranks: call.ranks,
            },
        }
    }
}

fn gemm_op(call: &Gemm) -> Op {
    let shape = call.weights.shape;
    Op::Gemm {
        m: call.rows as u32,
        n: shape.rows,
        k: shape.columns,
        weights: shape.format(),
    }
}

fn experts_op(call: &Experts) -> Op {
    let down = call.down.shape;
    let experts = call.logits.width;
    Op::Experts {
        tokens: call.rows as u32,
        hidden: down.rows,
        width: down.columns,
        experts,
        sets: experts.div_ceil(down.stack),
        top_k: call.top_k,
        weights: down.format(),
    }
}

fn attention_op(call: &Attend) -> Op {
    let heads = call.cache.heads;
    let cache = call.cache.dtype;
    let batch = call.part.batch;
    match call.phase {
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
    }
}

fn gdn_op(call: &Delta) -> Op {
    let batch = call.part.batch;
    match call.phase {
        Phase::Decode => Op::GdnDecode {
            gdn: call.states.gdn,
            state: call.states.dtype,
            sequences: batch.sequences,
            tokens: batch.tokens,
        },
        Phase::Prefill => Op::GdnPrefill {
            gdn: call.states.gdn,
            state: call.states.dtype,
            sequences: batch.sequences,
            tokens: batch.tokens,
            longest: batch.longest_chunk,
        },
    }
}

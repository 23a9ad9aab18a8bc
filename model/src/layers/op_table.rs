//! From the nodes of a pass to the [operations](Op) of a step.

use twinfer_scheduler::StepShape;

use super::block::{Block, BlockRole, RowCount};
use super::node::{Activation, ExpertsNode, Node};
use super::pass::{BlockCounts, drafter, tally, trunk};
use super::sequence_ops::SequenceOp;
use crate::backend::Gating;
use crate::{Bytes, Dtype, Op, Operation, Pointwise, Shard, WeightFormat, touched_share};

/// The tokens of a step on data-parallel ranks that run together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TokenCounts {
    /// Those of the busiest rank, which the others wait for.
    pub busiest: u32,
    /// Those of all ranks, which share the experts.
    pub all: u32,
}

/// An operation that lacks only its number of rows.
#[derive(Clone, Copy, Debug, PartialEq)]
enum RowOp {
    Gemm {
        n: usize,
        k: usize,
        weights: WeightFormat,
    },
    Pointwise {
        kind: Pointwise,
        width: usize,
    },
    AllReduce {
        width: usize,
    },
    AllGather {
        width: usize,
    },
    HostRead {
        bytes: Bytes,
    },
    Experts(ExpertsNode),
}

/// A node without its operands: all that its cost depends on, short of the step.
#[derive(Clone, Copy, Debug, PartialEq)]
enum OpTemplate {
    Rows(RowOp),
    Sequences(SequenceOp),
}

impl OpTemplate {
    /// `None` for a node that takes no kernel of its own in a serving engine.
    fn of(node: &Node) -> Option<Self> {
        let pointwise =
            |kind, Activation { width, .. }| Self::Rows(RowOp::Pointwise { kind, width });
        Some(match *node {
            Node::AddBias { .. } => return None,
            Node::Add { out, .. } => pointwise(Pointwise::SharedAdd, out),
            Node::Embed { out, .. } => pointwise(Pointwise::Embed, out),
            Node::AddNorm { out, .. } | Node::Norm { out, .. } => pointwise(Pointwise::Norm, out),
            Node::Rotary { x, .. } => pointwise(Pointwise::Rotary, x),
            Node::GatedNorm { out, .. } => pointwise(Pointwise::GatedNorm, out),
            Node::Gate { gating, out, .. } => match gating {
                Gating::Sigmoid => pointwise(Pointwise::OutputGate, out),
                Gating::Silu => pointwise(Pointwise::Swiglu, out),
                Gating::AddScaled => pointwise(Pointwise::SharedAdd, out),
            },
            Node::Select { out, .. } => pointwise(Pointwise::Select, out),
            Node::Argmax { logits } => pointwise(Pointwise::Argmax, logits),
            Node::Linear { weight, .. } => Self::Rows(RowOp::Gemm {
                n: weight.outputs,
                k: weight.inputs,
                weights: weight.format,
            }),
            Node::Experts(experts) => Self::Rows(RowOp::Experts(experts)),
            Node::AllReduce { x, .. } => Self::Rows(RowOp::AllReduce { width: x.width }),
            Node::AllGather { x, .. } => Self::Rows(RowOp::AllGather { width: x.width }),
            Node::HostRead { bytes } => Self::Rows(RowOp::HostRead { bytes }),
            Node::Conv { x, .. } => Self::Sequences(SequenceOp::Conv { channels: x.width }),
            Node::DeltaRule { gdn, .. } => Self::Sequences(SequenceOp::DeltaRule(gdn)),
            Node::Attention { heads, window, .. } => {
                Self::Sequences(SequenceOp::Attention { heads, window })
            }
            Node::LatentRotary {
                latent, rotated, ..
            } => Self::Rows(RowOp::Pointwise {
                kind: Pointwise::Rotary,
                width: latent.width + rotated,
            }),
            Node::LatentAttention {
                heads,
                latent,
                kv_up,
                ..
            } => Self::Sequences(SequenceOp::LatentAttention {
                heads,
                latent,
                kv_up,
            }),
        })
    }
}

#[derive(Clone, Debug)]
struct RowEntry {
    op: RowOp,
    rows: RowCount,
    calls: usize,
}

/// The operations of a pass, ready to be given a step's sizes.
///
/// They are grouped by what they depend on, so that the simulator can remember a group's time. Each method for a group
/// calls `emit` with an operation and how often the pass makes it, and `all` is all groups together.
#[derive(Clone, Debug)]
pub struct OpTable {
    shard: Shard,
    is_drafter: bool,
    by_tokens: Vec<RowEntry>,
    shared_expert: Vec<RowEntry>,
    by_sequences: Vec<(SequenceOp, usize)>,
    by_samples: Vec<RowEntry>,
}

impl OpTable {
    /// A pass through the shard's layers. It is that of the first rank, which has the most experts and vocabulary.
    pub fn of_trunk(shard: &Shard) -> Self {
        Self::new(shard.clone(), BlockCounts::of_trunk(shard, 0))
    }

    /// A pass through the shard's MTP head.
    pub fn of_drafter(shard: &Shard) -> Self {
        Self {
            is_drafter: true,
            ..Self::new(shard.drafter(), BlockCounts::of(drafter(shard, 0)))
        }
    }

    /// The shard's first attention block alone, from its projections to its output.
    pub fn of_attention(shard: &Shard) -> Self {
        let mut modules = trunk(shard, 0).into_iter();
        let attention = modules.find(|module| module.block.role == BlockRole::Attention);
        Self::new(shard.clone(), BlockCounts::of(attention))
    }

    pub(crate) fn new(shard: Shard, blocks: BlockCounts) -> Self {
        let mut table = Self {
            shard,
            is_drafter: false,
            by_tokens: Vec::new(),
            shared_expert: Vec::new(),
            by_sequences: Vec::new(),
            by_samples: Vec::new(),
        };
        for (block, count) in blocks.by_role() {
            table.add(&block, count);
        }
        // States come before contexts. A sum of floats depends on its order, so another would change results.
        table
            .by_sequences
            .sort_by_key(|(op, _)| matches!(op, SequenceOp::Attention { .. }));
        table
    }

    fn add(&mut self, block: &Block, count: usize) {
        let row_group = match (block.rows, block.role) {
            (RowCount::Samples, _) => &mut self.by_samples,
            (_, BlockRole::SharedExpert) => &mut self.shared_expert,
            _ => &mut self.by_tokens,
        };
        let templates: Vec<OpTemplate> = block.nodes.iter().filter_map(OpTemplate::of).collect();
        for repeats in templates.chunk_by(PartialEq::eq) {
            let calls = count * repeats.len();
            match repeats[0] {
                OpTemplate::Rows(op) => row_group.push(RowEntry {
                    op,
                    rows: block.rows,
                    calls,
                }),
                // These are priced anew at every step, so layers that differ only in their weights' formats share one.
                OpTemplate::Sequences(op) => tally(&mut self.by_sequences, op, calls),
            }
        }
    }

    /// The shard that runs the pass.
    #[inline]
    pub fn shard(&self) -> &Shard {
        &self.shard
    }

    /// Every operation of a step. The other data-parallel ranks are taken to have a step like it.
    pub fn all(&self, shape: &StepShape) -> Vec<(Operation, usize)> {
        let tokens = TokenCounts {
            busiest: shape.tokens(),
            all: shape.tokens() * self.shard.data_ranks as u32,
        };
        let mut ops = Vec::new();
        self.by_tokens(tokens, &mut |op, calls| ops.push((op, calls)));
        self.shared_expert(tokens, &mut |op, calls| ops.push((op.into(), calls)));
        self.by_sequences(shape, &mut |op, calls| ops.push((op, calls)));
        self.by_samples(self.samples(shape), &mut |op, calls| {
            ops.push((op.into(), calls))
        });
        ops
    }

    /// The operations that depend only on how many tokens there are, but for the shared expert's.
    pub fn by_tokens(&self, tokens: TokenCounts, emit: &mut impl FnMut(Operation, usize)) {
        for entry in &self.by_tokens {
            let is_on_host = matches!(entry.op, RowOp::Experts(node) if node.is_on_host);
            self.emit_rows(entry, tokens, &mut |op, calls| match op {
                Op::Experts { .. } if is_on_host => emit(Operation::OnHost(op), calls),
                _ => emit(op.into(), calls),
            });
        }
    }

    /// The operations of the shared expert, which depend on the same.
    pub fn shared_expert(&self, tokens: TokenCounts, emit: &mut impl FnMut(Op, usize)) {
        for entry in &self.shared_expert {
            self.emit_rows(entry, tokens, emit);
        }
    }

    /// The positions of a step that get logits. The MTP head drafts from one position of each request.
    #[inline]
    pub fn samples(&self, shape: &StepShape) -> u32 {
        if self.is_drafter {
            shape.sampling
        } else {
            shape.samples
        }
    }

    /// The operations that depend only on the number of [samples](OpTable::samples).
    pub fn by_samples(&self, samples: u32, emit: &mut impl FnMut(Op, usize)) {
        if samples == 0 {
            return;
        }
        let rows = TokenCounts {
            busiest: samples,
            all: samples,
        };
        for entry in &self.by_samples {
            self.emit_rows(entry, rows, emit);
        }
    }

    /// The operations over each request's own context or state. Only these tell prefills from decodes.
    #[inline]
    pub fn by_sequences(&self, shape: &StepShape, emit: &mut impl FnMut(Operation, usize)) {
        for &(op, calls) in &self.by_sequences {
            op.emit(self.shard.precision, shape, &mut |op, times| {
                emit(op, calls * times)
            });
        }
    }

    fn emit_rows(&self, entry: &RowEntry, tokens: TokenCounts, emit: &mut impl FnMut(Op, usize)) {
        let ranks = self.shard.ranks;
        let rows = match entry.rows {
            RowCount::Tokens | RowCount::Samples => tokens.busiest,
            RowCount::TokensPerRank => tokens.busiest.div_ceil(ranks as u32),
        };
        let size = |width: usize| self.shard.precision.activations.size() * rows as usize * width;
        let op = match entry.op {
            RowOp::Gemm { n, k, weights } => Op::Gemm {
                m: rows,
                n,
                k,
                weights,
            },
            RowOp::Pointwise { kind, width } => Op::Pointwise { kind, rows, width },
            RowOp::AllReduce { width } => Op::AllReduce {
                bytes: size(width),
                ranks,
            },
            RowOp::AllGather { width } => Op::AllGather {
                bytes: size(width),
                ranks,
            },
            RowOp::HostRead { bytes } => Op::HostRead { bytes },
            RowOp::Experts(node) => {
                let experts = ExpertsInStep {
                    shard: &self.shard,
                    node,
                    own_rows: rows,
                    all_rows: tokens.all,
                };
                return experts.emit(entry.calls, emit);
            }
        };
        emit(op, entry.calls);
    }

    /// Narrows [`OpTable::by_tokens`] to the routed experts.
    pub(crate) fn keep_only_experts(&mut self) {
        self.by_tokens
            .retain(|entry| matches!(entry.op, RowOp::Experts(_)));
    }

    /// Takes the routed experts out of [`OpTable::by_tokens`].
    pub(crate) fn remove_experts(&mut self) {
        self.by_tokens
            .retain(|entry| !matches!(entry.op, RowOp::Experts(_)));
    }
}

/// A layer's routed experts in one step.
struct ExpertsInStep<'a> {
    shard: &'a Shard,
    node: ExpertsNode,
    /// The tokens that this GPU routes.
    own_rows: u32,
    /// The tokens of all data-parallel ranks.
    all_rows: u32,
}

impl ExpertsInStep<'_> {
    fn emit(&self, layers: usize, emit: &mut impl FnMut(Op, usize)) {
        let ExpertsNode {
            logits,
            gate_up,
            down,
            ..
        } = self.node;
        let experts = Op::Experts {
            tokens: self.all_rows,
            hidden: down.outputs,
            width: down.inputs,
            experts: logits.width,
            sets: self.shard.expert_sets,
            top_k: self.node.top_k,
            // It is that of two thirds of the weights. In a GGUF file the down projection may have more bits.
            weights: gate_up.format,
        };
        emit(experts, layers);
        if self.shard.dispatches_tokens() {
            // Tokens go out in the format that the experts multiply, and come back in 16 bits.
            emit(self.all_to_all(down.format), layers);
            emit(self.all_to_all(WeightFormat::Bf16), layers);
        } else if self.shard.data_ranks > 1 {
            // An all-gather comes before the experts, and a reduce-scatter, which takes as long, after them.
            emit(self.all_gather(), 2 * layers);
        }
        if self.shard.offloaded > 0.0 {
            emit(self.host_read(), layers);
        }
    }

    /// A token goes once to each GPU that has any of its experts.
    fn all_to_all(&self, format: WeightFormat) -> Op {
        let gpus = self.shard.ranks * self.shard.data_ranks;
        let misses_a_set = 1.0 - 1.0 / self.shard.expert_sets as f64;
        let copies = gpus as f64 * (1.0 - misses_a_set.powi(self.node.top_k as i32));
        let numbers = Bytes(1) * self.own_rows as usize * self.node.x.width;
        Op::AllToAll {
            bytes: numbers.scale(copies * format.bytes_per_input()),
            ranks: gpus,
        }
    }

    fn all_gather(&self) -> Op {
        Op::AllGather {
            bytes: Dtype::Bf16.size() * self.all_rows as usize * self.node.x.width,
            ranks: self.shard.data_ranks,
        }
    }

    /// Only the offloaded experts that a token is routed to are read.
    fn host_read(&self) -> Op {
        let ExpertsNode { gate_up, down, .. } = self.node;
        let touched = touched_share(
            self.all_rows.into(),
            self.node.logits.width,
            self.node.top_k,
        );
        let own_experts = self.shard.experts_in_set(0).len();
        let experts_read = self.shard.offloaded * touched * own_experts as f64;
        let expert = down
            .format
            .size(gate_up.outputs + down.inputs, down.outputs);
        Op::HostRead {
            bytes: expert.scale(experts_read),
        }
    }
}

//! The forward pass: turns each node of the model's [blocks](twinfer_model::layers) into the calls that a backend runs.

use twinfer_model::Shard;
use twinfer_model::backend::{
    AllReduce, Argmax, Attend, Call, Column, Conv, Delta, Embed, Experts, Gate, GatedNorm, Gating,
    Gemm, Norm, Phase, Rotary, Select, SequenceRange, StepParts, View,
};
use twinfer_model::layers::{Activation, ExpertsNode, Node, RowCount, Slot};

use crate::activations::Activations;
use crate::pool::Pool;
use crate::weights::{LoadedBlock, RankWeights};

/// Where the MTP head finds the hidden states that go with its tokens.
#[derive(Clone, Copy)]
pub(crate) enum Hidden {
    /// The trunk's step has just left them, row for row.
    Trunk,
    /// The head's own last pass has left them, for the rows that it drafted from.
    Head,
}

/// One rank's model and memory, with a step whose tables have been written.
#[derive(Clone, Copy)]
pub(crate) struct Pass<'a> {
    pub(crate) shard: &'a Shard,
    pub(crate) weights: &'a RankWeights,
    pub(crate) pool: &'a Pool,
    pub(crate) buffers: &'a Activations,
    pub(crate) step: &'a StepParts,
}

impl Pass<'_> {
    /// The calls of the trunk.
    pub(crate) fn trunk(self) -> Vec<Call> {
        let sampled = self.step.all.tables.selected();
        CallList::new(self, sampled, Hidden::Trunk).of(&self.weights.trunk, self.step.samples)
    }

    /// The calls of the MTP head, with logits for `samples` rows.
    pub(crate) fn drafter(self, hidden: Hidden, samples: usize) -> Vec<Call> {
        CallList::new(self, self.buffers.selected_rows, hidden).of(&self.weights.drafter, samples)
    }

    /// The calls of the trunk's last block alone, with logits for `samples` rows of the trunk's hidden states.
    pub(crate) fn output_head(self, samples: usize) -> Vec<Call> {
        let head = self
            .weights
            .trunk
            .last()
            .expect("a trunk ends with its head");
        let calls = CallList::new(self, self.buffers.selected_rows, Hidden::Trunk);
        calls.of(std::slice::from_ref(head), samples)
    }
}

/// The calls of a pass so far.
struct CallList<'a> {
    pass: Pass<'a>,
    /// The rows that need logits.
    sampled: Column,
    previous_hidden: Slot,
    /// Whether a norm has begun the residual stream.
    has_residual: bool,
    calls: Vec<Call>,
}

impl<'a> CallList<'a> {
    fn new(pass: Pass<'a>, sampled: Column, hidden: Hidden) -> Self {
        Self {
            pass,
            sampled,
            previous_hidden: match hidden {
                Hidden::Trunk => Slot::Normed,
                Hidden::Head => Slot::Selected,
            },
            has_residual: false,
            calls: Vec::new(),
        }
    }

    fn of(mut self, blocks: &[LoadedBlock], samples: usize) -> Vec<Call> {
        for block in blocks {
            let rows = match block.description.rows {
                // The engine has no all-to-all, so every rank takes every token.
                RowCount::Tokens | RowCount::TokensPerRank => self.pass.step.all.rows().len(),
                RowCount::Samples if samples == 0 => continue,
                RowCount::Samples => samples,
            };
            for &node in &block.description.nodes {
                self.add(node, block, rows);
            }
        }
        self.calls
    }

    /// Each kind of node has one arm here.
    fn add(&mut self, node: Node, block: &LoadedBlock, rows: usize) {
        let Pass {
            shard,
            pool,
            buffers,
            step,
            ..
        } = self.pass;
        let eps = shard.model.norm_eps;
        let call = match node {
            Node::Embed { table, out } => Call::Embed(Embed {
                table: block.matrix(table),
                tokens: step.all.tables.tokens(),
                out: self.view(out),
                rows,
            }),
            Node::AddNorm { x, weight, out } => {
                let first = !self.has_residual;
                self.has_residual = true;
                Call::Norm(Norm {
                    x: self.view(x),
                    residual: buffers.residual,
                    first,
                    weight: block.vector(weight),
                    eps,
                    out: self.view(out),
                    rows,
                })
            }
            Node::Norm {
                x,
                weight,
                scratch,
                out,
            } => Call::Norm(Norm {
                x: self.view(x),
                residual: self.view(scratch),
                first: true,
                weight: block.vector(weight),
                eps,
                out: self.view(out),
                rows,
            }),
            Node::Linear { x, weight, out } => Call::Gemm(Gemm {
                x: self.view(x),
                weights: block.matrix(weight),
                out: self.view(out),
                rows,
            }),
            // No call adds a vector to every row, so one copies it to each row and another adds the rows.
            Node::AddBias { bias, scratch, out } => {
                self.calls.push(Call::Embed(Embed {
                    table: block.biases[bias],
                    tokens: buffers.zero_tokens,
                    out: self.view(scratch),
                    rows,
                }));
                Call::Gate(Gate {
                    gating: Gating::AddScaled,
                    x: self.view(scratch),
                    gate: buffers.zero_gates,
                    out: self.view(out),
                    rows,
                })
            }
            Node::Rotary {
                x,
                qk_norms,
                queries,
            } => Call::Rotary(Rotary {
                x: self.view(x),
                norms: qk_norms.map(|norms| block.vector(norms)),
                eps,
                angles: buffers.angles,
                out: self.view(queries),
                cache: pool.kv_cache(block),
                part: step.all,
            }),
            Node::Attention { queries, out, .. } => {
                return self.add_for_each_phase(|list, phase, part| {
                    Call::Attend(Attend {
                        phase,
                        queries: list.view(queries),
                        cache: pool.kv_cache(block),
                        out: list.view(out),
                        part,
                    })
                });
            }
            Node::Conv { x, filters, out } => Call::Conv(Conv {
                x: self.view(x),
                weight: block.vector(filters),
                states: pool.states(block),
                out: self.view(out),
                part: step.all,
            }),
            Node::DeltaRule {
                x,
                gates,
                decay,
                out,
                ..
            } => {
                return self.add_for_each_phase(|list, phase, part| {
                    Call::Delta(Delta {
                        phase,
                        x: list.view(x),
                        gates: list.view(gates),
                        decay: block.vector(decay),
                        states: pool.states(block),
                        out: list.view(out),
                        part,
                    })
                });
            }
            Node::GatedNorm {
                x,
                gate,
                weight,
                head_dim,
                out,
            } => Call::GatedNorm(GatedNorm {
                x: self.view(x),
                gate: self.view(gate),
                weight: block.vector(weight),
                dim: head_dim,
                eps,
                out: self.view(out),
                rows,
            }),
            Node::Gate {
                gating,
                x,
                gate,
                out,
            } => Call::Gate(Gate {
                gating,
                x: self.view(x),
                gate: self.view(gate),
                out: self.view(out),
                rows,
            }),
            Node::Experts(experts) => self.experts(experts, block, rows),
            Node::Select { x, out } => Call::Select(Select {
                x: self.view(x),
                indices: self.sampled,
                out: self.view(out),
                rows,
            }),
            // Between several ranks, these two are left to the `LogitExchange`.
            Node::AllGather { x, .. } if x.slot == Slot::PartialLogits => return,
            Node::Argmax { .. } if shard.ranks > 1 => return,
            Node::Argmax { logits } => Call::Argmax(Argmax {
                logits: self.view(logits),
                out: buffers.best,
                rows,
            }),
            // A rank has zeros outside its own part, so a sum gathers too.
            Node::AllReduce { x, out } | Node::AllGather { x, out } => Call::AllReduce(AllReduce {
                x: self.view(x),
                out: self.view(out),
                rows,
                ranks: shard.ranks,
            }),
            // The engine never copies weights from the host.
            Node::HostRead { .. } => return,
            Node::Add { .. } | Node::LatentRotary { .. } | Node::LatentAttention { .. } => {
                unreachable!("`check_supported` refuses the families that have these")
            }
        };
        self.calls.push(call);
    }

    fn experts(&self, node: ExpertsNode, block: &LoadedBlock, rows: usize) -> Call {
        Call::Experts(Experts {
            x: self.view(node.x),
            logits: self.view(node.logits),
            top_k: node.top_k,
            renormalize: node.renormalize,
            first_expert: node.first_expert,
            gate_up: block.matrix(node.gate_up),
            down: block.matrix(node.down),
            out: self.view(node.out),
            rows,
        })
    }

    /// Adds a call for the decodes and one for the prefills, where there are any.
    fn add_for_each_phase(&mut self, call: impl Fn(&Self, Phase, SequenceRange) -> Call) {
        let step = self.pass.step;
        for (phase, part) in [
            (Phase::Decode, step.decodes),
            (Phase::Prefill, step.prefills),
        ] {
            if part.batch.sequences > 0 {
                self.calls.push(call(self, phase, part));
            }
        }
    }

    fn view(&self, mut activation: Activation) -> View {
        if activation.slot == Slot::PreviousHidden {
            activation.slot = self.previous_hidden;
        }
        self.pass.buffers.view(activation)
    }
}

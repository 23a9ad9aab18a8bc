//! The forward pass, as the list of calls that a backend runs.

use twinfer_model::backend::*;
use twinfer_model::{Dtype, Shard};

use crate::Runner;
use crate::pool::LayerCache;
use crate::weights::{Dense, Drafter, LayerWeights, MixerWeights, MlpWeights};

/// The buffers that every step reuses. They never move, so captured steps stay valid.
pub(crate) struct Activations {
    dtype: Dtype,
    residual: View,
    normed: View,
    /// What the last half of a layer adds to the residual.
    pub(crate) change: View,
    /// This rank's term of that sum. On a lone rank it is the sum itself.
    term: View,
    /// The MTP head's two inputs, side by side.
    joined: View,
    /// The outputs of a half-layer's first projection, and of the two stages after it.
    stages: [Buffer; 3],
    /// Router logits and GDN gates, in float32.
    gates: Buffer,
    pub(crate) angles: View,
    pub(crate) logits: View,
    /// Zeros, but for this rank's words. On a lone rank it is `logits` itself.
    own_logits: View,
    /// The rows from which the MTP head drafts.
    pub(crate) drafted: Column,
    pub(crate) best: Buffer,
}

impl Activations {
    pub(crate) fn new(
        backend: &mut dyn Backend,
        shard: &Shard,
        rows: usize,
        samples: usize,
        drafts: bool,
    ) -> Result<Self> {
        let (dtype, hidden, heads) = (
            backend.info().activations,
            shard.model.hidden,
            shard.attention.heads,
        );
        let mut view = |dtype: Dtype, rows: usize, width: usize| {
            Ok(View::new(
                backend.alloc(rows * width * dtype.width())?,
                dtype,
                width,
            ))
        };
        let (channels, values, gates) = shard.gdn.map_or((0, 0, 0), |gdn| {
            (gdn.channels(), gdn.values(), 2 * gdn.value_heads)
        });
        let (experts, mlp) = shard.moe.map_or((0, shard.mlp_width), |moe| {
            (moe.experts, shard.mlp_width.max(moe.shared_width))
        });
        let queries = heads.query * heads.dim;
        let (change, logits) = (
            view(dtype, rows, hidden)?,
            view(Dtype::F32, samples, shard.model.vocab)?,
        );
        let is_alone = shard.ranks == 1;
        Ok(Self {
            dtype,
            residual: view(Dtype::F32, rows, hidden)?,
            normed: view(dtype, rows, hidden)?,
            change,
            term: if is_alone {
                change
            } else {
                view(dtype, rows, hidden)?
            },
            joined: view(dtype, rows * usize::from(drafts), 2 * hidden)?,
            stages: [
                view(
                    dtype,
                    rows,
                    shard
                        .attention
                        .projected()
                        .max(channels + values)
                        .max(2 * mlp),
                )?
                .buffer,
                view(dtype, rows, queries.max(channels).max(mlp))?.buffer,
                view(dtype, rows, queries.max(values).max(hidden))?.buffer,
            ],
            gates: view(Dtype::F32, rows, gates.max(experts))?.buffer,
            angles: view(Dtype::F32, rows, shard.attention.rotary.dims)?,
            logits,
            own_logits: if is_alone {
                logits
            } else {
                view(Dtype::F32, samples, logits.width)?
            },
            drafted: Column {
                buffer: view(Dtype::F32, samples, 1)?.buffer,
                offset: 0,
                stride: 1,
            },
            best: view(Dtype::F32, samples, 1)?.buffer,
        })
    }

    fn stage(&self, stage: usize, width: usize) -> View {
        View::new(self.stages[stage], self.dtype, width)
    }
}

/// Where the MTP head finds the hidden states that go with its tokens.
#[derive(Clone, Copy)]
pub(crate) enum Hidden {
    /// The trunk's step has just left them, row for row.
    Trunk,
    /// Its own last pass has left them, for the rows that it drafted from.
    Head,
}

pub(crate) struct Pass<'a> {
    runner: &'a Runner,
    shard: &'a Shard,
    buffers: &'a Activations,
    step: &'a StepParts,
    rows: usize,
    calls: Vec<Call>,
}

impl<'a> Pass<'a> {
    pub(crate) fn new(runner: &'a Runner, step: &'a StepParts) -> Self {
        Self {
            runner,
            shard: &runner.shard,
            buffers: &runner.buffers,
            step,
            rows: step.all.rows().len(),
            calls: Vec::new(),
        }
    }

    /// The calls of the trunk. Before the first norm, the embeddings are in `change`.
    pub(crate) fn trunk(mut self) -> Vec<Call> {
        let Runner { weights, pool, .. } = self.runner;
        self.embed();
        for (index, (layer, &cache)) in weights.layers.iter().zip(&pool.layers).enumerate() {
            self.layer(layer, cache, index == 0);
        }
        let step = self.step;
        self.head(weights.norm, step.all.tables.selected(), step.samples)
    }

    /// The calls of the MTP head, with logits for `samples` rows.
    pub(crate) fn drafter(
        mut self,
        weights: &Drafter,
        hidden: Hidden,
        samples: usize,
    ) -> Vec<Call> {
        let (
            &Activations {
                normed,
                change,
                joined,
                term,
                drafted,
                ..
            },
            runner,
        ) = (self.buffers, self.runner);
        let (states, width) = (
            if matches!(hidden, Hidden::Trunk) {
                normed
            } else {
                change
            },
            weights.join.shape.columns,
        );
        self.norm_into(
            states,
            weights.hidden_norm,
            true,
            joined.columns(change.width, change.width),
        );
        self.embed();
        self.norm_into(
            change,
            weights.embedding_norm,
            true,
            joined.columns(0, change.width),
        );
        self.gemm(
            joined.columns(runner.rank * width, width),
            weights.join,
            term,
        );
        self.sum(term, change, self.rows);
        self.layer(
            &weights.layer,
            runner.pool.layers[runner.weights.layers.len()],
            true,
        );
        self.head(weights.norm, drafted, samples)
    }

    fn sum(&mut self, x: View, out: View, rows: usize) {
        let ranks = self.shard.ranks;
        self.calls
            .extend((ranks > 1).then_some(Call::AllReduce(AllReduce {
                x,
                out,
                rows,
                ranks,
            })));
    }

    fn embed(&mut self) {
        let (
            &Activations {
                term: out, change, ..
            },
            rows,
        ) = (self.buffers, self.rows);
        self.calls.push(Call::Embed(Embed {
            table: self.runner.weights.embedding,
            tokens: self.step.all.tables.tokens(),
            out,
            rows,
        }));
        self.sum(out, change, rows);
    }

    fn layer(&mut self, weights: &LayerWeights, cache: LayerCache, first: bool) {
        let &Activations {
            term,
            change,
            normed,
            ..
        } = self.buffers;
        self.norm_into(change, weights.mixer_norm, first, normed);
        self.mixer(&weights.mixer, cache);
        self.sum(term, change, self.rows);
        self.norm_into(change, weights.mlp_norm, false, normed);
        self.mlp(&weights.mlp);
        self.sum(term, change, self.rows);
    }

    /// It leaves every row's hidden state in `normed`, and those of the `rows` selected ones in `change`.
    fn head(mut self, norm: Buffer, indices: Column, rows: usize) -> Vec<Call> {
        let (
            &Activations {
                normed,
                change,
                logits,
                own_logits,
                best,
                ..
            },
            weights,
        ) = (self.buffers, self.runner.weights.head);
        self.norm_into(change, norm, false, normed);
        if rows > 0 {
            let out = own_logits.columns(
                self.shard.words_of(self.runner.rank).start,
                weights.shape.rows,
            );
            self.calls.push(Call::Select(Select {
                x: normed,
                indices,
                out: change,
                rows,
            }));
            self.calls.push(Call::Gemm(Gemm {
                x: change,
                weights,
                out,
                rows,
            }));
            self.sum(own_logits, logits, rows);
            self.calls.push(Call::Argmax(Argmax {
                logits,
                out: best,
                rows,
            }));
        }
        self.calls
    }

    fn norm_into(&mut self, x: View, weight: Buffer, first: bool, out: View) {
        let (residual, eps) = (self.buffers.residual, self.shard.model.norm_eps);
        self.calls.push(Call::Norm(Norm {
            x,
            residual,
            first,
            weight,
            eps,
            out,
            rows: self.rows,
        }));
    }

    fn gemm(&mut self, x: View, weights: Matrix, out: View) -> View {
        self.calls.push(Call::Gemm(Gemm {
            x,
            weights,
            out,
            rows: self.rows,
        }));
        out
    }

    fn project(&mut self, weights: Matrix) -> View {
        self.gemm(
            self.buffers.normed,
            weights,
            self.buffers.stage(0, weights.shape.rows),
        )
    }

    fn project_gates(&mut self, weights: Matrix) -> View {
        self.gemm(
            self.buffers.normed,
            weights,
            View::new(self.buffers.gates, Dtype::F32, weights.shape.rows),
        )
    }

    fn gate(&mut self, gating: Gating, x: View, gate: View, out: View) -> View {
        self.calls.push(Call::Gate(Gate {
            gating,
            x,
            gate,
            out,
            rows: self.rows,
        }));
        out
    }

    /// A call for the decodes and one for the prefills, where there are any.
    fn each_phase(&mut self, call: impl Fn(Phase, Part) -> Call) {
        let parts = [
            (Phase::Decode, self.step.decodes),
            (Phase::Prefill, self.step.prefills),
        ];
        self.calls.extend(
            parts
                .into_iter()
                .filter(|(_, part)| part.batch.sequences > 0)
                .map(|(phase, part)| call(phase, part)),
        );
    }

    fn mixer(&mut self, weights: &MixerWeights, cache: LayerCache) {
        let (buffers, eps, all, rows) = (
            self.buffers,
            self.shard.model.norm_eps,
            self.step.all,
            self.rows,
        );
        match (weights, cache) {
            (
                &MixerWeights::Attention {
                    input,
                    norms,
                    output,
                },
                LayerCache::Attention(cache),
            ) => {
                let (x, width) = (self.project(input), output.shape.columns);
                let (queries, mut out) = (buffers.stage(1, width), buffers.stage(2, width));
                self.calls.push(Call::Rotary(Rotary {
                    x,
                    norms,
                    eps,
                    angles: buffers.angles,
                    out: queries,
                    cache,
                    part: all,
                }));
                self.each_phase(|phase, part| {
                    Call::Attend(Attend {
                        phase,
                        queries,
                        cache,
                        out,
                        part,
                    })
                });
                if self.shard.attention.gated {
                    out = self.gate(Gating::Sigmoid, out, x.columns(width, width), queries);
                }
                self.gemm(out, output, buffers.term);
            }
            (
                &MixerWeights::Gdn {
                    input,
                    gates,
                    conv,
                    decay,
                    norm,
                    output,
                },
                LayerCache::Gdn(states),
            ) => {
                let (projected, gates, channels, values) = (
                    self.project(input),
                    self.project_gates(gates),
                    states.gdn.channels(),
                    states.gdn.values(),
                );
                let (x, out, gated) = (
                    buffers.stage(1, channels),
                    buffers.stage(2, values),
                    buffers.stage(1, values),
                );
                self.calls.push(Call::Conv(Conv {
                    x: projected.columns(0, channels),
                    weight: conv,
                    states,
                    out: x,
                    part: all,
                }));
                self.each_phase(|phase, part| {
                    Call::Delta(Delta {
                        phase,
                        x,
                        gates,
                        decay,
                        states,
                        out,
                        part,
                    })
                });
                let (gate, dim) = (projected.columns(channels, values), states.gdn.value_dim);
                self.calls.push(Call::GatedNorm(GatedNorm {
                    x: out,
                    gate,
                    weight: norm,
                    dim,
                    eps,
                    out: gated,
                    rows,
                }));
                self.gemm(gated, output, buffers.term);
            }
            _ => unreachable!("weights and caches follow the same list of layers"),
        }
    }

    fn dense(&mut self, Dense { gate_up, down }: Dense, out: View) -> View {
        let (both, width) = (self.project(gate_up), down.shape.columns);
        let activated = self.gate(
            Gating::Silu,
            both.columns(width, width),
            both.columns(0, width),
            self.buffers.stage(1, width),
        );
        self.gemm(activated, down, out)
    }

    fn mlp(&mut self, weights: &MlpWeights) {
        let &Activations {
            normed: x,
            term: out,
            ..
        } = self.buffers;
        match (weights, self.shard.moe) {
            (
                &MlpWeights::Moe {
                    router,
                    experts: Dense { gate_up, down },
                    shared,
                },
                Some(moe),
            ) => {
                let (logits, top_k, renormalize) =
                    (self.project_gates(router), moe.top_k, moe.renormalize);
                self.calls.push(Call::Experts(Experts {
                    x,
                    logits,
                    top_k,
                    renormalize,
                    first_expert: self.shard.experts_of(self.runner.rank).0.start,
                    gate_up,
                    down,
                    out,
                    rows: self.rows,
                }));
                if let Some((expert, gate)) = shared {
                    let (shared, gate) = (
                        self.dense(expert, self.buffers.stage(2, out.width)),
                        self.project(gate),
                    );
                    self.gate(Gating::AddScaled, shared, gate, out);
                }
            }
            (&MlpWeights::Dense(dense), _) => _ = self.dense(dense, out),
            _ => unreachable!("only a model with experts has their weights"),
        }
    }
}

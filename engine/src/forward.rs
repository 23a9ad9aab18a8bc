//! The forward pass, as the list of calls that a backend runs.

use twinfer_model::backend::*;
use twinfer_model::{Dtype, Shard};

use crate::pool::{LayerCache, Pool};
use crate::weights::{Dense, MixerWeights, MlpWeights, Weights};

/// The buffers that every step reuses. They never move, so captured steps stay valid.
pub(crate) struct Activations {
    dtype: Dtype,
    residual: View,
    normed: View,
    /// What the last half of a layer adds to the residual.
    change: View,
    /// The outputs of a half-layer's first projection, and of the two stages after it.
    stages: [Buffer; 3],
    /// Router logits and GDN gates, in float32.
    gates: Buffer,
    pub(crate) angles: View,
    pub(crate) logits: View,
    pub(crate) best: Buffer,
}

impl Activations {
    pub(crate) fn new(backend: &mut dyn Backend, shard: &Shard, rows: usize, samples: usize) -> Result<Self> {
        let (dtype, hidden, heads) = (backend.info().activations, shard.model.hidden, shard.attention.heads);
        let mut view = |dtype: Dtype, rows: usize, width: usize| {
            Ok(View::new(backend.alloc(rows * width * dtype.width())?, dtype, width))
        };
        let (channels, values, gates) =
            shard.gdn.map_or((0, 0, 0), |gdn| (gdn.channels(), gdn.values(), 2 * gdn.value_heads));
        let (experts, mlp) =
            shard.moe.map_or((0, shard.mlp_width), |moe| (moe.experts, shard.mlp_width.max(moe.shared_width)));
        let queries = heads.query * heads.dim;
        Ok(Self {
            dtype,
            residual: view(Dtype::F32, rows, hidden)?,
            normed: view(dtype, rows, hidden)?,
            change: view(dtype, rows, hidden)?,
            stages: [
                view(dtype, rows, shard.attention.projected().max(channels + values).max(2 * mlp))?.buffer,
                view(dtype, rows, queries.max(channels).max(mlp))?.buffer,
                view(dtype, rows, queries.max(values).max(hidden))?.buffer,
            ],
            gates: view(Dtype::F32, rows, gates.max(experts))?.buffer,
            angles: view(Dtype::F32, rows, shard.attention.rotary.dims)?,
            logits: view(Dtype::F32, samples, shard.vocab)?,
            best: view(Dtype::F32, samples, 1)?.buffer,
        })
    }

    fn stage(&self, stage: usize, width: usize) -> View {
        View::new(self.stages[stage], self.dtype, width)
    }
}

struct Pass<'a> {
    shard: &'a Shard,
    buffers: &'a Activations,
    step: &'a StepParts,
    rows: usize,
    calls: Vec<Call>,
}

pub(crate) fn forward(
    shard: &Shard,
    weights: &Weights,
    pool: &Pool,
    buffers: &Activations,
    step: &StepParts,
) -> Vec<Call> {
    let (rows, tables) = (step.all.rows().len(), step.all.tables);
    let embed = Call::Embed(Embed { table: weights.embedding, tokens: tables.tokens(), out: buffers.change, rows });
    let mut pass = Pass { shard, buffers, step, rows, calls: vec![embed] };
    for (index, (layer, &cache)) in weights.layers.iter().zip(&pool.layers).enumerate() {
        pass.norm(layer.mixer_norm, index == 0);
        pass.mixer(&layer.mixer, cache);
        pass.norm(layer.mlp_norm, false);
        pass.mlp(&layer.mlp);
    }
    pass.norm(weights.norm, false);
    if step.samples > 0 {
        let (rows, &Activations { normed, change, logits, best, .. }) = (step.samples, buffers);
        pass.calls.extend([
            Call::Select(Select { x: normed, indices: tables.selected(), out: change, rows }),
            Call::Gemm(Gemm { x: change, weights: weights.head, out: logits, rows }),
            Call::Argmax(Argmax { logits, out: best, rows }),
        ]);
    }
    pass.calls
}

impl Pass<'_> {
    fn norm(&mut self, weight: Buffer, first: bool) {
        let (&Activations { change: x, residual, normed: out, .. }, eps) = (self.buffers, self.shard.model.norm_eps);
        self.calls.push(Call::Norm(Norm { x, residual, first, weight, eps, out, rows: self.rows }));
    }

    fn gemm(&mut self, x: View, weights: Matrix, out: View) -> View {
        self.calls.push(Call::Gemm(Gemm { x, weights, out, rows: self.rows }));
        out
    }

    fn project(&mut self, weights: Matrix) -> View {
        self.gemm(self.buffers.normed, weights, self.buffers.stage(0, weights.shape.rows))
    }

    fn project_gates(&mut self, weights: Matrix) -> View {
        self.gemm(self.buffers.normed, weights, View::new(self.buffers.gates, Dtype::F32, weights.shape.rows))
    }

    fn gate(&mut self, gating: Gating, x: View, gate: View, out: View) -> View {
        self.calls.push(Call::Gate(Gate { gating, x, gate, out, rows: self.rows }));
        out
    }

    /// A call for the decodes and one for the prefills, where there are any.
    fn each_phase(&mut self, call: impl Fn(Phase, Part) -> Call) {
        let parts = [(Phase::Decode, self.step.decodes), (Phase::Prefill, self.step.prefills)];
        self.calls.extend(
            parts.into_iter().filter(|(_, part)| part.batch.sequences > 0).map(|(phase, part)| call(phase, part)),
        );
    }

    fn mixer(&mut self, weights: &MixerWeights, cache: LayerCache) {
        let (buffers, eps, all, rows) = (self.buffers, self.shard.model.norm_eps, self.step.all, self.rows);
        match (weights, cache) {
            (&MixerWeights::Attention { input, norms, output }, LayerCache::Attention(cache)) => {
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
                self.each_phase(|phase, part| Call::Attend(Attend { phase, queries, cache, out, part }));
                if self.shard.attention.gated {
                    out = self.gate(Gating::Sigmoid, out, x.columns(width, width), queries);
                }
                self.gemm(out, output, buffers.change);
            }
            (&MixerWeights::Gdn { input, gates, conv, decay, norm, output }, LayerCache::Gdn(states)) => {
                let (projected, gates, channels, values) =
                    (self.project(input), self.project_gates(gates), states.gdn.channels(), states.gdn.values());
                let (x, out, gated) = (buffers.stage(1, channels), buffers.stage(2, values), buffers.stage(1, values));
                self.calls.push(Call::Conv(Conv {
                    x: projected.columns(0, channels),
                    weight: conv,
                    states,
                    out: x,
                    part: all,
                }));
                self.each_phase(|phase, part| Call::Delta(Delta { phase, x, gates, decay, states, out, part }));
                let (gate, dim) = (projected.columns(channels, values), states.gdn.value_dim);
                self.calls.push(Call::GatedNorm(GatedNorm { x: out, gate, weight: norm, dim, eps, out: gated, rows }));
                self.gemm(gated, output, buffers.change);
            }
            _ => unreachable!("weights and caches follow the same list of layers"),
        }
    }

    fn dense(&mut self, Dense { gate_up, down }: Dense, out: View) -> View {
        let (both, width) = (self.project(gate_up), down.shape.columns);
        let activated =
            self.gate(Gating::Silu, both.columns(width, width), both.columns(0, width), self.buffers.stage(1, width));
        self.gemm(activated, down, out)
    }

    fn mlp(&mut self, weights: &MlpWeights) {
        let &Activations { normed: x, change: out, .. } = self.buffers;
        match (weights, self.shard.moe) {
            (&MlpWeights::Moe { router, experts: Dense { gate_up, down }, shared }, Some(moe)) => {
                let (logits, top_k, renormalize) = (self.project_gates(router), moe.top_k, moe.renormalize);
                self.calls.push(Call::Experts(Experts {
                    x,
                    logits,
                    top_k,
                    renormalize,
                    gate_up,
                    down,
                    out,
                    rows: self.rows,
                }));
                if let Some((expert, gate)) = shared {
                    let (shared, gate) = (self.dense(expert, self.buffers.stage(2, out.width)), self.project(gate));
                    self.gate(Gating::AddScaled, shared, gate, out);
                }
            }
            (&MlpWeights::Dense(dense), _) => _ = self.dense(dense, out),
            _ => unreachable!("only a model with experts has their weights"),
        }
    }
}

//! The device time of one pass through some layers: the sum over the model's list of operations.

use rustc_hash::FxHashMap;
use twinfer_model::layers::{OpTable, TokenCounts};
use twinfer_model::{Launch, Mixer, Mlp, Shard};
use twinfer_scheduler::StepShape;

use super::decode_step::{AttentionCalls, DecodeStep, Pass};
use super::kernels::Kernels;
use super::time_breakdown::TimeBreakdown;

/// Whether a pass's time includes the attention of decodes, which alone changes from one step of the same decodes to the next.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Attention {
    Priced,
    /// Its calls count, since the host launches them whatever the contexts.
    LeftOut,
}

/// Prices the operations that [`Shard::operations`] lists, from the same [`OpTable`]. It remembers the sums of the
/// groups that depend only on a count or two.
#[derive(Clone)]
pub(super) struct PassCost {
    ops: OpTable,
    pub(super) gdn_layers: usize,
    pub(super) moe_layers: usize,
    /// A decoding request's token and its drafts.
    tokens_per_decode: u32,
    by_tokens: FxHashMap<TokenCounts, TimeBreakdown>,
    by_samples: FxHashMap<u32, TimeBreakdown>,
    /// What a rank does for its own requests in a step with no prefill, by their number, tokens and samples.
    by_decodes: FxHashMap<[u32; 3], DecodeStep>,
}

impl PassCost {
    pub(super) fn new(ops: OpTable, drafts: u32) -> Self {
        let layers = ops.shard().model.layers.iter();
        Self {
            moe_layers: layers.filter(|layer| layer.mlp == Mlp::Moe).count(),
            tokens_per_decode: 1 + drafts,
            gdn_layers: ops.shard().model.mixers(Mixer::Gdn),
            ops,
            by_tokens: FxHashMap::default(),
            by_samples: FxHashMap::default(),
            by_decodes: FxHashMap::default(),
        }
    }

    /// Forgets the sums, which no longer hold once the overheads have changed.
    pub(super) fn forget(&mut self) {
        self.by_tokens.clear();
        self.by_samples.clear();
        self.by_decodes.clear();
    }

    #[inline]
    pub(super) fn shard(&self) -> &Shard {
        self.ops.shard()
    }

    /// One pass of data-parallel ranks with a step each, the largest of which is padded to `padded_tokens`.
    #[inline]
    pub(super) fn time(
        &mut self,
        kernels: &mut Kernels,
        shapes: &[StepShape],
        launch: Launch,
        padded_tokens: u32,
        attention: Attention,
    ) -> TimeBreakdown {
        let tokens = self.token_counts(shapes, launch, padded_tokens);
        let mut together = self.time_together(kernels, tokens);
        // Some tables time two tokens below one. Decodes with drafts do all that they would without, and take no less.
        if launch == Launch::Full && self.tokens_per_decode > 1 {
            let without_drafts = TokenCounts {
                busiest: tokens.busiest / self.tokens_per_decode,
                all: tokens.all / self.tokens_per_decode,
            };
            together = slowest([together, self.time_together(kernels, without_drafts)].into_iter());
        }
        let busy_ranks = shapes.iter().filter(|shape| shape.sequences() > 0);
        let own_times =
            busy_ranks.map(|shape| self.time_of_own_requests(kernels, shape, attention));
        together + slowest(own_times)
    }

    /// What [`Attention::LeftOut`] leaves out of so many `passes` over a step of decodes like this one.
    pub(super) fn attention_calls(
        &mut self,
        kernels: &mut Kernels,
        shape: &StepShape,
        pass: Pass,
        passes: u32,
    ) -> Vec<AttentionCalls> {
        let mut all = self.own_decodes(kernels, shape).attention.clone();
        for calls in &mut all {
            calls.pass = pass;
            calls.weight *= f64::from(passes);
        }
        all
    }

    /// What depends only on the number of tokens.
    #[inline]
    fn time_together(&mut self, kernels: &mut Kernels, tokens: TokenCounts) -> TimeBreakdown {
        *self
            .by_tokens
            .entry(tokens)
            .or_insert_with(|| time_by_tokens(&self.ops, kernels, tokens))
    }

    /// With graphs every rank pads to the largest step. Without them an idle rank runs a dummy token.
    #[inline]
    fn token_counts(&self, shapes: &[StepShape], launch: Launch, busiest: u32) -> TokenCounts {
        let data_ranks = self.shard().data_ranks;
        let all = if launch == Launch::Eager && shapes.len() == data_ranks {
            let each = shapes.iter().map(|shape| shape.tokens().max(1));
            each.fold(0, u32::saturating_add)
        } else {
            busiest.saturating_mul(data_ranks as u32)
        };
        TokenCounts { busiest, all }
    }

    /// What a rank does for its own requests alone: the head, attention and recurrences.
    #[inline]
    fn time_of_own_requests(
        &mut self,
        kernels: &mut Kernels,
        shape: &StepShape,
        attention: Attention,
    ) -> TimeBreakdown {
        let mut time = TimeBreakdown::default();
        if shape.prefills.is_empty() {
            let decodes = self.own_decodes(kernels, shape);
            match attention {
                Attention::Priced => _ = decodes.charge(shape, &mut time),
                Attention::LeftOut => time = decodes.rest,
            }
            return time;
        }
        let samples = self.ops.samples(shape);
        let head = *self
            .by_samples
            .entry(samples)
            .or_insert_with(|| time_by_samples(&self.ops, kernels, samples));
        self.ops
            .by_sequences(shape, &mut kernels.charging(&mut time));
        head + time
    }

    #[inline]
    fn own_decodes(&mut self, kernels: &mut Kernels, shape: &StepShape) -> &DecodeStep {
        let sizes = [shape.decodes, shape.decode_tokens, self.ops.samples(shape)];
        self.by_decodes
            .entry(sizes)
            .or_insert_with(|| decodes_at_any_context(&self.ops, kernels, shape))
    }
}

#[cold]
fn decodes_at_any_context(ops: &OpTable, kernels: &mut Kernels, shape: &StepShape) -> DecodeStep {
    let mut longest = shape.clone();
    longest.longest_context = u32::MAX;
    longest.decode_context = u64::from(u32::MAX) * u64::from(shape.decodes);

    let mut rest = time_by_samples(ops, kernels, ops.samples(shape));
    let mut attention = Vec::new();
    ops.by_sequences(
        &longest,
        &mut |op, calls| match kernels.attention_calls(&op, calls as f64) {
            Some(of_this_kernel) => {
                attention.push(of_this_kernel);
                rest.calls += calls as f64;
            }
            None => kernels.charging(&mut rest)(op, calls),
        },
    );
    DecodeStep { rest, attention }
}

#[cold]
fn time_by_tokens(ops: &OpTable, kernels: &mut Kernels, tokens: TokenCounts) -> TimeBreakdown {
    let mut shared_expert = TimeBreakdown::default();
    ops.shared_expert(tokens, &mut kernels.charging(&mut shared_expert));
    // A second stream hides some of the shared expert's time, but the host still launches all its calls.
    let mut visible = shared_expert * kernels.host.shared_expert_factor;
    visible.calls = shared_expert.calls;

    let mut others = TimeBreakdown::default();
    ops.by_tokens(tokens, &mut kernels.charging(&mut others));
    visible + others
}

#[cold]
fn time_by_samples(ops: &OpTable, kernels: &mut Kernels, samples: u32) -> TimeBreakdown {
    let mut time = TimeBreakdown::default();
    ops.by_samples(samples, &mut kernels.charging(&mut time));
    time
}

/// Data-parallel ranks wait for each other.
#[inline]
pub(super) fn slowest(ranks: impl Iterator<Item = TimeBreakdown>) -> TimeBreakdown {
    ranks
        .max_by(|a, b| a.micros.total_cmp(&b.micros))
        .unwrap_or_default()
}

use std::sync::Arc;

use rustc_hash::FxHashMap;
use twinfer_model::{EngineSettings, Graphs, Launch, Mixer, Op, Shard};
use twinfer_scheduler::{Chunk, Nanos, StepCost, StepShape};

use super::kernels::Kernels;
use super::{TimeBreakdown, TimeCategory};
use crate::{Host, Profile};

/// What a step takes on one pipeline stage. The device cannot finish before the host has launched everything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StepPrice {
    /// Host time before the first launch.
    pub host: Nanos,
    /// Host time for the launches.
    pub launch: Nanos,
    /// Device time.
    pub device: Nanos,
    /// For how long after its start the tokens of the step before are held back.
    pub(crate) holding: Nanos,
}

/// Some layers, with the sums that depend only on a count or two.
#[derive(Clone)]
struct Stack {
    shard: Shard,
    is_drafter: bool,
    attention_layers: usize,
    /// By the tokens of the busiest rank, and of all ranks.
    by_tokens: FxHashMap<(u32, u32), TimeBreakdown>,
    by_samples: FxHashMap<u32, TimeBreakdown>,
}

impl Stack {
    fn new(shard: Shard, is_drafter: bool) -> Self {
        let attention_layers = shard.model.mixers(Mixer::Attention);
        Self {
            shard,
            is_drafter,
            attention_layers,
            by_tokens: FxHashMap::default(),
            by_samples: FxHashMap::default(),
        }
    }

    /// One pass. With graphs every rank pads to the largest; an idle one runs a dummy token.
    #[inline]
    fn pass(
        &mut self,
        kernels: &mut Kernels,
        shapes: &[StepShape],
        (launch, most): (Launch, u32),
    ) -> TimeBreakdown {
        let shard = &self.shard;
        let padded = most.saturating_mul(shard.data_ranks as u32);
        let exact = launch == Launch::Eager && shapes.len() == shard.data_ranks;
        let all = if exact {
            shapes
                .iter()
                .map(|shape| shape.tokens().max(1))
                .fold(0, u32::saturating_add)
        } else {
            padded
        };
        let shared = *self.by_tokens.entry((most, all)).or_insert_with(|| {
            let expert = kernels.total(|add| shard.shared_expert_operations(most, add));
            let mut visible = expert * kernels.host.shared_expert_factor;
            visible.calls = expert.calls;
            visible
                + kernels.total(|add| {
                    shard.token_operations(most, add);
                    shard.expert_operations(most, all, add);
                    self.is_drafter.then(|| shard.joining_operations(most, add));
                })
        });
        let own = shapes
            .iter()
            .filter(|shape| shape.sequences() > 0)
            .map(|shape| {
                let samples = if self.is_drafter {
                    shape.sampling
                } else {
                    shape.samples
                };
                let head = *self
                    .by_samples
                    .entry(samples)
                    .or_insert_with(|| kernels.total(|add| shard.head_operations(samples, add)));
                let mixing = kernels.total(|add| {
                    shard.gdn_operations(shape, add);
                    shard.attention_operations(shape, self.attention_layers, add);
                });
                head + mixing
            });
        shared + slowest(own)
    }
}

#[inline]
fn slowest(ranks: impl Iterator<Item = TimeBreakdown>) -> TimeBreakdown {
    ranks
        .max_by(|a, b| a.micros.total_cmp(&b.micros))
        .unwrap_or_default()
}

/// A later pass of the drafter: one token for each request that sampled.
fn one_token_each(shape: &StepShape) -> StepShape {
    let ends = shape
        .prefills
        .iter()
        .map(|chunk| u64::from(chunk.start + chunk.tokens));
    let context = (shape.decode_context + ends.sum::<u64>()) / u64::from(shape.sequences().max(1));
    let mut next = StepShape::default();
    (0..shape.sampling).for_each(|_| {
        next.push(
            Chunk {
                start: context as u32,
                tokens: 1,
            },
            1,
        )
    });
    next
}

/// Prices the steps of one deployment.
#[derive(Clone)]
pub struct CostModel {
    stages: Vec<Stack>,
    drafter: Stack,
    drafts: u32,
    graphs: Graphs,
    overlapped: bool,
    kernels: Kernels,
    /// The rate from one stage to the next.
    stage_gb_per_s: f64,
}

impl CostModel {
    /// A cost model for `shard` as `settings` deploy it on the device of `profile`.
    pub fn new(shard: &Shard, settings: &EngineSettings, profile: Arc<Profile>) -> Self {
        let device = &profile.device;
        let linked = settings.gpus_per_replica() <= device.linked_gpus;
        Self {
            stages: shard
                .stages(settings.pipeline_parallel_size)
                .into_iter()
                .map(|stage| Stack::new(stage, false))
                .collect(),
            drafter: Stack::new(shard.drafter(), true),
            drafts: settings.num_speculative_tokens,
            graphs: Graphs::new(settings),
            overlapped: settings.async_scheduling,
            stage_gb_per_s: if linked {
                device.link_gb_per_s
            } else {
                device.network_gb_per_s
            },
            kernels: Kernels::new(profile, settings.preset.engine()),
        }
    }

    pub(crate) fn host(&self) -> &Host {
        &self.kernels.host
    }

    /// The microseconds that one call of `op` takes.
    pub fn op_micros(&mut self, op: &Op) -> f64 {
        self.kernels.total(|add| add(*op, 1)).micros
    }

    /// The sum of the step's operations, with its tokens padded to a captured size, and the engine's overheads. It
    /// covers every stage, and takes the other data-parallel ranks to have a step like it.
    pub fn price(&mut self, shape: &StepShape) -> StepPrice {
        let prices = (0..self.stages.len())
            .map(|stage| self.price_stage(stage, std::slice::from_ref(shape)).0);
        let sum = |a: StepPrice, b: StepPrice| StepPrice {
            launch: a.launch + b.launch,
            device: a.device + b.device,
            ..a
        };
        prices.reduce(sum).expect("there is a stage")
    }

    /// The same on one stage, for data-parallel ranks that run these steps together.
    #[inline]
    pub(crate) fn price_stage(
        &mut self,
        stage: usize,
        shapes: &[StepShape],
    ) -> (StepPrice, TimeBreakdown) {
        let (launch, stack) = (self.graphs.launch(shapes), &mut self.stages[stage]);
        let mut time = stack.pass(&mut self.kernels, shapes, launch);
        let (shard, host) = (&stack.shard, &self.kernels.host);
        let launching =
            |host: &Host, time: &TimeBreakdown, layers: usize, graphs: u32| match launch.0 {
                Launch::Eager => host.eager_op_micros * time.calls,
                Launch::Piecewise => host.piecewise_layer_micros * layers as f64,
                Launch::Full => host.graph_micros * f64::from(graphs),
            };
        let mut launches = launching(host, &time, shard.model.layers.len(), 1);
        if shapes.iter().any(|shape| !shape.prefills.is_empty()) {
            launches += host.gdn_prefill_micros
                * (shard.model.layers.len() - stack.attention_layers) as f64;
        }
        let sequences = shapes.iter().map(StepShape::sequences).max().unwrap_or(0);
        time.charge(
            TimeCategory::Host,
            host.gap_micros + host.gap_sequence_micros * f64::from(sequences),
        );
        if !shard.is_last {
            // The hidden state and the residual, of which each rank sends its part.
            let bytes = 4.0 * f64::from(launch.1) * (shard.model.hidden / shard.ranks) as f64;
            time.charge(
                TimeCategory::Communication,
                self.kernels.profile.device.network_micros + bytes / (self.stage_gb_per_s * 1e3),
            );
        }
        if shapes.iter().any(|shape| !shape.images.is_empty()) {
            let encoding = slowest(shapes.iter().map(|shape| {
                self.kernels
                    .total(|add| shard.encoder_operations(&shape.images, add))
            }));
            // The tower has no graphs, and runs before the rest.
            time = time + encoding.all_as(TimeCategory::Encoder);
            time.charge(
                TimeCategory::Host,
                (self.kernels.host.eager_op_micros * encoding.calls - encoding.micros).max(0.0),
            );
        }
        if self.drafts > 0 && shard.is_last {
            let drafting = self.draft(shapes, launch);
            launches += launching(
                &self.kernels.host,
                &drafting,
                self.drafts as usize,
                self.drafts,
            );
            time = time + drafting.all_as(TimeCategory::Drafting);
        }
        let host = &self.kernels.host;
        let holding = if launch.0 == Launch::Eager {
            host.holding_share.min(1.0)
        } else {
            0.0
        };
        let price = StepPrice {
            host: Nanos::from_micros(
                host.step_micros + host.sequence_micros * f64::from(sequences),
            ),
            launch: Nanos::from_micros(launches),
            device: Nanos::from_micros(time.micros),
            holding: Nanos::from_micros(holding * launches.max(time.micros)),
        };
        (price, time)
    }

    /// The MTP head runs over the step's tokens, and then once more for each further draft.
    fn draft(&mut self, shapes: &[StepShape], launch: (Launch, u32)) -> TimeBreakdown {
        let first = self.drafter.pass(&mut self.kernels, shapes, launch);
        let later: Vec<StepShape> = shapes.iter().map(one_token_each).collect();
        match later.iter().map(StepShape::tokens).max() {
            Some(most @ 1..) if self.drafts > 1 => {
                first
                    + self
                        .drafter
                        .pass(&mut self.kernels, &later, (launch.0, most))
                        * f64::from(self.drafts - 1)
            }
            _ => first,
        }
    }
}

impl StepCost for CostModel {
    fn step_time(&mut self, shape: &StepShape) -> Nanos {
        let StepPrice {
            host,
            launch,
            device,
            ..
        } = self.price(shape);
        if self.overlapped {
            device.max(host + launch)
        } else {
            host + device.max(launch)
        }
    }
}

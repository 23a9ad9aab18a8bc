//! The time of a whole step: its passes through the model, and what the engine adds around them.

use std::sync::Arc;

use smallvec::SmallVec;
use twinfer_model::layers::OpTable;
use twinfer_model::{EngineSettings, Graphs, Launch, Op, Operation, Shard};
use twinfer_scheduler::{Nanos, StepCost, StepShape};

use super::decode_step::{DecodeStep, Pass, later_draft_contexts};
use super::kernels::Kernels;
use super::overheads::{
    StepSizes, gap_micros, launch_micros, trunk_launch_micros, unlisted_micros, verifying_micros,
};
use super::pass_cost::{Attention, PassCost, slowest};
use super::time_breakdown::{TimeBreakdown, TimeCategory};
use crate::host::Host;
use crate::kernel::transfer_micros;
use crate::profile::Profile;

/// A pipeline stage hands on the hidden state and the residual, at two bytes each for a number.
const STAGE_BYTES_PER_NUMBER: f64 = 4.0;
/// The shapes of so many data-parallel ranks need no allocation.
const USUAL_DATA_RANKS: usize = 8;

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
    /// The front end's time to send the step's tokens to their clients. It works beside the rest.
    pub streaming: Nanos,
    /// For how long after its start the tokens of the step before are held back.
    pub(crate) holding: Nanos,
}

/// What is known of a step of so many decodes. Its price lacks the device's time.
type KnownDecodes = Option<Box<(StepPrice, DecodeStep)>>;

/// Prices the steps of one deployment.
#[derive(Clone)]
pub struct CostModel {
    stages: Vec<PassCost>,
    /// The MTP head, if it drafts.
    drafter: Option<PassCost>,
    drafts: u32,
    graphs: Graphs,
    async_scheduling: bool,
    stream_interval: u32,
    /// Multiplies every time.
    slowdown: f64,
    /// For each stage in turn, a step of no decodes, then for each a step of one, and so on.
    decode_steps: Vec<KnownDecodes>,
    kernels: Kernels,
    /// The rate from one stage to the next.
    stage_gb_per_s: f64,
}

impl CostModel {
    /// A cost model for `shard` as `settings` deploy it on the device of `profile`.
    pub fn new(shard: &Shard, settings: &EngineSettings, profile: Arc<Profile>) -> Self {
        let device = &profile.device;
        let stage_gb_per_s = if settings.gpus_per_replica() <= device.linked_gpus {
            device.link_gb_per_s
        } else {
            device.network_gb_per_s
        };
        let stages = shard.stages(settings.pipeline_parallel_size);
        let drafts = settings.num_speculative_tokens;
        Self {
            stages: stages
                .iter()
                .map(|stage| PassCost::new(OpTable::of_trunk(stage), drafts))
                .collect(),
            drafter: match drafts {
                0 => None,
                _ => Some(PassCost::new(OpTable::of_drafter(shard), 0)),
            },
            drafts,
            graphs: Graphs::new(settings),
            async_scheduling: settings.async_scheduling,
            stream_interval: settings.stream_interval.max(1),
            slowdown: 1.0,
            decode_steps: Vec::new(),
            stage_gb_per_s,
            kernels: Kernels::new(profile, settings),
        }
    }

    /// This cost model with `host` in place of the profile's overheads.
    #[must_use]
    pub fn with_host(mut self, host: Host) -> Self {
        self.kernels.host = host;
        for pass in self.stages.iter_mut().chain(&mut self.drafter) {
            pass.forget();
        }
        self.decode_steps.clear();
        self
    }

    pub(crate) fn slowdown(&self) -> f64 {
        self.slowdown
    }

    pub(crate) fn set_slowdown(&mut self, factor: f64) {
        self.slowdown = factor;
        self.decode_steps.clear();
    }

    pub(crate) fn host(&self) -> &Host {
        &self.kernels.host
    }

    /// The microseconds that one call of `op` takes.
    pub fn op_micros(&mut self, op: &Op) -> f64 {
        self.operation_micros(&Operation::Op(*op))
    }

    /// The same for an operation of any kind.
    pub fn operation_micros(&mut self, operation: &Operation) -> f64 {
        let mut time = TimeBreakdown::default();
        self.kernels.charging(&mut time)(*operation, 1);
        time.micros
    }

    /// The sum of the step's [operations](Shard::step_operations), with its tokens padded to a captured size, and the
    /// engine's overheads. It covers every stage, and takes the other data-parallel ranks to have a step like it.
    pub fn price(&mut self, shape: &StepShape) -> StepPrice {
        let shapes = std::slice::from_ref(shape);
        let unused = &mut TimeBreakdown::default();
        let mut total = self.price_stage(0, shapes, unused);
        for stage in 1..self.stages.len() {
            let price = self.price_stage(stage, shapes, unused);
            total.launch += price.launch;
            total.device += price.device;
        }
        total
    }

    /// The same on one stage, for data-parallel ranks that run these steps together. The device's time is added to
    /// `breakdown`.
    #[inline]
    pub(crate) fn price_stage(
        &mut self,
        stage: usize,
        shapes: &[StepShape],
        breakdown: &mut TimeBreakdown,
    ) -> StepPrice {
        if let [shape] = shapes
            && self.is_uniform_decode(shape)
        {
            let place = shape.decodes as usize * self.stages.len() + stage;
            if !matches!(self.decode_steps.get(place), Some(Some(_))) {
                self.remember_decode_step(stage, shape, place);
            }
            if let Some(Some(known)) = self.decode_steps.get(place) {
                let (price, step) = &**known;
                let micros = step.charge(shape, breakdown);
                return StepPrice {
                    device: Nanos::from_micros(self.slowdown * micros),
                    ..*price
                };
            }
        }
        let (price, time) = self.price_from_operations(stage, shapes, Attention::Priced);
        *breakdown = *breakdown + time;
        price
    }

    /// Whether a step has only decodes, each with all its drafts.
    #[inline]
    fn is_uniform_decode(&self, shape: &StepShape) -> bool {
        shape.prefills.is_empty()
            && shape.images.is_empty()
            && shape.sampling == shape.decodes
            && shape.samples == shape.decode_tokens
            && u64::from(shape.decode_tokens)
                == u64::from(shape.decodes) * u64::from(1 + self.drafts)
    }

    #[inline(never)]
    fn remember_decode_step(&mut self, stage: usize, shape: &StepShape, place: usize) {
        let shapes = std::slice::from_ref(shape);
        // Without a graph, the time for which tokens are held back depends on the attention too.
        if shape.decodes == 0 || self.graphs.launch(shapes).0 == Launch::Eager {
            return;
        }
        let (price, rest) = self.price_from_operations(stage, shapes, Attention::LeftOut);

        let kernels = &mut self.kernels;
        let pass = &mut self.stages[stage];
        let mut attention = pass.attention_calls(kernels, shape, Pass::Trunk, 1);
        if let Some(drafter) = &mut self.drafter
            && pass.shard().is_last
        {
            attention.extend(drafter.attention_calls(kernels, shape, Pass::FirstDraft, 1));
            if self.drafts > 1 {
                let later = one_token_each(shape);
                attention.extend(drafter.attention_calls(
                    kernels,
                    &later,
                    Pass::LaterDraft,
                    self.drafts - 1,
                ));
            }
        }

        if self.decode_steps.len() <= place {
            self.decode_steps.resize(place + 1, None);
        }
        self.decode_steps[place] = Some(Box::new((price, DecodeStep { rest, attention })));
    }

    #[inline(never)]
    fn price_from_operations(
        &mut self,
        stage: usize,
        shapes: &[StepShape],
        attention: Attention,
    ) -> (StepPrice, TimeBreakdown) {
        let (launch, tokens) = self.graphs.launch(shapes);
        let mut time =
            self.stages[stage].time(&mut self.kernels, shapes, launch, tokens, attention);
        let pass = &self.stages[stage];
        let is_last_stage = pass.shard().is_last;
        let host = &self.kernels.host;

        let sizes = StepSizes::of(shapes, tokens);
        let mut launching = trunk_launch_micros(host, pass, launch, time.calls, sizes);
        time.charge(TimeCategory::Host, gap_micros(host, sizes));
        time.charge(TimeCategory::Small, unlisted_micros(host, pass, sizes));
        if !is_last_stage {
            time.charge(TimeCategory::Communication, self.send_micros(stage, tokens));
        }
        if is_last_stage && let Some(drafter) = &mut self.drafter {
            let drafts = self.drafts;
            let mut drafting = draft_time(
                drafter,
                &mut self.kernels,
                shapes,
                launch,
                tokens,
                drafts,
                attention,
            );
            let host = &self.kernels.host;
            drafting.charge(
                TimeCategory::Drafting,
                verifying_micros(host, sizes, drafts),
            );
            launching += launch_micros(host, launch, drafting.calls, drafts as usize, drafts);
            time = time + drafting.all_as(TimeCategory::Drafting);
        }
        if shapes.iter().any(|shape| !shape.images.is_empty()) {
            let encoding = self.encoder_time(stage, shapes);
            // The rest of the step is launched only once the tower is through.
            launching += encoding.micros;
            time = time + encoding;
        }
        (self.step_price(launch, sizes, launching, time.micros), time)
    }

    #[inline]
    fn step_price(
        &self,
        launch: Launch,
        sizes: StepSizes,
        launch_micros: f64,
        device_micros: f64,
    ) -> StepPrice {
        let host = &self.kernels.host;
        let holding_share = match launch {
            Launch::Eager => host.holding_share.min(1.0),
            Launch::Piecewise | Launch::Full => 0.0,
        };
        let sends = sizes.decodes / f64::from(self.stream_interval);
        let time = |micros: f64| Nanos::from_micros(self.slowdown * micros);
        StepPrice {
            host: time(host.step_micros + host.sequence_micros * sizes.sequences),
            launch: time(launch_micros),
            device: time(device_micros),
            streaming: time(host.stream_micros * sends),
            holding: time(holding_share * launch_micros.max(device_micros)),
        }
    }

    /// Handing `tokens` on to the next stage. Each tensor-parallel rank sends its part of each row.
    fn send_micros(&self, stage: usize, tokens: u32) -> f64 {
        let shard = self.stages[stage].shard();
        let own_columns = shard.model.hidden / shard.ranks;
        let bytes = STAGE_BYTES_PER_NUMBER * f64::from(tokens) * own_columns as f64;
        self.kernels.profile.device.network_micros + transfer_micros(bytes, self.stage_gb_per_s)
    }

    /// The vision tower. It runs before the rest and has no graphs, so the device may wait for its launches.
    fn encoder_time(&mut self, stage: usize, shapes: &[StepShape]) -> TimeBreakdown {
        let shard = self.stages[stage].shard();
        let encoding = slowest(shapes.iter().map(|shape| {
            let mut tower = TimeBreakdown::default();
            shard.encoder_operations(&shape.images, &mut self.kernels.charging(&mut tower));
            tower
        }));
        let launching = self.kernels.host.eager_op_micros * encoding.calls;
        let mut time = encoding.all_as(TimeCategory::Encoder);
        time.charge(TimeCategory::Host, (launching - encoding.micros).max(0.0));
        time
    }
}

/// The MTP head runs over the step's tokens, and then once more for each further draft.
fn draft_time(
    drafter: &mut PassCost,
    kernels: &mut Kernels,
    shapes: &[StepShape],
    launch: Launch,
    tokens: u32,
    drafts: u32,
    attention: Attention,
) -> TimeBreakdown {
    let first_pass = drafter.time(kernels, shapes, launch, tokens, attention);
    if drafts == 1 {
        return first_pass;
    }
    let later_shapes: SmallVec<[StepShape; USUAL_DATA_RANKS]> =
        shapes.iter().map(one_token_each).collect();
    let later_tokens = later_shapes
        .iter()
        .map(StepShape::tokens)
        .max()
        .unwrap_or(0);
    if later_tokens == 0 {
        return first_pass;
    }
    let later_pass = drafter.time(kernels, &later_shapes, launch, later_tokens, attention);
    first_pass + later_pass * f64::from(drafts - 1)
}

/// A later pass of the MTP head.
fn one_token_each(shape: &StepShape) -> StepShape {
    let mut next = StepShape::default();
    if shape.sampling > 0 {
        let contexts = later_draft_contexts(shape);
        next.decodes = shape.sampling;
        next.decode_tokens = shape.sampling;
        next.samples = shape.sampling;
        next.sampling = shape.sampling;
        next.decode_context = contexts.total;
        next.longest_context = contexts.longest;
    }
    next
}

impl StepCost for CostModel {
    fn step_time(&mut self, shape: &StepShape) -> Nanos {
        let price = self.price(shape);
        if self.async_scheduling {
            price.device.max(price.host + price.launch)
        } else {
            price.host + price.device.max(price.launch)
        }
    }
}

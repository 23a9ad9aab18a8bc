//! The time of a whole step: its passes through the model, and what the engine adds around them.

use std::sync::Arc;

use twinfer_model::layers::OpTable;
use twinfer_model::{EngineSettings, Graphs, Launch, Op, Operation, Shard};
use twinfer_scheduler::{Chunk, Nanos, StepCost, StepShape};

use super::kernels::Kernels;
use super::overheads::{
    StepSizes, gap_micros, launch_micros, trunk_launch_micros, unlisted_micros, verifying_micros,
};
use super::pass_cost::{PassCost, slowest};
use super::time_breakdown::{TimeBreakdown, TimeCategory};
use crate::host::Host;
use crate::kernel::transfer_micros;
use crate::profile::Profile;

/// A pipeline stage hands on the hidden state and the residual, at two bytes each for a number.
const STAGE_BYTES_PER_NUMBER: f64 = 4.0;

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
    pub(crate) slowdown: f64,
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
        self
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
        let (mut total, _) = self.price_stage(0, shapes);
        for stage in 1..self.stages.len() {
            let (price, _) = self.price_stage(stage, shapes);
            total.launch += price.launch;
            total.device += price.device;
        }
        total
    }

    /// The same on one stage, for data-parallel ranks that run these steps together.
    #[inline]
    pub(crate) fn price_stage(
        &mut self,
        stage: usize,
        shapes: &[StepShape],
    ) -> (StepPrice, TimeBreakdown) {
        let (launch, tokens) = self.graphs.launch(shapes);
        let mut time = self.stages[stage].time(&mut self.kernels, shapes, launch, tokens);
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
            let mut drafting =
                draft_time(drafter, &mut self.kernels, shapes, launch, tokens, drafts);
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
) -> TimeBreakdown {
    let first_pass = drafter.time(kernels, shapes, launch, tokens);
    if drafts == 1 {
        return first_pass;
    }
    let later_shapes: Vec<StepShape> = shapes.iter().map(one_token_each).collect();
    let later_tokens = later_shapes
        .iter()
        .map(StepShape::tokens)
        .max()
        .unwrap_or(0);
    if later_tokens == 0 {
        return first_pass;
    }
    let later_pass = drafter.time(kernels, &later_shapes, launch, later_tokens);
    first_pass + later_pass * f64::from(drafts - 1)
}

/// A later pass of the MTP head: one token for each request that sampled, at the step's mean context.
fn one_token_each(shape: &StepShape) -> StepShape {
    let end = |chunk: &Chunk| u64::from(chunk.start + chunk.tokens);
    let prefill_context: u64 = shape.prefills.iter().map(end).sum();
    let sequences = u64::from(shape.sequences().max(1));
    let chunk = Chunk {
        start: ((shape.decode_context + prefill_context) / sequences) as u32,
        tokens: 1,
    };
    let mut next = StepShape::default();
    for _ in 0..shape.sampling {
        next.push(chunk, 1);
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

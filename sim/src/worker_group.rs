//! The workers of one role: how they are laid out, and what their steps cost.

use std::ops::Add;
use std::sync::{Arc, Mutex, PoisonError};

use twinfer_model::{Bytes, EngineSettings, Mixer, Shard};
use twinfer_scheduler::{
    BlockKind, Chunk, Config, Nanos, NewRequest, StateLayout, StepCost, StepShape,
};

use crate::acceptance::Acceptance;
use crate::cost::{CostModel, TimeBreakdown, TimeCategory};
use crate::link::time_at_rate;
use crate::profile::Profile;
use crate::timeline::{StepTimes, Timeline};

/// The workers of one role (combined, prefill or decode), as the simulator sees them. A worker is one scheduler with
/// its GPUs: a replica, or one data-parallel rank of a replica.
pub struct WorkerGroup {
    pub(crate) cost: CostSource,
    time_breakdown: TimeBreakdown,
    pub(crate) acceptance: Acceptance,
    pub(crate) is_prefill: bool,
    /// Sets of workers that step together.
    pub(crate) locksteps: usize,
    pub(crate) workers_per_lockstep: usize,
    pub(crate) gpus_per_worker: usize,
    pub(crate) stages: usize,
    pub(crate) max_steps_in_flight: usize,
    /// One token's keys and values in the layers of full attention, over all of a worker's GPUs.
    kv_bytes_per_token: Bytes,
    /// The same in the layers with a sliding window.
    window_bytes_per_token: Bytes,
    window_tokens: u32,
    /// One request's GDN state, over all of a worker's GPUs.
    state_bytes: Bytes,
    /// The rate of a copy to or from host memory, over all of a worker's GPUs.
    host_copy_gb_per_s: f64,
}

impl WorkerGroup {
    /// `shard` as `settings` deploy it on the device of `profile`. `seed` decides which drafts are accepted.
    pub fn new(shard: &Shard, settings: &EngineSettings, profile: Arc<Profile>, seed: u64) -> Self {
        let workers = (settings.replicas * settings.data_parallel_size) as usize;
        let stages = settings.pipeline_parallel_size as usize;
        // Each stage can hold a step, and async scheduling queues one more.
        let max_steps_in_flight = if settings.async_scheduling {
            stages + 1
        } else {
            stages
        };
        let drafts = settings.num_speculative_tokens;
        let windowed_layers = shard.windowed_layers();
        let full_layers = shard.full_attention_layers(drafts);
        let window = shard.model.sliding_window.as_ref();
        let gdn_layers = shard.model.mixers(Mixer::Gdn);
        let gpus_per_worker = shard.ranks * stages;
        let host_copy_gb_per_s = profile.device.host_copy_gb_per_s() * gpus_per_worker as f64;
        Self {
            cost: CostSource::Model(CostModel::new(shard, settings, profile)),
            time_breakdown: TimeBreakdown::default(),
            acceptance: Acceptance::new(settings, seed),
            is_prefill: false,
            locksteps: workers / shard.data_ranks,
            workers_per_lockstep: shard.data_ranks,
            gpus_per_worker,
            stages,
            max_steps_in_flight,
            kv_bytes_per_token: shard.kv_bytes_per_token() * full_layers * shard.ranks,
            window_bytes_per_token: shard.kv_bytes_per_token() * windowed_layers * shard.ranks,
            window_tokens: window.map_or(0, |window| window.tokens),
            state_bytes: shard.state_bytes(drafts) * gdn_layers * shard.ranks,
            host_copy_gb_per_s,
        }
    }

    /// These workers with `cost` in place of the cost model, both on the virtual clock and in the estimates that
    /// policies get from [`Step::estimate`](twinfer_scheduler::Step::estimate).
    ///
    /// A step then takes exactly `cost.step_time(shape)`. The profile adds nothing for the host, for launches, for
    /// tokenizing or for a request's way to the scheduler. Data-parallel ranks that step together take the time of the
    /// slowest that has work, and a pipeline spreads the time evenly over its stages. Transfers between workers still
    /// take the time of the simulation's [`Links`](crate::Links), and copies between tiers that of theirs.
    #[must_use]
    pub fn with_step_cost(mut self, cost: Box<dyn StepCost + Send>) -> Self {
        self.cost = CostSource::Custom(CustomCost(Mutex::new(cost)));
        self
    }

    /// These workers if all that the cost model prices took `factor` times as long. That shows what an error of the
    /// cost model would do to a run. It has no effect on a custom step cost, nor on any link.
    #[must_use]
    pub fn slowed_by(mut self, factor: f64) -> Self {
        if let CostSource::Model(cost_model) = &mut self.cost {
            cost_model.set_slowdown(factor);
        }
        self
    }

    /// Where the devices' time has gone so far. With [a custom step cost](WorkerGroup::with_step_cost) that is not
    /// known, and every share is 0.
    pub fn time_breakdown(&self) -> TimeBreakdown {
        self.time_breakdown
    }

    /// The same as [`WorkerGroup::time_breakdown`].
    #[deprecated(note = "use `time_breakdown`")]
    pub fn spent(&self) -> TimeBreakdown {
        self.time_breakdown()
    }

    pub(crate) fn workers(&self) -> usize {
        self.locksteps * self.workers_per_lockstep
    }

    /// What a worker must be sent for `tokens`, of which it has the first `cached_tokens` in its layers of full
    /// attention. A copied KV head or latent is sent to each rank that has it.
    pub(crate) fn cache_bytes(&self, tokens: u32, cached_tokens: u32) -> Bytes {
        let context = self.kv_bytes_per_token * (tokens - cached_tokens) as usize;
        let last_window = self.window_bytes_per_token * tokens.min(self.window_tokens) as usize;
        context + last_window + self.state_bytes
    }

    /// What a block of a scheduler with this `config` holds, over all of a worker's GPUs and without padding.
    pub(crate) fn block_bytes(&self, kind: BlockKind, config: &Config) -> Bytes {
        let block_size = config.block_size as usize;
        let of_one_group = |all: Bytes, groups: u32| Bytes(all.0 / u64::from(groups.max(1)));
        match kind {
            BlockKind::State => match config.state {
                StateLayout::Shared { groups } => of_one_group(self.state_bytes, groups),
                _ => self.state_bytes,
            },
            BlockKind::Window => of_one_group(
                self.window_bytes_per_token * block_size,
                config.window_groups,
            ),
            _ if config.window_groups > 0 => self.kv_bytes_per_token * block_size,
            // Layers with a window that have no groups of their own keep the whole context in these blocks.
            _ => (self.kv_bytes_per_token + self.window_bytes_per_token) * block_size,
        }
    }

    /// For how long `bytes` keep one direction of a worker's links to its host busy.
    pub(crate) fn pcie_time(&self, bytes: Bytes) -> Nanos {
        time_at_rate(bytes, self.host_copy_gb_per_s)
    }

    /// What computing `tokens` would take, in steps of at most `budget`.
    ///
    /// A request has a token to compute in any case, so the cost model counts the device time beyond such a step's. A
    /// custom cost has no such parts, and counts whole steps.
    pub(crate) fn recompute_time(&mut self, tokens: Chunk, budget: u32) -> Nanos {
        let end = tokens.start + tokens.tokens;
        let steps = (tokens.start..end).step_by(budget as usize).map(|start| {
            let tokens = budget.min(end - start);
            StepShape::of_prefill(Chunk { start, tokens })
        });
        match &mut self.cost {
            CostSource::Model(cost_model) => {
                let one_token = StepShape::of_prefill(Chunk {
                    tokens: 1,
                    ..tokens
                });
                let in_any_case = cost_model.price(&one_token).device;
                let times = steps.map(|step| cost_model.price(&step).device);
                times.fold(Nanos::ZERO, Nanos::add) - in_any_case
            }
            CostSource::Custom(cost) => {
                let times = steps.map(|step| cost.get().step_time(&step));
                times.fold(Nanos::ZERO, Nanos::add)
            }
        }
    }

    /// Counts the time that devices have waited for copies to the host.
    pub(crate) fn charge_copy_stall(&mut self, stall: Nanos) {
        if matches!(self.cost, CostSource::Model(_)) {
            self.time_breakdown
                .charge(TimeCategory::Communication, stall.micros());
        }
    }

    /// What a request takes before it reaches a scheduler of this group.
    pub(crate) fn front_end_time(&self, request: &NewRequest) -> FrontEndTime {
        let CostSource::Model(cost_model) = &self.cost else {
            return FrontEndTime::default();
        };
        let host = cost_model.host();
        let images = request.images.iter().flat_map(|images| images.iter());
        let image_tokens: f64 = images.map(|image| f64::from(image.tokens)).sum();
        let tokenizing = host.prompt_token_micros * f64::from(request.prompt_len)
            + host.image_token_micros * image_tokens;
        FrontEndTime {
            tokenizing: Nanos::from_micros(cost_model.slowdown() * tokenizing),
            transit: Nanos::from_micros(cost_model.slowdown() * host.request_micros),
        }
    }

    /// Prices the step that is planned at `now`, and adds it to the `timeline` of the workers that run it.
    #[inline(always)]
    pub(crate) fn add_step(
        &mut self,
        now: Nanos,
        shapes: &[StepShape],
        timeline: &mut Timeline,
    ) -> StepTimes {
        match &mut self.cost {
            CostSource::Model(cost_model) => {
                timeline.add_modelled_step(now, shapes, cost_model, &mut self.time_breakdown)
            }
            CostSource::Custom(cost) => timeline.add_step_of_duration(now, cost.slowest(shapes)),
        }
    }
}

/// What decides how long a step takes.
#[allow(
    clippy::large_enum_variant,
    reason = "a simulation has two at most, and the large variant is the usual one"
)]
pub(crate) enum CostSource {
    Model(CostModel),
    Custom(CustomCost),
}

impl CostSource {
    /// The cost as a policy consults it.
    #[inline]
    pub(crate) fn as_step_cost(&mut self) -> &mut dyn StepCost {
        match self {
            Self::Model(cost_model) => cost_model,
            Self::Custom(cost) => cost.get(),
        }
    }
}

/// A user's step cost. The mutex is never locked: it only keeps [`WorkerGroup`] `Sync` and unwind-safe.
pub(crate) struct CustomCost(Mutex<Box<dyn StepCost + Send>>);

impl CustomCost {
    fn get(&mut self) -> &mut dyn StepCost {
        let cost = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        cost.as_mut()
    }

    /// The time of the slowest rank. An idle rank has no step, so the cost is never asked about an empty one.
    fn slowest(&mut self, shapes: &[StepShape]) -> Nanos {
        let cost = self.get();
        let busy = shapes.iter().filter(|shape| shape.sequences() > 0);
        let times = busy.map(|shape| cost.step_time(shape));
        times.max().unwrap_or_default()
    }
}

/// The time between a client and the scheduler.
#[derive(Default)]
pub(crate) struct FrontEndTime {
    /// Requests queue for this part.
    pub(crate) tokenizing: Nanos,
    /// The way to the scheduler and back, which requests do not queue for.
    pub(crate) transit: Nanos,
}

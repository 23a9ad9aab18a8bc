use std::sync::Arc;

use rustc_hash::FxHashMap;
use twinfer_model::{EngineSettings, Graphs, Launch, Mixer, Op, Shard};
use twinfer_scheduler::{Nanos, StepCost, StepShape};

use super::law::unmeasured;
use super::{Kernel, Work};
use crate::{Host, Profile};

/// What a step takes. The device cannot finish before the host has launched everything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StepPrice {
    /// Host time before the first launch.
    pub host: Nanos,
    /// Host time for the launches.
    pub launch: Nanos,
    /// Device time.
    pub device: Nanos,
}

/// A sum over operations.
#[derive(Clone, Copy, Default)]
struct Total {
    micros: f64,
    calls: usize,
}

/// Finds the law of each kernel, and remembers it.
#[derive(Clone)]
struct Kernels {
    profile: Arc<Profile>,
    engine: &'static str,
    chosen: Vec<(Kernel, u32, Option<usize>)>,
}

impl Kernels {
    /// The same number format counts for most, then the engine, then the nearest size.
    #[cold]
    fn choose(&mut self, Work { kernel, size, .. }: &Work) -> Option<usize> {
        let laws = self.profile.laws.iter().enumerate().filter(|(_, law)| kernel.resembles(law.kernel));
        let best =
            laws.min_by_key(|(_, law)| (law.kernel != *kernel, law.engine != self.engine, law.size.abs_diff(*size)));
        self.chosen.push_mut((*kernel, *size, best.map(|(index, _)| index))).2
    }

    #[inline]
    fn micros(&mut self, op: &Op) -> f64 {
        let work = Work::of(op, &self.profile.device);
        // The kernels that are asked for at every step are the last to be seen for the first time.
        let known = self.chosen.iter().rfind(|&&(kernel, size, _)| kernel == work.kernel && size == work.size);
        let local = match known.map(|&(_, _, law)| law).unwrap_or_else(|| self.choose(&work)) {
            Some(index) => self.profile.laws[index].micros(&work),
            None => unmeasured(&work, &self.profile.device),
        };
        // Benchmarks that replay one tensor find it in L2. A real step never does.
        local.max(work.streaming) + work.network
    }

    #[inline]
    fn total(&mut self, list: impl FnOnce(&mut &mut dyn FnMut(Op, usize))) -> Total {
        let mut total = Total::default();
        let mut add = |op: Op, calls: usize| {
            total.micros += self.micros(&op) * calls as f64;
            total.calls += calls;
        };
        list(&mut (&mut add as &mut dyn FnMut(Op, usize)));
        total
    }
}

/// Prices the steps of one deployment.
#[derive(Clone)]
pub struct Pricer {
    shard: Shard,
    graphs: Graphs,
    host: Host,
    overlapped: bool,
    attention_layers: usize,
    kernels: Kernels,
    by_tokens: FxHashMap<u32, Total>,
    by_samples: FxHashMap<u32, Total>,
}

impl Pricer {
    /// A pricer for `shard` as `settings` deploy it on the device of `profile`.
    pub fn new(shard: &Shard, settings: &EngineSettings, profile: Arc<Profile>) -> Self {
        let engine = settings.preset.engine();
        Self {
            shard: shard.clone(),
            graphs: Graphs::new(settings),
            host: profile.host(engine),
            overlapped: settings.async_scheduling,
            attention_layers: shard.model.mixers(Mixer::Attention),
            kernels: Kernels { profile, engine, chosen: Vec::new() },
            by_tokens: FxHashMap::default(),
            by_samples: FxHashMap::default(),
        }
    }

    pub(crate) fn host(&self) -> &Host {
        &self.host
    }

    /// The microseconds that one call of `op` takes.
    pub fn op_micros(&mut self, op: &Op) -> f64 {
        self.kernels.micros(op)
    }

    /// The sum of the step's operations, with its tokens padded to a captured size, and the engine's overheads.
    pub fn price(&mut self, shape: &StepShape) -> StepPrice {
        let Self { shard, kernels, host, .. } = self;
        let (launch, tokens) = self.graphs.launch(shape);
        let parts = [
            *self.by_tokens.entry(tokens).or_insert_with(|| kernels.total(|add| shard.token_operations(tokens, add))),
            *(self.by_samples.entry(shape.samples))
                .or_insert_with(|| kernels.total(|add| shard.head_operations(shape.samples, add))),
            kernels.total(|add| shard.gdn_operations(shape, add)),
            kernels.total(|add| shard.attention_operations(shape, self.attention_layers, add)),
        ];
        let launch = match launch {
            Launch::Eager => host.eager_op_micros * parts.iter().map(|part| part.calls).sum::<usize>() as f64,
            Launch::Piecewise => host.piecewise_layer_micros * shard.model.layers.len() as f64,
            Launch::Full => host.graph_micros,
        };
        StepPrice {
            host: Nanos::from_micros(host.step_micros + host.sequence_micros * f64::from(shape.sequences())),
            launch: Nanos::from_micros(launch),
            device: Nanos::from_micros(host.gap_micros + parts.iter().map(|part| part.micros).sum::<f64>()),
        }
    }
}

impl StepCost for Pricer {
    fn step_time(&mut self, shape: &StepShape) -> Nanos {
        let StepPrice { host, launch, device } = self.price(shape);
        if self.overlapped { device.max(host + launch) } else { host + device.max(launch) }
    }
}

//! Engines that load, swap and migrate far more often than they would need to.

use twinfer_scheduler::{NewRequest, Policy, Rebalance, Request, Router, Step, Workers};

use super::*;

pub(crate) const DENSE: &str = "llama";
pub(crate) const HYBRID: &str = "moe-fp8";
/// These tests start many engines, each of which touches all of its pool.
pub(crate) const SMALL_POOL: Bytes = Bytes(16 << 20);
/// Room for every block of these tests.
pub(crate) const HOST_GIB: f64 = 0.25;

/// The one request that a [`Mover`] does not send to the first worker.
pub(crate) const ON_SECOND_WORKER: RequestId = RequestId(99);

/// One way to run a checkpoint.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Setup {
    pub(crate) model: &'static str,
    pub(crate) preset: Preset,
    pub(crate) drafts: u32,
    pub(crate) ranks: u32,
    pub(crate) is_async: bool,
    pub(crate) is_caching: bool,
    /// See [`Swapper::overlooks_loads`].
    pub(crate) overlooks_loads: bool,
}

impl Setup {
    /// Each model under each layout of its pool, with drafts where it has a head for them.
    pub(crate) fn all() -> Vec<Self> {
        let mut setups = Vec::new();
        for (model, preset, drafts, ranks) in [
            (DENSE, Preset::Vllm, 0, 1),
            (DENSE, Preset::Sglang, 0, 2),
            (HYBRID, Preset::Vllm, 0, 1),
            (HYBRID, Preset::Vllm, 3, 2),
            (HYBRID, Preset::Vllm026, 2, 1),
            (HYBRID, Preset::Sglang, 0, 2),
            (HYBRID, Preset::Sglang, 3, 1),
        ] {
            for is_async in [false, true] {
                setups.push(Self {
                    model,
                    preset,
                    drafts,
                    ranks,
                    is_async,
                    is_caching: true,
                    overlooks_loads: false,
                });
            }
        }
        setups
    }

    /// Without the prefix cache every block must be copied, and a hybrid has one state throughout.
    pub(crate) fn all_with_and_without_caching() -> Vec<Self> {
        let mut setups = Self::all();
        for setup in Self::all() {
            if setup.drafts > 0 || setup.is_async {
                setups.push(Self {
                    is_caching: false,
                    overlooks_loads: true,
                    ..setup
                });
            }
        }
        setups
    }

    fn apply(self, settings: &mut EngineSettings) {
        settings.preset = self.preset;
        settings.kv_cache_memory_bytes = Some(SMALL_POOL);
        settings.block_size = 16;
        settings.num_speculative_tokens = self.drafts;
        settings.tensor_parallel_size = self.ranks;
        settings.async_scheduling = self.is_async;
        settings.enable_prefix_caching = self.is_caching;
        settings.max_num_batched_tokens = 80;
    }

    fn with_host_tier(self, policy: Box<dyn Policy>, tweak: Tweak) -> Engine {
        let tweak = |settings: &mut EngineSettings| {
            self.apply(settings);
            settings.kv_offloading_size = Some(HOST_GIB);
            tweak(settings);
        };
        let (worker, config, _) = load(&committed(self.model), &cpu, &tweak).unwrap();
        let scheduler = Scheduler::new(config, policy).unwrap();
        let cluster = Cluster::new(vec![scheduler], Box::new(RoundRobin::default()));
        Engine::new(cluster, vec![worker]).unwrap()
    }

    /// Its pool and its states have room for about one request, so each drives the one before out.
    pub(crate) fn loading(self) -> Engine {
        self.with_host_tier(Box::new(Fcfs::default()), &|settings| {
            settings.max_model_len = 160;
            settings.num_gpu_blocks_override = Some(if self.model == DENSE { 12 } else { 30 });
        })
    }

    pub(crate) fn policy(self, swap_interval: u32) -> Box<dyn Policy> {
        Box::new(Swapper {
            swap_interval,
            overlooks_loads: self.overlooks_loads,
            plans: 0,
        })
    }

    pub(crate) fn swapping(self) -> Engine {
        self.with_host_tier(self.policy(SWAP_INTERVAL), &|_| ())
    }

    pub(crate) fn migrating(self, mover: Mover, max_num_seqs: u32) -> Engine {
        let tweak = |settings: &mut EngineSettings| {
            self.apply(settings);
            settings.max_num_seqs = max_num_seqs;
        };
        let mut workers = Vec::new();
        let mut schedulers = Vec::new();
        for _ in 0..2 {
            let (worker, config, _) = load(&committed(self.model), &cpu, &tweak).unwrap();
            workers.push(worker);
            schedulers.push(Scheduler::new(config, self.policy(u32::MAX)).unwrap());
        }
        Engine::new(Cluster::new(schedulers, Box::new(mover)), workers).unwrap()
    }
}

pub(crate) const SWAP_INTERVAL: u32 = 3;

/// Swaps out the oldest running request now and then.
struct Swapper {
    /// In plans.
    swap_interval: u32,
    /// Whether it admits only from the queue. A request whose blocks have come then runs without an admission.
    overlooks_loads: bool,
    plans: u32,
}

impl Policy for Swapper {
    fn plan(&mut self, step: &mut Step) {
        self.plans += 1;
        // Every other victim has a chunk of this step, which is taken back.
        if self.plans.is_multiple_of(2) {
            step.advance_running(self);
        }
        let oldest = step.running().next().map(Request::id);
        if let Some(id) = oldest
            && self.plans.is_multiple_of(self.swap_interval)
        {
            _ = step.swap_out(id, self);
        }
        step.advance_running(self);
        if !step.preempted().is_empty() {
            return;
        }
        if !self.overlooks_loads {
            return step.admit_waiting();
        }
        while let Some(id) = step.head().map(Request::id)
            && step.admit(id, u32::MAX).is_ok()
        {}
    }
}

/// Keeps each request on the worker that its id and its output's length give, as far as it can.
pub(crate) struct Mover(pub(crate) fn(u64, u32) -> usize);

impl Mover {
    /// Half of the requests want to leave at once, and all after every few tokens.
    pub(crate) const RESTLESS: Self =
        Self(|id, output_len| (id as usize + output_len as usize / 4) % 2);
}

impl Router for Mover {
    fn route(&mut self, request: &NewRequest, _: &Workers) -> usize {
        usize::from(request.id == ON_SECOND_WORKER)
    }

    fn rebalance_interval(&self) -> Option<Nanos> {
        Some(Nanos::ZERO)
    }

    fn rebalance(&mut self, moves: &mut Rebalance) {
        for from in 0..2 {
            let requests = moves.running(from).chain(moves.waiting(from));
            let leaving = requests.filter(|each| self.0(each.id().0, each.output_len()) != from);
            for id in Vec::from_iter(leaving.map(Request::id)) {
                _ = moves.migrate(id, from, 1 - from);
            }
        }
    }
}

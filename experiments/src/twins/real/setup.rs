//! From a scenario to a real engine: the scenario is fitted to its backend's device, and the weights are loaded.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use twinfer_engine::{Engine, WeightSource, Worker, check_supported};
use twinfer_kernels_cpu::Cpu;
use twinfer_model::backend::{Backend, BackendInfo};
use twinfer_model::{
    Bytes, Checkpoint, DeviceMemory, Dtype, EngineSettings, GraphMode, MemoryPlan, Mixer,
    ModelError, OffloadMode, Reading, Shard, Vision,
};
use twinfer_scheduler::Role;
use twinfer_server::Tokenizer;

use crate::backend::{BackendEntry, RankPlacement};
use crate::error::{Error, ErrorKind, Result};
use crate::input::hub;
use crate::progress;
use crate::scenario::{Deployment, Document, Goal, Profile, Scenario, config_of, read_config};
use crate::supervision::Supervisor;

// Off a GPU, the pool is modest and the scheduler has vLLM's defaults for a small device.
const HOST_POOL: Bytes = Bytes(1 << 30);
/// Keeps one layer's cache within a software Vulkan device's buffers.
const HOST_POOL_PER_LAYER: Bytes = Bytes(96 << 20);
const HOST_MAX_NUM_BATCHED_TOKENS: u32 = 2048;
const HOST_MAX_NUM_SEQS: u32 = 256;
/// The most ranks of all workers together, each of which is a thread.
const MAX_RANKS: u32 = 64;
/// A prompt of one token, and one more.
pub(super) const MIN_MODEL_LEN: u32 = 2;
/// Only a checkpoint with a vision tower has this.
const VISION_TENSOR: &str = "model.visual.pos_embed.weight";

/// Which of a scenario's workers a process has by itself.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct WorkerPlace {
    pub(super) role: Role,
    /// `None` if it has the host to itself.
    pub(super) host: Option<HostRanks>,
}

/// A process's ranks among those that share the host's cores or GPUs out.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct HostRanks {
    pub(super) first: usize,
    pub(super) total: usize,
}

/// A scenario that has been fitted to its backend, and whose engine has yet to start.
pub(super) struct EngineSetup {
    pub(super) scenario: Scenario,
    pub(super) backend: BackendEntry,
    pub(super) info: BackendInfo,
    pub(super) host: HostRanks,
    /// The settings before they were fitted.
    given: Document,
}

/// An engine that is ready for requests.
pub(super) struct StartedEngine {
    /// What runs the kernels, as results name it.
    pub(super) device: String,
    pub(super) deployment: Deployment,
    pub(super) engine: Engine,
    /// The weights of each rank of each worker.
    pub(super) loaded_bytes: Vec<Vec<Bytes>>,
    pub(super) random_weights: bool,
}

pub(super) fn activation_dtype(engine: &EngineSettings) -> Dtype {
    engine.dtype.unwrap_or(Dtype::Bf16)
}

/// The vision tower, unless a worker group leaves it out.
pub(super) fn vision_tower(scenario: &Scenario) -> Option<Vision> {
    let mut groups = scenario.groups().iter();
    if groups.any(|group| group.engine.language_model_only) {
        return None;
    }
    scenario.model().vision
}

impl EngineSetup {
    pub(super) fn new(given: &Scenario) -> Result<Self> {
        Self::for_worker(given, None)
    }

    /// For one of the scenario's workers, or else for all.
    pub(super) fn for_worker(given: &Scenario, place: Option<WorkerPlace>) -> Result<Self> {
        let own_part = |scenario: Scenario| match place {
            Some(place) => scenario.one_worker(place.role),
            None => scenario,
        };
        let mut scenario = own_part(given.clone());
        refuse_what_is_only_simulated(&scenario)?;
        let backends = &given.registry.backends;
        let backend = backends.find(&scenario.engine().backend)?;
        backends.require_use_of_kernels(std::slice::from_ref(&backend))?;
        let info = backend
            .open_one(activation_dtype(scenario.engine()))?
            .info();
        let host = place.and_then(|place| place.host).unwrap_or(HostRanks {
            first: 0,
            total: scenario.num_gpus().max(1) as usize,
        });
        let ranks_per_device = backend.ranks_per_device(&info, host.total) as u32;
        if info.gpu_memory.is_none() {
            scenario = own_part(with_host_defaults(given, ranks_per_device)?);
        }
        let mut setup = Self {
            scenario,
            backend,
            info,
            host,
            given: given.document.clone(),
        };
        setup.fit_graph_mode();
        setup.fit_offload_mode();
        setup.fit_device_memory(ranks_per_device);
        Ok(setup)
    }

    /// The engine captures whole decode steps or nothing.
    fn fit_graph_mode(&mut self) {
        let captures = self.info.captures;
        for engine in self.engines() {
            engine.cudagraph_mode = match engine.cudagraph_mode {
                GraphMode::FullAndPiecewise | GraphMode::FullDecodeOnly if captures => {
                    GraphMode::FullDecodeOnly
                }
                _ => GraphMode::None,
            };
        }
    }

    /// The engine computes with offloaded experts where they are.
    fn fit_offload_mode(&mut self) {
        for engine in self.engines().filter(|engine| engine.cpu_offload_gb > 0.0) {
            engine.cpu_offload_mode = Some(OffloadMode::Compute);
        }
    }

    fn fit_device_memory(&mut self, ranks_per_device: u32) {
        let gpu_memory = self.info.gpu_memory;
        let device = gpu_memory.unwrap_or_else(host_memory);
        self.scenario.change_profiles(|Profile { memory, .. }| {
            if gpu_memory.is_none() {
                // A host has no CUDA context and no workspaces.
                *memory = DeviceMemory::default();
            }
            memory.total_gib = device.gib() / f64::from(ranks_per_device);
        });
    }

    /// The settings of every worker group.
    pub(super) fn engines(&mut self) -> impl Iterator<Item = &mut EngineSettings> {
        self.scenario
            .groups
            .iter_mut()
            .map(|group| &mut group.engine)
    }

    /// Whether the user has set a key of `[engine]`, there or for either role.
    pub(super) fn is_given(&self, key: &str) -> bool {
        let sections = ["engine", "prefill", "decode"];
        sections
            .iter()
            .any(|section| self.given.get(section, key).is_some())
    }

    pub(super) fn leave_out_vision_tower(&mut self) {
        for engine in self.engines() {
            engine.language_model_only = true;
        }
    }

    /// Plans the memory, and checks that the device has it.
    pub(super) fn deploy(&mut self) -> Result<Deployment> {
        self.fit_sliding_window()?;
        let deployment = self.deploy_with_a_context_that_fits()?;
        for group in &deployment.groups {
            let budget = &group.memory.budget;
            if budget.claimed() > budget.total {
                let message = format!(
                    "the run needs {} and the device has {}; choose a smaller model, or lower engine.kv_cache_memory_bytes",
                    budget.claimed(),
                    budget.total
                );
                return Err(Error::setting("engine.kv_cache_memory_bytes", message));
            }
        }
        self.check_host_memory(&deployment)?;
        Ok(deployment)
    }

    /// A host tier takes its memory as it fills, and offloaded experts as they load, so without this a run could fail
    /// long after its start.
    fn check_host_memory(&self, deployment: &Deployment) -> Result<()> {
        let mut available = host_memory();
        let mut offloaded = Bytes(0);
        for group in deployment.workers() {
            let budget = &group.memory.budget;
            offloaded = offloaded + budget.weights.offloaded * group.shard.ranks;
            if self.info.gpu_memory.is_none() {
                available = available - budget.claimed() * group.shard.ranks;
            }
        }
        if offloaded > available {
            let message = format!(
                "the offloaded experts of all ranks take {offloaded}, and the host has {available} for them; lower engine.cpu_offload_gb"
            );
            return Err(Error::setting("engine.cpu_offload_gb", message));
        }
        available = available - offloaded;
        let tiers = deployment
            .workers()
            .map(|group| peak_host_tier_bytes(&group.memory));
        let needed: Bytes = tiers.sum();
        if needed > available {
            let message = format!(
                "the host tiers of all workers may come to {needed}, and the host has {available} for them; lower engine.kv_offloading_size"
            );
            return Err(Error::setting("engine.kv_offloading_size", message));
        }
        Ok(())
    }

    /// No backend has a sliding window, but a context within the window needs none. A context that is still the model's
    /// longest shrinks to that.
    pub(super) fn fit_sliding_window(&mut self) -> Result<()> {
        let Some(window) = self
            .scenario
            .spec
            .sliding_window
            .as_ref()
            .map(|window| window.tokens)
        else {
            return Ok(());
        };
        let longest = self.scenario.spec.max_positions;
        let may_shrink = !self.is_given("max_model_len");
        for engine in self.engines() {
            if may_shrink && engine.max_model_len == longest {
                tracing::info!("max_model_len is lowered to the sliding window of {window} tokens");
                engine.max_model_len = window;
            }
        }
        if self.engines().all(|engine| engine.max_model_len <= window) {
            self.scenario.spec.sliding_window = None;
        }
        Ok(check_supported(&self.scenario.spec)?)
    }

    /// Unless the user has set the context, it shrinks to what every pool holds.
    fn deploy_with_a_context_that_fits(&mut self) -> Result<Deployment> {
        loop {
            let error = match self.scenario.deploy_without_advice() {
                Ok(deployment) => return Ok(deployment),
                Err(error) => error,
            };
            let &ErrorKind::Model(ModelError::ContextDoesNotFit { longest, .. }) = error.kind()
            else {
                return Err(self.scenario.with_cures(error, Goal::RunsHere));
            };
            let shorter = MIN_MODEL_LEN..self.scenario.engine().max_model_len;
            if self.is_given("max_model_len") || !shorter.contains(&(longest as u32)) {
                return Err(self.scenario.with_cures(error, Goal::RunsHere));
            }
            tracing::info!("max_model_len is lowered to {longest}, which the pool holds");
            for engine in self.engines() {
                engine.max_model_len = longest as u32;
            }
        }
    }

    /// Finds the model's weights, and downloads them if need be. The scenario then has their config.
    pub(super) fn find_weights(&mut self) -> Result<ModelFiles> {
        let name = self.scenario.model_name().to_owned();
        let path = Path::new(&name);
        let folder = if Checkpoint::exists(path) {
            path.into()
        } else if !path.exists() && hub::is_id(&name) {
            // What cannot fit is not downloaded.
            self.deploy()?;
            hub::checkpoint(&name, self.scenario.model.revision.as_deref())?
        } else {
            return Ok(ModelFiles {
                folder: path.is_dir().then(|| path.into()),
                has_weights: false,
            });
        };
        let config = config_of(&folder)?;
        let inputs = &self.scenario.document.inputs;
        self.scenario.spec = read_config(&config, None, inputs)?;
        if self.scenario.model.read(&config, inputs)? != self.scenario.spec {
            let message = format!(
                "model.quantization, or a module's own such key, differs from how {name} is stored; remove it, or name a preset or a config.json alone for random weights"
            );
            return Err(Error::setting("model.quantization", message));
        }
        Ok(ModelFiles {
            folder: Some(folder),
            has_weights: true,
        })
    }

    pub(super) fn start(mut self, files: &ModelFiles) -> Result<StartedEngine> {
        let deployment = self.deploy()?;
        let checkpoint = files.open(self.scenario.engine().safetensors_load_strategy)?;
        let weights = match &checkpoint {
            Some(checkpoint) => WeightSource::Checkpoint(checkpoint),
            None => {
                tracing::warn!(
                    "{} has no weights, so random ones are used",
                    self.scenario.model_name()
                );
                WeightSource::Random
            }
        };
        let workers = self.load_workers(&deployment, weights)?;
        let loaded_bytes = workers.iter().map(Worker::loaded_bytes).collect();
        let failed_trials = workers.iter().flat_map(Worker::failed_trials);
        Ok(StartedEngine {
            device: naming_fallbacks(&self.info.device, failed_trials),
            engine: Engine::new(deployment.cluster()?, workers)?,
            deployment,
            loaded_bytes,
            random_weights: checkpoint.is_none(),
        })
    }

    fn load_workers(&self, deployment: &Deployment, weights: WeightSource) -> Result<Vec<Worker>> {
        let sizes = deployment.workers().map(|group| {
            let weights = group.memory.budget.weights;
            (weights.total() + weights.offloaded) * group.shard.ranks
        });
        let bar = progress::bar(sizes.sum::<Bytes>().0, "bytes of weights");
        let supervisor = Supervisor::current().unwrap_or_default();
        let on_loaded = |size: Bytes| {
            supervisor.unwind_if_stopped();
            bar.inc(size.0);
        };

        let mut workers = Vec::new();
        let mut first_rank = self.host.first;
        for group in deployment.workers() {
            let place = RankPlacement {
                dtype: activation_dtype(&group.settings.engine),
                ranks: first_rank..first_rank + group.shard.ranks,
                total_ranks: self.host.total,
            };
            first_rank += group.shard.ranks;
            let cost = deployment.own_step_cost(group);
            let cost = cost.unwrap_or_else(|| Box::new(deployment.cost_model(group)));
            workers.push(Worker::load_with_hosts(
                self.backend.open_ranks(&place)?,
                open_hosts(&group.shard, &place)?,
                &group.shard,
                &group.memory,
                weights,
                cost,
                &on_loaded,
            )?);
        }
        Ok(workers)
    }
}

/// For each rank, the backend that computes with its offloaded experts, if it has any. All ranks share the cores out.
pub(super) fn open_hosts(shard: &Shard, place: &RankPlacement) -> Result<Vec<Box<dyn Backend>>> {
    if shard.host_expert_layers == 0 {
        return Ok(Vec::new());
    }
    let open = |_| Ok(Box::new(Cpu::one_of(place.total_ranks, place.dtype)?) as _);
    place.ranks.clone().map(open).collect()
}

/// A device's name for results, which must not pass a fallback's times off as those of a fast kernel.
pub(super) fn naming_fallbacks(
    device: &str,
    failed_trials: impl IntoIterator<Item = String>,
) -> String {
    let failed = Vec::from_iter(BTreeSet::from_iter(failed_trials));
    if failed.is_empty() {
        return device.into();
    }
    format!("{device}, with a fallback for {}", failed.join(" and "))
}

/// Where a model's files are.
pub(super) struct ModelFiles {
    /// Or a GGUF file. `None` for a preset, or a config by itself.
    folder: Option<PathBuf>,
    /// A model without any gets random ones.
    has_weights: bool,
}

impl ModelFiles {
    /// With no folder, one that takes only token ids.
    pub(super) fn tokenizer(&self) -> Result<Tokenizer> {
        match &self.folder {
            Some(folder) => Ok(Tokenizer::open(folder)?),
            None => Ok(Tokenizer::default()),
        }
    }

    /// Random weights have a vision tower if the config has one.
    pub(super) fn may_have_vision_tower(&self) -> Result<bool> {
        let checkpoint = self.open(Reading::default())?;
        Ok(checkpoint.is_none_or(|checkpoint| checkpoint.contains(VISION_TENSOR)))
    }

    /// Some bytes of the weights, which tell them from others.
    pub(super) fn sample(&self) -> Result<Option<Vec<u8>>> {
        let checkpoint = self.open(Reading::Parallel)?;
        Ok(checkpoint
            .map(|checkpoint| checkpoint.sample())
            .transpose()?)
    }

    fn open(&self, reading: Reading) -> Result<Option<Checkpoint>> {
        match &self.folder {
            Some(folder) if self.has_weights => Ok(Some(Checkpoint::open(folder, reading)?)),
            _ => Ok(None),
        }
    }
}

fn host_memory() -> Bytes {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let container_limit = system.cgroup_limits().map(|limits| limits.total_memory);
    Bytes(container_limit.unwrap_or(system.total_memory()))
}

/// A rank keeps a host block's bytes until its number is used again. A state of SGLang's takes the room of many blocks
/// under one number, so the blocks that it has evicted may linger beside it.
fn peak_host_tier_bytes(plan: &MemoryPlan) -> Bytes {
    let size = plan.host_block_bytes * plan.scheduler.offload_blocks as usize;
    if plan.scheduler.blocks_per_state_slot > 1 {
        size + size
    } else {
        size
    }
}

fn with_host_defaults(given: &Scenario, ranks_per_device: u32) -> Result<Scenario> {
    let pool = HOST_POOL.min(HOST_POOL_PER_LAYER * given.model().mixers(Mixer::Attention));
    let pool_per_rank = pool.0 as i64 / i64::from(ranks_per_device);
    let mut document = given.document.clone();
    document.insert_default(
        "engine",
        "max_num_batched_tokens",
        HOST_MAX_NUM_BATCHED_TOKENS,
    );
    document.insert_default("engine", "max_num_seqs", HOST_MAX_NUM_SEQS);
    document.insert_default("engine", "kv_cache_memory_bytes", pool_per_rank);
    given.with_document(document)
}

fn refuse_what_is_only_simulated(scenario: &Scenario) -> Result<()> {
    scenario.refuse_storage_tier()?;
    // A family that the engine lacks is refused before its size is, and before anything is downloaded.
    if scenario.model().architecture.missing_kernels().is_some() {
        check_supported(scenario.model())?;
    }
    for group in scenario.groups() {
        let engine = &group.engine;
        let shares_experts = engine.data_parallel_size > 1 && scenario.model().moe.is_some();
        for (key, is_asked) in [
            ("pipeline_parallel_size", engine.pipeline_parallel_size > 1),
            ("data_parallel_size", shares_experts),
        ] {
            if is_asked {
                return Err(Error::unsupported(format!(
                    "{}.{key} is only simulated for this model; remove it for a real run",
                    group.section()
                )));
            }
        }
        if engine.cpu_offload_gb > 0.0 && engine.cpu_offload_mode == Some(OffloadMode::Copy) {
            return Err(Error::unsupported(format!(
                "{}.cpu_offload_mode is `copy`, which is only simulated; remove it for a real run",
                group.section()
            )));
        }
        if engine.backend != scenario.engine().backend {
            return Err(Error::unsupported(
                "[prefill] and [decode] differ in backend; name one, in [engine]",
            ));
        }
    }
    let ranks = scenario.num_gpus();
    if ranks > MAX_RANKS {
        return Err(Error::unsupported(format!(
            "one process runs up to {MAX_RANKS} ranks, and this scenario has {ranks}; give each worker a host, with --slurm or --launcher"
        )));
    }
    Ok(())
}

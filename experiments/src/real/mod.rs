//! From a scenario to a real engine.

mod backends;
mod calibration;
mod saved;
mod text;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
pub(crate) use backends::{BACKENDS, open_backend};
pub(crate) use calibration::calibrate;
pub(crate) use saved::SavedRun;
pub(crate) use text::Text;
use twinfer_engine::{Engine, Runner};
use twinfer_model::backend::{Backend, BackendInfo};
use twinfer_model::{Bytes, Checkpoint, DeviceMemory, Dtype, GraphMode, Mixer, ModelError};

use crate::input::hub;
use crate::registry::Plugins;
use crate::report::{progress_bar, warn};
use crate::scenario::{Deployment, Scenario, Source, read_config};

/// The pool off a GPU, and the most of it for one layer, which keeps within a software Vulkan device's buffers.
const MODEST_POOL: Bytes = Bytes(1 << 30);
const MODEST_LAYER: Bytes = Bytes(96 << 20);

/// A scenario that has been fitted to its backend.
pub(crate) struct Real {
    pub(crate) scenario: Scenario,
    pub(crate) info: BackendInfo,
    /// As the user gave it.
    source: Source,
    backend: Box<dyn Backend>,
}

fn host_memory() -> Bytes {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    Bytes(system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory))
}

impl Real {
    pub(crate) fn new(source: Source, plugins: &Plugins) -> Result<Self> {
        let given = Scenario::new(&source, plugins)?;
        warn(&given.warnings);
        let backend = open_backend(&given.engine().backend, given.engine().dtype.unwrap_or(Dtype::Bf16))?;
        let (info, mut fitted) = (backend.info(), source.clone());
        if info.gpu_memory.is_none() {
            // vLLM's defaults for a small device.
            fitted.default_to("engine", "max_num_batched_tokens", 2048);
            fitted.default_to("engine", "max_num_seqs", 256);
            let pool = MODEST_POOL.min(MODEST_LAYER * given.spec.mixers(Mixer::Attention));
            fitted.default_to("engine", "kv_cache_memory_bytes", pool.0 as i64);
        }
        let mut scenario = Scenario::new(&fitted, plugins)?;
        let engine = &mut scenario.sides[0].engine;
        ensure!(
            engine.num_speculative_tokens == 0,
            "the real engine does not draft; set engine.num_speculative_tokens to 0"
        );
        engine.language_model_only = true;
        let whole_graphs = matches!(engine.cudagraph_mode, GraphMode::FullAndPiecewise | GraphMode::FullDecodeOnly);
        engine.cudagraph_mode = if info.captures && whole_graphs { GraphMode::FullDecodeOnly } else { GraphMode::None };
        let memory = &mut Arc::make_mut(&mut scenario.profile).memory;
        if info.gpu_memory.is_none() {
            *memory = DeviceMemory::default();
        }
        memory.total_gib = info.gpu_memory.unwrap_or_else(host_memory).gib();
        Ok(Self { scenario, info, source, backend })
    }

    pub(crate) fn is_given(&self, section: &str, key: &str) -> bool {
        self.source.get(section, key).is_some()
    }

    /// Plans the memory. Unless the user has set the context, it shrinks to what the pool holds.
    fn plan(&mut self) -> Result<Deployment> {
        let deployment = match self.scenario.deploy() {
            Err(error) if !self.is_given("engine", "max_model_len") => match error.downcast_ref() {
                Some(&ModelError::ContextDoesNotFit { longest: longest @ 2.., .. }) => {
                    self.scenario.sides[0].engine.max_model_len = longest as u32;
                    self.scenario.deploy()
                }
                _ => Err(error),
            },
            deployment => deployment,
        }?;
        let budget = &deployment.last().plan.budget;
        ensure!(
            budget.claimed() <= budget.total,
            "the run needs {} and the device has {}; choose a smaller model, or lower engine.kv_cache_memory_bytes",
            budget.claimed(),
            budget.total
        );
        Ok(deployment)
    }

    /// The folder with the model's weights, downloaded if need be. `None` where there is only a config.
    pub(crate) fn checkpoint(&mut self) -> Result<Option<PathBuf>> {
        let name = self.scenario.model.name.clone();
        let folder = match Path::new(&name) {
            path if path.is_dir() && Checkpoint::exists(path) => path.into(),
            path if !path.exists() && hub::is_id(&name) => self.plan().and_then(|_| hub::checkpoint(&name))?,
            _ => return Ok(None),
        };
        let config = folder.join("config.json");
        self.scenario.spec = read_config(&config, None)?;
        ensure!(
            self.scenario.model.read(&config)? == self.scenario.spec,
            "model.quantization differs from how {name} is stored; remove it, or name the config.json alone for random weights"
        );
        Ok(Some(folder))
    }

    /// Loads the model, with random weights if there is no `folder`.
    fn load(mut self, folder: Option<&Path>) -> Result<(Scenario, Deployment, Runner)> {
        let deployment = self.plan()?;
        let checkpoint = folder
            .map(|folder| Checkpoint::open(folder, self.scenario.engine().safetensors_load_strategy))
            .transpose()?;
        let source = checkpoint.as_ref().map_or(twinfer_engine::Source::Random, twinfer_engine::Source::Checkpoint);
        let (bar, mut loaded) =
            (progress_bar(deployment.last().plan.budget.weights.total().0 >> 20, "MiB of weights"), 0);
        let mut progress = |size: Bytes| {
            loaded += size.0;
            bar.set_position(loaded >> 20);
        };
        let runner =
            Runner::new(self.backend, &deployment.last().shard, &deployment.last().plan, source, &mut progress)?;
        Ok((self.scenario, deployment, runner))
    }

    pub(crate) fn start(mut self, plugins: &Plugins) -> Result<Started> {
        let ranks = self.scenario.num_gpus();
        ensure!(
            ranks == 1,
            "the real engine runs on one device, and this scenario needs {ranks}; set the parallel sizes to 1"
        );
        let folder = self.checkpoint()?;
        warn(folder.is_none().then(|| format!("{} has no weights, so random ones are used", self.scenario.model.name)));
        let (scenario, deployment, runner) = self.load(folder.as_deref())?;
        let engine = Engine::new(
            twinfer_scheduler::Scheduler::new(
                deployment.last().plan.scheduler.clone(),
                plugins.policies.make(&scenario.engine().policy, &scenario.sides[0].policy)?,
            )?,
            runner,
            Box::new(deployment.pricer(deployment.last())),
        );
        Ok(Started { scenario, deployment, engine, random_weights: folder.is_none() })
    }
}

/// An engine that is ready for requests.
pub(crate) struct Started {
    pub(crate) scenario: Scenario,
    pub(crate) deployment: Deployment,
    pub(crate) engine: Engine,
    pub(crate) random_weights: bool,
}

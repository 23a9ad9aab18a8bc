//! From a scenario to a real engine.

mod backends;
mod calibration;
mod saved;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
pub(crate) use backends::{BACKENDS, open_backend, open_ranks};
pub(crate) use calibration::calibrate;
pub(crate) use saved::SavedRun;
use twinfer_engine::{Engine, Worker};
use twinfer_model::backend::BackendInfo;
use twinfer_model::{
    Bytes, Checkpoint, DeviceMemory, Dtype, EngineSettings, GraphMode, Mixer, ModelError, Reading,
};
use twinfer_server::Tokenizer;

use crate::input::hub;
use crate::registry::Plugins;
use crate::report::{progress_bar, warn};
use crate::scenario::{Deployment, Placed, Scenario, Source, read_config};

/// The pool off a GPU, and the most of it for one layer, which keeps within a software Vulkan device's buffers.
const MODEST_POOL: Bytes = Bytes(1 << 30);
const MODEST_LAYER: Bytes = Bytes(96 << 20);
/// The most ranks of all workers together, each of which is a thread.
const MOST_RANKS: u32 = 64;

/// A scenario that has been fitted to its backend.
pub(crate) struct Real {
    pub(crate) scenario: Scenario,
    pub(crate) info: BackendInfo,
    /// As the user gave it.
    source: Source,
}

fn host_memory() -> Bytes {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    Bytes(
        system
            .cgroup_limits()
            .map_or(system.total_memory(), |limits| limits.total_memory),
    )
}

fn mode(engine: &EngineSettings) -> Dtype {
    engine.dtype.unwrap_or(Dtype::Bf16)
}

/// Refuses what only the simulator has.
fn check_supported(scenario: &Scenario) -> Result<()> {
    for side in &scenario.sides {
        let engine = &side.engine;
        let lacking = [
            ("pipeline_parallel_size", engine.pipeline_parallel_size > 1),
            (
                "data_parallel_size",
                engine.data_parallel_size > 1 && scenario.spec.moe.is_some(),
            ),
            ("cpu_offload_gb", engine.cpu_offload_gb > 0.0),
        ];
        for (key, is_asked) in lacking {
            ensure!(
                !is_asked,
                "{}.{key} is only simulated for this model; remove it for a real run",
                side.section()
            );
        }
        ensure!(
            engine.backend == scenario.engine().backend,
            "[prefill] and [decode] differ in backend; name one, in [engine]"
        );
    }
    let ranks = scenario.num_gpus();
    ensure!(
        ranks <= MOST_RANKS,
        "the real engine runs on one host, with up to {MOST_RANKS} ranks, and this scenario has {ranks}"
    );
    Ok(())
}

impl Real {
    pub(crate) fn new(source: Source, plugins: &Plugins) -> Result<Self> {
        let given = Scenario::new(&source, plugins)?;
        warn(&given.warnings);
        check_supported(&given)?;
        let backend = &given.engine().backend;
        let (info, mut fitted) = (
            open_backend(backend, mode(given.engine()))?.info(),
            source.clone(),
        );
        let sharing = if backends::has_own_devices(backend) {
            1
        } else {
            given.num_gpus().max(1)
        };
        if info.gpu_memory.is_none() {
            // vLLM's defaults for a small device.
            fitted.default_to("engine", "max_num_batched_tokens", 2048);
            fitted.default_to("engine", "max_num_seqs", 256);
            let pool = MODEST_POOL.min(MODEST_LAYER * given.spec.mixers(Mixer::Attention));
            fitted.default_to(
                "engine",
                "kv_cache_memory_bytes",
                pool.0 as i64 / i64::from(sharing),
            );
        }
        let mut scenario = Scenario::new(&fitted, plugins)?;
        for engine in scenario.engines() {
            let whole_graphs = matches!(
                engine.cudagraph_mode,
                GraphMode::FullAndPiecewise | GraphMode::FullDecodeOnly
            );
            engine.cudagraph_mode = if info.captures && whole_graphs {
                GraphMode::FullDecodeOnly
            } else {
                GraphMode::None
            };
        }
        let memory = &mut Arc::make_mut(&mut scenario.profile).memory;
        if info.gpu_memory.is_none() {
            *memory = DeviceMemory::default();
        }
        memory.total_gib = info.gpu_memory.unwrap_or_else(host_memory).gib() / f64::from(sharing);
        Ok(Self {
            scenario,
            info,
            source,
        })
    }

    /// Whether the user has set a key; one of `engine` also counts as set on either side.
    pub(crate) fn is_given(&self, section: &str, key: &str) -> bool {
        let sides = ["prefill", "decode"]
            .into_iter()
            .filter(|_| section == "engine");
        sides
            .chain([section])
            .any(|section| self.source.get(section, key).is_some())
    }

    /// Leaves the vision tower out unless it is `wanted`.
    pub(crate) fn load_tower(&mut self, wanted: bool) {
        self.scenario
            .engines()
            .for_each(|engine| engine.language_model_only |= !wanted);
    }

    /// Plans the memory. Unless the user has set the context, it shrinks to what every pool holds.
    fn plan(&mut self) -> Result<Deployment> {
        let deployment = loop {
            let (planned, context) = (self.scenario.deploy(), self.scenario.engine().max_model_len);
            match planned.as_ref().err().and_then(anyhow::Error::downcast_ref) {
                Some(&ModelError::ContextDoesNotFit { longest, .. })
                    if (2..context).contains(&(longest as u32))
                        && !self.is_given("engine", "max_model_len") =>
                {
                    self.scenario
                        .engines()
                        .for_each(|engine| engine.max_model_len = longest as u32)
                }
                _ => break planned?,
            }
        };
        for Placed { plan, .. } in &deployment.sides {
            let budget = &plan.budget;
            ensure!(
                budget.claimed() <= budget.total,
                "the run needs {} and the device has {}; choose a smaller model, or lower engine.kv_cache_memory_bytes",
                budget.claimed(),
                budget.total
            );
        }
        Ok(deployment)
    }

    /// The folder with the model's weights, downloaded if need be. `None` where there is only a config.
    fn checkpoint(&mut self) -> Result<Option<PathBuf>> {
        let name = self.scenario.model.name.clone();
        let folder = match Path::new(&name) {
            path if path.is_dir() && Checkpoint::exists(path) => path.into(),
            path if !path.exists() && hub::is_id(&name) => {
                self.plan().and_then(|_| hub::checkpoint(&name))?
            }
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

    /// The checkpoint's tokenizer and template; none where there is only a config.
    pub(crate) fn text(&mut self) -> Result<Tokenizer> {
        Ok(self
            .checkpoint()?
            .map(|folder| Tokenizer::open(&folder))
            .transpose()?
            .unwrap_or_default())
    }

    /// Whether the weights include a vision tower. Random ones do, if the config has one.
    pub(crate) fn has_tower(&mut self) -> Result<bool> {
        let opened = self
            .checkpoint()?
            .map(|folder| Checkpoint::open(&folder, Reading::default()))
            .transpose()?;
        Ok(opened.is_none_or(|checkpoint| checkpoint.contains("model.visual.pos_embed.weight")))
    }

    pub(crate) fn start(mut self, plugins: &Plugins) -> Result<Started> {
        let folder = self.checkpoint()?;
        let (deployment, reading) = (
            self.plan()?,
            self.scenario.engine().safetensors_load_strategy,
        );
        warn(folder.is_none().then(|| {
            format!(
                "{} has no weights, so random ones are used",
                self.scenario.model.name
            )
        }));
        let checkpoint = folder
            .map(|folder| Checkpoint::open(&folder, reading))
            .transpose()?;
        let source = checkpoint.as_ref().map_or(
            twinfer_engine::Source::Random,
            twinfer_engine::Source::Checkpoint,
        );

        let size: Bytes = deployment
            .workers()
            .map(|placed| placed.plan.budget.weights.total() * placed.shard.ranks)
            .sum();
        let (bar, mut devices) = (progress_bar(size.0, "bytes of weights"), 0..0);
        let load = |placed @ Placed { side, shard, plan }: &Placed| {
            devices = devices.end..devices.end + shard.ranks;
            let backends = open_ranks(
                &side.engine.backend,
                mode(&side.engine),
                devices.clone(),
                self.scenario.num_gpus() as usize,
            )?;
            Ok(Worker::load(
                backends,
                shard,
                plan,
                source,
                Box::new(deployment.pricer(placed)),
                &|size| bar.inc(size.0),
            )?)
        };
        let workers: Vec<Worker> = deployment.workers().map(load).collect::<Result<_>>()?;
        let loaded = workers.iter().map(Worker::loaded_bytes).collect();
        let engine = Engine::new(deployment.cluster(plugins)?, workers)?;
        Ok(Started {
            deployment,
            engine,
            loaded,
            random_weights: checkpoint.is_none(),
        })
    }
}

/// An engine that is ready for requests.
pub(crate) struct Started {
    pub(crate) deployment: Deployment,
    pub(crate) engine: Engine,
    /// The weights of each rank of each worker.
    pub(crate) loaded: Vec<Vec<Bytes>>,
    pub(crate) random_weights: bool,
}

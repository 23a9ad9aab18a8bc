//! What to run: a model, a GPU, an engine and a workload.

mod source;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
pub(crate) use source::Source;
use toml::Table;
use twinfer_model::{EngineSettings, MemoryPlan, ModelSpec, Preset, Quantization, Shard};
use twinfer_scheduler::Scheduler;
use twinfer_sim::{Pricer, Profile};

use crate::input::{SETTINGS_MIB, choices, hub, read_text, strict, typed};
use crate::registry::Plugins;
use crate::report::{Collector, Slo, Summary};
use crate::workload::{SYNTHETIC_KEYS, Workload, WorkloadSettings};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Sections {
    model: Table,
    hardware: Table,
    engine: Table,
    policy: Table,
    workload: Table,
    slo: Table,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ModelChoice {
    pub(crate) name: String,
    pub(crate) quantization: Option<Quantization>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(default)]
struct Hardware {
    gpu: String,
}

impl Default for Hardware {
    fn default() -> Self {
        Self { gpu: "h100".into() }
    }
}

/// A scenario with every default filled in.
#[derive(Clone, Serialize)]
pub(crate) struct Scenario {
    pub(crate) model: ModelChoice,
    hardware: Hardware,
    pub(crate) engine: EngineSettings,
    pub(crate) policy: Table,
    pub(crate) workload: WorkloadSettings,
    pub(crate) slo: Slo,
    #[serde(skip)]
    pub(crate) spec: ModelSpec,
    #[serde(skip)]
    pub(crate) profile: Arc<Profile>,
    #[serde(skip)]
    pub(crate) warnings: Vec<String>,
}

/// An engine that fits its GPUs.
pub(crate) struct Deployment {
    pub(crate) shard: Shard,
    pub(crate) plan: MemoryPlan,
}

/// Keeps a path valid wherever the resolved scenario is saved.
fn anchor(name: &mut String) -> Result<()> {
    *name = std::path::absolute(&name)?.to_string_lossy().into_owned();
    Ok(())
}

impl ModelChoice {
    fn load(&mut self) -> Result<ModelSpec> {
        ensure!(!self.name.is_empty(), "model.name is empty; name a preset, a folder or a Hugging Face id");
        let path = Path::new(&self.name);
        let file = if path.exists() {
            let file = if path.is_dir() { path.join("config.json") } else { path.into() };
            anchor(&mut self.name)?;
            file
        } else if let Some(spec) = ModelSpec::preset(&self.name, self.quantization) {
            return Ok(spec);
        } else if hub::is_id(&self.name) {
            hub::config(&self.name)?
        } else {
            let advice = choices(&self.name.to_lowercase(), ModelSpec::preset_names());
            bail!("model.name: `{}` is not a file, a folder, a Hugging Face id or a preset; {advice}", self.name)
        };
        read_config(&file, self.quantization)
    }
}

pub(crate) fn read_config(file: &Path, quantization: Option<Quantization>) -> Result<ModelSpec> {
    ModelSpec::from_config(&read_text(file, SETTINGS_MIB)?, quantization).with_context(|| file.display().to_string())
}

/// A built-in GPU, or a profile's file or folder.
pub(crate) fn load_profile(gpu: &str) -> Result<Profile> {
    Hardware { gpu: gpu.into() }.load()
}

impl Hardware {
    fn load(&mut self) -> Result<Profile> {
        let path = Path::new(&self.gpu);
        match Profile::built_in(&self.gpu) {
            Some(profile) if !path.is_file() => Ok(profile),
            _ if path.exists() => {
                let file = if path.is_dir() { path.join("profile.toml") } else { path.into() };
                anchor(&mut self.gpu)?;
                Profile::from_toml(&read_text(&file, SETTINGS_MIB)?).with_context(|| file.display().to_string())
            }
            _ => bail!(
                "hardware.gpu: `{}` is neither a file nor a built-in GPU; {}",
                self.gpu,
                choices(&self.gpu, Profile::built_in_names())
            ),
        }
    }
}

/// The preset's defaults, overlaid with what the user gave.
fn engine_settings(given: Table, spec: &ModelSpec, profile: &Profile) -> Result<EngineSettings> {
    let preset: Option<Preset> = given.get("preset").map(|name| typed("engine.preset", name.clone())).transpose()?;
    let mut table =
        Table::try_from(EngineSettings::defaults(preset.unwrap_or_default(), spec, profile.memory.total()))?;
    table.extend(given);
    strict("engine", table)
}

impl Scenario {
    pub(crate) fn new(source: &Source, plugins: &Plugins) -> Result<Self> {
        let sections: Sections = strict("", source.0.clone())?;
        ensure!(
            !sections.model.is_empty(),
            "the scenario names no model; add [model] with name = \"qwen3.5-27b\", say"
        );
        let mut model: ModelChoice = strict("model", sections.model)?;
        let mut hardware: Hardware = strict("hardware", sections.hardware)?;
        let (spec, profile) = (model.load()?, Arc::new(hardware.load()?));
        let engine = engine_settings(sections.engine, &spec, &profile)?;
        plugins.policy(&engine.policy, &sections.policy)?;

        let mut warnings = Vec::new();
        let unused: Vec<&str> = SYNTHETIC_KEYS.into_iter().filter(|&key| sections.workload.contains_key(key)).collect();
        let mut workload: WorkloadSettings = strict("workload", sections.workload)?;
        if let Some(trace) = &mut workload.trace {
            anchor(trace).context("workload.trace")?;
            warnings
                .extend((!unused.is_empty()).then(|| format!("the trace takes the place of {}", unused.join(", "))));
        }
        workload.resolve()?;
        let slo: Slo = strict("slo", sections.slo)?;
        slo.validate()?;
        Ok(Self { model, hardware, engine, policy: sections.policy, workload, slo, spec, profile, warnings })
    }

    /// Splits the model and plans its memory.
    pub(crate) fn deploy(&self) -> Result<Deployment> {
        let engine = &self.engine;
        ensure!(
            [engine.replicas, engine.data_parallel_size, engine.pipeline_parallel_size] == [1; 3]
                && !engine.enable_expert_parallel,
            "only tensor parallelism is modelled; leave the other parallel settings at their defaults"
        );
        let shard = Shard::new(&self.spec, engine)?;
        let plan = MemoryPlan::new(&shard, engine, &self.profile.memory)?;
        Ok(Deployment { shard, plan })
    }

    pub(crate) fn scheduler(&self, deployment: &Deployment, plugins: &Plugins) -> Result<Scheduler> {
        Ok(Scheduler::new(deployment.plan.scheduler.clone(), plugins.policy(&self.engine.policy, &self.policy)?)?)
    }

    pub(crate) fn pricer(&self, deployment: &Deployment) -> Pricer {
        Pricer::new(&deployment.shard, &self.engine, self.profile.clone())
    }

    pub(crate) fn num_gpus(&self) -> u32 {
        self.engine.tensor_parallel_size
    }

    /// One line that says what runs on `device`.
    pub(crate) fn title_on(&self, device: &str) -> String {
        let Self { model, engine, spec, .. } = self;
        let format = if spec.moe.is_some() { spec.formats.experts } else { spec.formats.mlp };
        format!("{} ({format}) on {device}; {}, policy {}", model.name, engine.preset, engine.policy)
    }

    pub(crate) fn title(&self) -> String {
        self.title_on(&format!("{} x {}", self.num_gpus(), self.profile.device.name))
    }

    /// Plays `workload` in the simulator.
    pub(crate) fn simulate(
        &self,
        deployment: &Deployment,
        workload: &Workload,
        plugins: &Plugins,
        run: &mut Collector,
    ) -> Result<Summary> {
        ensure!(self.engine.num_speculative_tokens == 0, "drafts are not simulated; set num_speculative_tokens to 0");
        let mut scheduler = self.scheduler(deployment, plugins)?;
        twinfer_sim::simulate(&mut scheduler, &mut self.pricer(deployment), &mut workload.clients(), run);
        drop(scheduler);
        Ok(Summary::new(run, &self.slo, self.num_gpus()))
    }
}

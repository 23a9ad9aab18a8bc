//! Putting a scenario together in a program.

use std::path::Path;
use std::sync::Arc;

use serde::Serialize;
use twinfer_model::EngineSettings;
use twinfer_scheduler::StepCost;

use super::document::{BUILT_IN, Document};
use super::group::GroupPlan;
use super::key_check::checked_setting;
use super::registry::Registry;
use super::resolved::{Scenario, StepCostFactory};
use super::sections::to_table;
use super::slo::Slo;
use super::workload::WorkloadSettings;
use crate::error::Result;

/// A scenario's settings as they are given, before defaults are filled in. Its keys are those of a scenario file, which
/// docs/scenarios.md and docs/workloads.md list.
///
/// ```
/// use twinfer::{ScenarioBuilder, Slo};
///
/// let scenario = ScenarioBuilder::new("qwen3.5-27b")
///     .gpu("h200")
///     .set("engine.tensor_parallel_size", 2)?
///     .set("workload.input_len", [500, 4000])?
///     .slo(Slo::new(500.0, 30.0))?
///     .build()?;
/// assert_eq!(scenario.num_gpus(), 2);
/// # Ok::<(), twinfer::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ScenarioBuilder {
    pub(crate) document: Document,
    registry: Registry,
    step_cost: Option<StepCostFactory>,
}

impl ScenarioBuilder {
    /// Every default, for a model: a preset, a `config.json`, a checkpoint folder, a GGUF file or a Hugging Face id.
    pub fn new(model: &str) -> Self {
        Self::from_document(Document::default()).model(model)
    }

    /// The settings of a TOML file, or else of the built-in scenario of that name.
    pub fn load(name_or_path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self::from_document(Document::load(name_or_path.as_ref())?))
    }

    /// The settings in the text of a scenario file. Paths in it are relative to the working directory.
    pub fn from_toml(text: &str) -> Result<Self> {
        Ok(Self::from_document(Document::parse(text)?))
    }

    /// The names of the built-in scenarios.
    pub fn built_in_names() -> impl Iterator<Item = &'static str> {
        BUILT_IN.iter().map(|&(name, _)| name)
    }

    fn from_document(document: Document) -> Self {
        Self {
            document,
            registry: Registry::new(),
            step_cost: None,
        }
    }

    /// Sets a dotted key, as `--set` does: a key that is set is no longer swept, and a trace takes the place of the
    /// loaded scenario's synthetic workload. An unknown key fails here, and a bad value in [`ScenarioBuilder::build`]
    /// or [`Scenario::deploy`].
    pub fn set(mut self, key: &str, value: impl Serialize) -> Result<Self> {
        self.document
            .override_key(key, checked_setting(key, value)?)?;
        Ok(self)
    }

    /// Sets `model.name`.
    pub fn model(self, name: &str) -> Self {
        self.set_name("model.name", name)
    }

    /// Sets `hardware.gpu`: a built-in GPU, or the path of a profile.
    pub fn gpu(self, name: &str) -> Self {
        self.set_name("hardware.gpu", name)
    }

    /// Sets `engine.policy`.
    pub fn policy(self, name: &str) -> Self {
        self.set_name("engine.policy", name)
    }

    /// Sets `engine.router`.
    pub fn router(self, name: &str) -> Self {
        self.set_name("engine.router", name)
    }

    /// Sets `engine.eviction`.
    pub fn eviction(self, name: &str) -> Self {
        self.set_name("engine.eviction", name)
    }

    /// Replaces the whole of `[engine]`. [`Scenario::engine`] gives settings to start from. Every key then counts as
    /// given, so a later change of preset, model or GPU brings no defaults of its own.
    pub fn engine(self, settings: &EngineSettings) -> Result<Self> {
        self.replace_section("engine", settings)
    }

    /// Replaces the whole of `[workload]`.
    pub fn workload(self, settings: &WorkloadSettings) -> Result<Self> {
        self.replace_section("workload", settings)
    }

    /// Replaces the whole of `[slo]`.
    pub fn slo(self, slo: Slo) -> Result<Self> {
        self.replace_section("slo", slo)
    }

    /// The policies, routers and eviction policies that the scenario can name, in place of the built-in ones alone.
    pub fn registry(mut self, registry: &Registry) -> Self {
        self.registry = registry.clone();
        self
    }

    /// A step cost of your own in place of the profile's, which `make` gives for each worker group. A simulated step
    /// then takes exactly its time, with no overheads added. On both twins it is what policies get from
    /// [`Step::estimate`](crate::Step::estimate). Memory is still planned from the profile.
    pub fn step_cost<Cost: StepCost + Send + 'static>(
        mut self,
        make: impl Fn(&GroupPlan) -> Cost + Send + Sync + 'static,
    ) -> Self {
        let factory = StepCostFactory(Arc::new(move |group| Box::new(make(group))));
        self.step_cost = Some(factory);
        self
    }

    /// Fills in the defaults, reads the model's config and the GPU's profile, and checks the settings' names and
    /// types. The ranges of `[engine]`'s values, and whether the model fits, are checked by [`Scenario::deploy`].
    pub fn build(&self) -> Result<Scenario> {
        let mut scenario = Scenario::resolve(self.document.clone(), &self.registry)?;
        scenario.step_cost = self.step_cost.clone();
        Ok(scenario)
    }

    fn set_name(mut self, key: &str, name: &str) -> Self {
        self.document
            .override_key(key, name.into())
            .expect("the key has a section");
        self
    }

    fn replace_section(mut self, section: &str, settings: impl Serialize) -> Result<Self> {
        self.document.take_section(section);
        for (key, value) in to_table(settings)? {
            self.document.insert(section, &key, value);
        }
        Ok(self)
    }
}

impl Scenario {
    /// A TOML file, or else the built-in scenario of that name, as it stands.
    pub fn load(name_or_path: impl AsRef<Path>) -> Result<Self> {
        ScenarioBuilder::load(name_or_path)?.build()
    }
}

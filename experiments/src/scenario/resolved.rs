//! A scenario with every default filled in and every name looked up.

use std::fmt;
use std::sync::Arc;

use toml::Table;
use twinfer_model::{EngineSettings, ModelSpec};
use twinfer_scheduler::{Handoff, Nanos, Role, StepCost};
use twinfer_sim::{Links, Profile, StorageLink};

use super::classes::{Class, resolve_classes};
use super::document::Document;
use super::factories::Origin;
use super::group::{GroupPlan, GroupSettings};
use super::hardware::{GPU_TYPE_KEYS, Hardware};
use super::key_check::check_document;
use super::model::ModelSettings;
use super::registry::Registry;
use super::report::ReportSettings;
use super::sections::{Sections, to_table};
use super::slo::Slo;
use super::storage::StorageSettings;
use super::workload::WorkloadSettings;
use crate::error::{Error, Result};
use crate::input::strict;
use crate::terminal::printable_line;

type MakeStepCost = dyn Fn(&GroupPlan) -> Box<dyn StepCost + Send> + Send + Sync;

/// Makes a user's own step cost for a worker group.
#[derive(Clone)]
pub(super) struct StepCostFactory(pub(super) Arc<MakeStepCost>);

impl fmt::Debug for StepCostFactory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a step cost of the user's")
    }
}

/// A scenario that is ready to run on either twin. A [`ScenarioBuilder`](crate::ScenarioBuilder) makes one.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub(crate) model: ModelSettings,
    pub(crate) spec: ModelSpec,
    /// One, or prefill and then decode.
    pub(crate) groups: Vec<GroupSettings>,
    pub(crate) workload: WorkloadSettings,
    pub(crate) slo: Slo,
    pub(crate) classes: Vec<Class>,
    pub(crate) registry: Registry,
    /// As the user gave it.
    pub(crate) document: Document,
    pub(super) step_cost: Option<StepCostFactory>,
    /// Multiplies all that the cost model prices, to show what an error of it would do.
    pub(crate) slowdown: f64,
    /// In place of the preset's.
    pub(crate) handoff: Option<Handoff>,
    pub(super) storage: Option<StorageSettings>,
    report: ReportSettings,
}

impl Scenario {
    pub(crate) fn resolve(document: Document, registry: &Registry) -> Result<Self> {
        let sections: Sections = strict("", document.sections().clone())?;
        check_document(&document)?;
        if sections.model.is_empty() {
            let message =
                "the scenario names no model; add [model] with name = \"qwen3.5-27b\", say";
            return Err(Error::setting("model.name", message));
        }
        let mut model: ModelSettings = strict("model", sections.model.clone())?;
        let inputs = &document.inputs;
        let (spec, model) = inputs.loaded(&sections.model, || Ok((model.load(inputs)?, model)))?;
        let slo: Slo = strict("slo", sections.slo.clone())?;
        slo.validate()?;

        let mut groups = sections.groups(&spec, inputs)?;
        let workload =
            strict::<WorkloadSettings>("workload", sections.workload.clone())?.resolve()?;
        let classes = resolve_classes(&workload, &slo)?;
        let rivals = &document.rivals;
        let bounds = slo.or_loosest_of(classes.iter().map(|class| class.slo));
        sections.assign_policy_parameters(&mut groups, &bounds, registry, &rivals.policies)?;
        sections.assign_router_and_eviction_parameters(&mut groups, registry, rivals)?;
        let storage = sections.storage(&groups)?;
        require_all_prices_or_none(&groups)?;

        Ok(Self {
            model,
            spec,
            groups,
            classes,
            workload,
            slo,
            registry: registry.clone(),
            document,
            step_cost: None,
            slowdown: 1.0,
            handoff: None,
            storage,
            report: strict("report", sections.report)?,
        })
    }

    /// A scenario of other settings, with this one's registry and step cost.
    pub(crate) fn with_document(&self, document: Document) -> Result<Self> {
        let mut scenario = Self::resolve(document, &self.registry)?;
        scenario.step_cost = self.step_cost.clone();
        Ok(scenario)
    }

    /// The model's name, or its absolute path.
    pub fn model_name(&self) -> &str {
        &self.model.name
    }

    /// The model's shape.
    pub fn model(&self) -> &ModelSpec {
        &self.spec
    }

    /// The GPU of the group whose tokens go to clients.
    pub fn profile(&self) -> &Profile {
        &self.hardware().profile
    }

    fn hardware(&self) -> &Hardware {
        &self.groups[self.groups.len() - 1].hardware
    }

    /// Changes the profile of every group.
    pub(crate) fn change_profiles(&mut self, change: impl Fn(&mut Profile)) {
        for group in &mut self.groups {
            change(Arc::make_mut(&mut group.hardware.profile));
        }
    }

    /// Whether prefill and decode have different types of GPU.
    pub(crate) fn mixes_gpus(&self) -> bool {
        !self.groups[0].hardware.is_like(self.hardware())
    }

    /// What all its GPUs cost for an hour, if each has a price.
    pub fn price_per_hour(&self) -> Option<f64> {
        let of_group = |group: &GroupSettings| {
            Some(group.hardware.price_per_gpu_hour()? * f64::from(group.engine.gpus()))
        };
        self.groups.iter().map(of_group).sum()
    }

    /// One worker group, or prefill and then decode.
    pub fn groups(&self) -> &[GroupSettings] {
        &self.groups
    }

    /// The settings of the group whose tokens go to clients.
    pub fn engine(&self) -> &EngineSettings {
        &self.groups[self.groups.len() - 1].engine
    }

    /// What a group's engine would choose by itself.
    pub(super) fn defaults(&self, group: &GroupSettings) -> EngineSettings {
        let profile = group.profile();
        EngineSettings::defaults_on_gpu(
            group.engine.preset,
            &self.spec,
            &profile.device.name,
            profile.memory.total(),
        )
    }

    /// The requests, and when they are sent.
    pub fn workload(&self) -> &WorkloadSettings {
        &self.workload
    }

    /// The bounds within which a request counts towards goodput.
    pub fn slo(&self) -> &Slo {
        &self.slo
    }

    /// Whether any request has bounds to meet.
    pub(crate) fn has_slo(&self) -> bool {
        self.slo.has_bounds() || self.classes.iter().any(|class| class.slo.has_bounds())
    }

    /// The SLO of every request. `None` if the classes differ in theirs.
    pub(crate) fn only_slo(&self) -> Option<Slo> {
        // A trace may have rows of other classes than those listed.
        let first = match (self.classes.first(), &self.workload.trace) {
            (Some(class), None) => class.slo,
            _ => self.slo,
        };
        self.classes
            .iter()
            .all(|class| class.slo == first)
            .then_some(first)
    }

    /// The SLO of a class. One that the scenario does not list has the common one.
    pub(crate) fn slo_of(&self, class: Option<&str>) -> Slo {
        self.class(class).map_or(self.slo, |class| class.slo)
    }

    /// What a class sends before this time is left out of the figures.
    pub(crate) fn warmup_of(&self, class: Option<&str>) -> Nanos {
        let settings = self
            .class(class)
            .map_or(&self.workload, |class| &class.settings);
        Nanos::from_secs(settings.warmup_s.unwrap_or(0.0))
    }

    pub(super) fn class(&self, name: Option<&str>) -> Option<&Class> {
        self.classes.iter().find(|class| Some(&*class.name) == name)
    }

    /// The GPUs of all worker groups.
    pub fn num_gpus(&self) -> u32 {
        let gpus = self.groups.iter().map(|group| group.engine.gpus());
        gpus.fold(0, u32::saturating_add)
    }

    /// As in `TP8`, or `prefill 2 x TP4, decode TP8`.
    pub fn topology(&self) -> String {
        match &self.groups[..] {
            [prefill, decode] => format!(
                "prefill {}, decode {}",
                prefill.topology(),
                decode.topology()
            ),
            groups => groups[0].topology(),
        }
    }

    /// The text of a scenario file that gives this one again, but for what a program has added by closures.
    pub fn to_toml(&self) -> Result<String> {
        let mut sections = Table::new();
        let mut add = |name: &str, table: Table| sections.insert(name.into(), table.into());
        add("model", to_table(&self.model)?);
        let hardware = to_table(&self.hardware().settings)?;
        add("hardware", hardware.clone());
        let mut router_parameters = Table::new();
        let mut eviction_parameters = Table::new();
        for group in &self.groups {
            let policy_section = match group.role {
                Role::Combined => "policy".into(),
                _ => format!("{}_policy", group.section()),
            };
            let mut table = to_table(&group.engine)?;
            let mut own_hardware = to_table(&group.hardware.settings)?;
            own_hardware.retain(|key, value| {
                GPU_TYPE_KEYS.contains(&key) && hardware.get(key) != Some(value)
            });
            table.extend(own_hardware);
            add(group.section(), table);
            add(&policy_section, group.policy_parameters.clone());
            router_parameters.extend(group.router_parameters.clone());
            eviction_parameters.extend(group.eviction_parameters.clone());
        }
        add("router", router_parameters);
        if !eviction_parameters.is_empty() {
            add("eviction", eviction_parameters);
        }
        if let Some(storage) = self.storage {
            add("storage", to_table(storage)?);
        }
        add("workload", to_table(&self.workload)?);
        add("slo", to_table(self.slo)?);
        if self.report.interval.is_some() {
            add("report", to_table(self.report)?);
        }
        Ok(sections.to_string())
    }

    /// `hardware.gpu`: a built-in GPU, or the absolute path of a profile.
    pub(crate) fn gpu_name(&self) -> &str {
        self.hardware().gpu()
    }

    pub(crate) fn has_own_links(&self) -> bool {
        self.hardware().settings.changes_links()
    }

    pub(crate) fn has_own_step_cost(&self) -> bool {
        self.step_cost.is_some()
    }

    /// Whether a closure of the user's takes part, whose data neither the scenario nor the program's file shows.
    pub(crate) fn uses_closures(&self) -> bool {
        self.has_own_step_cost() || self.origins().any(|origin| origin != Origin::Type)
    }

    /// Whether a host's own code takes part.
    pub(crate) fn uses_plugins(&self) -> bool {
        self.origins().any(|origin| origin == Origin::Plugin)
    }

    /// Those of each group's policy, router and eviction policy.
    fn origins(&self) -> impl Iterator<Item = Origin> {
        let registry = &self.registry;
        let of_group = |GroupSettings { engine, .. }: &GroupSettings| {
            [
                registry.policies.origin(&engine.policy),
                registry.routers.origin(&engine.router),
                registry.evictions.origin(&engine.eviction),
            ]
        };
        self.groups.iter().flat_map(of_group).flatten()
    }

    /// An interval may take further simulations, which a closure would notice, so with one it must be asked for.
    pub(crate) fn wants_interval(&self) -> bool {
        self.report.interval.unwrap_or(!self.uses_closures())
    }

    /// The link to the storage tier, which only the simulator has. `None` if there is no such tier.
    pub(crate) fn storage_link(&self) -> Option<StorageLink> {
        let storage = self.storage.filter(StorageSettings::is_on)?;
        Some(storage.link())
    }

    /// Refuses a scenario that has a storage tier, for a run on the real engine.
    #[cfg(feature = "engine")]
    pub(crate) fn refuse_storage_tier(&self) -> Result<()> {
        crate::error::require(
            self.storage_link().is_none(),
            "storage.size_gib",
            "asks for a storage tier, which only the simulator has; set it to 0, or use `twinfer simulate`",
        )
    }

    /// The links over which KV caches go from prefill to decode workers, and over which requests migrate.
    pub(crate) fn transfer_links(&self) -> Links {
        self.hardware()
            .transfer_links(&self.groups[0].hardware, self.num_gpus())
    }

    /// One line that says what runs on the profile's GPUs.
    pub(crate) fn title(&self) -> String {
        self.title_on(&self.gpus_in_words())
    }

    /// As in `8 x H100 SXM`, or `2 x H200 SXM and 4 x L40S`.
    pub(crate) fn gpus_in_words(&self) -> String {
        if !self.mixes_gpus() {
            return format!("{} x {}", self.num_gpus(), self.profile().device.name);
        }
        let of_group = |group: &GroupSettings| {
            format!("{} x {}", group.engine.gpus(), group.profile().device.name)
        };
        Vec::from_iter(self.groups.iter().map(of_group)).join(" and ")
    }

    /// One line that says what runs on `device`.
    pub(crate) fn title_on(&self, device: &str) -> String {
        let engine = self.engine();
        // A GGUF file mixes formats, and its name has the recipe.
        let format = match self.model.is_gguf_as_stored() {
            true => "GGUF".into(),
            false => self.spec.main_format().to_string(),
        };
        printable_line(format_args!(
            "{} ({format}) on {device} ({}); {}, policy {}",
            self.model.name,
            self.topology(),
            engine.preset,
            engine.policy
        ))
    }
}

fn require_all_prices_or_none(groups: &[GroupSettings]) -> Result<()> {
    let has_price = |group: &&GroupSettings| group.hardware.price_per_gpu_hour().is_some();
    match groups.iter().find(|group| !has_price(group)) {
        Some(group) if groups.iter().any(|group| has_price(&group)) => {
            let key = format!("{}.price_per_gpu_hour", group.section());
            let message = format!("only one role's GPUs have a price; set {key} too");
            Err(Error::setting(&key, message))
        }
        _ => Ok(()),
    }
}

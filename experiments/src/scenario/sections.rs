//! The sections that a scenario may have, and the worker groups that they describe.

use std::collections::BTreeSet;

use serde::Deserialize;
use toml::Table;
use twinfer_model::{EngineSettings, ModelSpec, Preset};
use twinfer_scheduler::Role;

use super::document::Rivals;
use super::factories::Factories;
use super::group::{GroupSettings, section_of};
use super::hardware::{GPU_TYPE_KEYS, Hardware};
use super::registry::Registry;
use super::slo::Slo;
use super::storage::StorageSettings;
use crate::error::{Error, Locate, Result};
use crate::input::{Inputs, absolute_class_name, strict, typed};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Sections {
    pub(super) model: Table,
    hardware: Table,
    engine: Table,
    prefill: Option<Table>,
    decode: Option<Table>,
    policy: Table,
    prefill_policy: Table,
    decode_policy: Table,
    router: Table,
    eviction: Table,
    storage: Table,
    pub(super) workload: Table,
    pub(super) slo: Table,
    pub(super) report: Table,
    #[serde(rename = "sweep")]
    _sweep: Table,
}

/// Settings as the table that a scenario would have for them.
pub(super) fn to_table(settings: impl serde::Serialize) -> Result<Table> {
    Table::try_from(settings).map_err(Error::malformed)
}

/// The keys of one section's `table`, as dotted ones.
pub(crate) fn in_section(
    section: &str,
    table: Table,
) -> impl Iterator<Item = (String, toml::Value)> {
    table
        .into_iter()
        .map(move |(key, value)| (format!("{section}.{key}"), value))
}

impl Sections {
    /// One group, or prefill and then decode. Their policies and routers have no parameters yet.
    pub(super) fn groups(&self, spec: &ModelSpec, inputs: &Inputs) -> Result<Vec<GroupSettings>> {
        let has_role_policy = !self.prefill_policy.is_empty() || !self.decode_policy.is_empty();
        match (&self.prefill, &self.decode) {
            (Some(prefill), Some(decode)) => Ok(vec![
                self.group(Role::Prefill, prefill, spec, inputs)?,
                self.group(Role::Decode, decode, spec, inputs)?,
            ]),
            (None, None) if !has_role_policy => {
                let combined = self.group(Role::Combined, &Table::new(), spec, inputs)?;
                Ok(vec![combined])
            }
            _ => Err(Error::setting(
                "prefill",
                "a split deployment needs both [prefill] and [decode]; add the other, with `replicas = 1` say",
            )),
        }
    }

    /// The preset's defaults, then `[engine]`, then the group's `own` table.
    fn group(
        &self,
        role: Role,
        own: &Table,
        spec: &ModelSpec,
        inputs: &Inputs,
    ) -> Result<GroupSettings> {
        let preset: Preset = match own.get("preset").or(self.engine.get("preset")) {
            Some(name) => typed("engine.preset", name.clone())?,
            None => Preset::default(),
        };
        let is_of_hardware = |(key, _): &(String, _)| GPU_TYPE_KEYS.contains(&key.as_str());
        let (own_hardware, own): (Table, Table) = own.clone().into_iter().partition(is_of_hardware);
        let hardware = self.hardware(role, own_hardware, inputs)?;
        let profile = &hardware.profile;
        let defaults = EngineSettings::defaults_on_gpu(
            preset,
            spec,
            &profile.device.name,
            profile.memory.total(),
        );
        let mut table = to_table(defaults)?;
        table.extend(self.engine.clone());
        // [engine] is read by itself first, so that an error names the section that has it.
        let mut group = GroupSettings {
            role,
            engine: strict("engine", table.clone())?,
            hardware,
            policy_parameters: Table::new(),
            router_parameters: Table::new(),
            eviction_parameters: Table::new(),
        };
        if !own.is_empty() {
            table.extend(own);
            group.engine = strict(group.section(), table)?;
        }
        let engine = &mut group.engine;
        for name in [&mut engine.policy, &mut engine.router, &mut engine.eviction] {
            *name = absolute_class_name(name);
        }
        Ok(group)
    }

    /// `[hardware]`, and then a group's `own` keys of it.
    fn hardware(&self, role: Role, own: Table, inputs: &Inputs) -> Result<Hardware> {
        if own.is_empty() {
            return Hardware::load(&self.hardware, inputs);
        }
        let mut table = self.hardware.clone();
        table.extend(own);
        Hardware::load(&table, inputs).at(format_args!("[{}]", section_of(role)))
    }

    /// Gives each group's policy its parameters, and checks them. A parameter that is named like a bound of the SLO
    /// gets that bound, but only if the policy has no default for it and is given no other value.
    pub(super) fn assign_policy_parameters(
        &self,
        groups: &mut [GroupSettings],
        slo: &Slo,
        registry: &Registry,
        rivals: &BTreeSet<String>,
    ) -> Result<()> {
        let policies = &registry.policies;
        let mut all_names = rivals.clone();
        all_names.extend(groups.iter().map(|group| group.engine.policy.clone()));
        for group in groups {
            let name = &group.engine.policy;
            let mut parameters = policies.own_parameters(name, &all_names, &self.policy)?;
            parameters.extend(match group.role {
                Role::Prefill => self.prefill_policy.clone(),
                _ => self.decode_policy.clone(),
            });
            parameters = policies.with_required(name, parameters, to_table(slo)?)?;
            policies.make(name, &parameters).at(format_args!(
                "the policy `{name}` takes its parameters from [policy] and [slo]"
            ))?;
            group.policy_parameters = parameters;
        }
        Ok(())
    }

    /// Gives each group's router and eviction policy their parameters, and checks them.
    pub(super) fn assign_router_and_eviction_parameters(
        &self,
        groups: &mut [GroupSettings],
        registry: &Registry,
        rivals: &Rivals,
    ) -> Result<()> {
        assign_parameters(
            groups,
            &registry.routers,
            &rivals.routers,
            &self.router,
            |group| (&group.engine.router, &mut group.router_parameters),
        )?;
        assign_parameters(
            groups,
            &registry.evictions,
            &rivals.evictions,
            &self.eviction,
            |group| (&group.engine.eviction, &mut group.eviction_parameters),
        )
    }

    /// `None` if the scenario has no `[storage]`.
    pub(super) fn storage(&self, groups: &[GroupSettings]) -> Result<Option<StorageSettings>> {
        if self.storage.is_empty() {
            return Ok(None);
        }
        let storage: StorageSettings = strict("storage", self.storage.clone())?;
        storage.validate()?;
        storage.check_host_tier(groups)?;
        Ok(Some(storage))
    }
}

/// Gives each group its own part of the `given` table, and checks it. `choice` has the name that a group has chosen
/// among `factories`, and the place for its parameters.
fn assign_parameters<T: ?Sized + 'static>(
    groups: &mut [GroupSettings],
    factories: &Factories<T>,
    rivals: &BTreeSet<String>,
    given: &Table,
    choice: impl Fn(&mut GroupSettings) -> (&String, &mut Table),
) -> Result<()> {
    let mut all_names = rivals.clone();
    all_names.extend(groups.iter_mut().map(|group| choice(group).0.clone()));
    for group in groups {
        let (name, parameters) = choice(group);
        *parameters = factories.own_parameters(name, &all_names, given)?;
        factories.make(name, parameters)?;
    }
    Ok(())
}

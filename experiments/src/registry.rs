//! Policies by name.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use serde::de::value::{Error, UnitDeserializer};
use twinfer_scheduler::{Policy, policy};

use crate::input::{choices, strict};

type Build<T> = fn(&toml::Table) -> Result<Box<T>>;

/// What a scenario can name.
pub(crate) struct Plugins {
    policies: BTreeMap<String, Build<dyn Policy>>,
}

impl Default for Plugins {
    fn default() -> Self {
        let mut plugins = Self { policies: BTreeMap::new() };
        plugins.add_policy::<policy::Fcfs>("fcfs");
        plugins.add_policy::<policy::Priority>("priority");
        plugins.add_policy::<policy::Sglang>("sglang");
        plugins.add_policy::<policy::ShortestPrompt>("shortest-prompt");
        plugins
    }
}

/// A struct with no braces has no parameters, and serde reads it from nothing rather than from an empty table.
fn parameters<T: DeserializeOwned>(section: &str, table: &toml::Table) -> Result<T> {
    match T::deserialize(UnitDeserializer::<Error>::new()) {
        Ok(unit) if table.is_empty() => Ok(unit),
        _ => strict(section, table.clone()),
    }
}

fn build<T: ?Sized>(known: &BTreeMap<String, Build<T>>, key: &str, name: &str, table: &toml::Table) -> Result<Box<T>> {
    let unknown = || anyhow!("engine.{key}: there is no {key} `{name}`; {}", choices(name, known.keys()));
    known.get(&name.to_lowercase()).ok_or_else(unknown)?(table)
}

impl Plugins {
    pub(crate) fn add_policy<P: Policy + DeserializeOwned + 'static>(&mut self, name: &str) {
        self.policies.insert(name.to_lowercase(), |table| Ok(Box::new(parameters::<P>("policy", table)?)));
    }

    pub(crate) fn policy(&self, name: &str, parameters: &toml::Table) -> Result<Box<dyn Policy>> {
        build(&self.policies, "policy", name, parameters)
    }
}

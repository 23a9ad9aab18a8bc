//! Policies and routers by name.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use serde::de::value::{Error, UnitDeserializer};
use serde_aux::serde_introspection::serde_introspect;
use toml::Table;
use twinfer_scheduler::{Policy, Router, policy, router};

use crate::input::{choices, strict};

/// How to make a policy or a router, and the parameters that it has.
pub(crate) struct Maker<T: ?Sized> {
    pub(crate) make: fn(&Table) -> Result<Box<T>>,
    pub(crate) keys: &'static [&'static str],
}

/// The makers of one kind.
pub(crate) struct Catalogue<T: ?Sized> {
    kind: &'static str,
    makers: BTreeMap<String, Maker<T>>,
}

impl<T: ?Sized> Catalogue<T> {
    pub(crate) fn find(&self, name: &str) -> Result<&Maker<T>> {
        let unknown = || {
            anyhow!(
                "engine.{0}: there is no {0} `{name}`; {1}",
                self.kind,
                choices(name, self.makers.keys())
            )
        };
        self.makers
            .get(&name.to_lowercase().replace('_', "-"))
            .ok_or_else(unknown)
    }

    pub(crate) fn make(&self, name: &str, parameters: &Table) -> Result<Box<T>> {
        (self.find(name)?.make)(parameters)
    }

    /// The parameters for each of the sides' `names`: each takes those that it has, and any that none has, to refuse.
    pub(crate) fn share_out(&self, names: &[&str], parameters: &Table) -> Result<Vec<Table>> {
        let keys = names
            .iter()
            .map(|name| Ok(self.find(name)?.keys))
            .collect::<Result<Vec<_>>>()?;
        let share = |own: &&[&str]| {
            let mut table = parameters.clone();
            table.retain(|key, _| {
                own.contains(&key) || !keys.iter().any(|other| other.contains(&key))
            });
            table
        };
        Ok(keys.iter().map(share).collect())
    }

    fn add(&mut self, name: &str, maker: Maker<T>) {
        self.makers
            .insert(name.to_lowercase().replace('_', "-"), maker);
    }
}

/// What a scenario can name.
pub(crate) struct Plugins {
    pub(crate) policies: Catalogue<dyn Policy>,
    pub(crate) routers: Catalogue<dyn Router>,
}

impl Default for Plugins {
    fn default() -> Self {
        let mut plugins = Self {
            policies: Catalogue {
                kind: "policy",
                makers: BTreeMap::new(),
            },
            routers: Catalogue {
                kind: "router",
                makers: BTreeMap::new(),
            },
        };
        plugins.add_policy::<policy::DelayedPrefill>("delayed-prefill");
        plugins.add_policy::<policy::Fcfs>("fcfs");
        plugins.add_policy::<policy::Priority>("priority");
        plugins.add_policy::<policy::Sglang>("sglang");
        plugins.add_policy::<policy::ShortestPrompt>("shortest-prompt");
        plugins.add_policy::<policy::SloAware>("slo-aware");
        plugins.add_router::<router::LeastLoaded>("least-loaded");
        plugins.add_router::<router::PowerOfTwo>("power-of-two");
        plugins.add_router::<router::PrefixAware>("prefix-aware");
        plugins.add_router::<router::RoundRobin>("round-robin");
        plugins
    }
}

/// A struct with no braces has no parameters, and serde reads it from nothing rather than from an empty table.
fn parameters<T: DeserializeOwned>(section: &str, table: &Table) -> Result<T> {
    match T::deserialize(UnitDeserializer::<Error>::new()) {
        Ok(unit) if table.is_empty() => Ok(unit),
        _ => strict(section, table.clone()),
    }
}

impl Plugins {
    pub(crate) fn add_policy<P: Policy + DeserializeOwned + 'static>(&mut self, name: &str) {
        let keys = serde_introspect::<P>();
        self.policies.add(
            name,
            Maker {
                make: |table| Ok(Box::new(parameters::<P>("policy", table)?)),
                keys,
            },
        );
    }

    pub(crate) fn add_router<R: Router + DeserializeOwned + 'static>(&mut self, name: &str) {
        let keys = serde_introspect::<R>();
        self.routers.add(
            name,
            Maker {
                make: |table| Ok(Box::new(parameters::<R>("router", table)?)),
                keys,
            },
        );
    }
}

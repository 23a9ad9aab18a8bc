//! How the policies, routers or eviction policies of a registry are found, and made from their parameters.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::de::value::UnitDeserializer;
use toml::Table;

use super::plugins::{Plugins, Signature};
use crate::error::{Error, Result};
use crate::input::{canonical_name, check_keys, field_names, names_a_class, strict, suggest};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// The program and the scenario decide all that it does.
    Type,
    /// It may carry data that neither shows.
    Closure,
    /// As a closure, and its code is a host's.
    Plugin,
}

type Make<T> = dyn Fn(&Table) -> Result<Box<T>> + Send + Sync;
type Accepts = dyn Fn(&Table) -> bool + Send + Sync;
/// One of the methods of [`Plugins`].
type MakePlugin<T> = fn(&(dyn Plugins + 'static), &str, &Table) -> Result<Box<T>, String>;

/// How to make one policy, router or eviction policy.
struct Factory<T: ?Sized> {
    make: Box<Make<T>>,
    signature: Signature,
    /// Whether a table has all that is needed, and nothing wrong.
    accepts: Box<Accepts>,
    origin: Origin,
}

/// The factories of one kind: policies, routers or eviction policies.
///
/// The assertions keep `App` unwind-safe, which is part of its API. A `Fn` changes nothing that it does not guard itself.
pub(crate) struct Factories<T: ?Sized> {
    /// The key of `[engine]` that names one, which is also the section of its parameters.
    kind: &'static str,
    by_name: AssertUnwindSafe<BTreeMap<String, Arc<Factory<T>>>>,
    /// They are asked for any other name.
    pub(super) plugins: AssertUnwindSafe<Option<Arc<dyn Plugins>>>,
    make_plugin: MakePlugin<T>,
}

impl<T: ?Sized + 'static> Factories<T> {
    pub(super) fn new(kind: &'static str, make_plugin: MakePlugin<T>) -> Self {
        Self {
            kind,
            by_name: AssertUnwindSafe::default(),
            plugins: AssertUnwindSafe(None),
            make_plugin,
        }
    }

    pub(super) fn add<Parameters: DeserializeOwned>(
        &mut self,
        name: &str,
        origin: Origin,
        make: impl Fn(Parameters) -> Box<T> + Send + Sync + 'static,
    ) {
        let section = self.kind;
        let names = field_names::<Parameters>().iter().map(|&name| name.into());
        let accepts: fn(&Table) -> bool = |table| read_parameters::<Parameters>("", table).is_ok();
        let factory = Factory {
            make: Box::new(move |table| Ok(make(read_parameters(section, table)?))),
            signature: Signature {
                names: names.collect(),
                ..Signature::default()
            },
            accepts: Box::new(accepts),
            origin,
        };
        self.by_name.insert(canonical_name(name), Arc::new(factory));
    }

    /// Whether the name is taken, and so never one of a plugin.
    pub(crate) fn contains(&self, name: &str) -> bool {
        self.by_name.contains_key(&canonical_name(name))
    }

    fn find(&self, name: &str) -> Result<Arc<Factory<T>>> {
        if let Some(factory) = self.by_name.get(&canonical_name(name)) {
            return Ok(factory.clone());
        }
        if let Some(factory) = self.find_plugin(name)? {
            return Ok(Arc::new(factory));
        }
        let advice = if names_a_class(name) {
            "a class in Python needs the `twinfer` command of the Python package; see docs/python.md".into()
        } else {
            suggest(name, self.by_name.keys())
        };
        let kind = self.kind;
        Err(bad_name(
            kind,
            format!("there is no {kind} `{name}`; {advice}"),
        ))
    }

    fn find_plugin(&self, name: &str) -> Result<Option<Factory<T>>> {
        let kind = self.kind;
        let Some(plugins) = self.plugins.clone() else {
            return Ok(None);
        };
        let found = plugins.signature(kind, name);
        let Some(signature) = found.map_err(|problem| bad_name(kind, problem))? else {
            return Ok(None);
        };
        let make = {
            let make_plugin = self.make_plugin;
            let name = name.to_owned();
            let signature = signature.clone();
            move |table: &Table| {
                check_parameters(kind, &signature, table)?;
                make_plugin(&*plugins, &name, table).map_err(|problem| bad_name(kind, problem))
            }
        };
        Ok(Some(Factory {
            make: Box::new(make),
            signature: signature.clone(),
            accepts: Box::new(move |table| check_parameters(kind, &signature, table).is_ok()),
            origin: Origin::Plugin,
        }))
    }

    pub(crate) fn make(&self, name: &str, parameters: &Table) -> Result<Box<T>> {
        (self.find(name)?.make)(parameters)
    }

    /// `given`, with those of `fallbacks` that `name` cannot do without.
    pub(super) fn with_required(
        &self,
        name: &str,
        given: Table,
        mut fallbacks: Table,
    ) -> Result<Table> {
        let factory = self.find(name)?;
        fallbacks.retain(|key, _| factory.signature.has_name(key) && !given.contains_key(key));
        let mut parameters = fallbacks.clone();
        parameters.extend(given);
        for key in fallbacks.keys() {
            let mut without = parameters.clone();
            without.remove(key);
            if (factory.accepts)(&without) {
                parameters = without;
            }
        }
        Ok(parameters)
    }

    /// `None` if there is none of that name.
    pub(super) fn origin(&self, name: &str) -> Option<Origin> {
        Some(self.find(name).ok()?.origin)
    }

    /// The part of `parameters` that is for `name`, where other worker groups or points of a sweep use `all_names`.
    /// A parameter that none of them has stays in, so that it is refused.
    pub(super) fn own_parameters(
        &self,
        name: &str,
        all_names: &BTreeSet<String>,
        parameters: &Table,
    ) -> Result<Table> {
        let own_signature = &self.find(name)?.signature;
        let mut own = parameters.clone();
        // An unknown name is refused where it is used.
        for other in all_names.iter().flat_map(|other| self.find(other)) {
            let is_the_others = |key: &str| {
                if own_signature.is_open {
                    other.signature.has_name(key)
                } else {
                    other.signature.takes(key)
                }
            };
            own.retain(|key, _| own_signature.has_name(key) || !is_the_others(key));
        }
        Ok(own)
    }
}

impl<T: ?Sized> Clone for Factories<T> {
    fn clone(&self) -> Self {
        Self {
            kind: self.kind,
            by_name: AssertUnwindSafe(self.by_name.clone()),
            plugins: AssertUnwindSafe(self.plugins.clone()),
            make_plugin: self.make_plugin,
        }
    }
}

impl<T: ?Sized> fmt::Debug for Factories<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_list().entries(self.by_name.keys()).finish()
    }
}

fn bad_name(kind: &str, problem: String) -> Error {
    let key = format!("engine.{kind}");
    Error::setting(&key, format!("{key}: {problem}"))
}

fn check_parameters(section: &str, signature: &Signature, table: &Table) -> Result<()> {
    if !signature.is_open {
        let names = Vec::from_iter(signature.names.iter().map(String::as_str));
        check_keys(section, table, &names)?;
    }
    let mut required = signature.required.iter();
    let Some(missing) = required.find(|&name| !table.contains_key(name)) else {
        return Ok(());
    };
    let key = format!("{section}.{missing}");
    let message = format!("{key} has no default; set it");
    Err(Error::setting(&key, message))
}

/// A struct with no braces has no parameters, and serde reads it from nothing rather than from an empty table.
fn read_parameters<T: DeserializeOwned>(section: &str, table: &Table) -> Result<T> {
    match T::deserialize(UnitDeserializer::<serde::de::value::Error>::new()) {
        Ok(unit) if table.is_empty() => Ok(unit),
        _ => strict(section, table.clone()),
    }
}

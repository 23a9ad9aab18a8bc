//! The classes of a workload, each with every setting filled in.

use std::collections::HashSet;
use std::sync::Arc;

use toml::Table;
use twinfer_scheduler::BlockHash;

use super::sections::to_table;
use super::slo::Slo;
use super::workload::{ClassSettings, WorkloadSettings, displaced_by};
use crate::error::{Error, Locate, Result, require};
use crate::input::{plain_key, strict};

/// The most classes in a scenario, and the most that get a summary of their own.
pub(crate) const MAX_CLASSES: usize = 1000;

/// A class with what it inherits from `[workload]` and `[slo]`.
#[derive(Clone, Debug)]
pub(crate) struct Class {
    pub(crate) name: Arc<str>,
    /// They have no classes of their own.
    pub(crate) settings: WorkloadSettings,
    pub(crate) slo: Slo,
    /// Whether its requests are the rows of the common trace that have its name.
    pub(crate) is_in_common_trace: bool,
}

pub(crate) fn resolve_classes(common: &WorkloadSettings, slo: &Slo) -> Result<Vec<Class>> {
    let rule = format_args!("must have at most {MAX_CLASSES} classes");
    require(
        common.classes.len() <= MAX_CLASSES,
        "workload.classes",
        rule,
    )?;
    if common.classes.is_empty() {
        return Ok(Vec::new());
    }
    let mut defaults = to_table(common)?;
    defaults.remove("classes");

    let mut classes: Vec<Class> = Vec::new();
    let mut taken_names = HashSet::new();
    for own in &common.classes {
        let name = own.name.trim();
        let is_taken = !taken_names.insert(plain_key(name));
        let rule = "must have no control character in a name";
        require(!name.contains(char::is_control), "workload.classes", rule)?;
        if name.is_empty() || is_taken {
            let message = format!(
                "workload.classes: the name `{name}` is empty or used twice; give each class its own"
            );
            return Err(Error::setting("workload.classes", message));
        }
        let class = resolve_class(own, &defaults, common.seed, slo);
        classes.push(class.at(format_args!("the class `{name}`"))?);
    }
    Ok(classes)
}

fn resolve_class(
    own: &ClassSettings,
    defaults: &Table,
    common_seed: u64,
    slo: &Slo,
) -> Result<Class> {
    require(
        !own.keys.contains_key("classes"),
        "workload.classes",
        "cannot have classes within a class",
    )?;
    let mut keys = defaults.clone();
    keys.remove("seed");
    for displaced in own.keys.keys().flat_map(|key| displaced_by(key)) {
        keys.remove(*displaced);
    }
    keys.extend(own.keys.clone());
    let mut settings = strict::<WorkloadSettings>("workload", keys)?.resolve()?;

    // The name decides, so a class draws the same requests whichever others there are.
    let name = own.name.trim();
    let seed = BlockHash(common_seed).then(settings.seed);
    settings.seed = name.bytes().map(u64::from).fold(seed, BlockHash::then).0;

    let mut bounds = to_table(slo)?;
    bounds.extend(own.slo.clone());
    let slo: Slo = strict("slo", bounds)?;
    slo.validate()?;
    Ok(Class {
        name: name.into(),
        is_in_common_trace: settings.trace.is_some() && !own.keys.contains_key("trace"),
        settings,
        slo,
    })
}

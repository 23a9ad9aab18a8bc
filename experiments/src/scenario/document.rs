//! A scenario's settings as the user gave them: a file or a built-in scenario, and the overrides on top.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use toml::{Table, Value};

use super::workload::SYNTHETIC_KEYS;
use crate::error::{Error, Locate, Result};
use crate::input::{MAX_SETTINGS_MIB, plain_key, read_text, suggest};

macro_rules! built_in {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../scenarios/", $name, ".toml")))),*] };
}

pub(super) const BUILT_IN: &[(&str, &str)] = &built_in![
    "qwen35-h100",
    "qwen35-h100-pd",
    "qwen38-gb300",
    "qwen35-multimodal",
    "qwen35-h100-search",
    "slo-aware-wins",
    "slo-aware-loses",
    "slo-aware-cpu",
    "llama8b-h100",
    "smollm2-cpu"
];

/// Keys whose value may be a path, and so keeps its letter case.
const PATH_KEYS: [&str; 3] = ["model.name", "hardware.gpu", "workload.trace"];
/// Sections whose keys and values belong to the user's own code, and so keep their spelling.
const PARAMETER_SECTIONS: [&str; 4] = ["policy", "prefill_policy", "decode_policy", "router"];
/// What would keep a trace from playing whole, at its own pace.
const TRACE_LIMIT_KEYS: [&str; 3] = ["num_prompts", "prompts_per_client", "max_concurrency"];
const SWEEP: &str = "sweep";
const LISTED_POINTS: &str = "points";

/// Sections of keys, each key in one spelling however it was typed. The axes of `[sweep]` and the keys of its listed
/// points are dotted, whether or not they were in quotes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Document {
    sections: Table,
    /// The dotted keys that were set on top of the file.
    overridden: HashSet<String>,
    /// Whether one of those was an axis of `[sweep]`.
    has_lost_axis: bool,
    pub(crate) rivals: Rivals,
}

/// The policies and routers of all the points of a sweep, which share one `[policy]` and one `[router]`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rivals {
    pub(crate) policies: BTreeSet<String>,
    pub(crate) routers: BTreeSet<String>,
}

impl Document {
    /// A file, or else the built-in scenario of that name.
    pub(crate) fn load(path: &Path) -> Result<Self> {
        let name = path.to_string_lossy();
        let built_in = BUILT_IN
            .iter()
            .find(|(known, _)| known.eq_ignore_ascii_case(&name));
        if let Some((_, text)) = built_in
            && !path.is_file()
        {
            return Self::parse(text);
        }
        if !path.exists() {
            let advice = suggest(&name, BUILT_IN.iter().map(|(known, _)| known));
            let message = format!("`{name}` is neither a file nor a built-in scenario; {advice}");
            return Err(Error::setting("scenario", message));
        }
        tracing::info!("reading the scenario {name}");
        let mut document = Self::parse(&read_text(path, MAX_SETTINGS_MIB)?).at(&name)?;
        let folder = path.parent().unwrap_or(Path::new(""));
        for (section, table) in &mut document.sections {
            relocate_paths(section, table, folder);
        }
        Ok(document)
    }

    pub(super) fn parse(text: &str) -> Result<Self> {
        let mut document = Self::default();
        for (section, value) in text.parse::<Table>().map_err(Error::malformed)? {
            let Value::Table(table) = value else {
                return Err(Error::malformed(format!(
                    "`{section}` is outside every section; put it under one, such as [engine]"
                )));
            };
            // An empty [prefill] counts as given.
            document.section_mut(&plain_key(&section));
            for (key, value) in table {
                if document.insert(&section, &key, value).is_some() {
                    return Err(Error::malformed(format!(
                        "{section}.{key} is given twice, in different spellings; remove one"
                    )));
                }
            }
        }
        Ok(document)
    }

    pub(crate) fn sections(&self) -> &Table {
        &self.sections
    }

    pub(crate) fn get(&self, section: &str, key: &str) -> Option<&Value> {
        self.sections.get(section)?.get(key)
    }

    pub(crate) fn is_overridden(&self, dotted: &str) -> bool {
        self.overridden.contains(dotted)
    }

    /// Whether an override has taken an axis out of `[sweep]`.
    pub(crate) fn has_lost_axis(&self) -> bool {
        self.has_lost_axis
    }

    /// Sets a key, and returns what it held. In `[sweep]`, a later spelling of an axis just replaces the earlier.
    pub(crate) fn insert(
        &mut self,
        section: &str,
        key: &str,
        value: impl Into<Value>,
    ) -> Option<Value> {
        let section = plain_key(section);
        let mut value = value.into();
        if section == SWEEP {
            self.insert_into_sweep(key, value);
            return None;
        }
        let key = canonical_key(&section, key);
        let is_verbatim = PARAMETER_SECTIONS.contains(&section.as_str())
            || PATH_KEYS.contains(&format!("{section}.{key}").as_str());
        if let Value::String(text) = &mut value
            && !is_verbatim
        {
            *text = text.trim().to_lowercase();
        }
        self.section_mut(&section).insert(key, value)
    }

    /// Sets a dotted key.
    pub(crate) fn insert_dotted(&mut self, dotted: &str, value: impl Into<Value>) -> Result<()> {
        let (section, key) = split_key(dotted)?;
        self.insert(section, key, value);
        Ok(())
    }

    /// Sets a key that the user has left out.
    pub(crate) fn insert_default(&mut self, section: &str, key: &str, value: impl Into<Value>) {
        self.section_mut(section).entry(key).or_insert(value.into());
    }

    pub(crate) fn remove(&mut self, section: &str, key: &str) {
        self.section_mut(section).remove(key);
    }

    pub(crate) fn take_section(&mut self, section: &str) -> Table {
        match self.sections.remove(section) {
            Some(Value::Table(table)) => table,
            _ => Table::new(),
        }
    }

    /// Sets a dotted key so that it holds: the key is no longer swept, and a trace takes the place of the file's
    /// synthetic workload.
    pub(crate) fn override_key(&mut self, dotted: &str, value: Value) -> Result<()> {
        let (section, key) = split_key(dotted)?;
        let dotted = canonical_dotted(&format!("{section}.{key}"));
        if dotted == "workload.trace" && self.get("workload", "trace").is_none() {
            self.make_way_for_trace();
        }
        self.stop_sweeping(&dotted);
        self.insert(section, key, value);
        self.overridden.insert(dotted);
        Ok(())
    }

    fn section_mut(&mut self, section: &str) -> &mut Table {
        let entry = self.sections.entry(section).or_insert(Table::new().into());
        entry
            .as_table_mut()
            .expect("only tables are put at the top")
    }

    fn insert_into_sweep(&mut self, key: &str, mut value: Value) {
        if plain_key(key) == LISTED_POINTS {
            for point in listed_points(&mut value) {
                *point = with_dotted_keys(std::mem::take(point));
            }
        }
        let entries = with_dotted_keys(Table::from_iter([(key.into(), value)]));
        self.section_mut(SWEEP).extend(entries);
    }

    fn stop_sweeping(&mut self, dotted: &str) {
        let Some(Value::Table(sweep)) = self.sections.get_mut(SWEEP) else {
            return;
        };
        self.has_lost_axis |= sweep.remove(dotted).is_some();
        let Some(points) = sweep.get_mut(LISTED_POINTS) else {
            return;
        };
        let mut was_listed = false;
        for point in listed_points(points) {
            was_listed |= point.remove(dotted).is_some();
        }
        // Points that differed only in this key are now one.
        if let Value::Array(points) = points
            && was_listed
        {
            let mut seen = HashSet::new();
            points.retain(|point| seen.insert(point.to_string()));
        }
    }

    fn make_way_for_trace(&mut self) {
        for key in SYNTHETIC_KEYS.iter().chain(&TRACE_LIMIT_KEYS) {
            if !self.is_overridden(&format!("workload.{key}")) {
                self.remove("workload", key);
            }
        }
    }
}

/// The section and the key of a dotted key, the latter without quotes.
pub(super) fn split_key(dotted: &str) -> Result<(&str, &str)> {
    let Some((section, key)) = dotted.split_once('.') else {
        let message = format!("`{dotted}` names no section; write it as engine.{dotted}");
        return Err(Error::setting(dotted, message));
    };
    Ok((section, key.trim().trim_matches(['"', '\''])))
}

fn canonical_key(section: &str, key: &str) -> String {
    if PARAMETER_SECTIONS.contains(&section) {
        key.into()
    } else {
        plain_key(key)
    }
}

pub(super) fn canonical_dotted(dotted: &str) -> String {
    let Some((section, key)) = dotted.split_once('.') else {
        return plain_key(dotted);
    };
    let section = plain_key(section);
    format!("{section}.{}", canonical_key(&section, key))
}

/// TOML reads `engine.max_num_seqs` without quotes as a table `engine`. This makes it one key, as with quotes.
fn with_dotted_keys(table: Table) -> Table {
    let mut dotted = Table::new();
    for (name, value) in table {
        match value {
            Value::Table(section) if !name.contains('.') => {
                for (key, value) in section {
                    dotted.insert(canonical_dotted(&format!("{name}.{key}")), value);
                }
            }
            value => {
                dotted.insert(canonical_dotted(&name), value);
            }
        }
    }
    dotted
}

fn listed_points(points: &mut Value) -> impl Iterator<Item = &mut Table> {
    let points = points.as_array_mut().into_iter().flatten();
    points.filter_map(Value::as_table_mut)
}

/// Puts `folder` before the paths in `value`, also those that a sweep lists. `key` is dotted.
fn relocate_paths(key: &str, value: &mut Value, folder: &Path) {
    match value {
        Value::Table(table) => {
            for (name, value) in table {
                relocate_paths(&format!("{key}.{}", plain_key(name)), value, folder);
            }
        }
        Value::Array(values) => {
            for value in values {
                relocate_paths(key, value, folder);
            }
        }
        Value::String(name) if PATH_KEYS.iter().any(|path_key| key.ends_with(path_key)) => {
            // A model or a GPU may also be a built-in name. A trace is always a file.
            let path = folder.join(&name);
            if !name.is_empty() && (path.exists() || key.ends_with("trace")) {
                *name = path.to_string_lossy().into_owned();
            }
        }
        _ => {}
    }
}

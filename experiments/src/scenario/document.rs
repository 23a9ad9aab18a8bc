//! A scenario's settings as the user gave them: a file or a built-in scenario, and the overrides on top.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use super::model::REVISION_KEY;
use super::workload::{FILE_KEYS, SYNTHETIC_KEYS, displaced_by};
use crate::error::{Error, Locate, Result};
use crate::input::{
    Inputs, MAX_SETTINGS_MIB, class_name_from, names_a_class, plain_key, read_text, suggest,
};
use crate::out_dir::PROFILE_FILE;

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
    "vtc-study",
    "vtc-cpu",
    "sjf-study",
    "mlfq-study",
    "edf-study",
    "longest-prefix-study",
    "affinity-study",
    "offload-study",
    "host-memory-study",
    "swap-study",
    "migration-study",
    "llama8b-h100",
    "smollm2-cpu"
];

/// Keys whose value is a built-in name or a path.
const NAME_OR_PATH_KEYS: [&str; 4] = ["model.name", "hardware.gpu", "prefill.gpu", "decode.gpu"];
/// The endings of the keys whose value may name a class in a file.
const CLASS_KEYS: [&str; 3] = [".policy", ".router", ".eviction"];
/// Sections whose keys and values belong to the user's own code, and so keep their spelling.
const PARAMETER_SECTIONS: [&str; 5] = [
    "policy",
    "prefill_policy",
    "decode_policy",
    "router",
    "eviction",
];
/// What would keep a trace from playing whole, at its own pace.
const TRACE_LIMIT_KEYS: [&str; 6] = [
    "num_prompts",
    "num_conversations",
    "prompts_per_client",
    "max_concurrency",
    "duration_s",
    "think_time_s",
];
pub(super) const CLASSES: &str = "classes";
const HARDWARE: &str = "hardware";
const SPEEDUP: &str = "hardware.speedup";
const WORKLOAD: &str = "workload";
const SWEEP: &str = "sweep";
const LISTED_POINTS: &str = "points";

/// Sections of keys, each key in one spelling however it was typed. The axes of `[sweep]` and the keys of its listed
/// points are dotted, whether or not they were in quotes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Document {
    sections: Table,
    /// The file that it was read from.
    file: Option<PathBuf>,
    /// The dotted keys that were set on top of the file.
    overridden: HashSet<String>,
    /// Whether one of those was an axis of `[sweep]`.
    has_lost_axis: bool,
    pub(crate) rivals: Rivals,
    /// The files that it names are read through this.
    pub(crate) inputs: Inputs,
}

/// The policies, routers and eviction policies of all the points of a sweep, which share one table of parameters for
/// each kind.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Rivals {
    pub(crate) policies: BTreeSet<String>,
    pub(crate) routers: BTreeSet<String>,
    pub(crate) evictions: BTreeSet<String>,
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
        relocate_paths(&mut document.sections, folder);
        document.file = Some(path.into());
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

    /// One with the [sections](Self::sections) of another.
    pub(crate) fn with_sections(sections: Table, rivals: Rivals, inputs: Inputs) -> Self {
        Self {
            sections,
            rivals,
            inputs,
            ..Self::default()
        }
    }

    pub(crate) fn sections(&self) -> &Table {
        &self.sections
    }

    pub(crate) fn get(&self, section: &str, key: &str) -> Option<&Value> {
        self.sections.get(section)?.get(key)
    }

    /// The files that it, or any point of its sweep, may read. Some may not exist.
    pub(crate) fn input_files(&self) -> Vec<PathBuf> {
        let mut files = self.workload_files();
        files.extend(self.file.clone());
        for path in self.paths_under(is_name_or_path_key) {
            files.extend([path.join("config.json"), path.join(PROFILE_FILE), path]);
        }
        files
    }

    /// Its traces and datasets.
    pub(crate) fn workload_files(&self) -> Vec<PathBuf> {
        self.paths_under(is_file_key)
    }

    fn paths_under(&self, is_key: fn(&str) -> bool) -> Vec<PathBuf> {
        let mut paths = BTreeSet::new();
        for_each_text(&mut self.sections.clone(), "", &mut |key, text| {
            if is_key(key) {
                paths.insert(PathBuf::from(&*text));
            }
        });
        paths.into_iter().collect()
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
        if section == WORKLOAD && key == CLASSES {
            for class in tables_of(&mut value) {
                *class = with_plain_keys(std::mem::take(class));
            }
        }
        let dotted = format!("{section}.{key}");
        if let Value::Table(factors) = &mut value
            && dotted == SPEEDUP
        {
            *factors = with_plain_keys(std::mem::take(factors));
        }
        let is_verbatim = PARAMETER_SECTIONS.contains(&section.as_str())
            || NAME_OR_PATH_KEYS.contains(&dotted.as_str())
            || dotted == REVISION_KEY
            || is_file_key(&dotted)
            || (is_class_key(&dotted) && value.as_str().is_some_and(names_a_class));
        if let Value::String(text) = &mut value
            && !is_verbatim
        {
            *text = text.trim().to_lowercase();
        }
        self.section_mut(&section).insert(key, value)
    }

    /// Sets a dotted key, which may go on into a class, a distribution, or a table of parameters or hardware. In `[workload]` it takes
    /// the place of the keys that it is an alternative to, unless those were set on top of the file.
    pub(crate) fn insert_dotted(&mut self, dotted: &str, value: impl Into<Value>) -> Result<()> {
        let (section, key) = split_key(dotted)?;
        if PARAMETER_SECTIONS.contains(&plain_key(section).as_str())
            && let Some((parameter, entry)) = key.split_once('.')
        {
            set_entry(
                self.section_mut(&plain_key(section)),
                parameter,
                entry,
                value.into(),
            );
            return Ok(());
        }
        if plain_key(section) == HARDWARE
            && let Some((table, entry)) = key.split_once('.')
        {
            let table = plain_key(table);
            let entry = if table == "speedup" {
                plain_key(entry)
            } else {
                entry.into()
            };
            set_entry(self.section_mut(HARDWARE), &table, &entry, value.into());
            return Ok(());
        }
        if plain_key(section) != WORKLOAD {
            self.insert(section, key, value);
            return Ok(());
        }
        let key = plain_key(key);
        if key.contains('.') {
            return set_within(self.section_mut(WORKLOAD), &key, value.into()).at(dotted);
        }
        self.remove_unless_overridden(displaced_by(&key));
        self.insert(section, &key, value);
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
        self.insert_dotted(&dotted, value)?;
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
            for point in tables_of(&mut value) {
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
        for point in tables_of(points) {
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
        self.remove_unless_overridden(&SYNTHETIC_KEYS);
        self.remove_unless_overridden(&TRACE_LIMIT_KEYS);
        let classes = self.section_mut(WORKLOAD).get_mut(CLASSES);
        for class in classes.into_iter().flat_map(tables_of) {
            class.retain(|key, _| {
                key != "trace" && !SYNTHETIC_KEYS.contains(&key) && !TRACE_LIMIT_KEYS.contains(&key)
            });
        }
    }

    fn remove_unless_overridden(&mut self, workload_keys: &[&str]) {
        for key in workload_keys {
            if !self.is_overridden(&format!("{WORKLOAD}.{key}")) {
                self.remove(WORKLOAD, key);
            }
        }
    }
}

/// Sets a dotted `path` within the table of a workload or of a class, as in `classes.chat.slo.ttft_ms`.
fn set_within(table: &mut Table, path: &str, value: Value) -> Result<()> {
    let Some((key, rest)) = path.split_once('.') else {
        for displaced in displaced_by(path) {
            table.remove(*displaced);
        }
        table.insert(path.into(), value);
        return Ok(());
    };
    if key == CLASSES {
        let (name, rest) = rest.split_once('.').unwrap_or_default();
        return set_within(find_class(table, name)?, rest, value);
    }
    set_entry(table, key, rest, value);
    Ok(())
}

/// Sets `entry` of the table under `key`. Anything else there gives way, as a number does to a distribution.
fn set_entry(table: &mut Table, key: &str, entry: &str, value: Value) {
    let inner = table.get(key).and_then(Value::as_table);
    let mut entries = inner.cloned().unwrap_or_default();
    entries.insert(entry.into(), value);
    table.insert(key.into(), entries.into());
}

fn find_class<'a>(workload: &'a mut Table, name: &str) -> Result<&'a mut Table> {
    let mut names = Vec::new();
    for class in workload.get_mut(CLASSES).into_iter().flat_map(tables_of) {
        let own_name = class
            .get("name")
            .and_then(Value::as_str)
            .unwrap_or_default();
        if plain_key(own_name) == name {
            return Ok(class);
        }
        names.push(own_name.to_owned());
    }
    let message = format!("there is no class `{name}`; {}", suggest(name, names));
    Err(Error::setting("workload.classes", message))
}

fn with_plain_keys(table: Table) -> Table {
    let plain = |(key, value): (String, Value)| match value {
        Value::Table(inner) => (plain_key(&key), with_plain_keys(inner).into()),
        value => (plain_key(&key), value),
    };
    table.into_iter().map(plain).collect()
}

/// Whether a dotted key, which may be a class's or a sweep's, names one of a workload's files.
fn is_file_key(dotted: &str) -> bool {
    let last = dotted.rsplit('.').next().unwrap_or_default();
    dotted.contains("workload.") && FILE_KEYS.contains(&last)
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
        insert_flattened(&mut dotted, canonical_dotted(&name), value);
    }
    dotted
}

/// A table is a value only where it is a key's whole value, as a distribution is.
fn insert_flattened(dotted: &mut Table, name: String, value: Value) {
    let is_section = !name.contains('.');
    match value {
        Value::Table(table)
            if is_section
                || name == SPEEDUP
                || (name.starts_with(WORKLOAD) && !is_one_value(&table)) =>
        {
            for (key, value) in table {
                insert_flattened(dotted, canonical_dotted(&format!("{name}.{key}")), value);
            }
        }
        value => {
            dotted.insert(name, value);
        }
    }
}

fn is_one_value(table: &Table) -> bool {
    table.get("distribution").is_some_and(Value::is_str)
}

/// The tables in a list of them.
fn tables_of(list: &mut Value) -> impl Iterator<Item = &mut Table> {
    let values = list.as_array_mut().into_iter().flatten();
    values.filter_map(Value::as_table_mut)
}

/// Puts `folder` before the paths in `sections`.
fn relocate_paths(sections: &mut Table, folder: &Path) {
    for_each_text(sections, "", &mut |key, name| {
        let path = folder.join(&*name);
        if is_file_key(key) || (is_name_or_path_key(key) && path.exists()) {
            *name = path.to_string_lossy().into_owned();
        } else if is_class_key(key) && names_a_class(name) {
            *name = class_name_from(folder, name);
        }
    });
}

fn is_class_key(dotted: &str) -> bool {
    CLASS_KEYS.iter().any(|key| dotted.ends_with(key))
}

fn is_name_or_path_key(dotted: &str) -> bool {
    NAME_OR_PATH_KEYS.iter().any(|key| dotted.ends_with(key))
}

/// Visits each text that is not empty with its dotted key, also those of classes and those that a sweep lists.
fn for_each_text(table: &mut Table, prefix: &str, visit: &mut dyn FnMut(&str, &mut String)) {
    for (name, value) in table {
        let key = format!("{prefix}{}", plain_key(name));
        let mut values = vec![value];
        while let Some(value) = values.pop() {
            match value {
                Value::Table(inner) => for_each_text(inner, &format!("{key}."), visit),
                Value::Array(items) => values.extend(items),
                Value::String(text) if !text.is_empty() => visit(&key, text),
                _ => {}
            }
        }
    }
}

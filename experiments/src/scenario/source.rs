//! A scenario as the user gave it: a file or a built-in one, and the `--set` options on top.

use std::path::Path;

use anyhow::{Context, Result, bail};
use toml::{Table, Value};

use crate::input::{SETTINGS_MIB, choices, read_text};
use crate::workload::SYNTHETIC_KEYS;

macro_rules! built_in {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../scenarios/", $name, ".toml")))),*] };
}
const BUILT_IN: &[(&str, &str)] = &built_in![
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
const PATHS: [(&str, &str); 3] = [
    ("model", "name"),
    ("hardware", "gpu"),
    ("workload", "trace"),
];
/// Sections whose keys and values belong to the user's own code, or are read later.
const VERBATIM: [&str; 5] = [
    "policy",
    "prefill_policy",
    "decode_policy",
    "router",
    "sweep",
];

#[derive(Clone, Debug, Default)]
pub(crate) struct Source(pub(crate) Table);

pub(crate) fn plain_key(key: &str) -> String {
    key.trim().to_lowercase().replace('-', "_")
}

/// Puts `folder` before the paths in `value`, also those that a sweep lists. `key` is dotted.
fn relocate(key: &str, value: &mut Value, folder: &Path) {
    match value {
        Value::Table(table) => table.iter_mut().for_each(|(name, value)| {
            relocate(&format!("{key}.{}", plain_key(name)), value, folder)
        }),
        Value::Array(values) => values
            .iter_mut()
            .for_each(|value| relocate(key, value, folder)),
        Value::String(name)
            if PATHS
                .iter()
                .any(|(section, leaf)| key.ends_with(&format!("{section}.{leaf}"))) =>
        {
            let path = folder.join(&name);
            if !name.is_empty() && (path.exists() || key.ends_with("trace")) {
                *name = path.to_string_lossy().into_owned();
            }
        }
        _ => {}
    }
}

impl Source {
    /// A file, or else the built-in scenario of that name.
    pub(crate) fn load(name: &str) -> Result<Self> {
        let path = Path::new(name);
        match BUILT_IN
            .iter()
            .find(|(known, _)| known.eq_ignore_ascii_case(name))
        {
            Some((_, text)) if !path.is_file() => Self::parse(text, None),
            _ if path.exists() => {
                Self::parse(&read_text(path, SETTINGS_MIB)?, path.parent()).context(name.to_owned())
            }
            _ => bail!(
                "`{name}` is neither a file nor a built-in scenario; {}",
                choices(name, BUILT_IN.iter().map(|(known, _)| known))
            ),
        }
    }

    /// Paths in `text` are relative to `folder`.
    fn parse(text: &str, folder: Option<&Path>) -> Result<Self> {
        let mut source = Self::default();
        for (section, value) in text.parse::<Table>()? {
            let Value::Table(table) = value else {
                bail!("`{section}` is outside every section; put it under one, such as [engine]")
            };
            source
                .0
                .entry(plain_key(&section))
                .or_insert(Table::new().into());
            for (key, value) in table {
                let twice = source.insert(&section, &key, value).is_some();
                anyhow::ensure!(
                    !twice,
                    "{section}.{key} is given twice, in different spellings; remove one"
                );
            }
        }
        if let Some(folder) = folder {
            source
                .0
                .iter_mut()
                .for_each(|(section, table)| relocate(section, table, folder));
        }
        Ok(source)
    }

    pub(crate) fn get(&self, section: &str, key: &str) -> Option<&Value> {
        self.0.get(section)?.get(key)
    }

    fn section(&mut self, section: &str) -> &mut Table {
        let entry = self.0.entry(section).or_insert(Table::new().into());
        entry
            .as_table_mut()
            .expect("only tables are put at the top")
    }

    /// Sets a key, and returns what it held.
    pub(crate) fn insert(&mut self, section: &str, key: &str, mut value: Value) -> Option<Value> {
        let section = plain_key(section);
        if VERBATIM.contains(&section.as_str()) {
            return self.section(&section).insert(key.into(), value);
        }
        let key = plain_key(key);
        if let Value::String(text) = &mut value
            && !PATHS.contains(&(&section, &key))
        {
            *text = text.trim().to_lowercase();
        }
        self.section(&section).insert(key, value)
    }

    pub(crate) fn remove(&mut self, section: &str, key: &str) {
        self.section(section).remove(key);
    }

    /// Sets a key that the user has left out.
    pub(crate) fn default_to(&mut self, section: &str, key: &str, value: impl Into<Value>) {
        self.section(section).entry(key).or_insert(value.into());
    }

    /// Sets a dotted key.
    pub(crate) fn set(&mut self, key: &str, value: Value) -> Result<()> {
        let (section, key) = key
            .split_once('.')
            .with_context(|| format!("`{key}` names no section; write it as engine.{key}"))?;
        self.insert(section, key.trim().trim_matches(['"', '\'']), value);
        Ok(())
    }

    /// Applies `--set KEY=VALUE` options. A trace set here takes the place of the scenario's synthetic workload.
    pub(crate) fn apply(&mut self, options: &[String]) -> Result<()> {
        let mut settings = Vec::new();
        for option in options {
            let (key, text) = option
                .split_once('=')
                .with_context(|| format!("--set {option}: write it as KEY=VALUE"))?;
            if plain_key(key) == "workload.trace" && self.get("workload", "trace").is_none() {
                let replaced = |key: &str| {
                    SYNTHETIC_KEYS.contains(&key)
                        || ["num_prompts", "prompts_per_client", "max_concurrency"].contains(&key)
                };
                self.section("workload").retain(|key, _| !replaced(key));
            }
            // A key that is set is no longer swept.
            if let Some(Value::Table(sweep)) = self.0.get_mut("sweep") {
                sweep.remove(&plain_key(key));
            }
            settings.push((key, text.trim().parse().unwrap_or_else(|_| text.into())));
        }
        settings
            .into_iter()
            .try_for_each(|(key, value)| self.set(key, value))
    }
}

//! A server's start-up log: the settings that it prints, and its memory figures.

mod python_repr;
mod sglang;
mod vllm;

use serde_json::{Map, Value};

use super::invocation::{Script, as_arguments};
use crate::input::plain_key;
use crate::scenario::flags::{CommandLine, Engine};

/// `None` if `text` has no line in which an engine prints its settings.
pub(super) fn read(text: &str) -> Option<Script> {
    let lines = Vec::from_iter(text.split(['\n', '\r']));
    let log = Log(&lines);
    let server = sglang::read(log).or_else(|| vllm::read(log))?;
    let mut script = Script::default();
    let has_pool = ["kv_cache_memory_bytes", "num_gpu_blocks_override"];
    if !has_pool.iter().any(|key| server.logged.contains_key(*key)) {
        script
            .warnings
            .push("the log ends before the size of the cache, so that is estimated".into());
    }
    script.servers.push(server);
    Some(script)
}

#[derive(Clone, Copy)]
struct Log<'a>(&'a [&'a str]);

impl<'a> Log<'a> {
    /// From the last line that has one of `marks`. A file may hold several starts.
    fn last_start(self, marks: &[&str]) -> Option<Self> {
        let start = self
            .0
            .iter()
            .rposition(|line| marks.iter().any(|mark| line.contains(mark)))?;
        Some(Self(&self.0[start..]))
    }

    /// What follows `mark` in each line that has it.
    fn after(self, mark: &str) -> impl Iterator<Item = &'a str> {
        self.0
            .iter()
            .filter_map(move |line| Some(line.split_once(mark)?.1))
    }

    /// In each line that has `mark`, the first number after that and then after `label`.
    fn numbers(self, mark: &str, label: &str) -> impl Iterator<Item = f64> {
        self.after(mark)
            .filter_map(move |rest| leading_number(rest.split_once(label)?.1))
    }

    /// Each rank prints its own figure. What takes memory counts with the largest, and the cache with the smallest.
    fn largest(self, mark: &str, label: &str) -> Option<f64> {
        self.numbers(mark, label).reduce(f64::max)
    }

    fn smallest(self, mark: &str, label: &str) -> Option<f64> {
        self.numbers(mark, label).reduce(f64::min)
    }
}

fn leading_number(text: &str) -> Option<f64> {
    let mut digits = text
        .trim_start()
        .split(|letter: char| !letter.is_ascii_digit() && letter != '.');
    digits.next()?.trim_end_matches('.').parse().ok()
}

/// The arguments that stand for a dump of all of an engine's settings. Of those that are not modelled only the
/// switches can be told from their defaults.
fn arguments_of_dump(settings: &Map<String, Value>, engine: Engine) -> Vec<String> {
    let mut arguments = Vec::new();
    for (name, value) in settings {
        let full_name = CommandLine::name_of(name, engine);
        let is_modelled = engine.flag(&full_name).is_some()
            || ["model", "speculative_draft_model_path"].contains(&full_name.as_str());
        let is_turned_on = *value == Value::Bool(true)
            && (name.starts_with("enable_") || name.starts_with("disable_"));
        let is_unset = *value == Value::Bool(false)
            || ["", "{}", "auto", "none", "null"]
                .iter()
                .any(|word| value == word);
        if (is_modelled || is_turned_on) && !is_unset {
            arguments.extend(as_arguments(&plain_key(name).replace('_', "-"), value));
        }
    }
    arguments
}

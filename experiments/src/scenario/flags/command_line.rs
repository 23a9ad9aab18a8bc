//! A server's flags as its engine's parser takes them: short, abbreviated and dotted names, and numbers with suffixes.
//!
//! The rules are those of vLLM 0.35 (`arg_utils.py`, `argparse_utils.py`) and SGLang 1.0 (`arg_groups`).

use toml::Value;
use twinfer_model::EngineSettings;

use super::table::{Engine, FLAGS};
use crate::error::{Error, Result};
use crate::input::{field_names, parse_value, plain_key};

/// Other names of flags, and the names that they stand for.
const VLLM_ALIASES: [(&str, &str); 7] = [
    ("tp", "tensor_parallel_size"),
    ("pp", "pipeline_parallel_size"),
    ("dp", "data_parallel_size"),
    ("ep", "enable_expert_parallel"),
    ("q", "quantization"),
    ("sc", "speculative_config"),
    ("cc", "compilation_config"),
];
const SGLANG_ALIASES: [(&str, &str); 8] = [
    ("tensor_parallel_size", "tp_size"),
    ("pipeline_parallel_size", "pp_size"),
    ("data_parallel_size", "dp_size"),
    ("expert_parallel_size", "ep_size"),
    ("ep", "ep_size"),
    ("attention_data_parallel_size", "attn_dp_size"),
    ("disable_decode_cuda_graph", "disable_cuda_graph"),
    ("cuda_graph_max_bs_decode", "cuda_graph_max_bs"),
];

/// The suffixes of a count, and what they multiply it by.
const VLLM_SUFFIXES: [(&str, u64); 8] = [
    ("k", 1_000),
    ("m", 1_000_000),
    ("g", 1_000_000_000),
    ("t", 1_000_000_000_000),
    ("K", 1 << 10),
    ("M", 1 << 20),
    ("G", 1 << 30),
    ("T", 1 << 40),
];
const SGLANG_SUFFIXES: [(&str, u64); 8] = [
    ("k", 1_000),
    ("M", 1_000_000),
    ("G", 1_000_000_000),
    ("T", 1_000_000_000_000),
    ("Ki", 1 << 10),
    ("Mi", 1 << 20),
    ("Gi", 1 << 30),
    ("Ti", 1 << 40),
];

/// One flag of a command line.
pub(super) struct GivenFlag {
    /// As it was written, with its dashes.
    pub(super) written: String,
    /// Its full name, in lower case and with underscores.
    pub(super) name: String,
    /// `true` for a switch. A JSON object is a table, and so is a dotted flag's one field.
    pub(super) value: Value,
}

pub(super) fn split(line: &str, engine: Engine) -> Result<Vec<GivenFlag>> {
    let line = line.replace(char::is_whitespace, " ");
    let unclosed = || Error::malformed("its flags have a quote that is not closed");
    let words = shlex::split(&line).ok_or_else(unclosed)?;
    let mut words = words.into_iter().peekable();
    let mut flags = Vec::new();
    while let Some(word) = words.next() {
        // Such as the program, the model, or a second value of the flag before.
        if !is_flag(&word) {
            continue;
        }
        let (written, text) = match word.split_once('=') {
            Some((written, text)) => (written.to_owned(), Some(text.to_owned())),
            None => (word, words.next_if(|next| !is_flag(next))),
        };
        let value = text.map_or(true.into(), |text| value_of(&text, engine));
        let key = plain_key(written.trim_start_matches('-'));
        let (name, value) = match key.split_once('.') {
            Some((name, field)) => (name, toml::Table::from_iter([(field.into(), value)]).into()),
            None => (key.as_str(), value),
        };
        let name = full_name(name, engine);
        flags.push(GivenFlag {
            written,
            name,
            value,
        });
    }
    Ok(flags)
}

/// A negative number is a value.
fn is_flag(word: &str) -> bool {
    word.starts_with('-') && word.parse::<f64>().is_err()
}

/// Both parsers take the beginning of a name for the name, if no other begins so.
fn full_name(given: &str, engine: Engine) -> String {
    let aliases: &[(&str, &str)] = match engine {
        Engine::Vllm => &VLLM_ALIASES,
        Engine::Sglang => &SGLANG_ALIASES,
    };
    let own_flags = FLAGS.iter().filter(|flag| flag.engines.contains(&engine));
    let mut names: Vec<String> = own_flags.map(|flag| plain_key(flag.name)).collect();
    if engine == Engine::Vllm {
        names.extend(
            field_names::<EngineSettings>()
                .iter()
                .map(|&key| key.into()),
        );
    }
    let mut spellings: Vec<(&str, &str)> = aliases.to_vec();
    spellings.extend(names.iter().map(|name| (name.as_str(), name.as_str())));

    if let Some((_, name)) = spellings.iter().find(|(spelling, _)| *spelling == given) {
        return (*name).into();
    }
    spellings.retain(|(spelling, _)| spelling.starts_with(given));
    match spellings[..] {
        [(_, name), ..] if spellings.iter().all(|(_, other)| *other == name) => name.into(),
        _ => given.into(),
    }
}

fn value_of(text: &str, engine: Engine) -> Value {
    if let Some(count) = suffixed_count(text, engine) {
        return count.into();
    }
    match serde_json::from_str::<serde_json::Map<_, _>>(text) {
        // TOML has no null, so a field that holds one is left out.
        Ok(object) => {
            let field =
                |(key, value): (String, _)| Some((plain_key(&key), Value::try_from(value).ok()?));
            Value::Table(object.into_iter().filter_map(field).collect())
        }
        Err(_) => parse_value(text),
    }
}

fn suffixed_count(text: &str, engine: Engine) -> Option<i64> {
    let suffixes = match engine {
        Engine::Vllm => VLLM_SUFFIXES,
        Engine::Sglang => SGLANG_SUFFIXES,
    };
    suffixes.into_iter().find_map(|(suffix, factor)| {
        let number: f64 = text.strip_suffix(suffix)?.parse().ok()?;
        Some((number * factor as f64).round() as i64)
    })
}

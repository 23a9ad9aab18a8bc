//! A server's arguments as its engine's parser takes them: short, abbreviated and dotted names, and numbers with suffixes.
//!
//! The rules are those of vLLM 0.35 (`arg_utils.py`, `argparse_utils.py`) and SGLang 1.0 (`arg_groups`).

use toml::{Table, Value};
use twinfer_model::EngineSettings;

use super::flag::Engine;
use crate::input::{field_names, parse_value, plain_key};

/// Other names of flags, and the names that they stand for.
const VLLM_ALIASES: &[(&str, &str)] = &[
    ("tp", "tensor_parallel_size"),
    ("pp", "pipeline_parallel_size"),
    ("dp", "data_parallel_size"),
    ("ep", "enable_expert_parallel"),
    ("q", "quantization"),
    ("sc", "speculative_config"),
    ("cc", "compilation_config"),
    ("o", "optimization_level"),
    ("n", "nnodes"),
    ("r", "node_rank"),
    ("dpn", "data_parallel_rank"),
    ("dpr", "data_parallel_start_rank"),
    ("dpl", "data_parallel_size_local"),
    ("dpa", "data_parallel_address"),
    ("dpp", "data_parallel_rpc_port"),
    ("model", "model"),
    ("model_tag", "model"),
    ("device_memory_utilization", "gpu_memory_utilization"),
    ("disable_prefix_caching", "no_enable_prefix_caching"),
    ("disable_chunked_prefill", "no_enable_chunked_prefill"),
    ("disable_expert_parallel", "no_enable_expert_parallel"),
    (
        "enable_hybrid_kv_cache_manager",
        "no_disable_hybrid_kv_cache_manager",
    ),
    // Those of earlier releases, one of which begins another flag's name.
    ("device", "device"),
    ("num_speculative_tokens", "spec_tokens"),
    ("cuda_graph_sizes", "cudagraph_capture_sizes"),
];
const SGLANG_ALIASES: &[(&str, &str)] = &[
    ("model_path", "model"),
    ("model", "model"),
    ("tensor_parallel_size", "tp_size"),
    ("pipeline_parallel_size", "pp_size"),
    ("data_parallel_size", "dp_size"),
    ("expert_parallel_size", "ep_size"),
    ("ep", "ep_size"),
    ("attention_data_parallel_size", "attn_dp_size"),
    ("enable_hicache", "enable_hierarchical_cache"),
    (
        "speculative_draft_model_path",
        "speculative_draft_model_path",
    ),
    // Those of earlier releases.
    ("cuda_graph_max_bs", "cuda_graph_max_bs_decode"),
    ("cuda_graph_bs", "cuda_graph_bs_decode"),
];

/// A flag that is not modelled takes no value if its name begins so, or is one of the others. That tells it from a flag
/// before the model's name.
const SWITCH_PREFIXES: [&str; 7] = [
    "enable_", "disable_", "no_", "trust_", "skip_", "use_", "allow_",
];
const OTHER_SWITCHES: [&str; 12] = [
    "is_prefill_worker",
    "is_decode_worker",
    "async_scheduling",
    "scheduler_reserve_full_isl",
    "headless",
    "aggregate_engine_logging",
    "calculate_kv_scales",
    "data_parallel_external_lb",
    "data_parallel_hybrid_lb",
    "kv_sharing_fast_prefill",
    "numa_bind",
    "return_tokens_as_token_ids",
];
/// Those that take every word up to the next flag.
const LIST_FLAGS: [&str; 14] = [
    "allowed_media_domains",
    "logits_processors",
    "ignore_patterns",
    "lora_target_modules",
    "cpu_offload_params",
    "cuda_graph_bs_prefill",
    "numa_node",
    "served_model_name",
    "api_key",
    "lora_modules",
    "lora_paths",
    "cudagraph_capture_sizes",
    "cuda_graph_bs_decode",
    "disable_access_log_for_endpoints",
];

/// No field that is read lies deeper.
const MAX_DOTTED_FIELDS: usize = 8;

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
#[derive(Clone, Debug)]
pub(crate) struct GivenFlag {
    /// As it was written, with its dashes.
    pub(crate) written: String,
    /// Its full name, in lower case and with underscores.
    pub(crate) name: String,
    /// `true` for a switch. A JSON object is a table, and so is a dotted flag's one field. Several words are a list.
    pub(crate) value: Value,
    /// The value as it was written; empty for a switch.
    pub(crate) text: String,
}

impl GivenFlag {
    /// One that other flags imply. `name` is its full one.
    pub(crate) fn implied(name: &str, value: impl Into<Value>) -> Self {
        Self {
            written: format!("--{}", name.replace('_', "-")),
            name: name.into(),
            value: value.into(),
            text: String::new(),
        }
    }

    /// Its value in lower case, or nothing if that is no word.
    pub(crate) fn word(&self) -> String {
        self.value.as_str().unwrap_or_default().to_lowercase()
    }

    /// Earlier releases of vLLM take `true` or `false` after a switch.
    pub(crate) fn is_on(&self) -> bool {
        self.value != Value::Boolean(false)
    }

    pub(crate) fn is_unlimited(&self) -> bool {
        self.word() == "auto" || self.value.as_integer().is_some_and(|count| count < 0)
    }

    /// Its value, or the largest of its values.
    pub(crate) fn largest_count(&self) -> Option<i64> {
        match &self.value {
            Value::Array(values) => values.iter().filter_map(Value::as_integer).max(),
            value => value.as_integer(),
        }
    }
}

/// Of a flag that is repeated, the last holds.
pub(crate) fn last_flag<'a>(flags: &'a [GivenFlag], name: &str) -> Option<&'a GivenFlag> {
    flags.iter().rfind(|flag| flag.name == name)
}

pub(crate) struct CommandLine {
    pub(crate) flags: Vec<GivenFlag>,
    /// The words that belong to no flag, such as the model's name.
    pub(crate) positional: Vec<String>,
}

impl CommandLine {
    /// The full name of the flag that has this very `spelling`, with underscores.
    pub(crate) fn name_of(spelling: &str, engine: Engine) -> String {
        let alias = aliases(engine).iter().find(|(other, _)| *other == spelling);
        alias.map_or(spelling, |(_, name)| name).into()
    }

    pub(crate) fn new(words: Vec<String>, engine: Engine) -> Self {
        let mut words = words.into_iter().peekable();
        let mut line = Self {
            flags: Vec::new(),
            positional: Vec::new(),
        };
        while let Some(word) = words.next() {
            if !is_flag(&word) {
                line.positional.push(word);
                continue;
            }
            let (written, attached) = split_attached_value(&word);
            let key = plain_key(written.trim_start_matches('-'));
            let (name, field) = key.split_once('.').unwrap_or((&key, ""));
            let name = full_name(name, engine);

            let mut texts = Vec::from_iter(attached.map(str::to_owned));
            if LIST_FLAGS.contains(&name.as_str()) && texts.is_empty() {
                texts.extend(std::iter::from_fn(|| words.next_if(|next| !is_flag(next))));
            } else if texts.is_empty() {
                let takes = |next: &String| {
                    if is_switch(&name, engine) {
                        truth_of(next).is_some()
                    } else {
                        !is_flag(next)
                    }
                };
                texts.extend(words.next_if(takes));
            }
            let value = match &texts[..] {
                [] => true.into(),
                // A tag such as `1.10` is no number.
                [text] if name == "revision" => text.as_str().into(),
                [text] => value_of(text, engine),
                texts => Value::Array(texts.iter().map(|text| value_of(text, engine)).collect()),
            };
            line.flags.push(GivenFlag {
                written: written.into(),
                name,
                value: within_field(field, value),
                text: texts.join(" "),
            });
        }
        line
    }
}

/// A negative number is a value.
fn is_flag(word: &str) -> bool {
    word.starts_with('-') && word.parse::<f64>().is_err()
}

/// As in `--port=8000` and `-O3`.
fn split_attached_value(word: &str) -> (&str, Option<&str>) {
    match (word.split_once('='), word.strip_prefix("-O")) {
        (Some((written, text)), _) => (written, Some(text)),
        (None, Some(level)) if level.parse::<u8>().is_ok() => ("-O", Some(level)),
        _ => (word, None),
    }
}

fn is_switch(name: &str, engine: Engine) -> bool {
    match engine.flag(name) {
        Some(known) => known.meaning.is_switch(),
        None => {
            OTHER_SWITCHES.contains(&name)
                || SWITCH_PREFIXES
                    .iter()
                    .any(|prefix| name.starts_with(prefix))
        }
    }
}

fn aliases(engine: Engine) -> &'static [(&'static str, &'static str)] {
    match engine {
        Engine::Vllm => VLLM_ALIASES,
        Engine::Sglang => SGLANG_ALIASES,
    }
}

/// Both parsers take the beginning of a name for the name, if no other begins so.
fn full_name(given: &str, engine: Engine) -> String {
    let mut names = Vec::from_iter(engine.flags().iter().map(|flag| plain_key(flag.name)));
    let mut spellings = aliases(engine).to_vec();
    if engine == Engine::Vllm {
        names.extend(
            field_names::<EngineSettings>()
                .iter()
                .map(|&key| key.into()),
        );
    }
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

/// The object that a dotted flag stands for. Its `path` may be empty.
fn within_field(path: &str, value: Value) -> Value {
    let fields = path.rsplit_terminator('.').take(MAX_DOTTED_FIELDS);
    fields.fold(value, |inner, field| {
        Table::from_iter([(field.into(), inner)]).into()
    })
}

fn truth_of(text: &str) -> Option<bool> {
    text.to_lowercase().parse().ok()
}

fn value_of(text: &str, engine: Engine) -> Value {
    if let Some(count) = suffixed_count(text, engine) {
        return count.into();
    }
    if let Some(truth) = truth_of(text) {
        return truth.into();
    }
    // Python reads a number with no digit before or after its point, and TOML does not.
    if let (true, Ok(number)) = (text.contains('.'), text.parse::<f64>()) {
        return number.into();
    }
    serde_json::from_str(text)
        .ok()
        .and_then(from_json)
        .unwrap_or_else(|| parse_value(text))
}

/// TOML has no null, so a field that holds one is left out.
fn from_json(json: serde_json::Value) -> Option<Value> {
    match json {
        serde_json::Value::Object(object) => {
            let field = |(key, value): (String, _)| Some((plain_key(&key), from_json(value)?));
            Some(Value::Table(object.into_iter().filter_map(field).collect()))
        }
        serde_json::Value::Array(items) => Some(Value::Array(
            items.into_iter().filter_map(from_json).collect(),
        )),
        other => Value::try_from(other).ok(),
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

//! From a server's flags to scenario keys.

use toml::Value;
use twinfer_model::{Bytes, EngineSettings};

use super::command_line::{CommandLine, GivenFlag};
use super::flag::{Engine, Meaning};
use crate::error::{Error, Result};
use crate::input::field_names;
use crate::scenario::document::Document;

/// SGLang's flags that it divides among the data-parallel ranks. The scenario's keys are for one rank.
const TOTALS_OVER_RANKS: [&str; 3] = [
    "max_running_requests",
    "chunked_prefill_size",
    "max_mamba_cache_size",
];

/// The values of `--quantization` that leave the format to the checkpoint.
const AS_THE_CHECKPOINT_STATES: [&str; 4] = [
    "modelopt",
    "modelopt_mixed",
    "compressed-tensors",
    "auto-round",
];
/// Those that name a kernel or a tool, and the format that each means.
const QUANTIZATION_ALIASES: [(&str, &str); 13] = [
    ("awq_marlin", "int4"),
    ("auto_awq", "int4"),
    ("gptq_marlin", "int4"),
    ("auto_gptq", "int4"),
    ("moe_wna16", "int4"),
    ("fbgemm_fp8", "fp8"),
    ("modelopt_fp8", "fp8"),
    ("w8a8_fp8", "fp8"),
    ("fp8_per_tensor", "fp8"),
    ("fp8_per_channel", "fp8"),
    ("fp8_per_block", "fp8"),
    ("modelopt_fp4", "nvfp4"),
    ("gpt_oss_mxfp4", "mxfp4"),
];

/// Keys of `[engine]` that are twinfer's own, or whose flag of the same name takes other values.
const NO_FLAGS: [&str; 7] = [
    "preset",
    "version",
    "policy",
    "router",
    "backend",
    "safetensors_load_strategy",
    "skip_steps",
];

/// Sets what the flags in `line` stand for, and returns those that stand for nothing. Keys of `[engine]` go into
/// `section`, which may be `prefill` or `decode` instead. The document must have a context that holds its workload.
pub(crate) fn apply(
    line: &str,
    engine: Engine,
    section: &str,
    document: &mut Document,
) -> Result<Vec<String>> {
    let line = line.replace(char::is_whitespace, " ");
    let unclosed = || Error::malformed("its flags have a quote that is not closed");
    let words = shlex::split(&line).ok_or_else(unclosed)?;
    let flags = CommandLine::new(words, engine).flags;
    let unread = apply_flags(&flags, engine, section, document)?;
    Ok(unread.iter().map(|flag| flag.written.clone()).collect())
}

/// The same for flags that have been parsed.
pub(crate) fn apply_flags<'a>(
    flags: &'a [GivenFlag],
    engine: Engine,
    section: &str,
    document: &mut Document,
) -> Result<Vec<&'a GivenFlag>> {
    let mut reader = FlagReader {
        engine,
        section,
        document,
    };
    if engine == Engine::Sglang {
        reader.set_sglang_layout(flags);
    }
    // An optimisation level only gives defaults.
    let (levels, others): (Vec<_>, Vec<_>) = flags
        .iter()
        .partition(|flag| flag.name == "optimization_level");
    let mut unread = Vec::new();
    for flag in levels.into_iter().chain(others) {
        if !reader.read(flag)? {
            unread.push(flag);
        }
    }
    if engine == Engine::Sglang {
        reader.set_sglang_rest(flags);
    }
    Ok(unread)
}

/// `--quantization` as `model.quantization` takes it. `None` leaves the format to the checkpoint.
pub(crate) fn quantization_of(flag: &GivenFlag) -> Option<Value> {
    let word = flag.word();
    if AS_THE_CHECKPOINT_STATES.contains(&word.as_str()) {
        return None;
    }
    let alias = QUANTIZATION_ALIASES
        .iter()
        .find(|(alias, _)| *alias == word);
    Some(alias.map_or(flag.value.clone(), |&(_, format)| format.into()))
}

/// Sets the keys of the workers that one command line starts.
pub(super) struct FlagReader<'a> {
    engine: Engine,
    section: &'a str,
    document: &'a mut Document,
}

impl FlagReader<'_> {
    /// Returns whether the flag stands for anything.
    fn read(&mut self, flag: &GivenFlag) -> Result<bool> {
        let Some(known) = self.engine.flag(&flag.name) else {
            return Ok(self.set_engine_key(flag));
        };
        match known.meaning {
            Meaning::Value(key, _) => {
                if let Some(value) = self.scenario_value(flag) {
                    self.set(key, value)?;
                }
            }
            Meaning::Switch(key, value) => self.set(key, (value == flag.is_on()).into())?,
            Meaning::Fields(fields) => return Ok(self.set_fields(flag, fields)),
            Meaning::GraphSizes => {
                let Some(largest) = flag.largest_count() else {
                    return Ok(false);
                };
                self.set_own("max_cudagraph_capture_size", largest);
            }
            Meaning::OptimizationLevel => match flag.value.as_integer() {
                Some(0) => self.set_own("cudagraph_mode", "none"),
                Some(1) => self.set_own("cudagraph_mode", "piecewise"),
                _ => return Ok(false),
            },
            Meaning::Connectors => {
                let Some(size) = host_tier_of(&flag.value) else {
                    return Ok(false);
                };
                self.set_own("kv_offloading_size", size.gib());
            }
            Meaning::Joint | Meaning::JointSwitch => {}
            Meaning::NotRead => return Ok(false),
        }
        Ok(true)
    }

    /// A flag's value as its key takes it. `None` leaves the key as it is.
    fn scenario_value(&self, flag: &GivenFlag) -> Option<Value> {
        match flag.name.as_str() {
            "quantization" => quantization_of(flag),
            // The longest context that fits serves the workload if any does.
            "max_model_len" | "chunked_prefill_size" if flag.is_unlimited() => None,
            name if TOTALS_OVER_RANKS.contains(&name) => {
                Some(self.share_of_one_rank(flag.value.clone()))
            }
            _ => Some(flag.value.clone()),
        }
    }

    /// Keys of `[engine]` have vLLM's names, so a flag that the table lacks may still be one, or `no-` and one.
    fn set_engine_key(&mut self, flag: &GivenFlag) -> bool {
        let (key, value) = match flag.name.strip_prefix("no_") {
            Some(negated) => (negated, Some((!flag.is_on()).into())),
            None => (flag.name.as_str(), self.scenario_value(flag)),
        };
        let is_key = field_names::<EngineSettings>().contains(&key) && !NO_FLAGS.contains(&key);
        if is_key && let Some(value) = value {
            self.set_own(key, value);
        }
        is_key
    }

    /// Sets the keys of those `fields` that the flag's object has, and returns whether it has any.
    fn set_fields(&mut self, flag: &GivenFlag, fields: &[(&str, &str)]) -> bool {
        let mut has_any = false;
        for &(path, key) in fields {
            let value = match path
                .split('.')
                .try_fold(&flag.value, |object, field| object.get(field))
            {
                Some(Value::Array(sizes)) if key == "max_cudagraph_capture_size" => sizes
                    .iter()
                    .filter_map(Value::as_integer)
                    .max()
                    .map(Value::from),
                // vLLM has whole graphs for mixed steps too, which no backend that is modelled can replay.
                Some(Value::String(mode)) if mode.eq_ignore_ascii_case("full") => {
                    Some("full_and_piecewise".into())
                }
                Some(Value::Table(_)) => None,
                value => value.cloned(),
            };
            if let Some(value) = value {
                self.set_own(key, value);
                has_any = true;
            }
        }
        has_any
    }

    fn set(&mut self, dotted: &str, value: Value) -> Result<()> {
        match dotted.strip_prefix("engine.") {
            Some(key) => self.set_own(key, value),
            None => self.document.insert_dotted(dotted, value)?,
        }
        Ok(())
    }

    /// Sets a key of `[engine]` for these workers.
    pub(super) fn set_own(&mut self, key: &str, value: impl Into<Value>) {
        self.document.insert(self.section, key, value);
    }

    pub(super) fn set_parameter(&mut self, key: &str, value: impl Into<Value>) {
        self.document.insert("policy", key, value);
    }

    pub(super) fn count(&self, key: &str) -> Option<i64> {
        let own = self.document.get(self.section, key);
        own.or(self.document.get("engine", key))?.as_integer()
    }

    pub(super) fn share_of_one_rank(&self, total: Value) -> Value {
        let ranks = self.count("data_parallel_size").unwrap_or(1).max(1);
        match total {
            Value::Integer(total @ 1..) => (total / ranks).max(1).into(),
            other => other,
        }
    }
}

/// The size that an `OffloadingConnector` is given, by itself or among the connectors of a `MultiConnector`.
fn host_tier_of(connector: &Value) -> Option<Bytes> {
    let extra = connector.get("kv_connector_extra_config")?;
    match extra.get("cpu_bytes_to_use") {
        Some(Value::Integer(bytes)) => u64::try_from(*bytes).ok().map(Bytes),
        Some(Value::Float(bytes)) => Some(Bytes(*bytes as u64)),
        _ => extra
            .get("connectors")?
            .as_array()?
            .iter()
            .find_map(host_tier_of),
    }
}

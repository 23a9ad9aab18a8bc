//! vLLM's log.

use serde_json::{Map, Value};
use toml::Table;
use twinfer_model::{Bytes, EngineVersion};

use super::python_repr::fields;
use super::{Log, arguments_of_dump, leading_number};
use crate::import::implied::is_read_field_of_compilation;
use crate::import::invocation::{Invocation, as_arguments};
use crate::scenario::flags::Engine;

const CHANGED_ARGUMENTS: &str = "non-default args: ";
/// Earlier releases print them all.
const ALL_ARGUMENTS: &str = "args: Namespace";
const ENGINE_CONFIG: &str = "LLM engine (";
const USAGE: &str = "Actual usage is ";

pub(super) fn read(whole: Log) -> Option<Invocation> {
    let log = whole
        .last_start(&[CHANGED_ARGUMENTS, ALL_ARGUMENTS])
        .or_else(|| Some(whole).filter(|log| log.after(ENGINE_CONFIG).next().is_some()))?;
    let config = log
        .after(ENGINE_CONFIG)
        .find_map(|rest| rest.split_once(") with config: "));
    let resolved = config.map_or_else(Map::new, |(_, settings)| fields(settings));
    let arguments = match (
        log.after(CHANGED_ARGUMENTS).next(),
        log.after(ALL_ARGUMENTS).next(),
    ) {
        (Some(changed), _) => changed_arguments(&fields(changed)),
        (None, Some(all)) => arguments_of_dump(&fields(all), Engine::Vllm),
        (None, None) => arguments_of_config(&resolved),
    };
    let version = config
        .and_then(|(version, _)| version.parse().ok())
        .or_else(|| version_in_banner(whole));
    let mut logged = resolved_limits(log, &resolved);
    logged.extend(memory_figures(log));
    logged.extend(
        version.map(|version: EngineVersion| ("version".into(), version.to_string().into())),
    );
    Some(Invocation {
        version,
        logged,
        ..Invocation::new(Engine::Vllm, arguments)
    })
}

fn version_in_banner(log: Log) -> Option<EngineVersion> {
    let mut banners = log.after("server version ").chain(log.after("█  version "));
    banners.find_map(|rest| rest.parse().ok())
}

fn changed_arguments(settings: &Map<String, Value>) -> Vec<String> {
    let mut arguments = Vec::new();
    for (name, value) in settings {
        let name = name.replace('_', "-");
        match value {
            Value::Bool(false) => arguments.push(format!("--no-{name}")),
            // It is printed whole, with every default.
            Value::Object(fields) if name == "compilation-config" => {
                let mut fields = fields.clone();
                fields.retain(|field, _| is_read_field_of_compilation(field));
                arguments.extend(as_arguments(&name, &fields.into()));
            }
            value => arguments.extend(as_arguments(&name, value)),
        }
    }
    arguments
}

/// The engine's own line lacks the batch limits and expert parallelism, and has what vLLM chose for its graphs.
fn arguments_of_config(config: &Map<String, Value>) -> Vec<String> {
    let mut settings = config.clone();
    settings.retain(|name, _| name != "compilation_config" && !name.starts_with("enable_"));
    if let Some(Value::Object(drafts)) = settings.get_mut("speculative_config")
        && let Some(count) = drafts.remove("num_spec_tokens")
    {
        drafts.insert("num_speculative_tokens".into(), count);
    }
    arguments_of_dump(&settings, Engine::Vllm)
}

/// What vLLM has chosen where it was given nothing, or `auto`.
fn resolved_limits(log: Log, config: &Map<String, Value>) -> Table {
    let mut limits = Table::new();
    let context = log.numbers("Using max model len", "").next();
    let context = config
        .get("max_seq_len")
        .and_then(Value::as_f64)
        .or(context);
    let fitted = log.numbers("Auto-fit max_model_len", " to ").last();
    let budget = log
        .numbers("Chunked prefill is enabled", "max_num_batched_tokens=")
        .next();
    for (key, count) in [
        ("max_model_len", fitted.or(context)),
        ("max_num_batched_tokens", budget),
    ] {
        limits.extend(count.map(|count| (key.into(), (count as i64).into())));
    }
    if let Some(is_on) = config.get("enable_prefix_caching").and_then(Value::as_bool) {
        limits.insert("enable_prefix_caching".into(), is_on.into());
    }
    limits
}

fn memory_figures(log: Log) -> Table {
    // In 0.35 the peak of activations has the estimate for graphs in it, and the line has other words.
    let in_usage = |label| {
        log.largest(USAGE, label)
            .filter(|_| log.after(USAGE).any(|rest| rest.contains("for weight,")))
    };
    let weights = log
        .largest("Model loading took", "")
        .or(log.largest("model weights took", ""));
    let figures = [
        ("weights_gib", weights),
        (
            "activations_gib",
            in_usage("for weight,").or(log.largest("activation peak memory takes", "")),
        ),
        (
            "non_torch_gib",
            in_usage("for peak activation,").or(log.largest("non_torch_memory takes", "")),
        ),
        (
            "cudagraph_reserved_gib",
            log.largest("Estimated CUDA graph memory:", "")
                .or(log.largest("CUDA graph pool memory:", "(actual),")),
        ),
        (
            "cudagraph_used_gib",
            log.largest("Graph capturing finished", "took"),
        ),
    ];
    let mut table = Table::from_iter(
        figures
            .into_iter()
            .filter_map(|(key, gib)| Some((key.into(), gib?.into()))),
    );
    // 0.35 grows its cache after the line that says what is available.
    let grown = log.smallest("Extended KV cache to", "(");
    let cache_gib = grown.or(log.smallest("Available KV cache memory:", ""));
    match (
        cache_gib,
        log.after("# GPU blocks:").find_map(leading_number),
    ) {
        (Some(gib), _) => table.insert(
            "kv_cache_memory_bytes".into(),
            (Bytes::from_gib(gib).0 as i64).into(),
        ),
        (None, Some(blocks)) => {
            table.insert("num_gpu_blocks_override".into(), (blocks as i64).into())
        }
        (None, None) => None,
    };
    table
}

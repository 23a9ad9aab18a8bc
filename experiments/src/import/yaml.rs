//! YAML files: an engine's `--config`, and the containers of Docker Compose or Kubernetes.

use serde_json::{Map, Value};

use super::container::add_containers;
use super::invocation::{Invocation, Script, as_arguments};
use crate::error::{Error, Result};
use crate::input::plain_key;
use crate::scenario::flags::Engine;

/// The switches that vLLM turns on by itself.
const ON_BY_DEFAULT: [&str; 4] = [
    "enable_prefix_caching",
    "enable_chunked_prefill",
    "async_scheduling",
    "scheduler_reserve_full_isl",
];

/// `None` if `text` is neither kind.
pub(super) fn read(text: &str) -> Result<Option<Script>> {
    let Ok(documents) = serde_saphyr::from_multiple::<Value>(text) else {
        return Ok(None);
    };
    let mut script = Script::default();
    if let [Value::Object(config)] = &documents[..]
        && let Some(engine) = engine_of(config)
    {
        let arguments = arguments_of(config, engine, &mut script.warnings);
        script.servers.push(Invocation::new(engine, arguments));
    }
    for document in &documents {
        add_containers(document, 1, &mut script)?;
    }
    Ok((!script.servers.is_empty()).then_some(script))
}

/// Why a text that looks like a config is no YAML.
pub(super) fn syntax_error(text: &str) -> Option<Error> {
    let has_key = |line: &str| {
        line.split_once(':')
            .is_some_and(|(key, _)| is_key_of(Engine::Vllm, key) || is_key_of(Engine::Sglang, key))
    };
    text.lines().any(has_key).then(|| config(text).err())?
}

/// The arguments that the `text` of a `--config` file stands for.
pub(super) fn config_arguments(
    text: &str,
    engine: Engine,
    warnings: &mut Vec<String>,
) -> Result<Vec<String>> {
    Ok(arguments_of(&config(text)?, engine, warnings))
}

fn config(text: &str) -> Result<Map<String, Value>> {
    // The rest of its message quotes the file, which may hold a key.
    serde_saphyr::from_str(text).map_err(|error| {
        Error::malformed(
            error
                .to_string()
                .lines()
                .next()
                .unwrap_or_default()
                .trim_start_matches("error: "),
        )
    })
}

fn is_key_of(engine: Engine, key: &str) -> bool {
    let key = plain_key(key);
    let model_key = match engine {
        Engine::Vllm => "model",
        Engine::Sglang => "model_path",
    };
    engine.flag(&key).is_some() || key == model_key
}

fn engine_of(config: &Map<String, Value>) -> Option<Engine> {
    let is_sglangs_alone =
        |key: &String| is_key_of(Engine::Sglang, key) && !is_key_of(Engine::Vllm, key);
    if config.keys().any(is_sglangs_alone) {
        return Some(Engine::Sglang);
    }
    config
        .keys()
        .any(|key| is_key_of(Engine::Vllm, key))
        .then_some(Engine::Vllm)
}

fn arguments_of(
    config: &Map<String, Value>,
    engine: Engine,
    warnings: &mut Vec<String>,
) -> Vec<String> {
    let mut arguments = Vec::new();
    for (key, value) in config {
        if *value != Value::Bool(false) {
            arguments.extend(as_arguments(key, value));
        } else if engine == Engine::Vllm && ON_BY_DEFAULT.contains(&plain_key(key).as_str()) {
            arguments.push(format!("--no-{key}"));
            // Its `load_config_file` looks for the negated flag in the parser of `vllm`, and not in that of `serve`.
            warnings.push(format!("`{key}: false` is imported as written, but `vllm serve` 0.26 and 0.35 drop it; they take `no-{key}: true`"));
        }
    }
    arguments
}

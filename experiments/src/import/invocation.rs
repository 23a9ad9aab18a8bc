//! What every kind of input is read into.

use toml::Table;
use twinfer_model::EngineVersion;
use twinfer_scheduler::Role;

use crate::scenario::flags::Engine;

/// One start of an engine's server.
pub(super) struct Invocation {
    pub(super) engine: Engine,
    /// What follows `vllm serve` or `sglang.launch_server`.
    pub(super) arguments: Vec<String>,
    /// Where a script has it.
    pub(super) line: Option<usize>,
    /// How many replicas of its container there are.
    pub(super) copies: i64,
    /// The one that a proxy gives its port.
    pub(super) role: Option<Role>,
    pub(super) version: Option<EngineVersion>,
    /// Those of its environment that change its speed.
    pub(super) variables: Vec<String>,
    pub(super) comment: String,
    /// Keys of `[engine]` that a log has told, which go on top of its arguments.
    pub(super) logged: Table,
}

impl Invocation {
    pub(super) fn new(engine: Engine, arguments: Vec<String>) -> Self {
        Self {
            engine,
            arguments,
            line: None,
            copies: 1,
            role: None,
            version: None,
            variables: Vec::new(),
            comment: String::new(),
            logged: Table::new(),
        }
    }
}

#[derive(Default)]
pub(super) struct Script {
    pub(super) servers: Vec<Invocation>,
    /// The arguments of the router in front of them.
    pub(super) router: Option<Vec<String>>,
    pub(super) warnings: Vec<String>,
}

/// The arguments that give a flag, whose `name` has no dashes, the `value` of a config or a log.
pub(super) fn as_arguments(name: &str, value: &serde_json::Value) -> Vec<String> {
    use serde_json::Value::{Array, Bool, Null};
    match value {
        Null => Vec::new(),
        Bool(true) => vec![format!("--{name}")],
        Array(items) if items.is_empty() => Vec::new(),
        value => vec![format!("--{name}={}", as_word(value))],
    }
}

pub(super) fn as_word(value: &serde_json::Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), String::from)
}

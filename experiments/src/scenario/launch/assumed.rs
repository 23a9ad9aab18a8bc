//! What was simulated, and no flag of a command sets. It is found by reading the flags back, so no setting is missed.

use toml::{Table, Value};
use twinfer_model::Preset;

use super::checkpoint::Checkpoint;
use super::router;
use crate::scenario::document::Document;
use crate::scenario::flags::{CommandLine, Engine, Launched, apply_flags};
use crate::scenario::hardware::{DEFAULT_GPU, GPU_TYPE_KEYS};
use crate::scenario::resolved::Scenario;
use crate::scenario::sections::{in_section, to_table};
use crate::terminal::shell_word;

/// In a command's comment, what follows this is settings as `--set` takes them. `import` reads them.
pub(crate) const ASSUMED: &str = "twinfer also assumed:";

/// Keys of `[engine]` that change no simulation, and the count of the commands themselves.
const WITHOUT_EFFECT: [&str; 4] = [
    "backend",
    "safetensors_load_strategy",
    "skip_steps",
    "replicas",
];

/// The end of the comment on a group's first command, whose `flags` are given. `None` if they set everything.
pub(super) fn assumed_settings(
    scenario: &Scenario,
    launched: &Launched,
    checkpoint: &Checkpoint,
    flags: Vec<String>,
) -> Option<String> {
    let mut assumed = Table::new();
    let mut add = |section: &str, table: Table| assumed.extend(in_section(section, table));
    let group = &launched.group.settings;
    let stated = read_back(flags, Engine::of(launched.engine.preset));
    add("model", unstated_of_model(scenario, checkpoint));
    add("hardware", unstated_of_hardware(launched));
    let of_engine = unstated_of_engine(launched, &stated);
    let mut parameters = group.policy_parameters.clone();
    if !of_engine.contains_key("policy") {
        parameters.retain(|key, value| stated.get("policy", key) != Some(value));
    }
    add("engine", of_engine);
    add("policy", parameters);
    add("router", group.router_parameters.clone());
    add("eviction", group.eviction_parameters.clone());
    if scenario.storage_link().is_some() {
        add("storage", to_table(scenario.storage).unwrap_or_default());
    }
    let settings = Vec::from_iter(
        assumed
            .iter()
            .map(|(key, value)| format!("{key}={}", as_word(value))),
    );
    (!settings.is_empty()).then(|| format!("{ASSUMED} {}", settings.join(" ")))
}

fn read_back(flags: Vec<String>, engine: Engine) -> Document {
    let mut document = Document::default();
    let line = CommandLine::new(flags, engine);
    apply_flags(&line.flags, engine, "engine", &mut document)
        .expect("the table's keys have sections");
    document
}

fn unstated_of_model(scenario: &Scenario, checkpoint: &Checkpoint) -> Table {
    let mut table = to_table(&scenario.model).unwrap_or_default();
    table.retain(|key, _| key.ends_with("_quantization"));
    table.extend(
        checkpoint
            .lacks
            .and_then(|format| Some(("quantization".into(), Value::try_from(format).ok()?))),
    );
    table
}

fn unstated_of_hardware(launched: &Launched) -> Table {
    let group = &launched.group.settings;
    let mut table = to_table(&group.hardware.settings).unwrap_or_default();
    let [gpu, price] = GPU_TYPE_KEYS;
    table.remove(price);
    if group.hardware.gpu() == DEFAULT_GPU {
        table.remove(gpu);
    }
    table
}

fn unstated_of_engine(launched: &Launched, stated: &Document) -> Table {
    let mut started = to_table(launched.defaults).unwrap_or_default();
    // vLLM's flags do not tell its versions apart.
    if launched.engine.preset == Preset::Vllm026 {
        started.remove("preset");
    }
    if let Some(Value::Table(keys)) = stated.sections().get("engine") {
        started.extend(keys.clone());
    }
    let mut simulated = to_table(launched.engine).unwrap_or_default();
    simulated.retain(|key, value| {
        !WITHOUT_EFFECT.contains(&key)
            && !started.get(key).is_some_and(|other| is_same(value, other))
    });
    if router::is_stated(launched.engine) {
        simulated.remove("router");
    }
    simulated
}

/// A whole number may have been written without its point.
fn is_same(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Float(float), Value::Integer(whole)) => *float == *whole as f64,
        _ => one == other,
    }
}

fn as_word(value: &Value) -> String {
    match value {
        Value::String(word) => shell_word(word),
        value => shell_word(value),
    }
}

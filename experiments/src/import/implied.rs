//! What a server's flags bring about beyond their own keys.

use toml::Value;
use twinfer_scheduler::Role;

use crate::scenario::Document;
use crate::scenario::flags::{Engine, GivenFlag};

/// vLLM's token budget on an H100.
const USUAL_BUDGET: i64 = 8192;
/// What SGLang lets run with drafts, unless it is told otherwise.
const RUNNING_REQUESTS_WITH_DRAFTS: u32 = 48;
/// Flags, and the value of each that twinfer takes for granted.
const GRANTED: [(&str, &str); 7] = [
    ("schedule_policy", "fcfs"),
    ("moe_a2a_backend", "deepep"),
    ("moe_a2a_backend", "none"),
    ("disaggregation_mode", "prefill"),
    ("disaggregation_mode", "decode"),
    ("performance_mode", "balanced"),
    ("mamba_cache_mode", "align"),
];

fn last<'a>(flags: &'a [GivenFlag], name: &str) -> Option<&'a GivenFlag> {
    flags.iter().rfind(|flag| flag.name == name)
}

fn role_of(flag: &GivenFlag) -> Option<Role> {
    let word = match flag.name.as_str() {
        "kv_transfer_config" => flag.value.get("kv_role")?,
        "disaggregation_mode" => &flag.value,
        _ => return None,
    };
    match word.as_str()? {
        "kv_producer" | "prefill" => Some(Role::Prefill),
        "kv_consumer" | "decode" => Some(Role::Decode),
        _ => None,
    }
}

pub(super) fn role(flags: &[GivenFlag]) -> Role {
    flags
        .iter()
        .rev()
        .find_map(role_of)
        .unwrap_or(Role::Combined)
}

/// Whether a flag that sets no key only asks for what is simulated anyway.
pub(super) fn says_what_is_modelled(flag: &GivenFlag) -> bool {
    role_of(flag).is_some() || GRANTED.contains(&(&flag.name, &flag.word()))
}

/// Adds those that the engine takes as given, before the others.
pub(super) fn add_flags(flags: &mut Vec<GivenFlag>, engine: Engine, role: Role) {
    if engine != Engine::Sglang {
        return;
    }
    if role == Role::Decode {
        flags.insert(0, GivenFlag::implied("disable_radix_cache", true));
    }
    // An all-to-all deals the experts out to all GPUs, whatever `--ep-size` says.
    if last(flags, "moe_a2a_backend").is_some_and(|backend| backend.word() != "none")
        && let Some(size) = last(flags, "tp_size")
    {
        flags.push(GivenFlag::implied("ep_size", size.value.clone()));
    }
}

/// Sets the keys that follow from the others, and returns warnings of what no key can say.
pub(super) fn finish(flags: &[GivenFlag], engine: Engine, document: &mut Document) -> Vec<String> {
    let count = |section, key| document.get(section, key).and_then(Value::as_integer);
    let context = count("engine", "max_model_len");
    let budget = count("engine", "max_num_batched_tokens");
    let mut warnings = Vec::new();
    if context.is_none() && last(flags, "max_model_len").is_some() {
        warnings.push("the longest context that fits is taken to be the model's own; if it does not fit, `twinfer plan` says what does".into());
    }
    if engine == Engine::Sglang {
        if count("engine", "num_speculative_tokens").is_some()
            && count("engine", "max_num_seqs").is_none()
        {
            warnings.push(format!(
                "with drafts and no --max-running-requests, SGLang runs at most {RUNNING_REQUESTS_WITH_DRAFTS} requests; set \
                 engine.max_num_seqs to simulate that"
            ));
        }
        let is_on = |name| last(flags, name).is_some_and(GivenFlag::is_on);
        if is_on("enable_hierarchical_cache")
            && document.get("engine", "kv_offloading_size").is_none()
        {
            warnings.push("the host tier is left out, since its size is given as a ratio; set engine.kv_offloading_size".into());
        }
    }
    // Without chunks, vLLM raises its default budget to hold a whole prompt.
    let is_unchunked = document.get("engine", "enable_chunked_prefill") == Some(&false.into());
    if let (Engine::Vllm, true, None, Some(context)) = (engine, is_unchunked, budget, context)
        && context > USUAL_BUDGET
    {
        document.insert("engine", "max_num_batched_tokens", context);
    }
    warnings
}

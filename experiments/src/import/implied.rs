//! What a server's flags bring about beyond their own keys.

use toml::Value;
use twinfer_scheduler::Role;

use crate::scenario::Document;
use crate::scenario::flags::{Engine, GivenFlag, Meaning, last_flag};

/// vLLM's token budget on an H100.
const USUAL_BUDGET: i64 = 8192;
/// What SGLang lets run with drafts, unless it is told otherwise.
const RUNNING_REQUESTS_WITH_DRAFTS: u32 = 48;
/// Flags, and the value of each that twinfer takes for granted.
const GRANTED: [(&str, &str); 10] = [
    ("enable_ep_moe", ""),
    ("router_policy", "round_robin"),
    ("router_policy", "cache_aware"),
    ("schedule_policy", "fcfs"),
    ("moe_a2a_backend", "deepep"),
    ("moe_a2a_backend", "none"),
    ("disaggregation_mode", "prefill"),
    ("disaggregation_mode", "decode"),
    ("performance_mode", "balanced"),
    ("mamba_cache_mode", "align"),
];

fn role_of(flag: &GivenFlag) -> Option<Role> {
    let word = match flag.name.as_str() {
        "kv_transfer_config" => flag.value.get("kv_role")?,
        "disaggregation_mode" => &flag.value,
        "is_prefill_worker" => return Some(Role::Prefill),
        "is_decode_worker" => return Some(Role::Decode),
        _ => return None,
    };
    match word.as_str()? {
        "kv_producer" | "prefill" => Some(Role::Prefill),
        "kv_consumer" | "decode" => Some(Role::Decode),
        _ => None,
    }
}

/// Makes a connector that could have either role say the one that it has.
pub(super) fn settle_role(flags: &mut [GivenFlag], role: Role) {
    let name = match role {
        Role::Prefill => "kv_producer",
        _ => "kv_consumer",
    };
    for flag in flags {
        if let Some(given) = flag.value.get_mut("kv_role")
            && given.as_str() == Some("kv_both")
        {
            *given = name.into();
        }
    }
}

/// Those of vLLM's `--compilation-config` that are modelled.
pub(super) fn is_read_field_of_compilation(field: &str) -> bool {
    let known = Engine::Vllm
        .flag("compilation_config")
        .map(|flag| flag.meaning);
    matches!(known, Some(Meaning::Fields(fields)) if fields.iter().any(|(path, _)| *path == field))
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
    let has_all_to_all =
        last_flag(flags, "moe_a2a_backend").is_some_and(|backend| backend.word() != "none");
    if (has_all_to_all || last_flag(flags, "enable_ep_moe").is_some())
        && let Some(size) = last_flag(flags, "tp_size")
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
    if context.is_none() && last_flag(flags, "max_model_len").is_some() {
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
        let is_on = |name| last_flag(flags, name).is_some_and(GivenFlag::is_on);
        if is_on("enable_hierarchical_cache")
            && document.get("engine", "kv_offloading_size").is_none()
        {
            warnings.push("the host tier is left out, since its size is given as a ratio; set engine.kv_offloading_size".into());
        }
    }
    warnings.extend(unread_compilation(flags));
    // Without chunks, vLLM raises its default budget to hold a whole prompt.
    let is_unchunked = document.get("engine", "enable_chunked_prefill") == Some(&false.into());
    if engine == Engine::Vllm && is_unchunked && budget.is_none() {
        match context {
            Some(..=USUAL_BUDGET) => {}
            Some(context) => { document.insert("engine", "max_num_batched_tokens", context); }
            None => warnings.push(
                "without chunked prefill, vLLM's budget is the model's whole context; set engine.max_num_batched_tokens to that".into(),
            ),
        }
    }
    warnings
}

/// A flag with no field that is read has a warning of its own.
fn unread_compilation(flags: &[GivenFlag]) -> Option<String> {
    let flag = last_flag(flags, "compilation_config")?;
    let fields = flag.value.as_table()?.keys().map(String::as_str);
    let (read, unread): (Vec<_>, Vec<_>) =
        fields.partition(|field| is_read_field_of_compilation(field));
    (!read.is_empty() && !unread.is_empty()).then(|| {
        format!(
            "of --compilation-config, {} is not modelled, and may change the result",
            unread.join(", ")
        )
    })
}

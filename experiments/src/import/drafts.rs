//! Tells an MTP head, which is modelled, from other ways to draft tokens.

use toml::Value;

use crate::scenario::flags::{Engine, GivenFlag, last_flag};

/// How many tokens each engine drafts if it is told only to use the head.
const VLLM_USUAL_DRAFTS: i64 = 1;
const SGLANG_USUAL_DRAFTS: i64 = 3;
/// The flags that only say that an MTP head drafts one chain of tokens.
const DESCRIBING_FLAGS: [&str; 5] = [
    "spec_method",
    "speculative_algorithm",
    "speculative_draft_model_path",
    "speculative_eagle_topk",
    "speculative_num_draft_tokens",
];

/// Leaves in `flags` what says how many tokens an MTP head drafts. Returns those of another kind of drafting.
pub(super) fn take_unmodelled(
    flags: &mut Vec<GivenFlag>,
    engine: Engine,
    model: &str,
) -> Vec<GivenFlag> {
    let is_of_drafts = |flag: &mut GivenFlag| {
        flag.name.starts_with("spec_") || flag.name.starts_with("speculative_")
    };
    let mut of_drafts = Vec::from_iter(flags.extract_if(.., is_of_drafts));
    let (is_mtp, usual) = match engine {
        Engine::Vllm => (
            is_vllms_mtp(&of_drafts),
            GivenFlag::implied("spec_tokens", VLLM_USUAL_DRAFTS),
        ),
        Engine::Sglang => (
            is_sglangs_mtp(&of_drafts, model),
            GivenFlag::implied("speculative_num_steps", SGLANG_USUAL_DRAFTS),
        ),
    };
    if !is_mtp {
        return of_drafts;
    }
    let is_tree =
        |flag: &GivenFlag| flag.name == "speculative_eagle_topk" && flag.largest_count() > Some(1);
    of_drafts.retain(|flag| !DESCRIBING_FLAGS.contains(&flag.name.as_str()) || is_tree(flag));
    // The method alone sets no field.
    of_drafts.retain(|flag| {
        flag.name != "speculative_config" || flag.value.get("num_speculative_tokens").is_some()
    });
    flags.push(usual);
    flags.extend(of_drafts);
    Vec::new()
}

fn word_of(flags: &[GivenFlag], name: &str) -> Option<String> {
    Some(last_flag(flags, name)?.word())
}

fn is_vllms_mtp(flags: &[GivenFlag]) -> bool {
    let config = last_flag(flags, "speculative_config");
    let field = |name: &str| {
        config?
            .value
            .get(name)
            .and_then(Value::as_str)
            .map(str::to_lowercase)
    };
    match field("method").or(word_of(flags, "spec_method")) {
        Some(method) => method.ends_with("mtp"),
        // With no draft model either, vLLM looks for the head.
        None => {
            let draft_model = field("model")
                .or(word_of(flags, "spec_model"))
                .or(word_of(flags, "speculative_model"));
            !flags.is_empty() && draft_model.is_none()
        }
    }
}

/// In a log, the draft model of an MTP head is the model itself.
fn is_sglangs_mtp(flags: &[GivenFlag], model: &str) -> bool {
    let is_head = |path: String| {
        path.eq_ignore_ascii_case(model) || path.contains("mtp") || path.contains("nextn")
    };
    match word_of(flags, "speculative_algorithm").as_deref() {
        Some("nextn") => true,
        Some("eagle") => word_of(flags, "speculative_draft_model_path").is_none_or(is_head),
        _ => false,
    }
}

//! vLLM's and SGLang's command-line flags, as scenario keys.

use anyhow::{Context, Result};
use serde_aux::serde_introspection::serde_introspect;
use toml::Value;
use twinfer_model::EngineSettings;

use crate::scenario::{Source, plain_key};

/// SGLang's flags that take a value, and are not named as the key is.
const RENAMED: [(&str, &str); 10] = [
    ("max_running_requests", "engine.max_num_seqs"),
    ("chunked_prefill_size", "engine.max_num_batched_tokens"),
    ("context_length", "engine.max_model_len"),
    ("mamba_ssm_dtype", "engine.mamba_ssm_cache_dtype"),
    ("speculative_num_steps", "engine.num_speculative_tokens"),
    ("page_size", "engine.block_size"),
    ("scheduling_policy", "engine.policy"),
    ("quantization", "model.quantization"),
    (
        "schedule_conservativeness",
        "policy.schedule_conservativeness",
    ),
    ("enable_mixed_chunk", "policy.enable_mixed_chunk"),
];
/// SGLang's switches, each with the value that it gives a key.
const SWITCHES: [(&str, &str, bool); 3] = [
    ("disable_radix_cache", "enable_prefix_caching", false),
    ("disable_overlap_schedule", "async_scheduling", false),
    ("disable_cuda_graph", "enforce_eager", true),
];

/// Sets what `flags` stand for, and returns those that stand for nothing.
pub(super) fn apply(flags: &str, source: &mut Source) -> Result<Vec<String>> {
    let words = shlex::split(&flags.replace(char::is_whitespace, " "))
        .context("its flags have a quote that is not closed")?;
    let (mut words, mut unmodelled, mut graph_requests) =
        (words.iter().peekable(), Vec::new(), None);
    let is_key = |name: &str| serde_introspect::<EngineSettings>().contains(&name);
    while let Some(word) = words.next() {
        let (flag, attached) = word
            .split_once('=')
            .map_or((word.as_str(), None), |(flag, value)| (flag, Some(value)));
        let text = attached.or_else(|| {
            words
                .next_if(|next| !next.starts_with("--"))
                .map(String::as_str)
        });
        let (name, value) = (
            plain_key(flag.trim_start_matches('-')),
            text.map_or(true.into(), |text| {
                text.parse().unwrap_or_else(|_| Value::from(text))
            }),
        );
        let drafts = || {
            serde_json::from_str::<serde_json::Value>(text?).ok()?["num_speculative_tokens"]
                .as_i64()
        };
        if let Some((_, key)) = RENAMED.iter().find(|(flag, _)| *flag == name) {
            source.set(key, value)?;
        } else if let Some(&(_, key, value)) = SWITCHES.iter().find(|(flag, ..)| *flag == name) {
            source.insert("engine", key, value.into());
        } else if is_key(&name) {
            source.insert("engine", &name, value);
        } else if let Some(key) = name.strip_prefix("no_").filter(|key| is_key(key)) {
            source.insert("engine", key, false.into());
        } else if let Some(drafts) = drafts() {
            source.insert("engine", "num_speculative_tokens", drafts.into());
        } else if name == "cuda_graph_max_bs" {
            graph_requests = value.as_integer();
        } else {
            unmodelled.push(flag.into());
        }
    }
    if let Some(requests) = graph_requests {
        let rows = 1 + source
            .get("engine", "num_speculative_tokens")
            .and_then(Value::as_integer)
            .unwrap_or(0)
            .clamp(0, 64);
        // SGLang captures that very size, where twinfer's sizes go in steps of at most 16.
        source.insert(
            "engine",
            "max_cudagraph_capture_size",
            (requests.clamp(0, 1 << 16) * rows + 15).into(),
        );
    }
    Ok(unmodelled)
}

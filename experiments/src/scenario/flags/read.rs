//! From a server's command line to scenario keys.

use toml::Value;
use twinfer_model::EngineSettings;

use super::table::{FLAGS, Meaning};
use crate::error::{Error, Result};
use crate::input::{field_names, parse_value, plain_key};
use crate::scenario::document::Document;

/// Captured sizes go in steps of at most this many tokens.
const MAX_GRAPH_SIZE_STEP: i64 = 16;
// Bounds that keep the product of the two from overflowing. The scenario's own checks are stricter.
const MAX_GRAPH_REQUESTS: i64 = 1 << 16;
const MAX_DRAFTS: i64 = 64;

/// A flag as a command line has it.
struct GivenFlag {
    /// With its dashes.
    name: String,
    text: Option<String>,
}

/// Sets what the flags in `line` stand for, and returns those that stand for nothing.
pub(crate) fn apply(line: &str, document: &mut Document) -> Result<Vec<String>> {
    let mut unmodelled = Vec::new();
    let mut graph_requests = None;
    for flag in split(line)? {
        let key = plain_key(flag.name.trim_start_matches('-'));
        let value = flag.text.as_deref().map_or(true.into(), parse_value);
        let in_table = FLAGS.iter().find(|known| plain_key(known.name) == key);
        match in_table.map(|known| known.meaning) {
            Some(Meaning::Value(key, _) | Meaning::Switch(key, true)) => {
                document.insert_dotted(key, value)?;
            }
            Some(Meaning::Switch(key, false)) => document.insert_dotted(key, false)?,
            Some(Meaning::GraphBatchSize) => graph_requests = value.as_integer(),
            Some(Meaning::NotRead) => unmodelled.push(flag.name),
            Some(Meaning::SpeculativeConfig) | None => {
                if let Some((key, value)) = engine_setting(&key, value, flag.text.as_deref()) {
                    document.insert("engine", key, value);
                } else {
                    unmodelled.push(flag.name);
                }
            }
        }
    }
    // This comes last, since it depends on the drafts.
    if let Some(requests) = graph_requests {
        capture_up_to(requests, document);
    }
    Ok(unmodelled)
}

fn split(line: &str) -> Result<Vec<GivenFlag>> {
    let line = line.replace(char::is_whitespace, " ");
    let unclosed = || Error::malformed("its flags have a quote that is not closed");
    let mut words = shlex::split(&line)
        .ok_or_else(unclosed)?
        .into_iter()
        .peekable();
    let mut flags = Vec::new();
    while let Some(word) = words.next() {
        flags.push(match word.split_once('=') {
            Some((name, text)) => GivenFlag {
                name: name.into(),
                text: Some(text.into()),
            },
            None => GivenFlag {
                name: word,
                text: words.next_if(|next| !next.starts_with("--")),
            },
        });
    }
    Ok(flags)
}

/// Keys of `[engine]` have vLLM's names, so a flag that the table lacks may still be one, or `no-` and one. Drafts
/// come in a JSON object, whichever way its flag is abbreviated.
fn engine_setting<'a>(key: &'a str, value: Value, text: Option<&str>) -> Option<(&'a str, Value)> {
    let is_key = |name: &str| field_names::<EngineSettings>().contains(&name);
    if is_key(key) {
        return Some((key, value));
    }
    if let Some(negated) = key.strip_prefix("no_")
        && is_key(negated)
    {
        return Some((negated, false.into()));
    }
    let config: serde_json::Value = serde_json::from_str(text?).ok()?;
    let drafts = config["num_speculative_tokens"].as_i64()?;
    Some(("num_speculative_tokens", drafts.into()))
}

/// SGLang captures a graph for exactly that many requests, so the limit is raised to take in the next captured size.
fn capture_up_to(requests: i64, document: &mut Document) {
    let drafts = document.get("engine", "num_speculative_tokens");
    let drafts = drafts.and_then(Value::as_integer).unwrap_or(0);
    let tokens = requests.clamp(0, MAX_GRAPH_REQUESTS) * (1 + drafts.clamp(0, MAX_DRAFTS));
    let limit = tokens + MAX_GRAPH_SIZE_STEP - 1;
    document.insert("engine", "max_cudagraph_capture_size", limit);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scenario::{Registry, Scenario, ScenarioBuilder};

    /// The flags that were not read, and the scenario that the others give.
    fn read_back(command: &str, preset: &str) -> (Vec<String>, Scenario) {
        let (_, flags) = command.split_once("27B ").unwrap();
        let (flags, _comment) = flags.split_once('#').unwrap();
        let mut document = Document::default();
        document.insert("model", "name", "qwen3.5-27b");
        document.insert("engine", "preset", preset);
        let unread = apply(flags, &mut document).unwrap();
        (
            unread,
            Scenario::resolve(document, &Registry::new()).unwrap(),
        )
    }

    #[test]
    fn a_launch_command_reads_back_as_the_settings_that_it_was_written_from() {
        let common = "max_model_len = 999\nmax_num_seqs = 7\nmax_num_batched_tokens = 333\nkv_cache_dtype = 'fp8'
mamba_ssm_cache_dtype = 'bfloat16'\nenable_prefix_caching = false\nasync_scheduling = false\nenforce_eager = true
num_speculative_tokens = 2\nstream_interval = 5";
        let vllm = "tensor_parallel_size = 2\npipeline_parallel_size = 3\ndata_parallel_size = 4\npolicy = 'priority'
gpu_memory_utilization = 0.5\ncpu_offload_gb = 1.5\nlanguage_model_only = true\nlong_prefill_token_threshold = 64
max_cudagraph_capture_size = 48";
        let sglang = "mem_fraction_static = 0.6\nscheduler_recv_interval = 4";
        for (preset, own, expected_unread) in [("vllm", vllm, 0), ("sglang", sglang, 4)] {
            let text = format!(
                "model.name = 'qwen3.5-27b'\n[engine]\npreset = '{preset}'\n{common}\n{own}"
            );
            let written = ScenarioBuilder::from_toml(&text).unwrap().build().unwrap();
            let (unread, read) = read_back(&written.launch_commands()[0], preset);
            assert_eq!(read.engine(), written.engine());
            assert_eq!(unread.len(), expected_unread, "{unread:?}");
        }
    }
}

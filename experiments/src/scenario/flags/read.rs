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

/// SGLang's flags that it divides among the data-parallel ranks. The scenario's keys are for one rank.
const TOTALS_OVER_RANKS: [&str; 3] = [
    "max_running_requests",
    "chunked_prefill_size",
    "max_mamba_cache_size",
];
/// The value of `--quantization` that leaves the format to a ModelOpt checkpoint.
const AS_THE_CHECKPOINT_STATES: &str = "modelopt";

/// A flag as a command line has it.
struct GivenFlag {
    /// With its dashes.
    name: String,
    text: Option<String>,
}

/// Sets what the flags in `line` stand for, and returns those that stand for nothing. Keys of `[engine]` go into
/// `section`, which may be `prefill` or `decode` instead. The document must have its parallel sizes already.
pub(crate) fn apply(line: &str, section: &str, document: &mut Document) -> Result<Vec<String>> {
    let mut server = Server { section, document };
    let mut unmodelled = Vec::new();
    let mut graph_requests = None;
    for flag in split(line)? {
        let key = plain_key(flag.name.trim_start_matches('-'));
        let mut value = flag.text.as_deref().map_or(true.into(), parse_value);
        if key == "quantization" && value.as_str() == Some(AS_THE_CHECKPOINT_STATES) {
            continue;
        }
        if TOTALS_OVER_RANKS.contains(&key.as_str()) {
            value = server.share_of_one_rank(value);
        }
        let in_table = FLAGS.iter().find(|known| plain_key(known.name) == key);
        match in_table.map(|known| known.meaning) {
            Some(Meaning::Value(key, _) | Meaning::Switch(key, true)) => server.set(key, value)?,
            Some(Meaning::Switch(key, false)) => server.set(key, false.into())?,
            Some(Meaning::GraphBatchSize) => graph_requests = value.as_integer(),
            Some(Meaning::NotRead) => unmodelled.push(flag.name),
            Some(Meaning::SpeculativeConfig) | None => {
                if let Some((key, value)) = engine_setting(&key, value, flag.text.as_deref()) {
                    server.document.insert(section, key, value);
                } else {
                    unmodelled.push(flag.name);
                }
            }
        }
    }
    // This comes last, since it depends on the drafts.
    if let Some(requests) = graph_requests {
        server.capture_up_to(requests);
    }
    Ok(unmodelled)
}

/// The settings of the workers that one command line starts.
struct Server<'a> {
    section: &'a str,
    document: &'a mut Document,
}

impl Server<'_> {
    fn set(&mut self, dotted: &str, value: Value) -> Result<()> {
        match dotted.strip_prefix("engine.") {
            Some(key) => self
                .document
                .insert_dotted(&format!("{}.{key}", self.section), value),
            None => self.document.insert_dotted(dotted, value),
        }
    }

    fn count(&self, key: &str) -> Option<i64> {
        let own = self.document.get(self.section, key);
        own.or(self.document.get("engine", key))?.as_integer()
    }

    fn share_of_one_rank(&self, total: Value) -> Value {
        let ranks = self.count("data_parallel_size").unwrap_or(1).max(1);
        match total {
            Value::Integer(total @ 1..) => (total / ranks).max(1).into(),
            other => other,
        }
    }

    /// SGLang captures a graph for exactly that many requests, so the limit is raised to take in the next captured size.
    fn capture_up_to(&mut self, requests: i64) {
        let drafts = self.count("num_speculative_tokens").unwrap_or(0);
        let tokens = requests.clamp(0, MAX_GRAPH_REQUESTS) * (1 + drafts.clamp(0, MAX_DRAFTS));
        let limit = tokens + MAX_GRAPH_SIZE_STEP - 1;
        self.document
            .insert(self.section, "max_cudagraph_capture_size", limit);
    }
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
        let unread = apply(flags, "engine", &mut document).unwrap();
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

//! From a server's command line to scenario keys.

use toml::Value;
use twinfer_model::EngineSettings;

use super::command_line::{GivenFlag, split};
use super::table::{Engine, FLAGS, Meaning};
use crate::error::Result;
use crate::input::{field_names, plain_key};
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
/// SGLang's `--max-prefill-tokens`, which limits a step when prefills are not chunked.
const SGLANG_MAX_PREFILL_TOKENS: i64 = 16384;

/// The values of `--quantization` that leave the format to the checkpoint.
const AS_THE_CHECKPOINT_STATES: [&str; 4] = [
    "modelopt",
    "modelopt_mixed",
    "compressed-tensors",
    "auto-round",
];
/// Those that name a kernel or a tool, and the format that each means.
const QUANTIZATION_ALIASES: [(&str, &str); 9] = [
    ("awq_marlin", "int4"),
    ("auto_awq", "int4"),
    ("gptq_marlin", "int4"),
    ("auto_gptq", "int4"),
    ("moe_wna16", "int4"),
    ("fbgemm_fp8", "fp8"),
    ("modelopt_fp8", "fp8"),
    ("w8a8_fp8", "fp8"),
    ("gpt_oss_mxfp4", "mxfp4"),
];

/// Sets what the flags in `line` stand for, and returns those that stand for nothing. Keys of `[engine]` go into
/// `section`, which may be `prefill` or `decode` instead. The document must have a context that holds its workload.
pub(crate) fn apply(
    line: &str,
    engine: Engine,
    section: &str,
    document: &mut Document,
) -> Result<Vec<String>> {
    let flags = split(line, engine)?;
    let mut server = Server { section, document };
    // Other flags are totals over the ranks, so the layout comes first.
    if engine == Engine::Sglang {
        server.set_sglang_layout(&flags);
    }
    let mut unmodelled = Vec::new();
    for flag in &flags {
        if !server.read(flag)? {
            unmodelled.push(flag.written.clone());
        }
    }
    // This comes last, since it depends on the drafts.
    if let Some(requests) = last_count(&flags, "cuda_graph_max_bs") {
        server.capture_up_to(requests);
    }
    Ok(unmodelled)
}

/// Of a repeated flag, the last holds.
fn last_count(flags: &[GivenFlag], name: &str) -> Option<i64> {
    let flag = flags.iter().rfind(|flag| flag.name == name)?;
    flag.value.as_integer()
}

/// The settings of the workers that one command line starts.
struct Server<'a> {
    section: &'a str,
    document: &'a mut Document,
}

impl Server<'_> {
    /// Returns whether the flag stands for anything.
    fn read(&mut self, flag: &GivenFlag) -> Result<bool> {
        let in_table = FLAGS
            .iter()
            .find(|known| plain_key(known.name) == flag.name);
        let Some(known) = in_table else {
            return Ok(self.set_engine_key(flag));
        };
        match known.meaning {
            Meaning::Value(key, _) => {
                if let Some(value) = self.scenario_value(flag) {
                    self.set(key, value)?;
                }
            }
            Meaning::Switch(key, value) => self.set(key, value.into())?,
            Meaning::SpeculativeConfig => {
                return Ok(self.set_fields(flag, &["num_speculative_tokens"]));
            }
            Meaning::CompilationConfig => {
                return Ok(self.set_fields(flag, &["cudagraph_mode", "max_cudagraph_capture_size"]));
            }
            Meaning::GraphBatchSize | Meaning::SglangLayout => {}
            Meaning::NotRead => return Ok(false),
        }
        Ok(true)
    }

    /// A flag's value as its key takes it. `None` leaves the key as it is.
    fn scenario_value(&self, flag: &GivenFlag) -> Option<Value> {
        let value = flag.value.clone();
        let word = value.as_str().unwrap_or_default().to_lowercase();
        let is_unlimited = word == "auto" || value.as_integer() == Some(-1);
        match flag.name.as_str() {
            "quantization" if AS_THE_CHECKPOINT_STATES.contains(&word.as_str()) => None,
            "quantization" => {
                let alias = QUANTIZATION_ALIASES
                    .iter()
                    .find(|(alias, _)| *alias == word);
                Some(alias.map_or(value, |&(_, format)| format.into()))
            }
            // The longest context that fits serves the workload if any does.
            "max_model_len" if is_unlimited => None,
            "chunked_prefill_size" if is_unlimited => {
                let context = self.count("max_model_len").unwrap_or(0);
                Some(context.max(SGLANG_MAX_PREFILL_TOKENS).into())
            }
            name if TOTALS_OVER_RANKS.contains(&name) => Some(self.share_of_one_rank(value)),
            _ => Some(value),
        }
    }

    /// Keys of `[engine]` have vLLM's names, so a flag that the table lacks may still be one, or `no-` and one.
    fn set_engine_key(&mut self, flag: &GivenFlag) -> bool {
        let (key, value) = match flag.name.strip_prefix("no_") {
            Some(negated) => (negated, Some(false.into())),
            None => (flag.name.as_str(), self.scenario_value(flag)),
        };
        let is_key = field_names::<EngineSettings>().contains(&key);
        if is_key && let Some(value) = value {
            self.document.insert(self.section, key, value);
        }
        is_key
    }

    /// Sets those of `keys` that the flag's object has, and returns whether it has any.
    fn set_fields(&mut self, flag: &GivenFlag, keys: &[&str]) -> bool {
        let mut has_any = false;
        for key in keys {
            if let Some(value) = flag.value.get(key) {
                self.document.insert(self.section, key, value.clone());
                has_any = true;
            }
        }
        has_any
    }

    /// With DP attention, `--tp-size` counts the data-parallel ranks too. Without it, `--dp-size` counts replicas.
    fn set_sglang_layout(&mut self, flags: &[GivenFlag]) {
        let has_dp_attention = flags.iter().any(|flag| flag.name == "enable_dp_attention")
            || self.count("data_parallel_size") > Some(1);
        if let Some(size) = last_count(flags, "dp_size") {
            let key = if has_dp_attention {
                "data_parallel_size"
            } else {
                "replicas"
            };
            self.document.insert(self.section, key, size);
        }
        if let Some(size) = last_count(flags, "attn_dp_size") {
            self.document
                .insert(self.section, "data_parallel_size", size);
        }
        if let Some(size) = last_count(flags, "tp_size") {
            let size = self.share_of_one_rank(size.into());
            self.document
                .insert(self.section, "tensor_parallel_size", size);
        }
    }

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
        let engine = if preset == "sglang" {
            Engine::Sglang
        } else {
            Engine::Vllm
        };
        let unread = apply(flags, engine, "engine", &mut document).unwrap();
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
max_cudagraph_capture_size = 48\nkv_offloading_size = 12.5";
        let sglang = "mem_fraction_static = 0.6\nscheduler_recv_interval = 4\ntensor_parallel_size = 2\ndata_parallel_size = 4";
        for (preset, own, expected_unread) in [("vllm", vllm, 0), ("sglang", sglang, 3)] {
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

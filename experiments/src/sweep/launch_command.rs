//! The command that starts a side of a scenario on the engine that it imitates.

use twinfer_model::{Dtype, GraphMode, Preset};
use twinfer_scheduler::Role;

use crate::scenario::{Scenario, Side};

#[derive(Default)]
struct Words(Vec<String>);

impl Words {
    fn option(&mut self, name: &str, value: Option<impl ToString>) -> &mut Self {
        self.0.extend(
            value
                .into_iter()
                .flat_map(|value| [format!("--{name}"), value.to_string()]),
        );
        self
    }

    fn switch(&mut self, name: &str, on: bool) -> &mut Self {
        self.0.extend(on.then(|| format!("--{name}")));
        self
    }
}

fn several(count: u32) -> Option<u32> {
    (count > 1).then_some(count)
}

fn vllm(words: &mut Words, Side { engine, role, .. }: &Side) {
    let drafts = engine.num_speculative_tokens;
    let graphs = format!(
        r#"{{"cudagraph_mode":"{}"}}"#,
        serde_json::json!(engine.cudagraph_mode)
            .as_str()
            .unwrap_or_default()
            .to_uppercase()
    );
    words
        .option("tensor-parallel-size", Some(engine.tensor_parallel_size))
        .option("data-parallel-size", several(engine.data_parallel_size))
        .option(
            "pipeline-parallel-size",
            several(engine.pipeline_parallel_size),
        )
        .switch(
            "enable-expert-parallel",
            engine.enable_expert_parallel || engine.expert_parallel_size > Some(1),
        )
        .option("max-model-len", Some(engine.max_model_len))
        .option("max-num-seqs", Some(engine.max_num_seqs))
        .option(
            "max-num-batched-tokens",
            Some(engine.max_num_batched_tokens),
        )
        .option(
            "long-prefill-token-threshold",
            several(engine.long_prefill_token_threshold),
        )
        .option(
            "gpu-memory-utilization",
            engine.gpu_memory_utilization.filter(|&share| share < 1.0),
        )
        .option("mamba-ssm-cache-dtype", engine.mamba_ssm_cache_dtype)
        .option(
            "cpu-offload-gb",
            Some(engine.cpu_offload_gb).filter(|&gib| gib > 0.0),
        )
        .option(
            "scheduling-policy",
            (engine.policy == "priority").then_some("priority"),
        )
        .switch(
            if engine.enable_prefix_caching {
                "enable-prefix-caching"
            } else {
                "no-enable-prefix-caching"
            },
            true,
        )
        .switch("no-async-scheduling", !engine.async_scheduling)
        .switch("enforce-eager", engine.enforce_eager)
        .switch("language-model-only", engine.language_model_only)
        .option(
            "max-cudagraph-capture-size",
            engine.max_cudagraph_capture_size,
        )
        .option(
            "compilation-config",
            (engine.cudagraph_mode != GraphMode::FullAndPiecewise).then_some(graphs),
        )
        .option(
            "speculative-config",
            (drafts > 0)
                .then(|| format!(r#"{{"method":"mtp","num_speculative_tokens":{drafts}}}"#)),
        )
        .option(
            "kv-transfer-config",
            (*role != Role::Combined)
                .then_some(r#"{"kv_connector":"NixlConnector","kv_role":"kv_both"}"#),
        );
}

fn sglang(
    words: &mut Words,
    side @ Side {
        engine,
        role,
        policy,
        ..
    }: &Side,
) {
    // SGLang's tensor-parallel size counts the data-parallel ranks too.
    let (gpus, drafts) = (
        engine.tensor_parallel_size * engine.data_parallel_size,
        Some(engine.num_speculative_tokens).filter(|&k| k > 0),
    );
    words
        .option("tp-size", Some(gpus))
        .option("dp-size", several(engine.data_parallel_size))
        .switch("enable-dp-attention", engine.data_parallel_size > 1)
        .option("pp-size", several(engine.pipeline_parallel_size))
        .option(
            "ep-size",
            engine
                .expert_parallel_size
                .or(engine.enable_expert_parallel.then_some(gpus)),
        )
        .option("context-length", Some(engine.max_model_len))
        .option(
            "max-running-requests",
            Some(
                engine
                    .max_num_seqs
                    .saturating_mul(engine.data_parallel_size),
            ),
        )
        .option(
            "chunked-prefill-size",
            Some(
                engine
                    .max_num_batched_tokens
                    .saturating_mul(engine.data_parallel_size),
            ),
        )
        .option(
            "mem-fraction-static",
            engine.mem_fraction_static.or(engine.gpu_memory_utilization),
        )
        .option("mamba-ssm-dtype", engine.mamba_ssm_cache_dtype)
        .option(
            "schedule-conservativeness",
            policy.get("schedule_conservativeness"),
        )
        .option(
            "scheduler-recv-interval",
            several(engine.scheduler_recv_interval),
        )
        .switch("disable-radix-cache", !engine.enable_prefix_caching)
        .switch("disable-overlap-schedule", !engine.async_scheduling)
        .switch("disable-cuda-graph", engine.enforce_eager)
        .option("speculative-algorithm", drafts.map(|_| "EAGLE"))
        .option("speculative-num-steps", drafts)
        .option("speculative-eagle-topk", drafts.map(|_| 1))
        .option(
            "speculative-num-draft-tokens",
            drafts.map(|drafts| drafts + 1),
        )
        .option(
            "disaggregation-mode",
            (*role != Role::Combined).then(|| side.section()),
        );
}

/// A line for each side.
pub(super) fn launch_commands(scenario: &Scenario) -> Vec<String> {
    let line = |side: &Side| {
        let (engine, mut words) = (&side.engine, Words::default());
        let is_sglang = engine.preset == Preset::Sglang;
        if is_sglang {
            sglang(&mut words, side)
        } else {
            vllm(&mut words, side)
        }
        words.option(
            "kv-cache-dtype",
            engine
                .kv_cache_dtype
                .filter(|dtype| dtype.size() < Dtype::Bf16.size()),
        );
        words.option("stream-interval", several(engine.stream_interval));
        let program = if is_sglang {
            "python -m sglang.launch_server --model-path"
        } else {
            "vllm serve"
        };
        let model = scenario.model.published_name();
        let arguments = shlex::try_join([&model].into_iter().chain(&words.0).map(String::as_str))
            .unwrap_or_default();
        let is_ours = !["fcfs", "priority", "sglang"].contains(&engine.policy.as_str());
        let note = if is_ours {
            format!(", which lacks the policy {:?}", engine.policy)
        } else {
            String::new()
        };
        format!(
            "{program} {arguments}  # {} x {}{note}",
            engine.replicas,
            side.section()
        )
    };
    scenario.sides.iter().map(line).collect()
}

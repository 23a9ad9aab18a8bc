//! The table of flags.

use twinfer_model::{Bytes, Dtype, GraphMode};
use twinfer_scheduler::Role;

use crate::scenario::group::GroupSettings;

/// An engine whose command line is known.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Engine {
    Vllm,
    Sglang,
}

const VLLM: &[Engine] = &[Engine::Vllm];
const SGLANG: &[Engine] = &[Engine::Sglang];
const BOTH: &[Engine] = &[Engine::Vllm, Engine::Sglang];

/// What `serve` accepts for a flag's value.
#[derive(Clone, Copy)]
pub(crate) enum ValueKind {
    Count,
    Number,
    Word,
}

/// What a flag sets when it is read. Keys are dotted.
#[derive(Clone, Copy)]
pub(crate) enum Meaning {
    /// The key takes the flag's value.
    Value(
        &'static str,
        #[cfg_attr(not(feature = "engine"), expect(dead_code))] ValueKind,
    ),
    /// The flag has no value, and the key takes this one.
    Switch(&'static str, bool),
    /// The value is a JSON object with `num_speculative_tokens`.
    SpeculativeConfig,
    /// The most requests in a captured step, where the scenario's key counts tokens.
    GraphBatchSize,
    /// The value is a JSON object, which may have `cudagraph_mode` and `max_cudagraph_capture_size`.
    CompilationConfig,
    /// One of SGLang's parallel sizes, which have a meaning only together.
    SglangLayout,
    /// It is only written.
    NotRead,
}

/// How a flag appears in a launch command.
pub(super) enum Written {
    Omitted,
    Bare,
    With(String),
}

pub(crate) struct Flag {
    /// Without its dashes.
    pub(crate) name: &'static str,
    pub(crate) engines: &'static [Engine],
    pub(crate) meaning: Meaning,
    pub(super) write: fn(&GroupSettings) -> Written,
}

use Meaning::{
    CompilationConfig, GraphBatchSize, NotRead, SglangLayout, SpeculativeConfig, Switch, Value,
};
use ValueKind::{Count, Number, Word};

/// In the order in which a launch command has them.
pub(crate) const FLAGS: &[Flag] = &[
    // The layout. SGLang's tensor-parallel size counts the data-parallel ranks too.
    Flag {
        name: "tensor-parallel-size",
        engines: VLLM,
        meaning: Value("engine.tensor_parallel_size", Count),
        write: |group| always(group.engine.tensor_parallel_size),
    },
    Flag {
        name: "tp-size",
        engines: SGLANG,
        meaning: SglangLayout,
        write: |group| always(over_all_ranks(group, group.engine.tensor_parallel_size)),
    },
    Flag {
        name: "data-parallel-size",
        engines: VLLM,
        meaning: Value("engine.data_parallel_size", Count),
        write: |group| above_one(group.engine.data_parallel_size),
    },
    Flag {
        name: "dp-size",
        engines: SGLANG,
        meaning: SglangLayout,
        write: |group| above_one(group.engine.data_parallel_size),
    },
    Flag {
        name: "enable-dp-attention",
        engines: SGLANG,
        meaning: SglangLayout,
        write: |group| bare_if(group.engine.data_parallel_size > 1),
    },
    Flag {
        name: "attn-dp-size",
        engines: SGLANG,
        meaning: SglangLayout,
        write: never,
    },
    Flag {
        name: "pipeline-parallel-size",
        engines: VLLM,
        meaning: Value("engine.pipeline_parallel_size", Count),
        write: |group| above_one(group.engine.pipeline_parallel_size),
    },
    Flag {
        name: "pp-size",
        engines: SGLANG,
        meaning: Value("engine.pipeline_parallel_size", Count),
        write: |group| above_one(group.engine.pipeline_parallel_size),
    },
    Flag {
        name: "enable-expert-parallel",
        engines: VLLM,
        meaning: Switch("engine.enable_expert_parallel", true),
        write: |group| {
            let engine = &group.engine;
            bare_if(engine.enable_expert_parallel || engine.expert_parallel_size > Some(1))
        },
    },
    Flag {
        name: "ep-size",
        engines: SGLANG,
        meaning: Value("engine.expert_parallel_size", Count),
        write: sglang_expert_parallel_size,
    },
    // The scheduler's limits. SGLang's are for all data-parallel ranks together.
    Flag {
        name: "max-model-len",
        engines: VLLM,
        meaning: Value("engine.max_model_len", Count),
        write: |group| always(group.engine.max_model_len),
    },
    Flag {
        name: "context-length",
        engines: SGLANG,
        meaning: Value("engine.max_model_len", Count),
        write: |group| always(group.engine.max_model_len),
    },
    Flag {
        name: "max-num-seqs",
        engines: VLLM,
        meaning: Value("engine.max_num_seqs", Count),
        write: |group| always(group.engine.max_num_seqs),
    },
    Flag {
        name: "max-running-requests",
        engines: SGLANG,
        meaning: Value("engine.max_num_seqs", Count),
        write: |group| always(over_all_ranks(group, group.engine.max_num_seqs)),
    },
    Flag {
        name: "max-num-batched-tokens",
        engines: VLLM,
        meaning: Value("engine.max_num_batched_tokens", Count),
        write: |group| always(group.engine.max_num_batched_tokens),
    },
    Flag {
        name: "chunked-prefill-size",
        engines: SGLANG,
        meaning: Value("engine.max_num_batched_tokens", Count),
        write: |group| always(over_all_ranks(group, group.engine.max_num_batched_tokens)),
    },
    Flag {
        name: "long-prefill-token-threshold",
        engines: VLLM,
        meaning: Value("engine.long_prefill_token_threshold", Count),
        write: |group| above_one(group.engine.long_prefill_token_threshold),
    },
    // Memory.
    Flag {
        name: "gpu-memory-utilization",
        engines: VLLM,
        meaning: Value("engine.gpu_memory_utilization", Number),
        write: |group| {
            if_set(
                group
                    .engine
                    .gpu_memory_utilization
                    .filter(|&share| share < 1.0),
            )
        },
    },
    Flag {
        name: "mem-fraction-static",
        engines: SGLANG,
        meaning: Value("engine.mem_fraction_static", Number),
        write: |group| {
            let engine = &group.engine;
            if_set(engine.mem_fraction_static.or(engine.gpu_memory_utilization))
        },
    },
    Flag {
        name: "mamba-ssm-cache-dtype",
        engines: VLLM,
        meaning: Value("engine.mamba_ssm_cache_dtype", Word),
        write: |group| if_set(group.engine.mamba_ssm_cache_dtype),
    },
    Flag {
        name: "mamba-ssm-dtype",
        engines: SGLANG,
        meaning: Value("engine.mamba_ssm_cache_dtype", Word),
        write: |group| if_set(group.engine.mamba_ssm_cache_dtype),
    },
    Flag {
        name: "cpu-offload-gb",
        engines: VLLM,
        meaning: Value("engine.cpu_offload_gb", Number),
        write: |group| {
            with_if(
                group.engine.cpu_offload_gb > 0.0,
                group.engine.cpu_offload_gb,
            )
        },
    },
    Flag {
        name: "kv-offloading-size",
        engines: VLLM,
        meaning: Value("engine.kv_offloading_size", Number),
        write: |group| match group.role {
            Role::Combined => if_set(host_tier_gib(group)),
            _ => Written::Omitted,
        },
    },
    Flag {
        name: "disable-hybrid-kv-cache-manager",
        engines: VLLM,
        meaning: Switch("engine.disable_hybrid_kv_cache_manager", true),
        write: |group| bare_if(group.engine.disable_hybrid_kv_cache_manager),
    },
    Flag {
        name: "page-size",
        engines: SGLANG,
        meaning: Value("engine.block_size", Count),
        write: never,
    },
    Flag {
        name: "quantization",
        engines: BOTH,
        meaning: Value("model.quantization", Word),
        write: never,
    },
    // Scheduling.
    Flag {
        name: "scheduling-policy",
        engines: VLLM,
        meaning: Value("engine.policy", Word),
        write: |group| with_if(group.engine.policy == "priority", "priority"),
    },
    Flag {
        name: "schedule-conservativeness",
        engines: SGLANG,
        meaning: Value("policy.schedule_conservativeness", Number),
        write: |group| if_set(group.policy_parameters.get("schedule_conservativeness")),
    },
    Flag {
        name: "enable-mixed-chunk",
        engines: SGLANG,
        meaning: Switch("policy.enable_mixed_chunk", true),
        write: never,
    },
    Flag {
        name: "scheduler-recv-interval",
        engines: SGLANG,
        meaning: Value("engine.scheduler_recv_interval", Count),
        write: |group| above_one(group.engine.scheduler_recv_interval),
    },
    Flag {
        name: "enable-prefix-caching",
        engines: VLLM,
        meaning: Switch("engine.enable_prefix_caching", true),
        write: |group| bare_if(group.engine.enable_prefix_caching),
    },
    Flag {
        name: "no-enable-prefix-caching",
        engines: VLLM,
        meaning: Switch("engine.enable_prefix_caching", false),
        write: |group| bare_if(!group.engine.enable_prefix_caching),
    },
    Flag {
        name: "disable-radix-cache",
        engines: SGLANG,
        meaning: Switch("engine.enable_prefix_caching", false),
        write: |group| bare_if(!group.engine.enable_prefix_caching),
    },
    Flag {
        name: "no-async-scheduling",
        engines: VLLM,
        meaning: Switch("engine.async_scheduling", false),
        write: |group| bare_if(!group.engine.async_scheduling),
    },
    Flag {
        name: "disable-overlap-schedule",
        engines: SGLANG,
        meaning: Switch("engine.async_scheduling", false),
        write: |group| bare_if(!group.engine.async_scheduling),
    },
    // What is loaded and captured.
    Flag {
        name: "enforce-eager",
        engines: VLLM,
        meaning: Switch("engine.enforce_eager", true),
        write: |group| bare_if(group.engine.enforce_eager),
    },
    Flag {
        name: "disable-cuda-graph",
        engines: SGLANG,
        meaning: Switch("engine.enforce_eager", true),
        write: |group| bare_if(group.engine.enforce_eager),
    },
    Flag {
        name: "language-model-only",
        engines: VLLM,
        meaning: Switch("engine.language_model_only", true),
        write: |group| bare_if(group.engine.language_model_only),
    },
    Flag {
        name: "max-cudagraph-capture-size",
        engines: VLLM,
        meaning: Value("engine.max_cudagraph_capture_size", Count),
        write: |group| if_set(group.engine.max_cudagraph_capture_size),
    },
    Flag {
        name: "cuda-graph-max-bs",
        engines: SGLANG,
        meaning: GraphBatchSize,
        write: never,
    },
    Flag {
        name: "compilation-config",
        engines: VLLM,
        meaning: CompilationConfig,
        write: vllm_compilation_config,
    },
    // Drafts. SGLang runs an MTP head as EAGLE, with one chain of drafts.
    Flag {
        name: "speculative-config",
        engines: VLLM,
        meaning: SpeculativeConfig,
        write: |group| {
            let drafts = group.engine.num_speculative_tokens;
            let config = format!(r#"{{"method":"mtp","num_speculative_tokens":{drafts}}}"#);
            if_drafting(group, config)
        },
    },
    Flag {
        name: "speculative-algorithm",
        engines: SGLANG,
        meaning: NotRead,
        write: |group| if_drafting(group, "EAGLE"),
    },
    Flag {
        name: "speculative-num-steps",
        engines: SGLANG,
        meaning: Value("engine.num_speculative_tokens", Count),
        write: |group| if_drafting(group, group.engine.num_speculative_tokens),
    },
    Flag {
        name: "speculative-eagle-topk",
        engines: SGLANG,
        meaning: NotRead,
        write: |group| if_drafting(group, 1),
    },
    Flag {
        name: "speculative-num-draft-tokens",
        engines: SGLANG,
        meaning: NotRead,
        write: |group| if_drafting(group, group.engine.num_speculative_tokens.saturating_add(1)),
    },
    // Disaggregation.
    Flag {
        name: "kv-transfer-config",
        engines: VLLM,
        meaning: NotRead,
        write: vllm_kv_transfer_config,
    },
    Flag {
        name: "disaggregation-mode",
        engines: SGLANG,
        meaning: NotRead,
        write: |group| with_if(group.role != Role::Combined, group.section()),
    },
    // What both engines spell alike.
    Flag {
        name: "kv-cache-dtype",
        engines: BOTH,
        meaning: Value("engine.kv_cache_dtype", Word),
        write: |group| {
            let is_fp8 = |dtype: &Dtype| dtype.size() < Dtype::Bf16.size();
            if_set(group.engine.kv_cache_dtype.filter(is_fp8))
        },
    },
    Flag {
        name: "stream-interval",
        engines: BOTH,
        meaning: Value("engine.stream_interval", Count),
        write: |group| above_one(group.engine.stream_interval),
    },
];

fn always(value: impl ToString) -> Written {
    Written::With(value.to_string())
}

fn never(_: &GroupSettings) -> Written {
    Written::Omitted
}

fn if_set(value: Option<impl ToString>) -> Written {
    value.map_or(Written::Omitted, always)
}

fn with_if(is_needed: bool, value: impl ToString) -> Written {
    if is_needed {
        always(value)
    } else {
        Written::Omitted
    }
}

fn bare_if(is_needed: bool) -> Written {
    if is_needed {
        Written::Bare
    } else {
        Written::Omitted
    }
}

fn above_one(count: u32) -> Written {
    with_if(count > 1, count)
}

fn if_drafting(group: &GroupSettings, value: impl ToString) -> Written {
    with_if(group.engine.num_speculative_tokens > 0, value)
}

fn over_all_ranks(group: &GroupSettings, per_rank: u32) -> u32 {
    per_rank.saturating_mul(group.engine.data_parallel_size)
}

fn sglang_expert_parallel_size(group: &GroupSettings) -> Written {
    let engine = &group.engine;
    let all_gpus = over_all_ranks(group, engine.tensor_parallel_size);
    match engine.expert_parallel_size {
        Some(size) => always(size),
        None => with_if(engine.enable_expert_parallel, all_gpus),
    }
}

fn host_tier_gib(group: &GroupSettings) -> Option<f64> {
    if !group.engine.has_host_tier() {
        return None;
    }
    group.engine.kv_offloading_size
}

/// `--kv-offloading-size` would put its own connector in the place of NIXL's, so a split deployment lists the two.
fn vllm_kv_transfer_config(group: &GroupSettings) -> Written {
    if group.role == Role::Combined {
        return Written::Omitted;
    }
    let nixl = r#"{"kv_connector":"NixlConnector","kv_role":"kv_both"}"#;
    let Some(gib) = host_tier_gib(group) else {
        return always(nixl);
    };
    let connector = |name: &str, extra: String| {
        format!(
            r#"{{"kv_connector":"{name}","kv_role":"kv_both","kv_connector_extra_config":{{{extra}}}}}"#
        )
    };
    let size = format!(r#""cpu_bytes_to_use":{}"#, Bytes::from_gib(gib).0);
    let offloading = connector("OffloadingConnector", size);
    let both = format!(r#""connectors":[{nixl},{offloading}]"#);
    always(connector("MultiConnector", both))
}

fn vllm_compilation_config(group: &GroupSettings) -> Written {
    let mode = group.engine.cudagraph_mode;
    let quoted_name = serde_json::json!(mode).to_string().to_uppercase();
    let config = format!(r#"{{"cudagraph_mode":{quoted_name}}}"#);
    with_if(mode != GraphMode::FullAndPiecewise, config)
}

//! Which of the flags and variables that are not modelled could change a result.

use crate::scenario::flags::GivenFlag;

/// A flag whose name has one of these words is about the API, logging, loading or addresses.
const HARMLESS_WORDS: [&str; 44] = [
    "host",
    "port",
    "addr",
    "address",
    "nnodes",
    "node",
    "headless",
    "uds",
    "ssl",
    "api",
    "key",
    "token",
    "allowed",
    "allow",
    "trust",
    "served",
    "chat",
    "template",
    "parser",
    "tool",
    "reasoning",
    "response",
    "generation",
    "middleware",
    "root",
    "log",
    "logs",
    "logging",
    "metrics",
    "traces",
    "otlp",
    "details",
    "usage",
    "docs",
    "report",
    "headers",
    "download",
    "load",
    "loader",
    "revision",
    "seed",
    "timeout",
    "warmup",
    "safetensors",
];
/// Those that have none of them.
const HARMLESS_FLAGS: [&str; 16] = [
    "tokenizer",
    "tokenizer_mode",
    "tokenizer_path",
    "data_parallel_rank",
    "data_parallel_start_rank",
    "data_parallel_size_local",
    "distributed_executor_backend",
    "base_gpu_id",
    "device",
    "device_ids",
    "disaggregation_ib_device",
    "disaggregation_transfer_backend",
    "sampling_defaults",
    "swap_space",
    "max_logprobs",
    "optimization_level",
];
/// Those that have one, and yet matter.
const EXCEPTIONS: [&str; 2] = ["api_server_count", "load_balance_method"];
const QUANTIZED_LOAD_FORMATS: [&str; 2] = ["bitsandbytes", "gguf"];

/// The beginnings of the names of variables that choose kernels or their layout.
const SPEED_VARIABLES: [&str; 10] = [
    "VLLM_ATTENTION_BACKEND",
    "VLLM_ALL2ALL_BACKEND",
    "VLLM_ALLREDUCE_",
    "VLLM_BATCH_INVARIANT",
    "VLLM_DISABLED_KERNELS",
    "VLLM_MLA_DISABLE",
    "VLLM_PP_LAYER_PARTITION",
    "VLLM_USE_FLASHINFER",
    "NCCL_P2P_DISABLE",
    "NCCL_IB_DISABLE",
];

/// A flag that is not known may matter.
pub(super) fn is_harmless(flag: &GivenFlag) -> bool {
    let name = flag.name.as_str();
    if name == "load_format" {
        return !QUANTIZED_LOAD_FORMATS.contains(&flag.word().as_str());
    }
    let has_harmless_word = name.split('_').any(|word| HARMLESS_WORDS.contains(&word));
    HARMLESS_FLAGS.contains(&name) || (has_harmless_word && !EXCEPTIONS.contains(&name))
}

pub(super) fn changes_speed(variable: &str) -> bool {
    SPEED_VARIABLES
        .iter()
        .any(|start| variable.starts_with(start))
}

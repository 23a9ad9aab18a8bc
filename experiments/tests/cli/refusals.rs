//! What the engines would refuse.

use twinfer::ScenarioBuilder;

use super::launch::{assert_has, commands_of, with_settings};
use super::*;

#[test]
fn what_the_engine_refuses_is_infeasible_in_a_sweep_and_a_warning_elsewhere() {
    for (case, words) in [
        (
            "launch-fp8-block-split/shared-expert",
            [
                "64 of the 512 columns of the shared expert",
                "engine.tensor_parallel_size=4",
            ],
        ),
        (
            "launch-fp8-block-split/experts",
            [
                "192 of the 1536 columns of each routed expert",
                "engine.enable_expert_parallel=true",
            ],
        ),
        (
            "launch-mtp-with-pipeline/scenario",
            ["MTP head in a pipeline", "engine.num_speculative_tokens=0"],
        ),
    ] {
        let file = format!("{CASES}/{case}.toml");
        let sweep = json(&format!("sweep {file}"));
        assert_eq!(sweep["winner"], Value::Null);
        assert_has(sweep["points"][0]["infeasible"].as_str().unwrap(), &words);
        for command in ["plan", "simulate"] {
            let (code, _, warnings) = process(&format!("{command} {file}"));
            assert_eq!(code, 0);
            assert_has(&warnings, &words);
        }
        assert_eq!(commands_of(&json(&format!("plan {file}"))), [""; 0]);
        let unchecked = json(&format!("sweep {file} --set sweep.engine_checks=false"));
        assert_eq!(unchecked["points"][0]["summary"]["completed"], 32);
    }
    let folder = TempDir::new().unwrap();
    let table = write(
        &folder,
        "a.csv",
        "model,gpu,engine,precision,tp,isl,osl,concurrency,tpot_mean_ms\nqwen3.5-35b-a3b,h100,vllm,fp8,8,9,9,1,5",
    );
    let (code, _, warnings) = process(&format!("validate {table}"));
    assert_eq!(code, 0);
    assert_has(
        &warnings,
        &["1 of the 1 runs are predicted although vLLM 0.26 refuses a shard of 64"],
    );
}

/// A model, settings that the engine takes, those that make it refuse, and words of its reason.
const REFUSED: [(&str, &str, &str, &str); 30] = [
    (
        "qwen3-235b-a22b-fp8",
        "engine.tensor_parallel_size=8",
        "engine.preset=sglang",
        "192 of the 1536",
    ),
    (
        "qwen3.5-35b-a3b-fp8",
        "engine.preset=sglang engine.tensor_parallel_size=2 engine.data_parallel_size=4 engine.expert_parallel_size=8",
        "engine.expert_parallel_size=4",
        "shared expert",
    ),
    (
        "qwen2.5-72b",
        "model.quantization=int4",
        "engine.tensor_parallel_size=2",
        "blocks of 128",
    ),
    (
        "qwen3.5-0.8b",
        "engine.tensor_parallel_size=8 engine.language_model_only=true",
        "engine.language_model_only=false",
        "vision tower",
    ),
    (
        "qwen3-8b",
        "engine.kv_cache_memory_bytes=60000000000",
        "engine.kv_cache_memory_bytes=90000000000",
        "the GPU has",
    ),
    (
        "qwen3-8b",
        "engine.max_num_batched_tokens=128",
        "engine.max_num_seqs=256",
        "above max_num_batched_tokens",
    ),
    (
        "qwen3-8b",
        "engine.enable_chunked_prefill=false",
        "engine.max_model_len=9000",
        "without chunked prefill",
    ),
    (
        "qwen3-8b",
        "engine.preset=vllm-0.26 engine.long_prefill_token_threshold=9000",
        "engine.preset=vllm",
        "threshold above",
    ),
    (
        "qwen3-8b",
        "engine.block_size=48",
        "engine.block_size=8",
        "no multiple of 16",
    ),
    (
        "qwen3-8b",
        "engine.gpu_memory_utilization=1.0",
        "engine.preset=vllm-0.26",
        "CUDA context",
    ),
    (
        "qwen3.5-9b",
        "engine.num_gpu_blocks_override=100 engine.max_num_seqs=100",
        "engine.max_num_seqs=101",
        "pool's 100 blocks",
    ),
    (
        "qwen3.5-9b",
        "engine.kv_offloading_size=8",
        "engine.enable_prefix_caching=false",
        "host tier",
    ),
    (
        "qwen3.5-9b",
        "",
        "engine.disable_hybrid_kv_cache_manager=true",
        "GDN layers",
    ),
    (
        "qwen3.5-9b",
        "engine.preset=vllm-0.26 engine.max_num_batched_tokens=256",
        "engine.enable_prefix_caching=true",
        "shorter than its blocks",
    ),
    (
        "qwen3-30b-a3b",
        "engine.tensor_parallel_size=4 engine.expert_parallel_size=4",
        "engine.expert_parallel_size=2",
        "only some of the GPUs",
    ),
    (
        "qwen3.5-122b-a10b-fp8",
        "engine.pipeline_parallel_size=2 engine.num_speculative_tokens=1 engine.max_num_seqs=8",
        "model.name=qwen3-next-80b-a3b-fp8",
        "MTP head in a pipeline",
    ),
    (
        "qwen3-8b",
        "prefill.pipeline_parallel_size=2 decode.replicas=1",
        "decode.pipeline_parallel_size=2",
        "pipeline on a decode worker",
    ),
    (
        "qwen3-8b",
        "engine.dtype=float32",
        "model.name=qwen3.5-0.8b",
        "float32",
    ),
    (
        "qwen3-8b",
        "engine.kv_cache_dtype=fp8_e5m2",
        "model.quantization=fp8",
        "fp8_e5m2",
    ),
    (
        "deepseek-v2-lite",
        "engine.kv_cache_dtype=fp8",
        "hardware.gpu=a100",
        "Ampere",
    ),
    (
        "qwen3-8b",
        "engine.preset=sglang engine.max_num_batched_tokens=1000",
        "engine.block_size=64",
        "no multiple of block_size",
    ),
    (
        "qwen3.5-9b",
        "engine.preset=sglang engine.block_size=256",
        "engine.block_size=512",
        "divide 256",
    ),
    (
        "qwen3-8b",
        "engine.preset=sglang engine.pipeline_parallel_size=2",
        "model.name=gemma-3-27b",
        "this model in a pipeline",
    ),
    (
        "qwen3.5-9b",
        "engine.preset=sglang engine.num_speculative_tokens=1 prefill.pipeline_parallel_size=2 decode.replicas=1",
        "decode.pipeline_parallel_size=2",
        "MTP in a pipeline",
    ),
    (
        "qwen3-30b-a3b",
        "engine.data_parallel_size=3 engine.enable_expert_parallel=true",
        "engine.preset=sglang",
        "128 experts into 3 sets",
    ),
    (
        "qwen3-8b",
        "prefill.replicas=1 decode.kv_cache_dtype=bfloat16",
        "decode.kv_cache_dtype=fp8",
        "where it has fp8_e4m3",
    ),
    (
        "qwen3.5-9b",
        "prefill.num_speculative_tokens=1 decode.num_speculative_tokens=3",
        "prefill.num_speculative_tokens=0",
        "MTP on only one",
    ),
    (
        "qwen3-30b-a3b",
        "prefill.tensor_parallel_size=4 decode.tensor_parallel_size=2",
        "prefill.tensor_parallel_size=8",
        "KV heads",
    ),
    (
        "qwen3-8b",
        "prefill.replicas=1 decode.block_size=128",
        "engine.preset=sglang",
        "another block_size",
    ),
    (
        "qwen3-8b",
        "prefill.replicas=1 decode.replicas=1",
        "decode.preset=sglang",
        "another engine",
    ),
];

#[test]
fn each_start_up_check_refuses_only_its_own_case_and_has_a_cure_that_works() {
    for (model, taken, refused, words) in REFUSED {
        let builder = with_settings(
            ScenarioBuilder::new(model),
            &format!("engine.max_model_len=8192 {taken}"),
        );
        let reasons = |builder: &ScenarioBuilder| {
            builder
                .build()
                .unwrap()
                .deploy()
                .unwrap()
                .refused_because()
                .join("\n")
        };
        assert_eq!(reasons(&builder), "", "{model} {taken}");
        let builder = with_settings(builder, refused);
        let reason = reasons(&builder);
        assert_has(&reason, &[words]);
        let cures = super::advice::cures_in(&reason);
        assert!(!cures.is_empty(), "{reason}");
        for cure in cures {
            assert_eq!(
                reasons(&with_settings(builder.clone(), &cure)),
                "",
                "{reason}"
            );
        }
    }
}

//! Printed commands give their own deployment again when they are imported.

use std::cell::Cell;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{RngSeed, TestRunner};
use twinfer::{Scenario, ScenarioBuilder, report};

use super::launch::{commands_of, commands_with, with_settings};
use super::*;

const BRIEF: &str = "workload.num_prompts=6 workload.input_len=[200,3000] workload.output_len=5 workload.request_rate=50 report.interval=false";

const MODELS: [&str; 8] = [
    "model.name=llama-3.1-8b",
    "model.name=llama-3.1-8b model.quantization=fp8",
    "model.name=qwen3-30b-a3b",
    "model.name=Qwen/Qwen3-30B-A3B model.quantization=fp8",
    "model.name=qwen3.5-9b engine.num_speculative_tokens=2",
    "model.name=qwen3.5-35b-a3b model.quantization=fp8 engine.num_speculative_tokens=3",
    "model.name=qwen3.5-397b-a17b model.quantization=nvfp4 engine.tensor_parallel_size=8",
    "model.name=gpt-oss-20b",
];
const LAYOUTS: [&str; 10] = [
    "",
    "engine.tensor_parallel_size=2 engine.replicas=3",
    "engine.tensor_parallel_size=4 engine.enable_expert_parallel=true",
    "engine.tensor_parallel_size=2 engine.data_parallel_size=2",
    "engine.tensor_parallel_size=2 engine.data_parallel_size=8 engine.enable_expert_parallel=true",
    "engine.tensor_parallel_size=4 engine.pipeline_parallel_size=3",
    "engine.tensor_parallel_size=4 engine.expert_parallel_size=2",
    "engine.replicas=2 engine.router=round-robin",
    "prefill.replicas=2 decode.tensor_parallel_size=2 decode.max_num_seqs=24",
    "prefill.enforce_eager=true decode.replicas=2 engine.router=prefix-aware",
];
/// Those that both engines have flags for.
const COMMON_SETTINGS: [&str; 12] = [
    "engine.max_num_seqs=5",
    "engine.max_num_batched_tokens=2048",
    "engine.kv_cache_dtype=fp8",
    "engine.mamba_ssm_cache_dtype=bfloat16",
    "engine.enable_prefix_caching=false",
    "engine.async_scheduling=false",
    "engine.block_size=128",
    "engine.stream_interval=2",
    "engine.language_model_only=true",
    "engine.max_pixels=1000000",
    "engine.max_cudagraph_capture_size=40",
    "engine.gpu_memory_utilization=0.75",
];
const VLLM_SETTINGS: [&str; 10] = [
    "engine.policy=priority",
    "engine.watermark=0.1",
    "engine.long_prefill_token_threshold=1500",
    "engine.scheduler_reserve_full_isl=false",
    "engine.kv_cache_memory_bytes=9000000000",
    "engine.num_gpu_blocks_override=1500",
    "engine.kv_offloading_size=12.5",
    "engine.cpu_offload_gb=1.5",
    "engine.cudagraph_mode=piecewise",
    "engine.encoder_cache_size=20000",
];
const SGLANG_SETTINGS: [&str; 10] = [
    "policy.schedule_conservativeness=0.4",
    "policy.enable_mixed_chunk=true",
    "policy.max_prefill_tokens=1000",
    "policy.prefill_max_requests=1",
    "engine.scheduler_recv_interval=3",
    "engine.max_total_tokens=5000",
    "engine.mamba_full_memory_ratio=0.5",
    "engine.max_mamba_cache_size=24",
    "engine.eviction=lfu",
    "engine.cudagraph_mode=full_and_piecewise",
];
/// Those that one engine has no flag for, or neither.
const FLAGLESS_SETTINGS: [&str; 14] = [
    "hardware.gpu=h200",
    "hardware.speedup.gemm=1.5",
    "hardware.link_gb_per_s=100",
    "model.attention_quantization=fp8",
    "engine.preset=vllm-0.26",
    "engine.version=0.20.0",
    "engine.policy=mlfq",
    "engine.router=power-of-two",
    "engine.synthetic_acceptance_length=1.5",
    "engine.watermark=0.2",
    "engine.kv_cache_memory_bytes=7000000000",
    "engine.kv_offloading_size=3.3 engine.preemption_mode=swap storage.size_gib=50 storage.gb_per_s=2",
    "engine.weights_gib=20",
    "engine.cudagraph_mode=none",
];

fn flagged_settings() -> impl Strategy<Value = String> {
    let own = prop_oneof![
        subsequence(&VLLM_SETTINGS, 0..4).prop_map(|own| own.join(" ")),
        subsequence(&SGLANG_SETTINGS, 0..4)
            .prop_map(|own| format!("engine.preset=sglang {}", own.join(" "))),
    ];
    (
        select(&MODELS),
        select(&LAYOUTS),
        subsequence(&COMMON_SETTINGS, 0..6),
        own,
    )
        .prop_map(|(model, layout, common, own)| {
            format!(
                "engine.max_model_len=8192 {layout} {model} {} {own}",
                common.join(" ")
            )
        })
}

/// Its plan and its simulation, but for what is said of its name.
fn outcome(scenario: &Scenario) -> (Value, Vec<twinfer::RequestRecord>) {
    let mut plan = report::plan(&scenario.deploy().unwrap(), None)
        .unwrap()
        .json;
    plan["commands"] = commands_of(&plan).len().into();
    (plan, twinfer::simulate(scenario).unwrap().requests)
}

/// Holds each feasible deployment to the one that is imported from its commands, with their comments or without.
fn assert_round_trips(settings: impl Strategy<Value = String>, keeps_comments: bool) {
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let cases = config.cases;
    let feasible = Cell::new(0);
    let result = TestRunner::new(config).run(&settings, |settings| {
        let builder = with_settings(ScenarioBuilder::new("none"), &format!("{settings} {BRIEF}"));
        let commands = builder
            .build()
            .map_or(Vec::new(), |scenario| scenario.launch_commands());
        if commands.is_empty() {
            return Ok(());
        }
        feasible.set(feasible.get() + 1);
        let lines = commands.iter().map(|line| match line.split_once("  # ") {
            Some((command, _)) if !keeps_comments => command,
            _ => line,
        });
        let imported = twinfer::import::from_text(&Vec::from_iter(lines).join("\n")).unwrap();
        let again = with_settings(
            ScenarioBuilder::from_toml(&imported.to_toml()).unwrap(),
            BRIEF,
        );
        prop_assert_eq!(
            outcome(&again.build().unwrap()),
            outcome(&builder.build().unwrap()),
            "{:#?}",
            commands
        );
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
    println!("{} of {cases} deployments were feasible", feasible.get());
    assert!(3 * feasible.get() > cases);
}

#[test]
fn importing_a_printed_command_gives_the_same_plan_and_simulation() {
    assert_round_trips(flagged_settings(), false);
}

#[test]
fn a_commands_comment_has_all_that_no_flag_sets() {
    let settings = (flagged_settings(), subsequence(&FLAGLESS_SETTINGS, 1..4));
    assert_round_trips(
        settings.prop_map(|(flagged, others)| format!("{flagged} {}", others.join(" "))),
        true,
    );
}

#[test]
fn an_assumed_policy_does_not_get_the_parameters_of_sglangs_flags() {
    let unchunked = "engine.preset=sglang engine.policy=fcfs engine.enable_chunked_prefill=false engine.max_model_len=8192";
    let commands = commands_with("qwen3-8b", unchunked).join("\n");
    let imported = twinfer::import::from_text(&commands).unwrap();
    let scenario = ScenarioBuilder::from_toml(&imported.to_toml())
        .unwrap()
        .build()
        .unwrap();
    assert_eq!(scenario.launch_commands().join("\n"), commands);
}

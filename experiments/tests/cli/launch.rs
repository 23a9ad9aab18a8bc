//! The commands that are printed, and what the engines would refuse.

use std::cell::Cell;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{RngSeed, TestRunner};
use twinfer::{Scenario, ScenarioBuilder, report};

use super::*;

const CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cases");
const BRIEF: &str = "workload.num_prompts=6 workload.input_len=[200,3000] workload.output_len=5 workload.request_rate=50 report.interval=false";

fn commands_of(report: &Value) -> Vec<String> {
    serde_json::from_value(report["commands"].clone()).unwrap()
}

fn winners_commands(case: &str) -> Vec<String> {
    commands_of(&json(&format!("sweep {CASES}/{case}.toml"))["winner"])
}

#[track_caller]
fn assert_has(command: &str, parts: &[&str]) {
    for part in parts {
        assert!(command.contains(part), "`{part}` is not in: {command}");
    }
}

/// `settings` are as `--set` takes them, with spaces between.
pub(super) fn with_settings(mut builder: ScenarioBuilder, settings: &str) -> ScenarioBuilder {
    for setting in settings.split_whitespace() {
        let (key, text) = setting.split_once('=').unwrap();
        let value: toml::Value = text.parse().unwrap_or_else(|_| text.into());
        builder = builder.set(key, value).unwrap();
    }
    builder
}

fn commands_with(model: &str, settings: &str) -> Vec<String> {
    with_settings(ScenarioBuilder::new(model), settings)
        .build()
        .unwrap()
        .launch_commands()
}

#[test]
fn a_command_has_the_format_and_the_pool_that_were_simulated() {
    let [llama, pool, nvfp4] = ["llama-fp8", "pool", "qwen-nvfp4"]
        .map(|case| winners_commands(&format!("launch-drops-quantization/{case}")).concat());
    assert_has(
        &llama,
        &["vllm serve meta-llama/Llama-3.1-70B --quantization fp8 "],
    );
    assert_has(
        &pool,
        &[
            "--block-size 128 --kv-cache-memory-bytes 10000000000 --watermark 0.05 --no-enable-chunked-prefill --no-scheduler-reserve-full-isl",
        ],
    );
    assert_has(
        &nvfp4,
        &[
            "vllm serve nvidia/Qwen3.5-397B-A17B-NVFP4 ",
            "--kv-cache-dtype bfloat16",
        ],
    );
    assert_has(
        &commands_with("qwen3-8b", "model.quantization=int4")[0],
        &["needs a checkpoint in INT4"],
    );
}

#[test]
fn a_command_keeps_float16_and_has_what_its_model_needs() {
    let half = commands_with(
        "qwen3-8b",
        "engine.dtype=half engine.kv_cache_dtype=float16",
    );
    assert_has(&half[0], &["--dtype float16", "--kv-cache-dtype auto"]);
    let kimi = commands_with(
        "kimi-k2.5",
        "hardware.gpu=h200 engine.tensor_parallel_size=8 engine.max_model_len=8192",
    );
    assert_has(&kimi[0], &["--trust-remote-code"]);
    let long = commands_with("qwen3-8b", "engine.max_model_len=131072");
    assert_has(
        &long[0],
        &["VLLM_ALLOW_LONG_MAX_MODEL_LEN=1", "RoPE scaling"],
    );
}

#[test]
fn a_split_deployment_has_a_line_for_each_node_and_one_for_its_router() {
    let [prefill, head, other, router] = &winners_commands("launch-pd/vllm")[..] else {
        panic!("it has three nodes");
    };
    let layout = "VLLM_SSM_CONV_STATE_LAYOUT=DS ";
    assert_has(
        prefill,
        &[
            layout,
            "kv_producer",
            "SIDE_CHANNEL_HOST=$HOST1 ",
            "SIDE_CHANNEL_PORT=5600 ",
            "--port 8001",
        ],
    );
    assert_has(
        head,
        &[
            layout,
            "kv_consumer",
            "SIDE_CHANNEL_PORT=5700 ",
            "--nnodes 2 --node-rank 0 --master-addr $HOST2 --port 8002",
        ],
    );
    assert_has(
        other,
        &[
            layout,
            "SIDE_CHANNEL_HOST=$HOST3 ",
            "--nnodes 2 --node-rank 1 --master-addr $HOST2 --headless",
        ],
    );
    assert_has(
        router,
        &[
            "vllm-router --vllm-pd-disaggregation",
            "--prefill http://$HOST1:8001 --decode http://$HOST2:8002 --port 8000",
        ],
    );

    let lines = winners_commands("launch-pd/sglang");
    assert_has(
        &lines[0],
        &[
            "--disable-decode-cuda-graph --disable-prefill-cuda-graph",
            "bootstrap-port 8998",
            "--port 30100",
        ],
    );
    assert_has(
        &lines[1],
        &[
            "--tp-size 16 --attn-dp-size 4 --ep-size 16 --moe-a2a-backend deepep",
            "--port 30200",
        ],
    );
    assert_has(
        &lines[2],
        &["--nnodes 2 --node-rank 1 --dist-init-addr $HOST2:"],
    );
    assert_has(
        &lines[3],
        &[
            "sglang_router",
            "--prefill http://$HOST1:30100 8998 --decode http://$HOST2:30200",
        ],
    );
    for removed in ["--enable-dp-attention", "--disable-cuda-graph"] {
        assert!(!lines.concat().contains(removed));
    }
}

#[test]
fn workers_share_a_host_on_gpus_and_ports_of_their_own() {
    let lines = commands_with(
        "qwen3-8b",
        "engine.replicas=2 engine.tensor_parallel_size=2",
    );
    assert_has(&lines[0], &["CUDA_VISIBLE_DEVICES=0,1 vllm", "--port 8001"]);
    assert_has(&lines[1], &["CUDA_VISIBLE_DEVICES=2,3 vllm", "--port 8002"]);
    assert_has(
        &lines[2],
        &["--worker-urls http://127.0.0.1:8001 http://127.0.0.1:8002"],
    );
    // A tray of a rack has four GPUs, and two types of GPU share no host.
    assert_has(
        &commands_with(
            "qwen3-8b",
            "hardware.gpu=gb300 engine.tensor_parallel_size=8",
        )[1],
        &["--nnodes 2"],
    );
    assert_has(
        &commands_with("qwen3-8b", "prefill.gpu=h200 decode.gpu=l40s")[1],
        &["on $HOST2"],
    );
}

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

#[test]
fn a_models_path_stays_one_word_of_its_command() {
    let folder = TempDir::new().unwrap();
    let model = folder.path().join("it's; a model");
    std::fs::create_dir(&model).unwrap();
    std::fs::copy(
        format!("{CASES}/quant-kv-scheme/modelopt.json"),
        model.join("config.json"),
    )
    .unwrap();
    let commands = commands_with(
        model.join("config.json").to_str().unwrap(),
        "engine.max_model_len=99 engine.tensor_parallel_size=2",
    );
    assert_eq!(Path::new(&shlex::split(&commands[0]).unwrap()[2]), model);
}

//! The commands that are printed.

use twinfer::ScenarioBuilder;

use super::*;

pub(super) fn commands_of(report: &Value) -> Vec<String> {
    serde_json::from_value(report["commands"].clone()).unwrap()
}

fn winners_commands(case: &str) -> Vec<String> {
    commands_of(&json(&format!("sweep {CASES}/{case}.toml"))["winner"])
}

#[track_caller]
pub(super) fn assert_has(command: &str, parts: &[&str]) {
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

pub(super) fn commands_with(model: &str, settings: &str) -> Vec<String> {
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

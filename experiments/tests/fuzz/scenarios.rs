//! Scenario files, `--set`, and the grid of a sweep.

use proptest::prelude::*;
use proptest::sample::select;
use serde_aux::serde_introspection::serde_introspect;
use twinfer::scenario::{EngineSettings, WorkloadSettings};
use twinfer::{Scenario, ScenarioBuilder, Sweep, report};

use crate::damage::{damaged, edits, value, without_slashes};
use crate::harness::{fuzz, play_start, write};

const FILES: &[&str] = &[
    include_str!("../../src/commands/init.toml"),
    include_str!("../../scenarios/qwen35-h100-pd.toml"),
    include_str!("../../scenarios/qwen35-multimodal.toml"),
    include_str!("../../scenarios/qwen38-gb300.toml"),
    include_str!("../../scenarios/vtc-study.toml"),
    include_str!("../../scenarios/mlfq-study.toml"),
    include_str!("../../scenarios/migration-study.toml"),
    include_str!("../../scenarios/swap-study.toml"),
    r#"model.name = "qwen3.5-27b"
storage = { size_gib = 100, gb_per_s = 6, latency_ms = 0.2, shared = true }
engine = { kv_offloading_size = 20, eviction = "marconi", num_speculative_tokens = 2, replicas = 2 }
slo = { ttft_ms = 500, tpot_ms = 30 }
[workload]
input_len = { distribution = "lognormal", mean = 500, std = 300, max = 4000 }
output_len = { distribution = "empirical", values = [2, 9], weights = [1, 3] }
turns = { distribution = "zipf", exponent = 1.2, max = 5 }
think_time_s = { distribution = "exponential", mean = 2 }
rate_schedule = [[0, 2], [60, 8], [90, 0]]
rate_ramp = true
prediction_error = 0.5
[[workload.classes]]
name = "chat"
prefix_len = 100
num_prefixes = 3
slo = { ttft_ms = 300 }
[[workload.classes]]
name = "batch"
input_len = { distribution = "normal", mean = 900, std = 50 }
request_rate = 4
burstiness = 0.5
duration_s = 30
warmup_s = 1
timeout_s = 20
"#,
];
const SWEEP: &str = r#"model.name = "qwen3-8b"
workload = { input_len = 30, output_len = 3 }
slo.ttft_ms = 100
[sweep]
seeds = 2
attainment = 0.9
"engine.policy" = ["fcfs", "sjf"]
workload.request_rate = [5, 10.5]
[[sweep.points]]
engine = { max_num_seqs = 4, block_size = 16 }
"#;

const OTHER_KEYS: &str = "slo.ttft_ms slo.tpot_ms slo.e2el_ms model.quantization model.experts_quantization \
    hardware.linked_gpus hardware.link_gb_per_s hardware.network_gb_per_s hardware.pcie_gb_per_s \
    hardware.host_gb_per_s hardware.host_tflops \
    hardware.transfer_gb_per_s hardware.transfer_latency_ms storage.size_gib storage.gb_per_s storage.latency_ms \
    prefill.replicas decode.replicas prefill.block_size decode.max_model_len workload.input_len.mean \
    workload.turns.max workload.classes.chat.request_rate workload.classes.chat.slo.ttft_ms";
/// Settings that open other paths than numbers alone do.
const CHOICES: &str = "engine.preset=sglang engine.preset=vllm-0.26 engine.policy=priority engine.policy=slo-aware \
    engine.policy=delayed-prefill engine.policy=vtc engine.policy=sjf engine.policy=mlfq engine.policy=edf \
    engine.policy=longest-prefix engine.router=prefix-aware engine.router=llumnix engine.router=power-of-two \
    engine.eviction=lfu engine.eviction=pin engine.preemption_mode=swap engine.enable_expert_parallel=true \
    engine.enable_chunked_prefill=false engine.enable_prefix_caching=false engine.async_scheduling=false \
    engine.cpu_offload_mode=compute model.experts_quantization=q4_k \
    engine.enforce_eager=true model.name=gpt-oss-20b model.name=deepseek-v3 hardware.gpu=gb300";
/// Each key with the setting that gives it a meaning.
const PARAMETERS: &[(&str, &str)] = &[
    ("engine.policy=sglang", "policy.schedule_conservativeness"),
    ("engine.policy=delayed-prefill", "policy.delay_factor"),
    ("engine.policy=delayed-prefill", "policy.delay_ms"),
    ("engine.policy=slo-aware", "policy.ttft_ms"),
    ("engine.policy=slo-aware", "policy.tpot_ms"),
    ("engine.policy=slo-aware", "policy.aim"),
    ("engine.policy=vtc", "policy.input_cost"),
    ("engine.policy=vtc", "policy.weights.chat"),
    ("engine.policy=mlfq", "policy.quantum_ms"),
    ("engine.policy=mlfq", "policy.starvation_ms"),
    ("engine.policy=longest-prefix", "policy.window"),
    ("engine.router=prefix-aware", "router.max_imbalance"),
    ("engine.router=llumnix", "router.interval_ms"),
    ("engine.router=llumnix", "router.source_freeness"),
    ("engine.eviction=marconi", "eviction.alpha"),
    ("engine.eviction=pin", "eviction.ttl_s"),
];

/// Errors in the syntax name the file, and the others their key.
const PLACES: &[&str] = &[
    "scenario.toml",
    "[hardware]",
    "[sweep]",
    "the trace",
    "cannot read",
];

fn without_comments(text: &str) -> String {
    let lines = text.lines().filter_map(|line| line.split('#').next());
    Vec::from_iter(lines.filter(|line| !line.is_empty())).join("\n")
}

/// A resolved scenario gives itself again.
fn check_round_trip(scenario: &Scenario) -> twinfer::Result<()> {
    let text = scenario.to_toml()?;
    let again = ScenarioBuilder::from_toml(&text).and_then(|builder| builder.build());
    assert_eq!(again.unwrap().to_toml()?, text);
    Ok(())
}

#[test]
fn a_scenario_file_is_refused_or_played_and_written_again() {
    fuzz(
        "scenarios",
        (select(FILES), edits()),
        PLACES,
        |folder, (valid, edits)| {
            let text = without_slashes(damaged(&without_comments(valid), &edits));
            let scenario = Scenario::load(write(folder, "scenario.toml", text))?;
            check_round_trip(&scenario)?;
            play_start(&scenario)
        },
    );
}

/// One `KEY=VALUE` to a line.
fn setting() -> impl Strategy<Value = String> {
    let engine = serde_introspect::<EngineSettings>().iter();
    let workload = serde_introspect::<WorkloadSettings>().iter();
    let mut keys = Vec::from_iter(OTHER_KEYS.split(' ').map(String::from));
    keys.extend(engine.map(|key| format!("engine.{key}")));
    keys.extend(workload.map(|key| format!("workload.{key}")));
    prop_oneof![
        2 => (select(keys), value()).prop_map(|(key, value)| format!("{key}={value}")),
        1 => (select(PARAMETERS), value()).prop_map(|((choice, key), value)| format!("{choice}\n{key}={value}")),
        1 => select(Vec::from_iter(CHOICES.split(' '))).prop_map(String::from),
    ]
}

#[test]
fn settings_are_refused_or_played_and_written_again() {
    let inputs = (select(FILES), prop::collection::vec(setting(), 1..=3));
    fuzz("settings", inputs, PLACES, |folder, (valid, settings)| {
        let settings = settings.join("\n");
        write(folder, "settings.txt", &settings);
        let mut builder = ScenarioBuilder::load(write(folder, "scenario.toml", valid))?;
        for setting in settings.lines() {
            let (key, text) = setting.split_once('=').unwrap();
            let value: toml::Value = text.parse().unwrap_or_else(|_| text.into());
            builder = builder.set(key, value)?;
        }
        let scenario = builder.build()?;
        check_round_trip(&scenario)?;
        play_start(&scenario)
    });
}

#[test]
fn a_sweep_is_refused_or_run() {
    fuzz("sweeps", edits(), PLACES, |folder, edits| {
        let text = without_slashes(damaged(SWEEP, &edits));
        let builder = ScenarioBuilder::load(write(folder, "scenario.toml", text))?
            .set("workload.num_prompts", 2)?
            .set("workload.max_tokens", 4)?
            .set("report.interval", false)?;
        report::sweep(&Sweep::new(builder).run()?, None).map(drop)
    });
}

//! Routed experts that stay on the host, and are computed there.

use super::real::checkpoint;
use super::*;

/// It is less than one layer's experts.
const ONE_LAYER: &str = "engine.cpu_offload_gb=1e-6";
const ALL_LAYERS: &str = "engine.cpu_offload_gb=inf";

fn hybrid_moe() -> String {
    format!("{}/model-00001-of-00003.gguf", checkpoint("gguf-moe"))
}

fn assert_tokens_stay_the_same(backend: &str, offloads: &[&str]) {
    let expected = read_json(format!("{}/expected.json", checkpoint("gguf-moe")));
    let case = &expected["cases"][1];
    let prompt = case["input_ids"].to_string().replace(['[', ']'], "");
    for settings in offloads {
        let answer = json(&format!(
            "generate --model {} --backend {backend} --dtype float32 --token-ids {prompt} --max-tokens 8 --ignore-eos {}",
            hybrid_moe(),
            set(settings)
        ));
        let tokens = answer["token_ids"].as_array().unwrap();
        assert_eq!(
            tokens[..],
            case["greedy"].as_array().unwrap()[..8],
            "{settings}"
        );
    }
}

#[test]
fn offloading_changes_no_token() {
    let with_ranks_and_drafts =
        format!("{ALL_LAYERS} engine.tensor_parallel_size=2 engine.num_speculative_tokens=2");
    let shared_out =
        format!("{ONE_LAYER} engine.tensor_parallel_size=2 engine.enable_expert_parallel=true");
    assert_tokens_stay_the_same(
        "reference",
        &[ONE_LAYER, &with_ranks_and_drafts, &shared_out],
    );
}

#[test]
#[ignore = "needs g++"]
fn offloading_changes_no_token_on_the_emulated_gpu() {
    assert_tokens_stay_the_same("cuda-emulated", &["", ONE_LAYER, ALL_LAYERS]);
}

#[test]
fn the_plan_gives_the_bytes_on_each_side_and_the_device_loads_only_its_own() {
    let scenario = |offload: &str| {
        let model = hybrid_moe();
        set(&format!(
            "model.name={model} engine.cpu_offload_mode=compute {offload} workload.num_prompts=1 workload.input_len=4 workload.output_len=2"
        ))
    };
    let whole = json(&format!("plan smollm2-cpu {}", scenario("")));
    let mut offloaded = 0.0;
    for (offload, layers) in [(ONE_LAYER, 1), (ALL_LAYERS, 2)] {
        let plan = json(&format!("plan smollm2-cpu {}", scenario(offload)));
        assert_eq!(plan["host_expert_layers"], layers);
        assert!(number(&plan["offloaded_bytes"]) > offloaded);
        offloaded = number(&plan["offloaded_bytes"]);
        assert_eq!(
            number(&plan["weights_bytes"]) + offloaded,
            number(&whole["weights_bytes"])
        );

        let run = json(&format!("run smollm2-cpu {}", scenario(offload)));
        assert_eq!(run["loaded_bytes"][0], plan["weights_bytes_by_rank"]);
    }
}

/// A decode reads 8 experts in each of 40 layers, at 4.5 bits to a weight.
#[test]
fn a_simulated_host_is_bound_by_its_own_memory_and_not_by_pcie() {
    let itl_ms = |settings: &str| {
        let common = "model.name=qwen3.5-35b-a3b model.experts_quantization=q4_k engine.cpu_offload_gb=inf \
                      workload.num_prompts=2 workload.max_concurrency=1 hardware.pcie_gb_per_s=4";
        let summary = json(&format!(
            "simulate llama8b-h100 {}",
            set(&format!("{common} {settings}"))
        ));
        number(&summary["median_itl_ms"])
    };
    let megabytes = 40.0 * 8.0 * 3.0 * 512.0 * 2048.0 * 4.5 / 8e6;
    for host_gb_per_s in [10.0, 20.0] {
        let computed = itl_ms(&format!(
            "engine.cpu_offload_mode=compute hardware.host_gb_per_s={host_gb_per_s}"
        ));
        let reading = megabytes / host_gb_per_s;
        assert!((reading..1.7 * reading).contains(&computed), "{computed}");
    }
    assert!(itl_ms("") > megabytes / 4.0);
}

#[test]
fn a_real_run_refuses_copies_and_a_model_without_experts() {
    let generate = |model: &str, settings: &str| {
        format!("generate --model {model} --token-ids 1 {}", set(settings))
    };
    let copying = format!("{ONE_LAYER} engine.cpu_offload_mode=copy");
    assert_refused(
        &generate(&hybrid_moe(), &copying),
        &["cpu_offload_mode", "only simulated"],
    );
    assert_refused(
        &generate(&checkpoint("llama"), ONE_LAYER),
        &["cpu_offload_gb", "routed experts"],
    );
}

//! Published models and checkpoints: their sizes, their caches, and what the commands make of them.

use super::*;

fn plan_of_case(scenario: &str, options: &str) -> Value {
    let cases = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases");
    json(&format!(
        "plan {} {options}",
        cases.join(scenario).display()
    ))
}

/// The plan of a model with no other settings than these.
fn plan_of(model: &str, settings: &str) -> Value {
    let folder = TempDir::new().unwrap();
    let scenario = write(&folder, "a.toml", format!("model.name = '{model}'"));
    json(&format!("plan {scenario} {}", set(settings)))
}

#[test]
fn quantised_checkpoints_weigh_what_their_metadata_says() {
    for (scenario, gib) in [
        ("quant-mixed-precision/scenario.toml", 4.02),
        ("quant-gptq-exclusions/gptq.toml", 26.50),
        ("quant-gptq-exclusions/awq.toml", 21.26),
    ] {
        assert_near(&plan_of_case(scenario, "")["weights_gib"], gib, 0.005 / gib);
    }
}

#[test]
fn a_checkpoints_kv_scheme_halves_its_blocks() {
    for (scenario, bytes) in [
        ("quant-kv-scheme/modelopt.toml", 3_145_728),
        ("quant-kv-scheme/compressed-tensors.toml", 4_194_304),
    ] {
        assert_eq!(plan_of_case(scenario, "")["block_bytes"], bytes);
        let in_bf16 = plan_of_case(scenario, &set("engine.kv_cache_dtype=bfloat16"));
        assert_eq!(in_bf16["block_bytes"], 2 * bytes);
    }
}

#[test]
fn a_file_beside_the_config_states_the_quantisation_of_that_config_alone() {
    let config = std::fs::read(format!("{}/config.json", real::checkpoint("llama"))).unwrap();
    let scheme = r#"{"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}"#;
    let folder = TempDir::new().unwrap();
    let [_, named, plain] =
        ["config.json", "named.json", "plain.json"].map(|name| write(&folder, name, &config));
    write(&folder, "hf_quant_config.json", scheme);
    write(&folder, "named.hf_quant_config.json", scheme);
    let whole_folder = folder.path().display().to_string();
    let kv_formats =
        [whole_folder, named, plain].map(|model| plan_of(&model, "")["kv_cache_dtype"].take());
    assert_eq!(kv_formats, ["fp8_e4m3", "fp8_e4m3", "bfloat16"]);
}

#[test]
fn vllm_gives_an_a100_the_token_budget_of_a_small_gpu() {
    let budget = |gpu: &str| {
        let scenario = twinfer::ScenarioBuilder::new("qwen3-8b").set("hardware.gpu", gpu);
        scenario
            .unwrap()
            .build()
            .unwrap()
            .engine()
            .max_num_batched_tokens
    };
    assert_eq!(["a100", "h100"].map(budget), [2048, 8192]);
}

/// Windows of 128 tokens in half the layers leave room for nearly twice the requests.
#[test]
fn sliding_windows_let_more_long_requests_run() {
    let peak = |settings: &str| {
        let model = "model.name=gpt-oss-20b engine.kv_cache_memory_bytes=4000000000 engine.max_model_len=8192";
        let load = "workload.input_len=4000 workload.output_len=2000 workload.num_prompts=60 workload.request_rate=inf";
        let summary = json(&format!(
            "simulate llama8b-h100 {}",
            set(&format!("{model} {load} {settings}"))
        ));
        assert_eq!(summary["completed"], 60);
        number(&summary["peak_running"])
    };
    let ratio = peak("") / peak("engine.disable_hybrid_kv_cache_manager=true");
    assert!((1.7..2.0).contains(&ratio), "{ratio}");
}

#[test]
fn the_real_engine_refuses_by_name_what_it_can_only_simulate() {
    for (model, family) in [
        ("openai/gpt-oss-20b", "gpt-oss"),
        ("gemma-3-27b", "Gemma 3"),
        ("deepseek-r1", "DeepSeek"),
        ("kimi-k2.5", "Kimi-K2"),
        ("minimax-m2.5", "MiniMax-M2"),
    ] {
        assert_refused(
            &format!("generate --model {model} --token-ids 1"),
            &[family, "only be simulated"],
        );
    }
}

/// The checkpoint's window has 256 tokens.
#[test]
fn mistral_runs_within_its_window_and_is_refused_beyond() {
    let folder = real::checkpoint("mistral");
    real::assert_generates(&folder, "", [2]);
    let line = format!("generate --model {folder} --token-ids 1 --max-tokens 300");
    assert_refused(&line, &["sliding window", "256"]);
    let workload = "workload.num_prompts=2 workload.input_len=8 workload.output_len=2";
    let run = json(&format!(
        "run {}",
        set(&format!("model.name={folder} {workload}"))
    ));
    assert_eq!(run["completed"], 2);
}

#[test]
#[ignore = "needs TWINFER_REFERENCE_DIR"]
fn configs_and_presets_have_the_published_sizes() {
    let folder = TempDir::new().unwrap();
    let large_gpu = write(
        &folder,
        "gpu.toml",
        "like = 'h100'\nmemory.total_gib = 4000",
    );
    let settings = format!(
        "hardware.gpu={large_gpu} engine.language_model_only=true engine.kv_cache_dtype=bfloat16"
    );
    let rows = csv_rows(reference("data/models-more/sizes.csv"));
    assert_eq!(rows.len(), 16);
    for row in rows {
        let figure = |column: &str| row[column].parse::<f64>().unwrap();
        let file = reference("data/models-more")
            .join(&row["config"])
            .display()
            .to_string();
        let id = row["config"].trim_end_matches(".json").replace("--", "/");
        for model in [file, id] {
            let plan = plan_of(
                &model,
                &format!("{settings} engine.disable_hybrid_kv_cache_manager=true"),
            );
            assert_near(&plan["parameters"], figure("total_params"), 1e-3);
            assert_near(&plan["active_parameters"], figure("active_params"), 1e-3);
            assert_near(&plan["weights_bytes"], figure("weight_bytes"), 1e-3);
            let per_token = figure("kv_bytes_per_token") + figure("window_kv_bytes_per_token");
            assert_near(
                &plan["block_bytes"],
                per_token * number(&plan["block_size"]),
                0.0,
            );
        }
    }
}

#[test]
#[ignore = "needs TWINFER_REFERENCE_DIR"]
fn pools_and_weights_are_those_of_public_start_up_logs() {
    let rows = csv_rows(reference("data/serving/startup_logs_more.csv"));
    let modelled = rows
        .iter()
        .filter(|row| !row["config"].is_empty() && row["dcp"] == "1");
    assert_eq!(modelled.clone().count(), 8);
    for row in modelled {
        let logged = |column: &str| row[column].parse::<f64>().ok();
        let bytes = logged("available_kv_gib").unwrap() * f64::from(1 << 30);
        let mut settings = format!(
            "hardware.gpu=h200 engine.preset=vllm-0.26 engine.tensor_parallel_size={} engine.kv_cache_memory_bytes={bytes:.0}",
            row["tp"]
        );
        if let Some(context) = logged("max_model_len") {
            settings += &format!(" engine.max_model_len={context}");
        }
        // Scheduling was synchronous by default before vLLM 0.14.
        settings += &format!(" engine.async_scheduling={}", row["version"] != "0.11.2");
        let config = reference("data/models-more").join(&row["config"]);
        let plan = plan_of(&config.display().to_string(), &settings);

        assert_near(
            &plan["legacy_kv_cache_tokens"],
            logged("kv_tokens").unwrap(),
            0.01,
        );
        if let Some(concurrency) = logged("max_concurrency") {
            // The log has two decimals.
            assert_near(
                &plan["max_concurrency"],
                concurrency,
                0.01 + 0.005 / concurrency,
            );
        }
        // vLLM up to 0.19 padded gpt-oss's experts.
        if let Some(gib) = logged("weights_gib").filter(|_| !row["model"].starts_with("gpt-oss")) {
            assert_near(&plan["weights_gib"], gib, 0.01);
        }
    }
}

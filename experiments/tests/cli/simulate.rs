use super::*;

fn llama(settings: &str) -> Value {
    json(&format!(
        "simulate llama8b-h100 {}{}",
        set("workload.num_prompts=200"),
        set(settings)
    ))
}

#[test]
fn the_built_in_scenario_prints_a_report_or_one_json_object() {
    let (code, text, stderr) = process("simulate");
    assert!(
        code == 0 && stderr.is_empty() && text.contains("TTFT") && text.contains("8 x H100"),
        "{text}{stderr}"
    );
    let summary: Value = serde_json::from_str(&process("simulate --json").1).unwrap();
    assert_eq!(
        [
            &summary["completed"],
            &summary["total_output_tokens"],
            &summary["num_gpus"]
        ],
        [1000, 256_000, 8]
    );
    assert_near(
        &summary["output_throughput"],
        256_000.0 / number(&summary["duration"]),
        1e-12,
    );
    assert_near(
        &summary["mean_itl_ms"],
        number(&summary["mean_tpot_ms"]),
        1e-6,
    );
}

#[test]
fn a_seed_repeats_and_another_differs() {
    let run = |seed: u32| {
        llama(&format!(
            "workload.input_len=[10,3000] workload.burstiness=0.3 workload.seed={seed}"
        ))
    };
    assert_eq!(run(1), run(1));
    assert_ne!(run(1)["total_input_tokens"], run(2)["total_input_tokens"]);
}

#[test]
fn a_closed_loop_keeps_its_clients_busy() {
    let summary = llama("workload.request_rate=inf workload.max_concurrency=8");
    assert_eq!(summary["peak_running"], 8);
    assert_near(
        &summary["request_throughput"],
        8e3 / number(&summary["mean_e2el_ms"]),
        0.01,
    );
}

#[test]
fn arrivals_keep_their_rate_and_bursts_cost_latency() {
    let [even, bursty] = ["inf", "0.1"].map(|shape| {
        llama(&format!(
            "workload.burstiness={shape} workload.rate_multiplier=0.5"
        ))
    });
    assert_near(
        &even["duration"],
        40.0 + number(&even["mean_e2el_ms"]) / 1e3,
        0.01,
    );
    assert!(number(&bursty["p99_ttft_ms"]) > 2.0 * number(&even["p99_ttft_ms"]));
}

#[test]
fn a_lone_decode_of_llama_8b_is_bound_by_reading_its_weights() {
    let tpot = number(&llama("workload.request_rate=0.01")["median_tpot_ms"]);
    let reading = 15.0e9 / 3.35e12 * 1e3;
    assert!(reading < tpot && tpot < 1.7 * reading, "{tpot}");
}

#[test]
fn async_scheduling_and_graphs_hide_the_host() {
    let tpot =
        |settings: &str| number(&json(&format!("simulate {}", set(settings)))["median_itl_ms"]);
    let light = "workload.num_prompts=5 workload.max_concurrency=1";
    assert!(tpot(light) < tpot(&format!("{light} engine.async_scheduling=false")));
    assert!(2.0 * tpot(light) < tpot(&format!("{light} engine.enforce_eager=true")));
}

#[test]
fn a_request_stops_where_the_workload_says_whatever_max_tokens_allows() {
    assert_eq!(
        llama("workload.max_tokens=4096")["total_output_tokens"],
        200 * 256
    );
    assert_eq!(
        llama("workload.max_tokens=10")["total_output_tokens"],
        200 * 10
    );
}

/// vLLM issue 40696.
#[test]
fn a_hybrid_hits_only_whole_blocks_of_a_repeated_prompt() {
    for (length, rate) in [(480, 0.0), (552, 0.95), (979, 0.54)] {
        let settings = format!(
            "model.quantization=bf16 engine.preset=vllm-0.26 engine.kv_cache_dtype=auto engine.enable_prefix_caching=true \
             model.name=qwen3.5-35b-a3b engine.tensor_parallel_size=4 workload.num_prompts=200 workload.output_len=4 \
             workload.max_concurrency=1 workload.input_len={length} workload.prefix_len={length}"
        );
        assert_eq!(json(&format!("plan {}", set(&settings)))["block_size"], 528);
        assert_near(
            &json(&format!("simulate {}", set(&settings)))["prefix_hit_rate"],
            rate,
            0.01,
        );
    }
}

/// dynamo issue 11726, vLLM issue 49064 and SGLang issue 38846.
#[test]
fn only_as_many_run_as_their_gdn_states_fit_and_the_report_says_so() {
    for preset in ["vllm", "vllm-0.26", "sglang"] {
        let settings = "engine.max_num_seqs=2048 workload.num_prompts=2000 workload.input_len=64 workload.output_len=64";
        let summary = json(&format!(
            "simulate {}",
            set(&format!(
                "{settings} workload.request_rate=inf engine.preset={preset}"
            ))
        ));
        assert_eq!(
            (&summary["completed"], &summary["limit"]),
            (&2000.into(), &"gdn_state".into())
        );
        assert_eq!(
            summary["peak_running"], summary["requests_that_fit"],
            "{preset}"
        );
        assert!(number(&summary["peak_running"]) < 1000.0);
    }
}

#[test]
fn out_holds_a_scenario_that_repeats_the_run_and_a_timeline_of_every_step() {
    let folder = TempDir::new().unwrap();
    let out = folder.path().display();
    let summary = json(&format!(
        "simulate --out {out} {}",
        set("workload.num_prompts=20 engine.preset=sglang")
    ));
    assert_eq!(read_json(folder.path().join("summary.json")), summary);
    assert_eq!(
        json(&format!("simulate {out}/resolved-scenario.toml")),
        summary
    );
    assert_eq!(csv_rows(folder.path().join("requests.csv")).len(), 20);
    assert_eq!(
        json(&format!("simulate --set workload.trace={out}/requests.csv"))["total_output_tokens"],
        20 * 256
    );

    let timeline = read_json(folder.path().join("timeline.json"));
    let steps: Vec<&Value> = timeline["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|event| event["ph"] == "X")
        .collect();
    assert_eq!(steps.len(), summary["steps"]);
    assert!(steps.windows(2).all(
        |pair| number(&pair[0]["ts"]) + number(&pair[0]["dur"]) < number(&pair[1]["ts"]) + 1e-3
    ));
}

#[test]
fn a_policy_from_outside_takes_its_parameters_and_may_ask_the_cost_model() {
    use twinfer::{Policy, Step};

    #[derive(serde::Deserialize)]
    struct Capped {
        millis: f64,
    }
    impl Policy for Capped {
        fn plan(&mut self, step: &mut Step) {
            step.advance_running(self);
            while let Some(id) = step.head().map(|head| head.id())
                && (step.is_empty() || step.estimate(&step.shape()).millis() < self.millis)
                && step.admit(id, u32::MAX).is_ok()
            {}
        }
    }
    let app = twinfer::App::new().policy::<Capped>("capped");
    let run = |policy: &str| {
        let settings = format!(
            "engine.policy=capped workload.num_prompts=100 workload.request_rate=inf {policy}"
        );
        app.call(format!("simulate llama8b-h100 {}", set(&settings)).split_whitespace())
    };
    assert!(
        number(&run("policy.millis=30").unwrap()["p99_itl_ms"])
            < 0.5 * number(&run("policy.millis=999").unwrap()["p99_itl_ms"])
    );
    assert!(format!("{:#}", run("policy.milis=30").unwrap_err()).contains("did you mean `millis`"));
    assert!(format!("{:#}", run("").unwrap_err()).contains("missing field `millis`"));
}

#[test]
fn logs_go_to_stderr_when_a_flag_or_rust_log_asks_for_them() {
    let stderr = |flag: &str, rust_log: &str| {
        let settings = set("workload.num_prompts=2 engine.max_model_len=200000");
        let mut command = command(&format!("simulate llama8b-h100 --json {settings} {flag}"));
        let output = command.env("RUST_LOG", rust_log).output().unwrap();
        assert!(serde_json::from_slice::<Value>(&output.stdout).is_ok());
        let text = String::from_utf8(output.stderr).unwrap();
        [
            "warning: max_model_len",
            "INFO twinfer::",
            "DEBUG twinfer_model",
        ]
        .map(|words| text.contains(words))
    };
    assert_eq!(stderr("", ""), [true, false, false]);
    assert_eq!(stderr("-v", ""), [true, true, false]);
    assert_eq!(stderr("-vv", ""), [true, true, true]);
    assert_eq!(stderr("", "twinfer_model=debug"), [true, false, true]);
    assert_eq!(stderr("", "error"), [false, false, false]);
    assert_eq!(stderr("-v", "debug"), [true, true, true]);
    assert_eq!(stderr("-v", "error"), [true, true, false]);
}

#[test]
fn the_front_end_streams_only_so_many_tokens_a_second() {
    let throughput = |interval: u32| {
        let load = set(
            "model.name=qwen3-0.6b workload.input_len=8 workload.request_rate=inf workload.max_concurrency=500 workload.num_prompts=1500",
        );
        json(&format!(
            "simulate llama8b-h100{load} --set engine.stream_interval={interval}"
        ))["output_throughput"]
            .take()
    };
    let limit = 1e6
        / twinfer::scenario::load_profile("h100")
            .unwrap()
            .host("vllm")
            .stream_micros;
    assert_near(&throughput(1), limit, 0.05);
    assert!(number(&throughput(20)) > 1.5 * limit);
}

use super::*;

fn simulate(scenario: &str, settings: &str) -> Value {
    json(&format!("simulate {scenario}{}", set(settings)))
}

/// A small hybrid MoE that fits one GPU.
fn small(settings: &str) -> Value {
    simulate(
        "qwen35-h100",
        &format!(
            "model.name=qwen3.5-35b-a3b engine.tensor_parallel_size=1 workload.num_prompts=60 {settings}"
        ),
    )
}

#[test]
fn the_published_deployments_simulate_and_split_ones_name_their_bottleneck() {
    assert_eq!(
        simulate("qwen35-multimodal", "workload.num_prompts=30")["completed"],
        30
    );
    for (name, gpus) in [("qwen35-h100-pd", 32), ("qwen38-gb300", 32)] {
        let summary = simulate(name, "workload.num_prompts=40");
        assert_eq!(
            [
                &summary["completed"],
                &summary["transfer"]["count"],
                &summary["num_gpus"]
            ],
            [40, 40, gpus]
        );
        assert!(
            ["prefill", "decode"]
                .iter()
                .all(|role| (0.01..=1.0).contains(&number(&summary["roles"][role]["utilization"])))
        );
    }
    for (bottleneck, settings) in [
        ("prefill", "workload.input_len=30000 workload.output_len=8"),
        ("decode", "decode.max_num_seqs=4 workload.output_len=1000"),
        ("transfer", "hardware.transfer_gb_per_s=0.01"),
    ] {
        for preset in [
            "vllm",
            "sglang --set router.seed=1 --set engine.router=power-of-two",
        ] {
            let line = format!(
                "simulate qwen35-h100-pd {} --set engine.policy=sglang --set engine.preset={preset}",
                set(settings)
            );
            assert_eq!(
                json(&format!("{line} --set workload.max_concurrency=32"))["bottleneck"],
                bottleneck,
                "{line}"
            );
        }
    }
}

#[test]
fn a_transfer_takes_its_bytes_over_the_links_plus_the_latency() {
    let summary = simulate(
        "qwen35-h100-pd",
        "workload.max_concurrency=1 hardware.transfer_latency_ms=2 hardware.transfer_gb_per_s=10",
    );
    let per_gpu = 4095.0 * 15.0 * 1024.0 + 45.0 * 533_504.0;
    assert_near(&summary["transfer"]["mean_ms"], 2.0 + per_gpu / 10e6, 1e-3);
}

#[test]
fn every_feature_combines_with_every_other() {
    let features = [
        "engine.replicas=2 engine.router=prefix-aware workload.prefix_len=900",
        "engine.data_parallel_size=2",
        "engine.enable_expert_parallel=true engine.tensor_parallel_size=2",
        "engine.pipeline_parallel_size=3",
        "engine.num_speculative_tokens=2",
        "prefill.replicas=1 decode.policy=delayed-prefill",
        "workload.images_per_prompt=[0,3] workload.frames_per_prompt=[0,5] engine.cpu_offload_gb=2",
        "engine.preset=sglang engine.scheduler_recv_interval=5",
    ];
    for chosen in 0..1 << features.len() {
        let settings: Vec<&str> = (0..features.len())
            .filter(|bit| chosen >> bit & 1 == 1)
            .map(|bit| features[bit])
            .collect();
        let summary = small(&format!(
            "workload.num_prompts=8 workload.output_len=[1,12] workload.max_tokens=20 {}",
            settings.join(" ")
        ));
        assert_eq!(summary["completed"], 8, "{settings:?}");
    }
}

/// SGLang issue 30033.
#[test]
fn idle_ranks_step_with_a_busy_one_and_a_prefill_on_one_stalls_them_all() {
    #[derive(serde::Deserialize)]
    struct First;
    impl twinfer::Router for First {
        fn route(&mut self, _: &twinfer::NewRequest, _: &twinfer::Workers) -> usize {
            0
        }
    }
    let line = format!(
        "simulate {}",
        set(
            "engine.tensor_parallel_size=1 engine.data_parallel_size=8 model.name=qwen3.5-35b-a3b engine.router=first workload.num_prompts=30"
        )
    );
    let lopsided = twinfer::App::new()
        .router::<First>("first")
        .call(line.split_whitespace())
        .unwrap();
    assert!(
        lopsided["completed"] == 30
            && number(&lopsided["roles"]["combined"]["utilization"]) <= 0.125
    );

    let load = "workload.max_concurrency=2 workload.request_rate=inf workload.input_len=8000 workload.output_len=[10,40]";
    let [apart, together] = ["replicas", "data_parallel_size"]
        .map(|key| number(&small(&format!("{load} engine.{key}=2"))["p99_itl_ms"]));
    assert!(together > 5.0 * apart, "{together} {apart}");
}

#[test]
fn a_pipeline_overlaps_prefill_chunks_and_does_not_speed_one_decode() {
    let long = "workload.input_len=60000 workload.max_concurrency=1 workload.num_prompts=2 engine.max_num_batched_tokens=4096";
    let [one, four] =
        [1, 4].map(|stages| small(&format!("{long} engine.pipeline_parallel_size={stages}")));
    assert!(number(&four["mean_ttft_ms"]) < 0.5 * number(&one["mean_ttft_ms"]));
    assert!(number(&four["mean_tpot_ms"]) > number(&one["mean_tpot_ms"]));
}

#[test]
fn routers_spread_load_and_the_prefix_aware_one_hits_more() {
    let run = |router: &str| {
        let workload = "workload.num_prompts=400 workload.request_rate=20 workload.prefix_len=1000 workload.num_prefixes=60";
        simulate(
            "llama8b-h100",
            &format!("{workload} engine.replicas=8 engine.router={router}"),
        )
    };
    let aware = number(&run("prefix-aware")["prefix_hit_rate"]);
    for router in ["round-robin", "least-loaded", "power-of-two"] {
        let summary = run(router);
        assert!(
            number(&summary["peak_running"]) < 12.0
                && number(&summary["prefix_hit_rate"]) < 0.6 * aware,
            "{router}"
        );
    }
}

/// vLLM issue 55533.
#[test]
fn drafts_are_accepted_as_measured_and_cost_concurrency() {
    let drafting = small("engine.num_speculative_tokens=3");
    assert_near(&drafting["spec_decode_acceptance_length"], 2.9, 0.03);
    assert!(number(&drafting["mean_tpot_ms"]) < 0.7 * number(&small("")["mean_tpot_ms"]));
    let forced = |length: f64| {
        small(&format!(
            "engine.num_speculative_tokens=3 engine.synthetic_acceptance_length={length}"
        ))
    };
    assert_near(&forced(2.0)["spec_decode_acceptance_length"], 2.0, 0.03);
    assert!(number(&forced(1.0)["mean_tpot_ms"]) > number(&small("")["mean_tpot_ms"]));

    let tight = "engine.num_gpu_blocks_override=101 workload.request_rate=inf workload.input_len=64 engine.max_model_len=2000";
    assert_eq!(
        [0, 3].map(|k| {
            small(&format!("{tight} engine.num_speculative_tokens={k}"))["peak_running"].clone()
        }),
        [25, 7]
    );
}

#[test]
fn images_become_tokens_cost_encoder_time_and_are_cached_and_limited() {
    let run = |settings: &str| {
        simulate(
            "qwen35-multimodal",
            &format!("workload.num_prompts=20 workload.images_per_prompt=2 {settings}"),
        )
    };
    let encoder =
        |summary: &Value| number(&summary["roles"]["combined"]["step_time_shares"]["encoder"]);
    let (fresh, repeated) = (
        run("workload.num_distinct_images=9999"),
        run("workload.num_distinct_images=2"),
    );
    assert_eq!(fresh["total_input_tokens"], 20 * (256 + 2 * 198));
    assert!(encoder(&repeated) > 0.0 && encoder(&repeated) < 0.2 * encoder(&fresh));
    assert!(
        encoder(&run(
            "workload.num_distinct_images=2 engine.encoder_cache_size=1"
        )) > 2.0 * encoder(&repeated)
    );
    assert_eq!(
        run("workload.image_size=[3000,3000]")["total_input_tokens"],
        fresh["total_input_tokens"]
    );
    assert_eq!(
        run("workload.images_per_prompt=0 workload.frames_per_prompt=32")["total_input_tokens"],
        20 * (256 + 16 * 198)
    );
    for over in [
        "workload.images_per_prompt=9",
        "workload.frames_per_prompt=33",
    ] {
        assert!(
            run(over)["failure_reasons"]
                .to_string()
                .contains("limit_images_per_prompt")
        );
    }
}

#[test]
fn offloaded_experts_fit_a_small_card_of_the_users_and_are_bound_by_pcie() {
    let folder = TempDir::new().unwrap();
    let card = "like = 'h100'\n[device]\nname = 'small'\nmemory_gb_per_s = 1000\nbf16_tflops = 165\npcie_gb_per_s = 25\n[memory]\ntotal_gib = 24";
    let settings = format!(
        "hardware.gpu={} workload.num_prompts=2 workload.max_concurrency=1",
        write(&folder, "card.toml", card)
    );
    assert_refused(
        &format!(
            "plan {}",
            set(&format!(
                "{settings} model.name=qwen3.5-35b-a3b engine.tensor_parallel_size=1"
            ))
        ),
        &["cpu_offload_gb"],
    );
    let summary = small(&format!("{settings} engine.cpu_offload_gb=inf"));
    let reading = 40.0 * 8.0 * 3.0 * 512.0 * 2048.0 / 25e6;
    assert!((reading..1.5 * reading).contains(&number(&summary["median_itl_ms"])));
    assert!(number(&summary["roles"]["combined"]["extrapolated_share"]) > 0.9);
}

#[test]
fn delayed_prefills_share_steps() {
    let [plain, delayed] = ["fcfs", "delayed-prefill policy.delay_ms=300"]
        .map(|policy| small(&format!("workload.request_rate=20 engine.policy={policy}")));
    assert!(number(&delayed["mean_ttft_ms"]) > number(&plain["mean_ttft_ms"]) + 50.0);
    assert!(number(&delayed["mean_tpot_ms"]) < number(&plain["mean_tpot_ms"]));
}

#[test]
fn a_topology_that_cannot_be_is_refused_with_the_reason() {
    for (settings, words) in [
        ("engine.data_parallel_size=3", "columns of an expert"),
        ("engine.pipeline_parallel_size=61", "60 layers"),
        ("engine.expert_parallel_size=3", "must divide"),
        (
            "engine.enable_expert_parallel=true engine.data_parallel_size=128",
            "512 experts",
        ),
        (
            "model.name=llama-3.1-8b engine.enable_expert_parallel=true",
            "a model with experts",
        ),
        (
            "model.name=llama-3.1-8b workload.images_per_prompt=1",
            "no vision tower",
        ),
        ("prefill.replicas=2", "[decode]"),
        (
            "prefill.replicas=2 decode.tensor_parallel_size=2",
            "[decode]: the model does not fit",
        ),
        ("engine.replicas=100000", "131072 GPUs"),
    ] {
        assert_refused(&format!("simulate {}", set(settings)), &[words]);
    }
}

#[test]
fn a_split_scenario_is_saved_whole() {
    let folder = TempDir::new().unwrap();
    let settings = set(
        "workload.num_prompts=20 prefill.preset=vllm decode_policy.schedule_conservativeness=2",
    );
    let summary = json(&format!(
        "simulate qwen35-h100-pd {settings} --out {}",
        folder.path().display()
    ));
    assert_eq!(
        json(&format!(
            "simulate {}/resolved-scenario.toml",
            folder.path().display()
        )),
        summary
    );
}

#[test]
#[ignore = "needs TWINFER_REFERENCE_DIR"]
fn the_memory_of_qwen38_on_gb300_is_as_published() {
    for row in csv_rows(reference("data/qwen38-gb300/memory.csv")) {
        let tp = &row["topology"][2..3];
        let dp = row["topology"].get(5..).unwrap_or("1");
        let drafts = 3 * u32::from(row["mtp"] == "1");
        let max_num_seqs: u32 = row["max_num_seqs"].parse().unwrap();
        let budget = &row["max_num_batched_tokens"];
        let plan = json(&format!(
            "plan qwen38-gb300 {}",
            set(&format!(
                "decode.tensor_parallel_size={tp} decode.data_parallel_size={dp} decode.num_speculative_tokens={drafts} \
             decode.max_num_seqs={max_num_seqs} decode.max_num_batched_tokens={budget} decode.max_cudagraph_capture_size={}",
                max_num_seqs * (1 + drafts)
            ))
        ));
        println!(
            "{} {} {} {}",
            plan["weights_gib"], row["weights_gib"], plan["kv_cache_gib"], row["kv_cache_gib"]
        );
        assert_near(
            &plan["weights_gib"],
            row["weights_gib"].parse().unwrap(),
            0.02,
        );
        assert_near(
            &plan["kv_cache_gib"],
            row["kv_cache_gib"].parse().unwrap(),
            0.05,
        );
        assert_eq!(plan["graphs"].to_string(), row["num_graphs"]);
        assert_eq!(
            plan["block_size"],
            if tp == "8" {
                1088
            } else if drafts > 0 {
                2176
            } else {
                2112
            }
        );
    }
}

//! The host tier, swaps and migrations on the real engine.

use serde_json::json;

use super::real::checkpoint;
use super::serve::Server;
use super::*;

/// Conversations that overflow the pool, with answers long enough to run out of blocks.
const CROWDED: &str = "hardware.gpu=h100 engine.dtype=float32 engine.max_model_len=256 engine.block_size=16 \
    engine.enable_prefix_caching=true workload.turns=2 workload.num_conversations=8 workload.think_time_s=0 \
    workload.input_len=[40,70] workload.output_len=[20,50]";

/// Runs `compare`, replays what it saved, and holds the real run to having planned each of these kinds of copy.
#[track_caller]
fn assert_twins_agree(model: &str, settings: &str, kinds: &[&str]) {
    let folder = TempDir::new().unwrap();
    let out = folder.path().display();
    let scenario = write(
        &folder,
        "scenario.toml",
        format!("model.name = {:?}", checkpoint(model)),
    );
    let settings = set(&format!("{CROWDED} {settings}"));
    let report = json(&format!("compare {scenario} {settings} --out {out}/both"));
    assert_eq!(report["decisions_identical"], true);
    assert_eq!(report["measured"]["completed"], 16);
    assert_eq!(
        report["simulated"]["total_output_tokens"],
        report["measured"]["total_output_tokens"]
    );

    let recording = format!("{out}/both/recording.json");
    assert_eq!(json(&format!("replay {recording}"))["matches"], true);
    let calls = read_json(recording).to_string();
    for kind in kinds {
        assert!(calls.contains(&format!("\"{kind}\"")), "no {kind}");
    }
}

#[test]
fn compare_replays_loads_and_swaps_under_another_eviction_policy() {
    let host = "engine.kv_offloading_size=0.05 engine.preemption_mode=swap";
    let kinds = ["store", "load", "swap_out", "swap_in"];
    let dense = format!("{host} engine.eviction=lfu engine.num_gpu_blocks_override=20");
    assert_twins_agree("llama", &dense, &kinds);
    let hybrid = format!(
        "{host} engine.eviction=marconi engine.num_gpu_blocks_override=20 engine.preset=sglang engine.num_speculative_tokens=2"
    );
    assert_twins_agree("moe-fp8", &hybrid, &kinds);
}

/// Every worker is short enough of room to give a request up, and any that has room takes it.
#[test]
fn compare_replays_migrations() {
    let router = "engine.router=llumnix router.interval_ms=0 router.source_freeness=1e9 router.destination_freeness=0";
    let settings = format!("engine.replicas=2 engine.num_gpu_blocks_override=100 {router}");
    assert_twins_agree("llama", &settings, &["from"]);
}

#[test]
fn a_real_run_refuses_storage_and_more_memory_than_the_host_has() {
    let run = |settings: &str| {
        format!(
            "run --set model.name={} {}",
            checkpoint("llama"),
            set(settings)
        )
    };
    assert_refused(
        &run("engine.kv_offloading_size=0.1 storage.size_gib=1 storage.gb_per_s=1"),
        &["storage.size_gib", "only the simulator"],
    );
    assert_refused(
        &run("engine.kv_offloading_size=100000"),
        &["the host has", "lower engine.kv_offloading_size"],
    );
}

/// The pool holds one prompt, so the second drives the first out, which then comes back from the host.
fn assert_serves_from_the_host(options: &str) {
    let pool = "--kv-offloading-size 0.05 --max-model-len 48 --set engine.block_size=16 --set engine.num_gpu_blocks_override=4";
    let server = Server::of("llama", &format!("{pool} {options}"));
    let answers = [1, 2, 1].map(|token| {
        let prompt = vec![token; 35];
        let body = json!({"prompt": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": true, "return_token_ids": true});
        server.post(&body).1
    });
    let cached = answers
        .each_ref()
        .map(|answer| number(&answer["usage"]["prompt_tokens_details"]["cached_tokens"]));
    assert_eq!(cached, [0.0, 0.0, 32.0]);
    assert_eq!(answers[2]["choices"], answers[0]["choices"]);
    assert_eq!(server.metric("prefix_cache_hits_total"), 0.0);
    assert_eq!(server.metric("external_prefix_cache_queries_total"), 105.0);
    assert_eq!(server.metric("external_prefix_cache_hits_total"), 32.0);
}

#[test]
fn the_server_counts_the_tokens_that_it_loads() {
    assert_serves_from_the_host("");
}

#[test]
#[cfg(feature = "cubecl")]
#[ignore = "needs a Vulkan device"]
fn cubecl_loads_from_the_host() {
    assert_serves_from_the_host("--backend cubecl");
}

/// With drafts, a block is hit only if the token after it is the same too.
#[test]
fn the_simulated_server_hits_as_the_real_one_does() {
    const BLOCK: usize = 64;
    let prompt = vec![7; BLOCK + 3];
    let changed_at = |position: usize| {
        let mut prompt = prompt.clone();
        prompt[position] = 8;
        prompt
    };
    let prompts = [prompt.clone(), changed_at(BLOCK), changed_at(BLOCK + 1)];
    let drafting = "--enable-prefix-caching --set engine.num_speculative_tokens=2";
    for twin in ["", "--simulated"] {
        let server = Server::of("moe-fp8", &format!("{drafting} {twin}"));
        let cached = prompts.each_ref().map(|prompt| {
            let (_, answer) = server.post(&json!({"prompt": prompt, "max_tokens": 1}));
            number(&answer["usage"]["prompt_tokens_details"]["cached_tokens"])
        });
        assert_eq!(cached, [0.0, 0.0, BLOCK as f64], "{twin}");
    }
}

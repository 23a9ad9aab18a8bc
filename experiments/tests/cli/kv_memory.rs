//! The host and storage tiers, swapping, migration, and prefix hits with drafts.

use super::*;

/// Llama-3.1-8B takes 128 KiB a token, so a block of 64 is 8 MiB and a GiB holds 128.
const LLAMA: &str = "llama8b-h100 --set engine.preset=vllm";

#[test]
fn with_drafts_each_preset_hits_as_its_version_of_vllm_does() {
    let case = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases/mtp-prefix-hit-repeat");
    let case = case.display();
    for (preset, trace, expected) in [
        ("vllm-0.26", "trace", [0.0, 9600.0, 9600.0, 9600.0]),
        ("vllm", "trace", [0.0, 11200.0, 11200.0, 11200.0]),
        ("vllm-0.26", "shared-prefix", [0.0, 0.0, 3200.0, 3200.0]),
        ("vllm", "shared-prefix", [0.0, 0.0, 3200.0, 3200.0]),
    ] {
        let folder = TempDir::new().unwrap();
        let settings = set(&format!(
            "engine.preset={preset} workload.trace={case}/{trace}.csv"
        ));
        let out = folder.path().display();
        json(&format!(
            "simulate {case}/scenario.toml {settings} --out {out}"
        ));
        let rows = csv_rows(folder.path().join("requests.csv"));
        assert_eq!(column(&rows, "cached_tokens"), expected, "{preset} {trace}");
    }
}

#[test]
fn the_plan_shows_the_lower_tiers_that_there_are() {
    let tiers = set(
        "engine.tensor_parallel_size=2 engine.kv_offloading_size=200 storage.size_gib=1000 storage.gb_per_s=5 \
         storage.shared=true",
    );
    let plan = json(&format!("plan {LLAMA} {tiers}"));
    assert_eq!(plan["host_block_bytes"], 8 << 20);
    assert_eq!(plan["host_blocks"], 200 * 128);
    assert_eq!(plan["host_kv_cache_tokens"], 200 * 128 * 64);
    assert_eq!(plan["storage_blocks"], 1000 * 128);
    let (_, text, warnings) = process(&format!("plan {LLAMA} {tiers}"));
    assert!(
        text.contains("Each worker's host tier has 25600 blocks in 200.00 GiB"),
        "{text}"
    );
    assert!(
        text.contains("shared storage tier has 128000 blocks"),
        "{text}"
    );
    assert_eq!(warnings, "");

    let off = set("engine.kv_offloading_size=0 storage.size_gib=0 storage.gb_per_s=5");
    let plain = json(&format!("plan {LLAMA}"));
    assert_eq!(json(&format!("plan {LLAMA} {off}")), plain);
    assert_eq!(plain.get("host_blocks"), None);
}

#[test]
fn a_tier_that_cannot_work_is_refused() {
    let refused = |settings: &str, words: &[&str]| {
        assert_refused(&format!("plan {LLAMA} {}", set(settings)), words);
    };
    for size in ["-1", "nan", "inf", "1e9"] {
        refused(
            &format!("engine.kv_offloading_size={size}"),
            &["kv_offloading_size must be 0 or more"],
        );
    }
    refused(
        "engine.kv_offloading_size=0.007",
        &["kv_offloading_size", "one block of 8.00 MiB"],
    );
    refused(
        "engine.preemption_mode=swap",
        &["swap", "set kv_offloading_size"],
    );
    refused(
        "engine.swap_space=4",
        &["did you mean `kv_offloading_size`"],
    );
    refused("engine.eviction=lfru", &["engine.eviction", "lfu"]);
    refused(
        "engine.eviction=pin eviction.ttl_s=-1",
        &["eviction.ttl_s", "0 or more"],
    );
    refused("eviction.ttl_s=1", &["eviction.ttl_s"]);

    let storage = "storage.size_gib=100 storage.gb_per_s=5";
    refused(
        storage,
        &["storage.size_gib", "set engine.kv_offloading_size"],
    );
    refused(
        "engine.kv_offloading_size=64 storage.size_gib=100",
        &["storage", "gb_per_s"],
    );
    for (setting, words) in [
        ("size_gib=nan", "storage.size_gib must be 0 or more"),
        ("size_gib=0.007", "storage.size_gib is less than one block"),
        ("gb_per_s=0", "storage.gb_per_s must be at least"),
        ("latency_ms=-1", "storage.latency_ms must be from 0"),
        ("size_gb=1", "did you mean `size_gib`"),
    ] {
        refused(
            &format!("engine.kv_offloading_size=64 {storage} storage.{setting}"),
            &[words],
        );
    }
}

#[test]
fn a_setting_that_cannot_help_is_warned_of() {
    let uncached = "engine.kv_offloading_size=100 engine.enable_prefix_caching=false";
    let warnings = |settings: &str| process(&format!("plan {LLAMA} {}", set(settings))).2;
    for (settings, words) in [
        (uncached, "the host tier stays empty"),
        ("engine.kv_offloading_size=8", "less than the GPUs' pool"),
        (
            "engine.kv_offloading_size=100 engine.preset=sglang",
            "HiCache is not modelled",
        ),
        (
            "engine.eviction=lfu engine.enable_prefix_caching=false",
            "engine.eviction has no effect",
        ),
        (
            &format!("{uncached} storage.size_gib=9 storage.gb_per_s=1"),
            "[storage] has no effect",
        ),
        ("engine.router=llumnix", "no other worker"),
    ] {
        let given = warnings(settings);
        assert!(given.contains(words), "{settings}: {given}");
    }
    assert_eq!(
        warnings(&format!("{uncached} engine.preemption_mode=swap")),
        ""
    );
}

#[test]
fn a_run_with_copies_says_that_their_times_are_assumed() {
    let measured = set("engine.preset=sglang workload.request_rate=inf workload.num_prompts=8");
    let evidence = |settings: &str| {
        let line = format!("simulate {measured} {}", set(settings));
        json(&line)["evidence"].take()
    };
    let is_said = |evidence: &Value| evidence["reasons"].to_string().contains("assumed");
    let plain = evidence("");
    assert!(plain["grade"] == "measured" && !is_said(&plain), "{plain}");
    let tiered = evidence("engine.kv_offloading_size=500");
    assert!(
        tiered["grade"] != "measured" && is_said(&tiered),
        "{tiered}"
    );
}

#[test]
fn a_prefill_worker_whose_loaded_request_waits_for_a_transfer_has_not_stalled() {
    let folder = TempDir::new().unwrap();
    let scenario = write(
        &folder,
        "split.toml",
        r#"
        model.name = "qwen3.5-27b"
        prefill.replicas = 1
        decode.replicas = 2

        [engine]
        preset = "vllm-0.26"
        tensor_parallel_size = 2
        enable_prefix_caching = true
        max_model_len = 8192
        max_num_seqs = 16
        kv_cache_memory_bytes = 2_500_000_000
        kv_offloading_size = 4
        preemption_mode = "swap"

        [workload]
        turns = 3
        num_conversations = 40
        input_len = [300, 1500]
        output_len = [100, 900]
        request_rate = 10
        think_time_s = 1
        "#,
    );
    let summary = json(&format!("simulate {scenario} --set report.interval=false"));
    assert!(number(&summary["swaps"]) > 0.0, "{summary}");
    assert_eq!(summary["completed"], 120);
    assert_eq!(summary["fcfs_takeovers"], 0);
}

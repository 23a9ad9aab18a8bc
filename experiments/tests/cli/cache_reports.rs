//! What a run's summary, report and files say of its cache: hits by tier, the ceiling, copies and links.

use super::*;

const LLAMA_BYTES_PER_TOKEN: f64 = 131_072.0;
const BYTES_PER_GB: f64 = 1e9;

/// Two classes of conversations, of which the pool holds only a few.
const OVERFLOWING: &str = "
[model]
name = 'llama-3.1-8b'
[engine]
max_model_len = 8000
block_size = 16
num_gpu_blocks_override = 1500
[workload]
turns = 4
output_len = 40
think_time_s = 8.0
num_conversations = 16
request_rate = 1.0
[[workload.classes]]
name = 'chat'
input_len = [300, 900]
[[workload.classes]]
name = 'docs'
input_len = [900, 1500]
";
const HOST: &str = "engine.kv_offloading_size=64";
const SMALL_HOST_AND_STORAGE: &str =
    "engine.kv_offloading_size=4 storage.size_gib=6 storage.gb_per_s=20";
/// Answers that outgrow the pool.
const SWAPPING: &str = "engine.kv_offloading_size=64 engine.preemption_mode=swap \
    engine.enable_prefix_caching=false workload.output_len=500 workload.request_rate=4";

struct Results {
    folder: TempDir,
    summary: Value,
    requests: Rows,
}

impl Results {
    fn with(settings: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let (summary, requests) = simulate_text(&folder, OVERFLOWING, &set(settings));
        Self {
            folder,
            summary,
            requests,
        }
    }

    fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join("out").join(file)
    }

    fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.path(file)).unwrap()
    }

    fn total(&self, name: &str) -> f64 {
        column(&self.requests, name).iter().sum()
    }

    fn peak(&self, name: &str) -> f64 {
        let steps = csv_rows(self.path("steps.csv"));
        column(&steps, name).into_iter().fold(0.0, f64::max)
    }

    fn copies(&self, kind: &str, figure: &str) -> f64 {
        number(&self.summary["copies"][kind][figure])
    }

    /// The bytes that one link of this rate carries if it is busy for the summary's share of the run.
    fn bytes_of_one_link(&self, link: &str, gb_per_s: f64) -> Value {
        let busy_s = self.copies("link_use", link) * number(&self.summary["duration"]);
        (busy_s * gb_per_s * BYTES_PER_GB).into()
    }
}

#[test]
fn the_ceiling_is_the_hit_rate_of_a_pool_that_evicts_nothing() {
    let huge = Results::with("engine.num_gpu_blocks_override=20000").summary;
    assert_eq!(huge["cache_miss_tokens"]["evicted"], 0);
    assert!(number(&huge["prefix_hit_rate"]) > 0.5);
    for settings in [
        "",
        SMALL_HOST_AND_STORAGE,
        "engine.replicas=3 engine.router=round-robin",
    ] {
        let summary = Results::with(settings).summary;
        assert!(number(&summary["prefix_hit_rate"]) < 0.3, "{settings}");
        assert_eq!(
            summary["ceiling_hit_rate"], huge["prefix_hit_rate"],
            "{settings}"
        );
        assert_eq!(
            summary["classes"]["chat"]["ceiling_hit_rate"],
            huge["classes"]["chat"]["prefix_hit_rate"]
        );
    }
    let uncached = Results::with("engine.enable_prefix_caching=false").summary;
    assert_eq!(uncached.get("ceiling_hit_rate"), None);
    assert_eq!(uncached["classes"]["chat"].get("ceiling_hit_rate"), None);
}

#[test]
fn the_hits_of_each_tier_and_the_misses_add_up_to_the_prompts() {
    let results = Results::with(SMALL_HOST_AND_STORAGE);
    let summary = &results.summary;
    for part in [
        summary,
        &summary["classes"]["chat"],
        &summary["classes"]["docs"],
    ] {
        let loaded = number(&part["host_hit_rate"]);
        let from_storage = number(&part["storage_hit_rate"]);
        assert!(0.0 < from_storage && from_storage < loaded, "{part}");
        let misses = part["cache_miss_tokens"].as_object().unwrap();
        let missed = misses.values().map(number).sum::<f64>() / number(&part["total_input_tokens"]);
        assert_near(&part["prefix_hit_rate"], 1.0 - loaded - missed, 1e-9);
    }
    for (key, name) in [
        ("host_hit_rate", "loaded_tokens"),
        ("storage_hit_rate", "storage_tokens"),
    ] {
        assert_near(
            &summary[key],
            results.total(name) / results.total("input_len"),
            1e-12,
        );
    }
    assert_eq!(
        results.copies("load", "bytes"),
        results.total("loaded_tokens") * LLAMA_BYTES_PER_TOKEN
    );

    // A GiB holds 512 blocks.
    assert_eq!(results.peak("host_blocks"), 2048.0);
    assert_eq!(results.peak("storage_blocks"), 3072.0);
    let page = results.read("report.html");
    for words in [
        "storage hits",
        "Host tier of 4.00 GiB",
        "Storage tier of 6.00 GiB",
        "from storage",
    ] {
        assert!(page.contains(words), "{words}");
    }
}

#[test]
fn link_use_is_the_mean_over_the_workers_links_and_a_shared_link_counts_once() {
    for (is_shared, storage_links) in [(false, 2.0), (true, 1.0)] {
        let results = Results::with(&format!(
            "{SMALL_HOST_AND_STORAGE} engine.replicas=2 storage.shared={is_shared}"
        ));
        assert_near(
            &results.bytes_of_one_link("to_storage", 20.0),
            results.copies("spill", "bytes") / storage_links,
            1e-4,
        );
        let profile = twinfer_sim::Profile::built_in("h100").unwrap();
        let pcie_gb_per_s = profile.device.pcie_gb_per_s * profile.device.bandwidth_share;
        for (link, kind) in [("gpu_to_host", "store"), ("host_to_gpu", "load")] {
            assert_near(
                &results.bytes_of_one_link(link, pcie_gb_per_s),
                results.copies(kind, "bytes") / 2.0,
                1e-4,
            );
        }
    }
}

#[test]
fn the_copies_of_the_warm_up_are_left_out() {
    let whole = Results::with(HOST);
    let warmed = Results::with(&format!("{HOST} workload.warmup_s=20"));
    let is_counted = |row: &&std::collections::HashMap<String, String>| {
        row["is_warmup"] == "false" && row["loaded_tokens"] != "0"
    };
    let later_loads = warmed.requests.iter().filter(is_counted).count() as f64;
    assert_eq!(warmed.copies("load", "count"), later_loads);
    assert!(later_loads < whole.copies("load", "count"));
}

#[test]
fn the_report_says_whether_the_link_beats_recomputing_with_both_times() {
    let fast = Results::with(HOST).read("report.html");
    assert!(fast.contains("The link beats recomputing") && !fast.contains("loses"));

    let slow = Results::with(&format!("{HOST} hardware.pcie_gb_per_s=0.1"));
    let verdict = format!(
        "loses to recomputing: a load takes {:.0} ms, and computing the same tokens {:.1} ms",
        slow.copies("load", "mean_ms"),
        slow.copies("load", "mean_recompute_ms")
    );
    let page = slow.read("report.html");
    assert!(
        page.contains(&format!("<th>The link</th><td>{verdict}")),
        "{verdict}"
    );
    assert!(number(&slow.summary["copies"]["stall_ms"]) > 0.0);
    assert!(page.contains("Steps stalled"));
}

#[test]
fn a_swap_pays_for_both_ways() {
    let results = Results::with(&format!("{SWAPPING} hardware.pcie_gb_per_s=2"));
    let swaps = results.total("swaps");
    assert!(swaps > 0.0 && results.peak("swapped_blocks") > 0.0);
    assert_eq!(number(&results.summary["swaps"]), swaps);
    assert_eq!(results.copies("swap_out", "count"), swaps);
    let both_ways_ms = results.copies("swap_out", "mean_ms") + results.copies("swap_in", "mean_ms");
    let verdict = format!("loses to recomputing: a swap out and in takes {both_ways_ms:.0} ms");
    assert!(results.read("report.html").contains(&verdict), "{verdict}");
}

#[test]
fn migrations_are_reported_with_no_lower_tier() {
    let results = Results::with(
        "engine.replicas=2 engine.router=llumnix workload.output_len=[100,900] workload.request_rate=4",
    );
    let migrations = results.total("migrations");
    assert_eq!(number(&results.summary["migrations"]), migrations);
    assert!((1.0..=migrations).contains(&results.copies("migration", "count")));
    assert!(results.copies("link_use", "between_workers") > 0.0);
    assert_eq!(results.copies("link_use", "gpu_to_host"), 0.0);
    assert!(results.read("links.svg").contains("between workers"));
}

#[test]
fn a_run_with_no_lower_tier_gains_only_the_ceiling_and_the_gpus_pool() {
    let results = Results::with("");
    assert_eq!(results.summary.get("copies"), None);
    let page = results.read("report.html");
    assert!(page.contains("The ceiling is") && page.contains("cached KV"));
    for words in ["Copies", "Link use", "host hits", "Host tier", "GDN states"] {
        assert!(!page.contains(words), "{words}");
    }
}

#[test]
fn a_programs_observer_sees_copies_and_stalls() {
    use twinfer::metrics::{CopyRecord, Observer};

    #[derive(Default)]
    struct Seen {
        bytes: u64,
        stall_ms: f64,
    }
    impl Observer for Seen {
        fn copy(&mut self, copy: &CopyRecord) {
            self.bytes += copy.bytes;
        }

        fn copy_stall(&mut self, _worker: usize, time: twinfer_scheduler::Nanos) {
            self.stall_ms += time.millis();
        }
    }

    let builder = twinfer::ScenarioBuilder::from_toml(OVERFLOWING).unwrap();
    let builder = builder.set("engine.kv_offloading_size", 64).unwrap();
    let builder = builder.set("hardware.pcie_gb_per_s", 0.1).unwrap();
    let mut seen = Seen::default();
    let options = twinfer::RunOptions::new().observer(&mut seen);
    let run = twinfer::simulate_with(&builder.build().unwrap(), options).unwrap();
    let copies = run.summary.copies.unwrap();
    assert_eq!(
        seen.bytes,
        copies.store.unwrap().bytes + copies.load.unwrap().bytes
    );
    assert!(seen.stall_ms > 0.0);
    assert_near(&seen.stall_ms.into(), copies.stall_ms, 1e-9);
}

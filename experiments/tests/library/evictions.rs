//! Eviction policies, lower tiers, swapping and migration, as a program sets them up.

use serde::Deserialize;
use twinfer::workload::{ArrivalList, SharedPrefix};
use twinfer::{CachedBlock, Eviction, Registry, Run, RunOptions, Scenario, Sweep};

use super::*;

fn scenario(text: &str) -> ScenarioBuilder {
    let builder = ScenarioBuilder::from_toml(text).unwrap();
    builder.model("llama-3.1-8b")
}

fn simulate(builder: &ScenarioBuilder) -> Run {
    twinfer::simulate(&builder.build().unwrap()).unwrap()
}

/// Keeps the blocks of one request before all others.
#[derive(Deserialize)]
struct Favourite {
    request: u64,
}

impl Eviction for Favourite {
    fn score(&mut self, block: &CachedBlock) -> f64 {
        f64::from(block.request.id().0 == self.request)
    }
}

/// Three prompts of four blocks, in a pool that keeps two, and then the first again. Returns its cached tokens.
fn hit_of_the_oldest_prompt(registry: &Registry, eviction: &str) -> u32 {
    let text = format!("[engine]\nnum_gpu_blocks_override = 10\nmax_model_len = 320\n{eviction}");
    let scenario = scenario(&text).registry(registry).build().unwrap();
    let prompt = |(id, text): (u64, u64)| {
        let mut arrival = arrival(id, 1e3 * id as f64, 257, 1);
        arrival.prefix = Some(SharedPrefix::from_iter([(text, 257)]));
        arrival
    };
    let mut arrivals: ArrivalList = (0..).zip([1, 2, 3, 1]).map(prompt).collect();
    let run = twinfer::simulate_with(&scenario, RunOptions::new().arrivals(&mut arrivals));
    run.unwrap().requests[3].cached_tokens
}

#[test]
fn a_programs_own_eviction_policy_decides_what_stays() {
    let registry = Registry::new()
        .eviction::<Favourite>("favourite")
        .eviction_fn("first", || Favourite { request: 0 });
    let hit = |eviction| hit_of_the_oldest_prompt(&registry, eviction);
    assert_eq!(hit("eviction = 'lru'"), 0);
    assert_eq!(hit("eviction = 'first'"), 256);
    assert_eq!(hit("eviction = 'favourite'\n[eviction]\nrequest = 0"), 256);
    assert_eq!(hit("eviction = 'favourite'\n[eviction]\nrequest = 1"), 0);
}

/// Conversations that overflow the GPU's pool.
const CONVERSATIONS: &str = "
[report]
interval = false
[workload]
turns = 4
num_conversations = 30
input_len = 1000
output_len = 20
request_rate = 3
think_time_s = 5
[engine]
num_gpu_blocks_override = 200
max_model_len = 8192
";

#[test]
fn one_table_of_parameters_serves_a_sweep_over_eviction_policies() {
    let text = format!("{CONVERSATIONS}[eviction]\nttl_s = 7\nalpha = 2");
    let sweep = Sweep::new(scenario(&text)).axis("engine.eviction", ["lru", "marconi", "pin"]);
    let sweep = sweep.unwrap().run().unwrap();
    let parameters = |point| {
        let resolved = sweep.scenario(point).unwrap().to_toml().unwrap();
        ["alpha = 2", "ttl_s = 7"].map(|line| resolved.contains(line))
    };
    assert_eq!(
        Vec::from_iter(sweep.points.iter().map(parameters)),
        [[false, false], [true, false], [false, true]]
    );
    assert_eq!(sweep.baselines(), [(1, 0), (2, 0)]);
}

#[test]
fn a_resolved_scenario_keeps_its_eviction_policy_and_its_storage() {
    let text = format!(
        "{CONVERSATIONS}kv_offloading_size = 2\neviction = 'pin'\n[eviction]\nttl_s = 2\n\
         [storage]\nsize_gib = 100\ngb_per_s = 3\nlatency_ms = 40"
    );
    let first = simulate(&scenario(&text));
    let resolved = scenario(&text).build().unwrap().to_toml().unwrap();
    assert_eq!(simulate(&scenario(&resolved)).requests, first.requests);

    let mut from_storage = first
        .requests
        .iter()
        .filter(|each| each.storage_tokens > 0)
        .peekable();
    assert!(from_storage.peek().is_some());
    for request in from_storage {
        let link_ms = f64::from(request.storage_tokens) * 131_072.0 / 3e6;
        assert!(request.time_split.transfer.millis() >= 40.0 + link_ms - 1e-3);
    }
}

#[test]
fn a_host_tier_lowers_ttft_unless_its_link_is_slow() {
    let ttft_ms = |settings: &str| {
        let run = simulate(&scenario(&format!("{CONVERSATIONS}{settings}")));
        run.summary.mean_ttft_ms
    };
    let without = ttft_ms("");
    assert!(ttft_ms("kv_offloading_size = 64") < 0.7 * without);
    assert!(ttft_ms("kv_offloading_size = 64\n[hardware]\npcie_gb_per_s = 2") > 1.5 * without);
}

#[test]
fn a_store_that_outlasts_the_last_request_does_not_lengthen_the_run() {
    let one_prompt =
        "[workload]\nnum_prompts = 1\ninput_len = 4000\nprefix_len = 4000\noutput_len = 2\n";
    let slow_store = "[engine]\nkv_offloading_size = 64\n[hardware]\npcie_gb_per_s = 0.001";
    let plain = simulate(&scenario(one_prompt));
    let storing = simulate(&scenario(&format!("{one_prompt}{slow_store}")));
    assert_eq!(storing.summary.duration, plain.summary.duration);
}

#[test]
fn swapping_beats_recomputing_unless_its_link_is_slow() {
    let crowded = "
[workload]
input_len = [200, 1000]
output_len = [500, 2000]
num_prompts = 60
max_concurrency = 30
[engine]
num_gpu_blocks_override = 300
max_model_len = 4096
enable_prefix_caching = false
";
    let swap = "kv_offloading_size = 64\npreemption_mode = 'swap'";
    let slow_swap = format!("{swap}\n[hardware]\npcie_gb_per_s = 2");
    let [recomputed, swapped, slowly_swapped] =
        ["", swap, &slow_swap].map(|settings| simulate(&scenario(&format!("{crowded}{settings}"))));
    let swaps = |run: &Run| {
        run.requests
            .iter()
            .map(|each| u64::from(each.swaps))
            .sum::<u64>()
    };
    assert_eq!((swaps(&recomputed), swapped.summary.completed), (0, 60));
    assert!(swaps(&swapped) > 20 && swaps(&swapped) == swapped.summary.preemptions);
    assert!(swapped.summary.output_throughput > recomputed.summary.output_throughput);
    assert!(slowly_swapped.summary.output_throughput < recomputed.summary.output_throughput);
}

#[test]
fn llumnix_moves_requests_off_workers_that_run_out_of_memory() {
    let long_tails = scenario(
        "
[engine]
replicas = 8
max_model_len = 16384
num_gpu_blocks_override = 600
[workload]
input_len = { distribution = 'lognormal', mean = 1000, std = 1500, max = 8000 }
output_len = { distribution = 'lognormal', mean = 600, std = 900, max = 6000 }
num_prompts = 2000
request_rate = 25",
    );
    let [fixed, moved] =
        ["least-loaded", "llumnix"].map(|router| simulate(&long_tails.clone().router(router)));
    let migrations = |run: &Run| run.requests.iter().map(|each| each.migrations).sum::<u32>();
    assert_eq!((migrations(&fixed), moved.summary.completed), (0, 2000));
    assert!(migrations(&moved) > 20);
    assert!(moved.summary.preemptions < fixed.summary.preemptions);
    assert!(moved.summary.p99_ttft_ms < 0.7 * fixed.summary.p99_ttft_ms);
    let reasons = moved.summary.evidence.unwrap().reasons;
    assert!(reasons.iter().any(|reason| reason.contains("assumed")));
}

#[test]
fn a_launch_command_has_the_host_tier_and_names_what_it_lacks() {
    let commands = |text: &str| Scenario::launch_commands(&scenario(text).build().unwrap());
    let tier = "[engine]\nkv_offloading_size = 2\n";
    let [combined] = &commands(&format!("{tier}eviction = 'lfu'\npreemption_mode = 'swap'"))[..]
    else {
        panic!("there is one role");
    };
    assert!(combined.contains(" --kv-offloading-size 2 "), "{combined}");
    assert!(
        combined.ends_with("also assumed: engine.eviction=lfu engine.preemption_mode=swap"),
        "{combined}"
    );

    for command in &commands(&format!("{tier}[prefill]\n[decode]"))[..2] {
        let words = shlex::split(command).unwrap();
        let config = words.iter().find(|word| word.starts_with('{')).unwrap();
        assert!(!command.contains("--kv-offloading-size"), "{command}");
        let config: serde_json::Value = serde_json::from_str(config).unwrap();
        let connectors = &config["kv_connector_extra_config"]["connectors"];
        assert_eq!(connectors[0]["kv_connector"], "NixlConnector");
        assert_eq!(
            connectors[1]["kv_connector_extra_config"]["cpu_bytes_to_use"],
            2u64 << 30
        );
    }
}

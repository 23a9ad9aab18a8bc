use twinfer_scheduler::eviction::{Lru, PinConversations};
use twinfer_scheduler::policy::{Fcfs, Sglang, SloAware, Vtc};
use twinfer_scheduler::router::{PrefixAware, RoundRobin};
use twinfer_scheduler::*;

use crate::driver::{BLOCK, Driver, config};

#[test]
fn what_the_gpu_has_evicted_is_loaded_and_not_computed() {
    let mut driver = Driver::new(config(8, 99));
    assert_eq!(driver.serve(1, 6), [0, 0]);
    driver.serve(2, 5);
    let computed_before = driver.num_computed;
    assert_eq!(driver.serve(1, 6), [2, 4]);
    assert_eq!(driver.num_computed - computed_before, 1);
    assert_eq!(driver.sizes(CopyKind::Store), [6, 5]);
    assert_eq!(driver.sizes(CopyKind::Load), [4]);
    assert_eq!(driver.ended[&2].never_seen_tokens(), 1);
    assert!(driver.ended[&2].time_split.transfer > Nanos::ZERO);
}

#[test]
fn a_policy_that_admits_by_itself_needs_to_know_nothing_of_loads() {
    fn loaded_under(policy: impl Policy + 'static) -> ([u32; 2], u64) {
        let mut driver = Driver::with(config(8, 99), policy, Lru::default());
        driver.serve(1, 6);
        driver.serve(2, 7);
        (driver.serve(1, 6), driver.cluster.fcfs_takeovers())
    }
    let slo_aware: SloAware = toml::from_str("ttft_ms = 500\ntpot_ms = 50").unwrap();
    assert_eq!(loaded_under(Vtc::default()), ([0, 6], 0));
    assert_eq!(loaded_under(Sglang::default()), ([0, 6], 0));
    assert_eq!(loaded_under(slo_aware), ([0, 6], 0));
}

#[test]
fn a_hit_in_storage_is_loaded_from_there_and_goes_back_to_the_host() {
    let mut config = config(8, 7);
    config.storage_blocks = 99;
    let mut driver = Driver::new(config);
    for text in [1, 2] {
        driver.serve(text, 7);
    }
    assert_eq!(driver.serve(1, 7), [0, 7]);
    assert_eq!(driver.ended[&2].storage_tokens, 7 * BLOCK);
    assert_eq!(driver.sizes(CopyKind::Store), [7, 7, 7]);
    assert_eq!(driver.sizes(CopyKind::Spill), [7, 7]);
}

#[test]
fn only_shared_storage_serves_another_workers_prefix() {
    for (is_shared, hit) in [(false, [0, 0]), (true, [0, 5])] {
        let mut config = config(8, 8);
        config.storage_blocks = 99;
        config.storage_is_shared = is_shared;
        let mut driver = Driver::with_workers(config, 2, RoundRobin::default());
        driver.serve(1, 5);
        assert_eq!(driver.serve(1, 5), hit);
    }
}

#[test]
fn a_state_of_a_separate_pool_takes_its_own_room_on_the_host() {
    let mut config = config(8, 99);
    config.state = StateLayout::Separate { slots: 9 };
    config.blocks_per_state_slot = 10;
    let mut driver = Driver::new(config);
    driver.serve(1, 4);
    assert_eq!(driver.cluster.scheduler(0).load().host_blocks, 4 + 10);
}

#[test]
fn sliding_window_layers_load_only_their_last_window() {
    let mut config = config(20, 99);
    config.window_groups = 1;
    config.sliding_window = 2 * BLOCK;
    let mut driver = Driver::new(config);
    driver.serve(1, 8);
    driver.serve(2, 9);
    assert_eq!(driver.serve(1, 8), [0, 8]);
    assert_eq!(driver.sizes(CopyKind::Load), [8 + 2]);
}

#[test]
fn with_drafts_each_engine_loses_its_own_blocks_of_a_hit() {
    // The second request shares exactly four blocks, or repeats the whole prompt.
    let hits = |rules, lengths: [u32; 2]| {
        let mut config = config(99, 0);
        config.num_speculative_tokens = 2;
        config.cache_rules = rules;
        let mut driver = Driver::new(config);
        for prompt_len in lengths {
            driver.add(1, prompt_len, 1);
            driver.finish();
        }
        driver.ended[&1].cached_tokens / BLOCK
    };
    let cases = [[64, 90], [65, 65], [66, 66]];
    let hits_of = |rules| cases.map(|lengths| hits(rules, lengths));
    assert_eq!(hits_of(CacheRules::Vllm026), [3, 3, 3]);
    assert_eq!(hits_of(CacheRules::Vllm035), [3, 4, 4]);
    assert_eq!(hits_of(CacheRules::Sglang), [3, 3, 4]);
}

#[test]
fn a_state_that_is_larger_than_the_host_evicts_nothing_there() {
    let mut config = config(8, 9);
    config.state = StateLayout::Separate { slots: 9 };
    config.blocks_per_state_slot = 10;
    let mut driver = Driver::new(config);
    driver.serve(1, 4);
    driver.serve(2, 4);
    assert_eq!(driver.cluster.scheduler(0).load().host_blocks, 4 + 4);
}

#[test]
fn a_prefix_on_another_workers_host_is_a_miss_of_routing_and_not_of_eviction() {
    let mut driver = Driver::with_workers(config(8, 99), 2, RoundRobin::default());
    for text in [1, 2, 3, 1] {
        driver.serve(text, 7);
    }
    let misses = driver.ended[&3].cache_misses;
    assert_eq!([misses.other_worker, misses.evicted], [7 * BLOCK, 0]);
}

#[test]
fn a_router_sees_what_a_workers_host_has() {
    let mut driver = Driver::with_workers(config(8, 99), 2, PrefixAware::default());
    for text in [1, 2, 3] {
        driver.serve(text, 7);
    }
    assert_eq!(driver.serve(1, 7), [0, 7]);
}

#[test]
fn with_storage_behind_it_a_host_full_of_pins_still_passes_blocks_on() {
    let mut config = config(5, 4);
    config.storage_blocks = 99;
    let mut driver = Driver::with(config, Fcfs::default(), PinConversations::default());
    for text in [1, 2, 3] {
        driver.serve_as(text, 4, Some(Turn::new(text, 0)));
    }
    assert_eq!(driver.serve(2, 4), [0, 4]);
}

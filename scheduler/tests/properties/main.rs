//! Random settings, requests and moves, against a model of the device's memory.

mod cluster_run;
mod device;
mod random;
mod worker_run;

use proptest::prelude::{ProptestConfig, any, prop_assert_eq, proptest};
use proptest::test_runner::RngSeed;

use cluster_run::run_cluster;
use worker_run::run_worker;

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn every_request_ends_and_reads_only_its_own_tokens_and_a_seed_repeats(seed in any::<u64>()) {
        prop_assert_eq!(run_worker(seed), run_worker(seed));
    }

    #[test]
    fn in_a_cluster_every_request_ends_once_and_frees_both_workers(seed in any::<u64>()) {
        prop_assert_eq!(run_cluster(seed), run_cluster(seed));
    }
}

//! Random settings, requests and moves, against a model of the device's memory.

mod cluster_run;
mod copy_engine;
mod device;
mod random;
mod worker_run;

use proptest::prelude::{ProptestConfig, any, prop_assert_eq, proptest};
use proptest::test_runner::RngSeed;

use twinfer_scheduler::CopyKind;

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
    fn in_a_cluster_no_copy_swap_or_migration_loses_a_request_or_a_block(seed in any::<u64>()) {
        prop_assert_eq!(run_cluster(seed), run_cluster(seed));
    }
}

#[test]
fn the_random_runs_make_every_kind_of_copy_and_cancel_in_the_middle_of_some() {
    let runs: Vec<_> = (0..100).map(run_cluster).collect();
    let copies = || runs.iter().flat_map(|run| &run.copies);
    for kind in [
        CopyKind::Store,
        CopyKind::Spill,
        CopyKind::Load,
        CopyKind::SwapOut,
        CopyKind::SwapIn,
        CopyKind::Migration { from: 0 },
    ] {
        let count = copies().filter(|&&each| each == kind).count();
        assert!(count >= 20, "{count} of {kind:?}");
    }
    let cancelled: usize = runs.iter().map(|run| run.cancelled_in_mid_copy).sum();
    assert!(cancelled >= 20, "{cancelled}");
}

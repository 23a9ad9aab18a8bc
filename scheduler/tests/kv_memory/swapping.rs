use std::sync::mpsc::{Sender, channel};

use twinfer_scheduler::eviction::Lru;
use twinfer_scheduler::policy::*;
use twinfer_scheduler::*;

use crate::driver::{Driver, config};
use crate::eviction::KeepsStates;

/// The tokens of [`two_that_outgrow_the_pool`] if none is computed twice.
const ONCE: u32 = 2 * (60 + 60 - 1);

fn two_that_outgrow_the_pool(host_blocks: u32, mode: PreemptionMode) -> Driver {
    let mut config = config(10, host_blocks);
    config.enable_prefix_caching = false;
    config.preemption_mode = mode;
    let mut driver = Driver::new(config);
    driver.add(1, 60, 60);
    driver.add(2, 60, 60);
    driver.finish();
    driver
}

#[test]
fn a_swapped_victim_computes_nothing_twice_and_the_step_that_takes_its_blocks_waits() {
    let swapped = two_that_outgrow_the_pool(99, PreemptionMode::Swap);
    assert_eq!(swapped.num_computed, ONCE);
    assert_eq!(swapped.sizes(CopyKind::SwapOut), [5]);
    assert_eq!(swapped.sizes(CopyKind::SwapIn), [5]);
    assert_eq!(swapped.num_flushes, 1);
    assert_eq!(
        [swapped.ended[&1].preemptions, swapped.ended[&1].swaps],
        [1, 1]
    );
    assert_eq!(swapped.cluster.scheduler(0).load().host_blocks, 0);

    let recomputed = two_that_outgrow_the_pool(99, PreemptionMode::Recompute);
    assert_eq!(recomputed.num_computed, ONCE + 80);
}

#[test]
fn a_victim_that_the_host_has_no_room_for_is_computed_again() {
    let driver = two_that_outgrow_the_pool(4, PreemptionMode::Swap);
    assert_eq!(driver.num_computed, ONCE + 80);
    assert_eq!(driver.ended[&1].swaps, 0);
}

/// Swaps a request out once it has five tokens.
struct SwapsOnce(Sender<Result<(), Blocked>>);

impl Policy for SwapsOnce {
    fn plan(&mut self, step: &mut Step) {
        let is_due = |request: &&Request| request.output_len() == 5 && request.preemptions() == 0;
        let due = step.running().find(is_due).map(Request::id);
        if let Some(id) = due {
            self.0.send(step.swap_out(id, self)).unwrap();
        }
        step.advance_running(self);
        step.admit_waiting();
    }
}

#[test]
fn a_policys_own_swap_is_checked_and_loads_only_what_the_gpu_has_lost() {
    let run = |host_blocks| {
        let (sender, results) = channel();
        let mut driver = Driver::with(config(10, host_blocks), SwapsOnce(sender), Lru::default());
        driver.add(1, 50, 10);
        driver.finish();
        assert_eq!(driver.num_computed, 59);
        (results.recv().unwrap(), driver.sizes(CopyKind::SwapIn))
    };
    assert_eq!(run(99), (Ok(()), vec![1]));
    assert_eq!(run(3), (Err(Blocked::Memory), vec![]));
    assert_eq!(run(0), (Err(Blocked::Memory), vec![]));
}

#[test]
fn every_built_in_policy_takes_its_swapped_victims_back_by_itself() {
    fn check(policy: impl Policy + 'static) {
        let name = std::any::type_name_of_val(&policy);
        let mut config = config(12, 99);
        config.preemption_mode = PreemptionMode::Swap;
        let mut driver = Driver::with(config, policy, Lru::default());
        driver.add(1, 20, 110);
        driver.add(2, 20, 110);
        driver.finish();
        assert!(!driver.sizes(CopyKind::SwapIn).is_empty(), "{name}");
        assert_eq!(driver.cluster.fcfs_takeovers(), 0, "{name}");
    }
    check(Fcfs::default());
    check(Priority::default());
    check(toml::from_str::<Sglang>("schedule_conservativeness = 0").unwrap());
    check(ShortestPrompt::default());
    check(DelayedPrefill::default());
    check(toml::from_str::<SloAware>("ttft_ms = 500\ntpot_ms = 50").unwrap());
    check(Vtc::default());
    check(Sjf::default());
    check(Mlfq::default());
    check(Edf::default());
    check(LongestPrefix::default());
}

/// Admits all that wait, and at once swaps out the last of them.
struct SwapsTheNewest(Sender<Result<(), Blocked>>);

impl Policy for SwapsTheNewest {
    fn plan(&mut self, step: &mut Step) {
        let newest = step.waiting().next_back().map(Request::id);
        step.advance_running(self);
        step.admit_waiting();
        if let Some(id) = newest {
            self.0.send(step.swap_out(id, self)).unwrap();
        }
    }
}

#[test]
fn a_hit_on_blocks_that_the_step_has_yet_to_write_is_never_swapped_out() {
    let (sender, results) = channel();
    let mut driver = Driver::with(config(20, 99), SwapsTheNewest(sender), Lru::default());
    driver.add(1, 70, 2);
    driver.add(1, 70, 2);
    driver.round();
    assert_eq!(results.recv().unwrap(), Err(Blocked::NotEligible));
    assert_eq!(driver.sizes(CopyKind::SwapOut), []);
}

#[test]
fn a_swap_spares_a_hybrid_all_since_its_last_cached_state() {
    let mut config = config(20, 99);
    config.state = StateLayout::Shared { groups: 1 };
    let (sender, _results) = channel();
    let mut driver = Driver::with(config, SwapsOnce(sender), KeepsStates(false));
    driver.add(1, 50, 10);
    driver.finish();
    let swap_in = driver
        .copies
        .iter()
        .find(|copy| copy.kind == CopyKind::SwapIn);
    let whole = Chunk {
        start: 0,
        tokens: 54,
    };
    assert_eq!(swap_in.unwrap().spares, Some(whole));
}

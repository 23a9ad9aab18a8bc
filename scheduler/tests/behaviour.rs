//! Small cases with one right answer. Those with a source are failures that users of other tools
//! reported.

mod common;

use common::{Driver, STEP};
use twinfer_scheduler::policy::{Fcfs, Priority, Sglang, ShortestPrompt};
use twinfer_scheduler::{
    Config, Ending, Nanos, Policy, Refusal, Request, RequestId, StateLayout, Step,
};

fn hybrid(block_size: u32, num_blocks: u32) -> Config {
    let mut config = Config::new(block_size, num_blocks, 4096);
    config.state = StateLayout::Shared { groups: 3 };
    config.enable_prefix_caching = true;
    config
}

/// vLLM issue 35541.
#[test]
fn a_prompt_larger_than_the_pool_is_refused_on_arrival() {
    let mut driver = Driver::new(Config::new(16, 50, 2048), Fcfs::default());
    driver.add(1002, 4);
    assert_eq!(
        driver.record(0).ending,
        Ending::Refused(Refusal::LargerThanPool)
    );
    driver.add(10, 4);
    driver.finish();
    assert_eq!(driver.record(1).ending, Ending::Length);
}

/// vLLM issue 37307.
#[test]
fn a_prompt_that_does_not_fit_whole_waits() {
    let mut config = Config::new(16, 401, 2048);
    config.max_num_batched_tokens = 256;
    let mut driver = Driver::new(config, Fcfs::default());
    for _ in 0..5 {
        driver.add(1440, 60);
    }
    driver.finish();
    assert!(
        driver
            .ended
            .iter()
            .all(|record| record.preemptions == 0 && record.output_len == 60)
    );
    let first_chunk = driver
        .steps
        .iter()
        .position(|step| step.iter().any(|&(id, _)| id == 4))
        .unwrap();
    assert!(STEP * first_chunk as u32 >= driver.record(0).end);
}

/// vLLM issue 40707.
#[test]
fn a_budget_smaller_than_a_block_still_makes_progress() {
    let mut config = hybrid(528, 100);
    config.max_num_batched_tokens = 200;
    let mut driver = Driver::new(config, Fcfs::default());
    for _ in 0..3 {
        driver.add_sharing(1200, 1300, 3);
    }
    driver.finish();
    assert!(driver.steps.iter().all(|step| !step.is_empty()));
    driver.assert_all_reached_max_tokens();
}

/// Dynamo issue 11016.
#[test]
fn a_request_that_is_not_admitted_holds_nothing() {
    let mut config = hybrid(16, 16);
    config.enable_prefix_caching = false;
    let mut driver = Driver::new(config, Fcfs::default());
    driver.add(60, 4);
    driver.add(100, 4);
    driver.add(100, 4);
    assert_eq!(driver.step(), [(0, 60)]);
    assert_eq!(driver.scheduler.load().used_blocks, 4 + 3);
    driver.finish();
    driver.assert_all_reached_max_tokens();
}

/// inference-sim issues 963 and 1057.
#[test]
fn sustained_overload_ends_without_endless_eviction() {
    let mut config = Config::new(16, 40, 512);
    config.async_scheduling = true;
    let mut driver = Driver::new(config, Fcfs::default());
    for i in 0..200 {
        driver.add(40 + i % 50, 150);
    }
    driver.finish();
    let most = driver
        .ended
        .iter()
        .map(|record| record.preemptions)
        .max()
        .unwrap();
    assert!((1..10).contains(&most), "{most}");
    assert!(driver.ended.iter().all(|record| record.output_len == 150));
}

/// inference-sim issue 1095.
#[test]
fn preemption_leaves_the_first_token_where_it_was() {
    let mut driver = Driver::new(Config::new(16, 7, 96), Fcfs::default());
    driver.add(30, 50);
    driver.add(30, 50);
    driver.finish();
    let victim = driver.record(1);
    assert_eq!(victim.preemptions, 1);
    assert_eq!(victim.first_token, Some(STEP));
    assert_eq!(victim.output_len, 50);
}

#[test]
fn a_lone_request_that_outgrows_the_pool_fails_with_the_reason() {
    let mut driver = Driver::new(Config::new(16, 4, 512), Fcfs::default());
    driver.add(30, 100);
    driver.finish();
    let record = driver.record(0);
    assert_eq!(record.output_len, 19);
    assert_eq!(record.ending, Ending::Refused(Refusal::OutgrewPool));
}

#[test]
fn a_shared_prefix_of_a_hybrid_first_hits_on_the_third_request() {
    let mut driver = Driver::new(hybrid(64, 200), Fcfs::default());
    for _ in 0..3 {
        driver.add_sharing(200, 400, 2);
        driver.finish();
    }
    assert_eq!(
        [0, 1, 2].map(|id| driver.record(id).cached_tokens),
        [0, 0, 192]
    );
}

#[test]
fn cancelling_frees_the_blocks_even_with_a_step_in_flight() {
    let mut config = hybrid(16, 100);
    config.async_scheduling = true;
    let mut driver = Driver::new(config, Fcfs::default());
    driver.add(40, 100);
    for _ in 0..5 {
        driver.step();
    }
    assert_eq!(driver.in_flight.len(), 1);
    driver.scheduler.cancel(driver.now, RequestId(0));
    assert_eq!(driver.scheduler.load().used_blocks, 0);
    driver.add(10, 3);
    driver.finish();
    assert_eq!(driver.record(0).ending, Ending::Cancelled);
    assert_eq!(driver.record(1).output_len, 3);
}

#[test]
fn separate_state_slots_limit_how_many_run() {
    let mut config = Config::new(16, 1000, 512);
    config.state = StateLayout::Separate { slots: 4 };
    let mut driver = Driver::new(config, Fcfs::default());
    for _ in 0..5 {
        driver.add(16, 2);
    }
    assert_eq!(driver.step().len(), 3);
    assert_eq!(driver.scheduler.load().used_blocks, 3);
}

#[test]
fn a_waiting_request_never_evicts_a_running_one() {
    let mut driver = Driver::new(Config::new(16, 6, 80), Priority::default());
    driver.add_with(60, 10, |request| request.priority = 9);
    driver.step();
    driver.add_with(60, 10, |request| request.priority = 0);
    assert_eq!(driver.step(), [(0, 1)]);
}

#[test]
fn the_shortest_prompt_is_admitted_first() {
    let mut driver = Driver::new(Config::new(16, 100, 512), ShortestPrompt::default());
    for prompt_len in [30, 10, 20] {
        driver.add(prompt_len, 2);
    }
    assert_eq!(driver.step(), [(1, 10), (2, 20), (0, 30)]);
}

#[test]
fn sglang_runs_a_prefill_alone_unless_chunks_are_mixed() {
    for (mixed, expected) in [(false, vec![(1, 20)]), (true, vec![(0, 1), (1, 20)])] {
        let mut policy = Sglang::default();
        policy.enable_mixed_chunk = mixed;
        let mut driver = Driver::new(Config::new(16, 100, 512), policy);
        driver.add(10, 5);
        driver.step();
        driver.add(20, 5);
        assert_eq!(driver.step(), expected);
    }
}

#[test]
fn sglang_closes_a_prefill_batch_at_its_tokens_or_requests_but_always_takes_one_prompt_whole() {
    for (max_tokens, max_requests, expected) in
        [(0, 0, 4), (61, 0, 3), (60, 0, 2), (5, 0, 1), (0, 2, 2)]
    {
        let mut policy = Sglang::default();
        policy.max_prefill_tokens = std::num::NonZeroU32::new(max_tokens);
        policy.prefill_max_requests = std::num::NonZeroU32::new(max_requests);
        let mut driver = Driver::new(Config::new(16, 100, 512), policy);
        for _ in 0..4 {
            driver.add(20, 5);
        }
        let whole_prompts = Vec::from_iter((0..expected).map(|id| (id, 20)));
        assert_eq!(driver.step(), whole_prompts);
    }
}

#[test]
fn sglang_trades_admissions_against_retractions() {
    let run = |conservativeness| {
        let mut policy = Sglang::default();
        policy.schedule_conservativeness = conservativeness;
        let mut driver = Driver::new(Config::new(1, 1001, 512), policy);
        for _ in 0..8 {
            driver.add(20, 300);
        }
        driver.finish();
        driver
    };
    let largest_batch = |driver: &Driver| driver.steps.iter().map(Vec::len).max().unwrap();
    let retractions = |driver: &Driver| {
        driver
            .ended
            .iter()
            .map(|record| record.preemptions)
            .sum::<u32>()
    };

    let bold = run(0.0);
    assert_eq!(largest_batch(&bold), 8);
    assert!(retractions(&bold) > 0);
    let careful = run(2.0);
    assert_eq!(largest_batch(&careful), 3);
    assert_eq!(retractions(&careful), 0);
}

#[test]
fn sglang_retracts_the_request_with_the_least_output() {
    let mut policy = Sglang::default();
    policy.schedule_conservativeness = 0.0;
    let mut driver = Driver::new(Config::new(1, 201, 512), policy);
    driver.add(30, 100);
    driver.add(10, 30);
    for _ in 0..5 {
        driver.step();
    }
    driver.add(10, 100);
    driver.finish();
    assert_eq!([0, 1, 2].map(|id| driver.record(id).preemptions), [0, 0, 1]);
}

/// The request with the least output is usually the one admitted last, which vLLM's rule would pick
/// too. Here it is the middle one.
#[test]
fn sglang_retracts_by_output_and_not_by_order_of_admission() {
    let leave_the_middle_behind = |step: &mut Step| {
        if step.now() == Nanos::ZERO {
            step.admit_waiting();
        } else if step.now() == STEP {
            step.advance(RequestId(0), 1).unwrap();
            step.advance(RequestId(2), 1).unwrap();
        } else {
            let victim = Sglang::default().victim(step).unwrap();
            step.preempt(victim, &Sglang::default()).unwrap();
        }
    };
    let mut driver = Driver::new(
        Config::new(16, 100, 512),
        ClosurePolicy(leave_the_middle_behind),
    );
    for _ in 0..3 {
        driver.add(10, 100);
    }
    for _ in 0..3 {
        driver.step();
    }
    assert_eq!(driver.scheduler.preempted(), [RequestId(1)]);
}

/// A policy whose `plan` is a closure.
struct ClosurePolicy<F>(F);

impl<F: FnMut(&mut Step) + Send> Policy for ClosurePolicy<F> {
    fn plan(&mut self, step: &mut Step) {
        self.0(step);
    }
}

#[test]
fn no_policy_can_wedge_the_queue() {
    let plans: [fn(&mut Step); 4] = [
        |_| {},
        |step| step.idle_until(Nanos(u64::MAX)),
        |step| step.idle_until(step.now() + Nanos(1)),
        |step| {
            let running: Vec<_> = step.running().map(Request::id).collect();
            for id in running {
                step.preempt(id, &Fcfs::default()).unwrap();
            }
            let head = step.head().unwrap().id();
            step.admit(head, 1).unwrap();
        },
    ];
    for plan in plans {
        let mut driver = Driver::new(Config::new(16, 100, 512), ClosurePolicy(plan));
        driver.add(40, 3);
        driver.add(40, 3);
        driver.finish();
        driver.assert_all_reached_max_tokens();
    }
}

#[test]
fn a_policy_may_idle_until_a_time_of_its_choice() {
    let hold = |step: &mut Step| {
        if step.now() < STEP * 7 {
            step.idle_until(STEP * 7)
        } else {
            step.admit_waiting()
        }
    };
    let mut driver = Driver::new(Config::new(16, 100, 512), ClosurePolicy(hold));
    driver.add(40, 1);
    driver.finish();
    assert_eq!(driver.record(0).end, STEP * 8);
}

#[test]
fn a_replay_is_identical_only_under_the_same_policy() {
    let mut driver = Driver::new(Config::new(16, 100, 512), Fcfs::default());
    driver.scheduler.start_recording();
    driver.add(30, 3);
    driver.add(10, 3);
    driver.finish();
    let recording = driver.scheduler.take_recording().unwrap();
    assert_eq!(recording.replay(Box::new(Fcfs::default())).unwrap(), None);
    let difference = recording
        .replay(Box::new(ShortestPrompt::default()))
        .unwrap();
    assert_eq!(difference.unwrap().step, 0);
}

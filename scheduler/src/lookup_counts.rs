//! Counts the lookups of hashes in every tier, to show that a request which waits for memory costs a
//! constant at each step, however long its cached prefix is.

use std::cell::Cell;

use crate::policy::{Fcfs, Sglang};
use crate::*;

thread_local! {
    static LOOKUPS: Cell<u64> = const { Cell::new(0) };
}

pub(crate) fn count_lookup() {
    LOOKUPS.set(LOOKUPS.get() + 1);
}

const BLOCK: u32 = 4;

/// Four requests that share `shared_tenths` of their prompts, on a pool that holds one and a bit.
fn lookups(
    prompt_len: u32,
    shared_tenths: u32,
    policy: Box<dyn Policy>,
    adjust: fn(&mut Config),
) -> u64 {
    let mut config = Config::new(BLOCK, prompt_len * 14 / 10 / BLOCK, 2 * prompt_len);
    config.enable_prefix_caching = true;
    config.scheduler_reserve_full_isl = true;
    config.max_num_batched_tokens = prompt_len;
    adjust(&mut config);
    let mut scheduler = Scheduler::new(config, policy).unwrap();
    for id in 0..4 {
        // The first two differ altogether, and the others come back to what those have left in the cache.
        let prefix =
            SharedPrefix::new([id % 2].into(), prompt_len, prompt_len * shared_tenths / 10);
        let mut request = NewRequest::new(RequestId(id), Nanos::ZERO, prompt_len, prompt_len / 5);
        request.hashes = Some(prefix.block_hashes(BLOCK).into());
        scheduler.add(request);
    }

    LOOKUPS.set(0);
    while scheduler.has_work() {
        let outcome = match scheduler.plan(Nanos::ZERO, &mut |_: &StepShape| Nanos::ZERO) {
            Plan::Run(batch) => Some(Outcome::plain(&batch)),
            Plan::Idle(_) => None,
        };
        let copies = scheduler.take_copies();
        if let Some(outcome) = outcome {
            scheduler.complete(Nanos::ZERO, &outcome);
        }
        for copy in copies.iter().flat_map(CopyPlan::copies) {
            scheduler.copied(Nanos::ZERO, copy.id);
        }
    }
    let ended = scheduler.take_ended();
    assert_eq!(ended.filter(|record| record.ending.is_success()).count(), 4);
    LOOKUPS.get()
}

#[test]
fn ten_times_the_lengths_take_about_ten_times_the_lookups() {
    let layouts: [fn(&mut Config); 4] = [
        |_| {},
        |config| config.scheduler_reserve_full_isl = false,
        |config| config.state = StateLayout::Separate { slots: 8 },
        |config| config.offload_blocks = 4 * config.num_blocks,
    ];
    let policies: [fn() -> Box<dyn Policy>; 2] =
        [|| Box::new(Fcfs::default()), || Box::new(Sglang::default())];
    for (number, layout) in layouts.into_iter().enumerate() {
        for policy in policies {
            for shared_tenths in [3, 9] {
                let short = lookups(400, shared_tenths, policy(), layout);
                let long = lookups(4000, shared_tenths, policy(), layout);
                assert!(long < 12 * short, "layout {number}: {short}, then {long}");
            }
        }
    }
}

//! Steps that skip over steady requests, as a driver sees them.

use std::cell::Cell;
use std::collections::VecDeque;

use twinfer_scheduler::policy::Fcfs;
use twinfer_scheduler::router::RoundRobin;
use twinfer_scheduler::*;

const STEP: Nanos = Nanos(1_000_000);

fn cluster(config: Config) -> Cluster {
    let scheduler = Scheduler::new(config, Box::new(Fcfs::default())).unwrap();
    Cluster::new(vec![scheduler], Box::new(RoundRobin::default()))
}

struct Unobserved;

impl Observer for Unobserved {}

#[derive(Default)]
struct Played {
    steps: Vec<(StepShape, Load)>,
    records: Vec<RequestRecord>,
    /// The sequences that the batches listed.
    listed: usize,
}

/// Plays twelve requests with two steps in flight, cancels one on the way, and audits the pool at every step.
fn play(config: &Config, skips: bool) -> Played {
    let mut cluster = cluster(config.clone());
    if skips {
        cluster.skip_steps();
    }
    for id in 0..12 {
        let request = NewRequest::new(RequestId(id), Nanos::ZERO, 40 + 7 * id as u32, 300);
        let mut arrival = Arrival::new(request);
        arrival.prefix = Some(SharedPrefix::new([id % 2].into(), 32, 32));
        cluster.add_arrival(Nanos::ZERO, arrival);
    }
    let mut played = Played::default();
    let mut in_flight = VecDeque::new();
    let mut now = Nanos::ZERO;
    while cluster.scheduler(0).has_work() {
        let planned = cluster.plan(now, 0, &mut |_: &StepShape| STEP, |batch| {
            let mut shape = StepShape::default();
            batch.shape_into(&mut shape);
            played.steps.push((shape, batch.load()));
            played.listed += batch.sequences().len();
            in_flight.push_back(Outcome::plain(&batch));
        });
        assert_eq!(cluster.scheduler(0).audit(), Ok(()));
        now += STEP;
        if now == STEP * 100 {
            cluster.abort(now, RequestId(1), None);
        }
        if (in_flight.len() == 2 || planned.is_err())
            && let Some(outcome) = in_flight.pop_front()
        {
            cluster.complete_observed(now, 0, &outcome, &mut Unobserved);
        }
        while let Some(event) = cluster.next_event() {
            if let Event::Ended(record) = event {
                played.records.push(record);
            }
        }
    }
    played
}

#[test]
fn steps_that_skip_have_the_same_shapes_and_loads_and_leak_no_block() {
    let layouts = [
        (1, 1500, StateLayout::None),
        (16, 100, StateLayout::None),
        (64, 50, StateLayout::Shared { groups: 2 }),
    ];
    for (block_size, num_blocks, state) in layouts {
        let mut config = Config::new(block_size, num_blocks, 512);
        config.async_scheduling = true;
        config.enable_prefix_caching = true;
        config.state = state;
        let skipping = play(&config, true);
        let stepping = play(&config, false);
        assert_eq!(skipping.steps, stepping.steps);
        assert_eq!(skipping.records, stepping.records);
        assert!(skipping.records.iter().any(|record| record.preemptions > 0));
        assert!(skipping.listed * 5 < stepping.listed, "{}", skipping.listed);
    }
}

#[test]
fn a_prompt_that_is_too_long_for_the_context_is_not_hashed() {
    let mut config = Config::new(1, 100, 64);
    config.enable_prefix_caching = true;
    let mut cluster = cluster(config);
    let times_hashed = Cell::new(0);
    for (id, prompt_len) in [(0, 63), (1, 64), (2, 4_000_000_000)] {
        let request = NewRequest::new(RequestId(id), Nanos::ZERO, prompt_len, 2);
        cluster.add(Nanos::ZERO, request, |_| {
            times_hashed.set(times_hashed.get() + 1);
            Vec::new()
        });
    }
    assert_eq!(times_hashed.get(), 1);
    let too_long = Ending::Refused(Refusal::TooLong);
    let events = std::iter::from_fn(|| cluster.next_event());
    let refused =
        events.filter(|event| matches!(event, Event::Ended(record) if record.ending == too_long));
    assert_eq!(refused.count(), 2);
}

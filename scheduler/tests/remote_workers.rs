//! Workers in processes of their own: the routers before them, and the scheduler of each.

use std::sync::{Arc, Mutex};

use twinfer_scheduler::policy::Fcfs;
use twinfer_scheduler::router::{LeastLoaded, RoundRobin};
use twinfer_scheduler::*;

fn millis(time: u32) -> Nanos {
    Nanos::from_millis(time.into())
}

fn request(id: u64) -> NewRequest {
    NewRequest::new(RequestId(id), Nanos::ZERO, 40, 3)
}

fn config(role: Role) -> Config {
    let mut config = Config::new(16, 100, 999);
    config.role = role;
    config
}

fn join(cluster: &mut RemoteCluster, worker: usize) {
    let scheduler = Scheduler::new(config(Role::Combined), Box::new(Fcfs::default())).unwrap();
    cluster.set_config(worker, scheduler.config().clone());
    cluster.set_load(Nanos::ZERO, worker, scheduler.load());
}

fn routed(cluster: &mut RemoteCluster, id: u64) -> (Option<usize>, usize) {
    cluster.add(Nanos::ZERO, request(id), |_| Vec::new(), &[]);
    match cluster.next_event() {
        Some(RemoteEvent::Routed {
            prefill, decode, ..
        }) => (prefill, decode),
        other => panic!("{other:?}"),
    }
}

fn ended(cluster: &mut RemoteCluster) -> RequestRecord {
    match cluster.next_event() {
        Some(RemoteEvent::Ended(record)) => record,
        other => panic!("{other:?}"),
    }
}

#[test]
fn requests_on_their_way_count_towards_a_remote_workers_load() {
    let mut cluster = RemoteCluster::new(None, (3, Box::new(LeastLoaded::default())));
    join(&mut cluster, 0);
    join(&mut cluster, 2);
    assert_eq!(
        [0, 1, 2, 3].map(|id| routed(&mut cluster, id).1),
        [0, 2, 0, 2]
    );
    cluster.abort(Nanos::ZERO, RequestId(1), None);
    assert_eq!(ended(&mut cluster).ending, Ending::Cancelled);
    assert_eq!(routed(&mut cluster, 4).1, 2);
}

/// Always chooses worker 0, and counts the requests that it believes each worker to have.
struct Stubborn(Arc<Mutex<[i32; 2]>>);

impl Router for Stubborn {
    fn route(&mut self, _: &NewRequest, _: &Workers) -> usize {
        self.0.lock().unwrap()[0] += 1;
        0
    }

    fn on_finish(&mut self, worker: Option<usize>, _: &RequestRecord) {
        if let Some(worker) = worker {
            self.0.lock().unwrap()[worker] -= 1;
        }
    }
}

#[test]
fn a_worker_that_is_down_gets_nothing_and_its_routers_counts_stay_right() {
    let counts = Arc::new(Mutex::new([0; 2]));
    let mut cluster = RemoteCluster::new(None, (2, Box::new(Stubborn(counts.clone()))));
    join(&mut cluster, 0);
    join(&mut cluster, 1);
    assert_eq!(routed(&mut cluster, 0).1, 0);
    cluster.set_down(Nanos::ZERO, 0);
    assert!(!ended(&mut cluster).ending.is_success());
    assert_eq!(routed(&mut cluster, 1).1, 1);
    cluster.set_down(Nanos::ZERO, 1);
    assert_eq!(ended(&mut cluster).worker, Some(1));

    cluster.add(Nanos::ZERO, request(2), |_| Vec::new(), &[]);
    assert_eq!(ended(&mut cluster).worker, None);
    assert_eq!(*counts.lock().unwrap(), [0, 0]);
    join(&mut cluster, 0);
    assert_eq!(routed(&mut cluster, 3).1, 0);
}

#[test]
fn a_record_joins_both_workers_parts_on_the_fronts_clock() {
    let group = || (1, Box::new(RoundRobin::default()) as Box<dyn Router>);
    let mut cluster = RemoteCluster::new(Some(group()), group());
    join(&mut cluster, 1);
    assert_eq!(routed(&mut cluster, 9), (None, 1));
    join(&mut cluster, 0);
    assert_eq!(routed(&mut cluster, 0), (Some(0), 1));

    let id = RequestId(0);
    let mut prefill = RequestRecord::new(&request(0), Nanos::ZERO, Ending::Length);
    let mut decode = prefill.clone();
    prefill.cached_tokens = 16;
    prefill.time_split.prefill = millis(50);
    prefill.time_split.transfer = millis(30);
    decode.time_split.prefill = millis(5);
    decode.time_split.decode = millis(10);
    cluster.part_ended(millis(85), 0, prefill);
    cluster.transferred(id, millis(20));
    assert_eq!(cluster.add_tokens(millis(90), id, 1).unwrap().gap, None);
    assert_eq!(
        cluster.add_tokens(millis(100), id, 2).unwrap().gap,
        Some(millis(10))
    );
    cluster.part_ended(millis(101), 1, decode);

    let record = ended(&mut cluster);
    assert_eq!(
        (record.ttft_ms(), record.e2el_ms(), record.cached_tokens),
        (Some(90.0), 100.0, 16)
    );
    let TimeSplit {
        queue,
        prefill,
        transfer,
        decode,
        ..
    } = record.time_split;
    assert_eq!(
        [queue, prefill, transfer, decode],
        [15, 55, 20, 10].map(millis)
    );
}

fn lone(role: Role) -> Cluster {
    let mut scheduler = Scheduler::new(config(role), Box::new(Fcfs::default())).unwrap();
    scheduler.start_recording();
    Cluster::new(vec![scheduler], Box::new(RoundRobin::default()))
}

/// Steps until there is nothing to do, and returns the tokens of each step.
fn run(cluster: &mut Cluster) -> Vec<u32> {
    let mut steps = Vec::new();
    let take = |batch: Batch| {
        (
            batch.sequences().map(|each| each.chunk().tokens).sum(),
            Outcome::plain(&batch),
        )
    };
    while let Ok((tokens, outcome)) =
        cluster.plan(Nanos::ZERO, 0, &mut |_: &StepShape| Nanos::ZERO, take)
    {
        cluster.complete(Nanos::ZERO, 0, &outcome, |_| ());
        steps.push(tokens);
    }
    steps
}

fn assert_is_empty_and_replays(mut cluster: Cluster) {
    let scheduler = cluster.schedulers().next().unwrap();
    assert_eq!(
        (scheduler.load().used_blocks, scheduler.has_work()),
        (0, false)
    );
    scheduler.audit().unwrap();
    let recording = scheduler.take_recording().unwrap();
    assert!(
        recording
            .replay(Box::new(Fcfs::default()))
            .unwrap()
            .is_none()
    );
}

#[test]
fn a_lone_decode_worker_computes_a_prompt_whose_cache_does_not_come() {
    for (has_made_room, has_arrived, steps) in [
        (true, true, [1, 1, 1]),
        (true, false, [40, 1, 1]),
        (false, false, [40, 1, 1]),
    ] {
        let mut cluster = lone(Role::Decode);
        cluster.add(Nanos::ZERO, request(0), |_| Vec::new());
        if has_made_room {
            assert_eq!(run(&mut cluster), []);
            assert_eq!(cluster.take_ready_for_peer(), [RequestId(0)]);
        }
        match has_arrived {
            true => cluster.transferred(Nanos::ZERO, RequestId(0)),
            false => cluster.give_up_transfer(Nanos::ZERO, RequestId(0)),
        }
        assert_eq!(run(&mut cluster), steps);
        assert_is_empty_and_replays(cluster);
    }
}

#[test]
fn a_lone_prefill_worker_stops_a_token_short_unless_it_serves_the_whole_request() {
    let mut cluster = lone(Role::Prefill);
    cluster.add(Nanos::ZERO, request(0), |_| Vec::new());
    assert_eq!(run(&mut cluster), [39]);
    assert_eq!(cluster.take_ready_for_peer(), [RequestId(0)]);
    let mut whole = request(1);
    whole.is_whole = true;
    cluster.add(Nanos::ZERO, whole, |_| Vec::new());
    assert_eq!(run(&mut cluster), [40, 1, 1]);
    assert_eq!(cluster.scheduler(0).load().used_blocks, 3);
    cluster.transferred(Nanos::ZERO, RequestId(0));
    assert_is_empty_and_replays(cluster);
}

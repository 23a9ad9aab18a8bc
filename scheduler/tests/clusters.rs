//! Routers and the handoff from prefill to decode workers.

use std::collections::{BTreeMap, VecDeque};

use twinfer_scheduler::policy::Fcfs;
use twinfer_scheduler::router::{PrefixAware, RoundRobin};
use twinfer_scheduler::*;

/// A cluster whose steps and transfers end when the test says so.
struct ManualCluster {
    cluster: Cluster,
    in_flight: Vec<VecDeque<Outcome>>,
    transfers: Vec<RequestId>,
    /// `(worker, id)` of each request that a worker was given.
    added: Vec<(usize, u64)>,
    ended: BTreeMap<u64, Ending>,
}

fn scheduler(role: Role, blocks: u32, edit: impl Fn(&mut Config)) -> Scheduler {
    let mut config = Config::new(16, blocks + 1, 999);
    config.role = role;
    edit(&mut config);
    Scheduler::new(config, Box::new(Fcfs::default())).unwrap()
}

impl ManualCluster {
    fn new(cluster: Cluster) -> Self {
        Self {
            in_flight: vec![VecDeque::new(); cluster.workers()],
            cluster,
            transfers: vec![],
            added: vec![],
            ended: BTreeMap::new(),
        }
    }

    fn split(decode: Scheduler, handoff: Handoff) -> Self {
        let group = |scheduler| {
            (
                vec![scheduler],
                Box::new(RoundRobin::default()) as Box<dyn Router>,
            )
        };
        Self::new(Cluster::split(
            [group(scheduler(Role::Prefill, 99, |_| ())), group(decode)],
            handoff,
        ))
    }

    fn add(&mut self, id: u64, prompt_len: u32, max_tokens: u32) {
        let hashes = |size| SharedPrefix::new([7].into(), 999, prompt_len).block_hashes(size);
        self.cluster.add(
            Nanos::ZERO,
            NewRequest::new(RequestId(id), Nanos::ZERO, prompt_len, max_tokens),
            hashes,
        );
        self.handle_events();
    }

    fn handle_events(&mut self) {
        while let Some(event) = self.cluster.next_event() {
            match event {
                Event::Added(worker, id) => self.added.push((worker, id.0)),
                Event::Transfer { id, .. } => self.transfers.push(id),
                Event::Ended(record) => _ = self.ended.insert(record.id.0, record.ending),
                _ => {}
            }
        }
    }

    fn plan(&mut self, worker: usize) {
        let planned = self.cluster.plan(
            Nanos::ZERO,
            worker,
            &mut |_: &StepShape| Nanos::ZERO,
            |batch| Outcome::plain(&batch),
        );
        self.in_flight[worker].extend(planned);
        self.handle_events();
    }

    fn complete(&mut self, worker: usize) {
        if let Some(outcome) = self.in_flight[worker].pop_front() {
            self.cluster.complete(Nanos::ZERO, worker, &outcome, |_| ());
        }
        self.handle_events();
    }

    fn step_all(&mut self) {
        for worker in 0..self.in_flight.len() {
            self.plan(worker);
            self.complete(worker);
        }
    }

    fn finish(&mut self) {
        for _ in 0..200 {
            self.step_all();
            for id in self.transfers.drain(..) {
                self.cluster.transferred(Nanos::ZERO, id);
            }
        }
        assert_eq!(self.used_blocks(), [0, 0]);
    }

    fn used_blocks(&self) -> [u32; 2] {
        [0, 1].map(|worker| self.cluster.scheduler(worker).load().used_blocks)
    }
}

#[test]
fn both_workers_hold_blocks_during_a_transfer() {
    for (handoff, first) in [(Handoff::PrefillFirst, 0), (Handoff::DecodeFirst, 1)] {
        let mut harness = ManualCluster::split(scheduler(Role::Decode, 99, |_| ()), handoff);
        harness.add(0, 64, 5);
        for _ in 0..9 {
            harness.step_all();
        }
        assert_eq!(harness.added[0], (first, 0));
        assert_eq!(harness.transfers.len(), 1);
        assert_eq!(harness.used_blocks(), [4, 4]);
        harness.cluster.transferred(Nanos::ZERO, RequestId(0));
        assert_eq!(harness.used_blocks(), [0, 4]);
    }
}

/// vLLM issue 57104. With three drafts, a prompt of 60 tokens reaches a fifth block only through
/// the lookahead of its first decode step.
#[test]
fn the_first_decode_step_is_reserved_before_the_transfer() {
    for prompt_len in [60, 64] {
        let decode = scheduler(Role::Decode, 7, |config| config.num_speculative_tokens = 3);
        let mut harness = ManualCluster::split(decode, Handoff::PrefillFirst);
        harness.add(0, prompt_len, 4);
        harness.add(1, 48, 4);
        harness.step_all();
        assert_eq!(harness.transfers, [RequestId(0)]);
        assert_eq!(harness.used_blocks()[1], 5);
        harness.finish();
        assert_eq!(
            Vec::from_iter(harness.ended.into_values()),
            [Ending::Length, Ending::Length]
        );
    }
}

/// vLLM issue 45388.
#[test]
fn a_request_that_holds_transferred_blocks_goes_before_a_head_that_cannot_fit() {
    let mut harness =
        ManualCluster::split(scheduler(Role::Decode, 8, |_| ()), Handoff::PrefillFirst);
    harness.add(0, 40, 2);
    harness.add(1, 110, 2);
    for _ in 0..3 {
        harness.step_all();
    }
    harness.cluster.transferred(Nanos::ZERO, RequestId(0));
    for _ in 0..2 {
        harness.step_all();
    }
    assert_eq!(harness.ended.get(&0), Some(&Ending::Length));
    harness.finish();
    assert_eq!(harness.ended[&1], Ending::Length);
}

/// dynamo issue 12643.
#[test]
fn a_router_sees_blocks_only_once_their_step_has_ended() {
    for (ended, worker) in [(false, 1), (true, 0)] {
        let workers = (0..2).map(|_| {
            scheduler(Role::Combined, 99, |config| {
                config.enable_prefix_caching = true
            })
        });
        let mut harness = ManualCluster::new(Cluster::new(
            workers.collect(),
            Box::new(PrefixAware::default()),
        ));
        harness.add(0, 100, 9);
        harness.plan(0);
        if ended {
            harness.complete(0);
        }
        harness.add(1, 100, 9);
        assert_eq!(harness.added, [(0, 0), (worker, 1)]);
    }
}

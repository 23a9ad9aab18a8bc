//! Routers and the handoff from prefill to decode workers.

use std::collections::{BTreeMap, VecDeque};

use twinfer_scheduler::policy::Fcfs;
use twinfer_scheduler::router::{PrefixAware, RoundRobin};
use twinfer_scheduler::*;

/// A cluster whose steps and transfers end when the test says so.
struct Rig {
    cluster: Cluster,
    in_flight: Vec<VecDeque<Outcome>>,
    transfers: Vec<RequestId>,
    added: Vec<(usize, u64)>,
    ended: BTreeMap<u64, Ending>,
}

fn scheduler(role: Role, blocks: u32, edit: impl Fn(&mut Config)) -> Scheduler {
    let mut config = Config::new(16, blocks + 1, 999);
    config.role = role;
    edit(&mut config);
    Scheduler::new(config, Box::new(Fcfs::default())).unwrap()
}

impl Rig {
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
        let side = |scheduler| {
            (
                vec![scheduler],
                Box::new(RoundRobin::default()) as Box<dyn Router>,
            )
        };
        Self::new(Cluster::split(
            [side(scheduler(Role::Prefill, 99, |_| ())), side(decode)],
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
        self.settle();
    }

    fn settle(&mut self) {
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
        self.settle();
    }

    fn complete(&mut self, worker: usize) {
        if let Some(outcome) = self.in_flight[worker].pop_front() {
            self.cluster.complete(Nanos::ZERO, worker, &outcome, |_| ());
        }
        self.settle();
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
            std::mem::take(&mut self.transfers)
                .into_iter()
                .for_each(|id| self.cluster.transferred(Nanos::ZERO, id));
        }
        assert_eq!(self.used_blocks(), [0, 0]);
    }

    fn used_blocks(&self) -> [u32; 2] {
        [0, 1].map(|worker| self.cluster.scheduler(worker).load().used_blocks)
    }
}

#[test]
fn both_sides_hold_blocks_during_a_transfer() {
    for (handoff, first) in [(Handoff::PrefillFirst, 0), (Handoff::DecodeFirst, 1)] {
        let mut rig = Rig::split(scheduler(Role::Decode, 99, |_| ()), handoff);
        rig.add(0, 64, 5);
        (0..9).for_each(|_| rig.step_all());
        assert_eq!(
            (rig.added[0].0, rig.transfers.len(), rig.used_blocks()),
            (first, 1, [4, 4])
        );
        rig.cluster.transferred(Nanos::ZERO, RequestId(0));
        assert_eq!(rig.used_blocks(), [0, 4]);
    }
}

/// vLLM issue 57104.
#[test]
fn the_first_decode_step_is_reserved_before_the_transfer() {
    let mut rig = Rig::split(
        scheduler(Role::Decode, 7, |config| config.num_speculative_tokens = 3),
        Handoff::PrefillFirst,
    );
    rig.add(0, 64, 4);
    rig.add(1, 48, 4);
    rig.step_all();
    assert_eq!(
        (&rig.transfers[..], rig.used_blocks()[1]),
        (&[RequestId(0)][..], 5)
    );
    rig.finish();
    assert_eq!(
        Vec::from_iter(rig.ended.into_values()),
        [Ending::Length, Ending::Length]
    );
}

/// vLLM issue 45388.
#[test]
fn a_request_that_holds_transferred_blocks_goes_before_a_head_that_cannot_fit() {
    let mut rig = Rig::split(scheduler(Role::Decode, 8, |_| ()), Handoff::PrefillFirst);
    rig.add(0, 40, 2);
    rig.add(1, 110, 2);
    (0..3).for_each(|_| rig.step_all());
    rig.cluster.transferred(Nanos::ZERO, RequestId(0));
    (0..2).for_each(|_| rig.step_all());
    assert_eq!(rig.ended.get(&0), Some(&Ending::Length));
    rig.finish();
    assert_eq!(rig.ended[&1], Ending::Length);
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
        let mut rig = Rig::new(Cluster::new(
            workers.collect(),
            Box::new(PrefixAware::default()),
        ));
        rig.add(0, 100, 9);
        rig.plan(0);
        ended.then(|| rig.complete(0));
        rig.add(1, 100, 9);
        assert_eq!(rig.added, [(0, 0), (worker, 1)]);
    }
}

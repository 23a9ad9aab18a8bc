//! A random run of a cluster. A worker plans only when it has been told to, as in a driver, so a
//! lost wake-up shows as a run that does not end. Unless prefill is disaggregated, steps and copies
//! run on the model of the device.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use twinfer_scheduler::*;

use crate::copy_engine::CopyEngine;
use crate::device::{Device, FinishedStep, PromptPrefix, copy_batch};
use crate::random::{
    NUM_REQUESTS, PIECE_LEN, one_of, random_config_with_tiers, random_id, random_policies,
    random_request, random_router, random_scheduler,
};

const MAX_TIME: Nanos = Nanos(500_000);
const MAX_IN_FLIGHT: usize = 2;

/// What a run has come to.
#[derive(Debug, PartialEq)]
pub(crate) struct ClusterResult {
    pub(crate) ended: BTreeMap<RequestId, RequestRecord>,
    pub(crate) copies: Vec<CopyKind>,
    pub(crate) cancelled_in_mid_copy: usize,
}

/// Runs until every request, step and copy has ended.
pub(crate) fn run_cluster(seed: u64) -> ClusterResult {
    let mut run = ClusterRun::new(seed);
    while !run.is_over() {
        run.now += Nanos(1);
        assert!(run.now < MAX_TIME, "the run does not end");
        run.turn();
    }
    assert!(run.added.is_empty(), "{:?} never left", run.added);
    for (worker, scheduler) in (0..).zip(run.cluster.schedulers()) {
        assert!(!scheduler.has_work());
        let load = scheduler.load();
        assert_eq!(
            [load.used_blocks, load.swapped_blocks, load.waiting],
            [0; 3]
        );
        // What a shared tier holds depends on the other workers too.
        if !scheduler.config().storage_is_shared {
            let (policy, eviction) = random_policies(seed.wrapping_add(worker));
            let recording = scheduler.take_recording().unwrap();
            let difference = recording.replay_with_eviction(policy, eviction).unwrap();
            assert_eq!(difference, None);
        }
    }
    ClusterResult {
        ended: run.ended,
        copies: run.copies.kinds,
        cancelled_in_mid_copy: run.cancelled_in_mid_copy,
    }
}

fn random_cluster(rng: &mut Pcg64, seed: u64) -> Cluster {
    let handoff = one_of(
        rng,
        &[
            None,
            None,
            None,
            Some(Handoff::PrefillFirst),
            Some(Handoff::DecodeFirst),
        ],
    );
    let mut worker_seeds = (0..).map(|worker| seed.wrapping_add(worker));
    let mut random_group = |role| {
        let mut config = random_config_with_tiers(rng);
        config.role = role;
        let seeds = worker_seeds.by_ref().take(rng.random_range(1..4));
        let workers = seeds.map(|seed| random_scheduler(&config, seed)).collect();
        (workers, random_router(rng))
    };
    if let Some(handoff) = handoff {
        Cluster::split([Role::Prefill, Role::Decode].map(random_group), handoff)
    } else {
        let (workers, router) = random_group(Role::Combined);
        Cluster::new(workers, router)
    }
}

fn assert_is_explained(record: &RequestRecord) {
    let time = record.time_split;
    let parts = [
        time.queue,
        time.prefill,
        time.decode,
        time.preempted,
        time.transfer,
    ];
    let total: u64 = parts.iter().map(|part| part.0).sum();
    assert_eq!(total, (record.end - record.arrival).0, "{record:?}");
    assert!(
        time.preempted == Nanos::ZERO || record.preemptions > 0,
        "{record:?}"
    );
    let misses = record.cache_misses;
    let hit = record.cached_tokens + record.loaded_tokens;
    let seen = hit + misses.evicted + misses.other_worker + misses.no_state;
    assert!(seen <= record.prompt_len, "{record:?}");
    assert!(record.swaps <= record.preemptions, "{record:?}");
}

struct ClusterRun {
    rng: Pcg64,
    cluster: Cluster,
    now: Nanos,
    /// Of each worker.
    in_flight: Vec<VecDeque<FinishedStep>>,
    is_awake: Vec<bool>,
    transfers: VecDeque<RequestId>,
    copies: CopyEngine,
    cancelled_in_mid_copy: usize,
    /// Each worker with the requests that it has been told of, and that have not left it.
    added: BTreeSet<(usize, RequestId)>,
    /// Of each request added so far.
    prompt_lens: Vec<u32>,
    ended: BTreeMap<RequestId, RequestRecord>,
}

impl ClusterRun {
    fn new(seed: u64) -> Self {
        let mut rng = Pcg64::seed_from_u64(seed);
        let mut cluster = random_cluster(&mut rng, seed);
        let mut copies = CopyEngine::default();
        for scheduler in cluster.schedulers() {
            scheduler.start_recording();
            let config = scheduler.config();
            if config.role == Role::Combined {
                copies.devices.push(Device::new(config.clone()));
                copies.storage_is_shared = config.storage_is_shared;
            }
        }
        Self {
            copies,
            cancelled_in_mid_copy: 0,
            added: BTreeSet::new(),
            now: Nanos::ZERO,
            in_flight: (0..cluster.workers()).map(|_| VecDeque::new()).collect(),
            is_awake: vec![false; cluster.workers()],
            transfers: VecDeque::new(),
            prompt_lens: Vec::new(),
            ended: BTreeMap::new(),
            cluster,
            rng,
        }
    }

    fn is_over(&self) -> bool {
        self.ended.len() == NUM_REQUESTS
            && self.copies.is_idle()
            && self.in_flight.iter().all(VecDeque::is_empty)
    }

    /// Makes one call at random.
    fn turn(&mut self) {
        if self
            .cluster
            .next_wake()
            .is_some_and(|time| time <= self.now)
        {
            self.cluster.wake(self.now);
            self.handle_events();
        }
        let worker = self.rng.random_range(0..self.cluster.workers());
        let can_plan = self.is_awake[worker] && self.in_flight[worker].len() < MAX_IN_FLIGHT;
        match self.rng.random_range(0..200) {
            0..8 if self.prompt_lens.len() < NUM_REQUESTS => self.add_request(),
            19 => self.cancel_in_mid_copy(),
            20 => self.cluster.abort(self.now, random_id(&mut self.rng), None),
            21..35 => self.finish_transfer(),
            35..55 => self.finish_copy(),
            55..130 if can_plan => self.plan(worker),
            _ => self.complete(worker),
        }
        self.handle_events();
        self.cluster.scheduler(worker).audit().unwrap();
    }

    fn add_request(&mut self) {
        let rng = &mut self.rng;
        let mut request = random_request(rng, self.prompt_lens.len(), self.now);
        let shared = PromptPrefix {
            group: rng.random_range(0..3),
            len: rng.random_range(0..150).min(request.prompt_len),
        };
        for device in &mut self.copies.devices {
            device.prefixes.insert(request.id, shared);
        }
        let prefix = SharedPrefix::new([shared.group].into(), PIECE_LEN, shared.len);
        let images: Vec<Image> = (0..request.prompt_len / 25)
            .map(|nth| Image::new(BlockHash(rng.random_range(0..5)), 12 * nth, 9))
            .collect();
        request.images = Some(images.into());
        request.timeout = one_of(rng, &[None, None, None, Some(Nanos(150))]);
        self.prompt_lens.push(request.prompt_len);
        self.cluster
            .add_with_hashes_for(self.now, request, |config| prefix.block_hashes_for(config));
    }

    fn cancel_in_mid_copy(&mut self) {
        if let Some(id) = self.copies.latest_request()
            && !self.ended.contains_key(&id)
        {
            self.cancelled_in_mid_copy += 1;
            self.cluster.abort(self.now, id, None);
        }
    }

    fn finish_copy(&mut self) {
        if let Some((worker, id)) = self.copies.end_one(&mut self.rng) {
            self.cluster.copied(self.now, worker, id);
        }
    }

    fn finish_transfer(&mut self) {
        if let Some(id) = self.transfers.pop_front() {
            self.cluster.transferred(self.now, id);
        }
    }

    fn plan(&mut self, worker: usize) {
        let mut cost = |_: &StepShape| Nanos(1);
        let take = |batch: Batch| (copy_batch(&batch), Outcome::plain(&batch));
        let planned = self.cluster.plan(self.now, worker, &mut cost, take);
        let copies = self.cluster.take_copies(worker).unwrap_or_default();
        self.copies.before_batch(worker, &copies);
        match planned {
            Ok((batch, outcome)) => {
                let step = match self.copies.devices.get_mut(worker) {
                    Some(device) => device.run(&batch, &mut self.rng),
                    None => FinishedStep::of(outcome),
                };
                self.in_flight[worker].push_back(step);
            }
            Err(until) => self.is_awake[worker] = until.is_some(),
        }
        self.copies.begin(worker, &copies.after_batch);
    }

    fn complete(&mut self, worker: usize) {
        if let Some(step) = self.in_flight[worker].pop_front() {
            self.cluster
                .complete(self.now, worker, &step.outcome, |_| ());
            self.is_awake[worker] = true;
            if let Some(device) = self.copies.devices.get_mut(worker) {
                device.forget(step);
            }
        }
    }

    fn handle_events(&mut self) {
        while let Some(event) = self.cluster.next_event() {
            match event {
                Event::Added(worker, id) => {
                    assert!(self.added.insert((worker, id)));
                    self.is_awake[worker] = true;
                }
                Event::Freed(worker) => self.is_awake[worker] = true,
                Event::Transfer { id, .. } => self.transfers.push_back(id),
                Event::Left(worker, id) => assert!(self.added.remove(&(worker, id))),
                Event::Ended(record) => {
                    assert_eq!(record.prompt_len, self.prompt_lens[record.id.0 as usize]);
                    assert_is_explained(&record);
                    let earlier = self.ended.insert(record.id, record);
                    assert!(earlier.is_none(), "a request ended twice");
                }
            }
        }
    }
}

//! The event loop, which drives a cluster of schedulers on a virtual clock.

use twinfer_scheduler::{
    Arrival, Arrivals, Cluster, Event, Nanos, Observer, RequestId, RequestRecord,
};

use crate::agenda::{Agenda, earliest};
use crate::copies::Copies;
use crate::copy_links::StorageLink;
use crate::link::{Endpoint, Links};
use crate::lockstep::Lockstep;
use crate::messages::{Message, Messages};
use crate::sampling::{EarlyStop, EarlyStops};
use crate::worker_group::WorkerGroup;

/// The places of the two worker groups in a disaggregated cluster.
const PREFILL: usize = 0;
const DECODE: usize = 1;
const EVENTS_PER_CANCELLATION_POINT: u64 = 64;

/// The event loop. Its work grows with requests and steps; an idle replica costs nothing.
pub struct Simulation {
    cluster: Cluster,
    worker_groups: Vec<WorkerGroup>,
    links: Links,
    copies: Copies,
    locksteps: Vec<Lockstep>,
    /// For each worker, its index in `locksteps`.
    lockstep_of: Vec<usize>,
    /// When each of `locksteps` next has something to do.
    agenda: Agenda,
    messages: Messages,
    /// When the tokenizers have room for another prompt. Each worker that takes prompts has one tokenizer.
    tokenizers_free: Nanos,
    early_stops: EarlyStops,
    /// The requests that the latest [`Simulation::advance`] has ended, for their clients to hear of.
    newly_ended: Vec<RequestRecord>,
    num_events: u64,
    cancellation_point: fn(),
}

impl Simulation {
    /// `worker_groups` are those of `cluster`: one group, or the prefill group and then the decode group.
    ///
    /// # Panics
    ///
    /// If the groups do not have as many workers as the cluster.
    pub fn new(cluster: Cluster, mut worker_groups: Vec<WorkerGroup>, links: Links) -> Self {
        if worker_groups.len() > 1 {
            worker_groups[PREFILL].is_prefill = true;
        }
        let mut locksteps = Vec::new();
        let mut lockstep_of = Vec::new();
        for (group_index, group) in worker_groups.iter().enumerate() {
            for _ in 0..group.locksteps {
                let first_worker = lockstep_of.len();
                lockstep_of.resize(first_worker + group.workers_per_lockstep, locksteps.len());
                locksteps.push(Lockstep::new(group_index, group, first_worker));
            }
        }
        assert_eq!(
            lockstep_of.len(),
            cluster.workers(),
            "the worker groups have the cluster's workers"
        );
        Self {
            copies: Copies::new(&cluster, &worker_groups),
            cluster,
            worker_groups,
            links,
            agenda: Agenda::new(locksteps.len()),
            locksteps,
            lockstep_of,
            messages: Messages::default(),
            tokenizers_free: Nanos::ZERO,
            early_stops: EarlyStops::default(),
            newly_ended: Vec::new(),
            num_events: 0,
            cancellation_point: || {},
        }
    }

    /// This simulation with `link` between each worker and its storage tier. Workers that share a tier share the link.
    /// Without one, storage is as fast as host memory.
    #[must_use]
    pub fn with_storage_link(mut self, link: StorageLink) -> Self {
        self.copies.storage = link;
        self
    }

    /// This simulation with steps that [skip over the requests that only decode](Cluster::skip_steps). It is for
    /// observers that [allow that](Observer::can_skip).
    #[must_use]
    pub fn skipping_steps(mut self) -> Self {
        self.cluster.skip_steps();
        self
    }

    /// This simulation with a call of `cancellation_point` every few events, which may unwind to end it.
    #[doc(hidden)]
    #[must_use]
    pub fn with_cancellation_point(mut self, cancellation_point: fn()) -> Self {
        self.cancellation_point = cancellation_point;
        self
    }

    /// The cluster that is simulated.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// The worker groups, in the cluster's order.
    pub fn worker_groups(&self) -> &[WorkerGroup] {
        &self.worker_groups
    }

    /// The same as [`Simulation::worker_groups`].
    #[deprecated(note = "use `worker_groups`")]
    pub fn sides(&self) -> &[WorkerGroup] {
        self.worker_groups()
    }

    /// Runs `arrivals` until every request and every copy has ended, or the observer [is done](Observer::is_done).
    /// While the tokenizers are busy, requests stay with their clients.
    pub fn play(&mut self, arrivals: &mut dyn Arrivals, observer: &mut dyn Observer) {
        while !observer.is_done() {
            let next_arrival = arrivals
                .next_time()
                .map(|time| time.max(self.tokenizers_free));
            let next_end = self.advance_to_an_end(next_arrival, observer);
            let Some(now) = next_end.or(next_arrival) else {
                return;
            };
            if next_end.is_none() {
                while self.tokenizers_free <= now
                    && let Some(arrival) = arrivals.take(now)
                {
                    observer.sent(&arrival);
                    self.submit(arrival);
                }
                self.advance(now, observer);
            }
            for record in &self.newly_ended {
                arrivals.ended(now, record);
            }
        }
    }

    /// A client sends a request, no earlier than the time that has been advanced to.
    pub fn submit(&mut self, arrival: Arrival) {
        let first_group = &self.worker_groups[0];
        let time = first_group.front_end_time(&arrival.request);
        let start = self.tokenizers_free.max(arrival.request.arrival);
        // The tokenizers count as one queue that moves as fast as all of them together.
        let tokenizers = first_group.workers() as u64;
        self.tokenizers_free = start + Nanos(time.tokenizing.0 / tokenizers);
        let due = start + time.tokenizing + time.transit;
        self.messages.send(due, Message::Request(arrival));
    }

    /// Ends a request: as cancelled, or as failed if there is a `reason`.
    pub fn abort(
        &mut self,
        now: Nanos,
        id: RequestId,
        reason: Option<&str>,
        observer: &mut dyn Observer,
    ) {
        // Only the cluster ends requests, so one that is still on its way is delivered first.
        if let Some(message) = self.messages.take_request(id) {
            self.deliver(now, message, observer);
        }
        self.cluster.abort(now, id, reason);
        self.handle_cluster_events(now, observer);
    }

    /// When something next happens.
    pub fn next_event(&self) -> Option<Nanos> {
        let next_step = self.agenda.first().map(|(_, time)| time);
        earliest(self.next_interruption(), next_step)
    }

    /// When something other than a step next happens.
    #[inline(always)]
    fn next_interruption(&self) -> Option<Nanos> {
        let next_arrival = earliest(self.messages.next_time(), self.copies.next_time());
        earliest(next_arrival, self.cluster.next_wake())
    }

    /// Lets everything happen that is due by `until`.
    pub fn advance(&mut self, until: Nanos, observer: &mut dyn Observer) {
        self.newly_ended.clear();
        self.handle_events_until(until, observer);
    }

    /// Lets everything happen that is due `before` a time, but stops at the first moment when a request ends, and returns
    /// that moment.
    fn advance_to_an_end(
        &mut self,
        before: Option<Nanos>,
        observer: &mut dyn Observer,
    ) -> Option<Nanos> {
        self.newly_ended.clear();
        while let Some(now) =
            self.handle_next_event(|now| before.is_none_or(|end| now < end), observer)
        {
            if !self.newly_ended.is_empty() {
                self.handle_events_until(now, observer);
                return Some(now);
            }
        }
        None
    }

    fn handle_events_until(&mut self, until: Nanos, observer: &mut dyn Observer) {
        while self
            .handle_next_event(|now| now <= until, observer)
            .is_some()
        {}
    }

    /// Lets the next event happen if its time `is_due`, and returns that time.
    #[inline]
    fn handle_next_event(
        &mut self,
        is_due: impl Fn(Nanos) -> bool,
        observer: &mut dyn Observer,
    ) -> Option<Nanos> {
        // Messages and copies go first, so that a step sees what arrives at the moment when it is planned.
        let interruption = self.next_interruption();
        let first_step = self.agenda.first();
        let step = first_step.filter(|&(_, time)| interruption.is_none_or(|other| time < other));
        let next_time = step.map(|(_, time)| time).or(interruption);
        let now = next_time.filter(|&time| is_due(time))?;
        match step {
            Some((index, _)) => self.step(now, index, observer),
            None => self.interrupt(now, observer),
        }
        self.handle_cluster_events(now, observer);
        self.num_events += 1;
        if self
            .num_events
            .is_multiple_of(EVENTS_PER_CANCELLATION_POINT)
        {
            (self.cancellation_point)();
        }
        Some(now)
    }

    #[inline(never)]
    fn interrupt(&mut self, now: Nanos, observer: &mut dyn Observer) {
        if self.messages.next_time() == Some(now)
            && let Some(message) = self.messages.take_next()
        {
            self.deliver(now, message, observer);
        } else if self.copies.next_time() == Some(now) {
            self.copies
                .handle_next(&mut self.cluster, &mut self.links, observer);
        } else {
            self.cluster.wake(now);
        }
    }

    /// Lets one of `locksteps` complete a step and plan another, as far as either is due.
    fn step(&mut self, now: Nanos, index: usize, observer: &mut dyn Observer) {
        let lockstep = &mut self.locksteps[index];
        let group = &mut self.worker_groups[lockstep.group];
        let cluster = &mut self.cluster;
        lockstep.complete(now, cluster, observer);
        let early_stops = &mut self.early_stops;
        lockstep.plan(now, cluster, group, early_stops, &mut self.copies, observer);
        self.agenda.set(index, lockstep.next_event());
    }

    fn deliver(&mut self, now: Nanos, message: Message, observer: &mut dyn Observer) {
        match message {
            Message::Request(arrival) => self.add_request(now, arrival),
            Message::Cache(id, record) => {
                observer.transfer(&record);
                self.cluster.transferred(now, id);
            }
        }
    }

    fn add_request(&mut self, now: Nanos, arrival: Arrival) {
        if let Some(early_stop) = EarlyStop::of(&arrival) {
            self.early_stops.insert(arrival.request.id, early_stop);
        }
        self.cluster.add_arrival(now, arrival);
    }

    /// Does all that the cluster has asked of its driver.
    #[inline]
    fn handle_cluster_events(&mut self, now: Nanos, observer: &mut dyn Observer) {
        while let Some(event) = self.cluster.next_event() {
            self.handle_cluster_event(now, event, observer);
        }
    }

    #[inline(never)]
    fn handle_cluster_event(&mut self, now: Nanos, event: Event, observer: &mut dyn Observer) {
        match event {
            Event::Added(worker, _) | Event::Freed(worker) => self.wake(now, worker),
            Event::Transfer {
                id,
                between,
                tokens,
            } => self.start_transfer(now, id, between, tokens),
            Event::Left(..) => {}
            Event::Ended(record) => {
                self.early_stops.remove(&record.id);
                observer.ended(&record);
                self.newly_ended.push(record);
            }
        }
    }

    fn wake(&mut self, now: Nanos, worker: usize) {
        let index = self.lockstep_of[worker];
        let lockstep = &mut self.locksteps[index];
        lockstep.wake(now);
        self.agenda.set(index, lockstep.next_event());
    }

    /// Sends the cache of a request's first `tokens`, less those that the decode worker found in its prefix cache.
    fn start_transfer(&mut self, now: Nanos, id: RequestId, workers: [usize; 2], tokens: u32) {
        let [sender, receiver] = [PREFILL, DECODE].map(|role| Endpoint {
            worker: workers[role],
            gpus: self.worker_groups[role].gpus_per_worker,
        });
        let held = self.cluster.scheduler(receiver.worker).held(id);
        let cached_tokens = held.map_or(0, |held| held.cached_tokens);
        let bytes = self.worker_groups[DECODE].cache_bytes(tokens, cached_tokens);
        let start = now.max(self.copies.writable_at(receiver.worker));
        let mut record = self.links.transfer(start, bytes, sender, receiver);
        record.time += start - now;
        self.messages
            .send(now + record.time, Message::Cache(id, record));
    }
}

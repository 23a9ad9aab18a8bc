//! The event loop, which drives a cluster of schedulers on a virtual clock.

use std::collections::BTreeMap;

use twinfer_scheduler::{
    Arrival, Arrivals, Cluster, Config, Event, Nanos, Observer, RequestId, RequestRecord,
    TransferRecord,
};

use crate::agenda::{Agenda, earliest};
use crate::copies::Copies;
use crate::copy_links::StorageLink;
use crate::link::{Endpoint, Links};
use crate::lockstep::Lockstep;
use crate::sampling::EarlyStops;
use crate::worker_group::WorkerGroup;

/// The places of the two worker groups in a disaggregated cluster.
const PREFILL: usize = 0;
const DECODE: usize = 1;

/// Something on its way to the cluster.
enum Message {
    /// From a client.
    Request(Arrival),
    /// From a prefill worker to a decode worker.
    Cache(RequestId, TransferRecord),
}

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
    /// By when they arrive, and then by the order in which they were sent.
    messages: BTreeMap<(Nanos, u64), Message>,
    messages_sent: u64,
    /// When the tokenizers have room for another prompt. Each worker that takes prompts has one tokenizer.
    tokenizers_free: Nanos,
    early_stops: EarlyStops,
    /// The requests that the latest [`Simulation::advance`] has ended, for their clients to hear of.
    newly_ended: Vec<RequestRecord>,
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
            messages: BTreeMap::new(),
            messages_sent: 0,
            tokenizers_free: Nanos::ZERO,
            early_stops: EarlyStops::default(),
            newly_ended: Vec::new(),
        }
    }

    /// This simulation with `link` between each worker and its storage tier. Workers that share a tier share the link.
    /// Without one, storage is as fast as host memory.
    #[must_use]
    pub fn with_storage_link(mut self, link: StorageLink) -> Self {
        self.copies.storage = link;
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

    /// Runs `arrivals` until every request and every copy has ended. While the tokenizers are busy, requests stay with
    /// their clients.
    pub fn play(&mut self, arrivals: &mut dyn Arrivals, observer: &mut dyn Observer) {
        loop {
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
        self.send(due, Message::Request(arrival));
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
        if let Some(message) = self.take_undelivered_request(id) {
            self.deliver(now, message, observer);
        }
        self.cluster.abort(now, id, reason);
        self.handle_cluster_events(now, observer);
    }

    /// When something next happens.
    pub fn next_event(&self) -> Option<Nanos> {
        let next_message = self.messages.first_key_value().map(|(&(due, _), _)| due);
        let next_step = self.agenda.next_time();
        let next_arrival = earliest(next_message, self.copies.next_time());
        earliest(earliest(next_arrival, next_step), self.cluster.next_wake())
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
        while let Some(now) = self.next_event()
            && before.is_none_or(|limit| now < limit)
        {
            self.handle_event(now, observer);
            if !self.newly_ended.is_empty() {
                self.handle_events_until(now, observer);
                return Some(now);
            }
        }
        None
    }

    fn handle_events_until(&mut self, until: Nanos, observer: &mut dyn Observer) {
        while let Some(now) = self.next_event()
            && now <= until
        {
            self.handle_event(now, observer);
        }
    }

    fn handle_event(&mut self, now: Nanos, observer: &mut dyn Observer) {
        // Messages and copies go first, so that a step sees what arrives at the moment when it is planned.
        if let Some(message) = self.take_message_due(now) {
            self.deliver(now, message, observer);
        } else if self.copies.next_time() == Some(now) {
            self.copies
                .handle_next(&mut self.cluster, &mut self.links, observer);
        } else if self.cluster.next_wake() == Some(now) {
            self.cluster.wake(now);
        } else if let Some(index) = self.agenda.pop() {
            self.step(now, index, observer);
        }
        self.handle_cluster_events(now, observer);
    }

    /// Lets one of `locksteps` complete a step and plan another, as far as either is due.
    #[inline]
    fn step(&mut self, now: Nanos, index: usize, observer: &mut dyn Observer) {
        let lockstep = &mut self.locksteps[index];
        let group = &mut self.worker_groups[lockstep.group];
        let cluster = &mut self.cluster;
        lockstep.complete(now, cluster, observer);
        let early_stops = &mut self.early_stops;
        lockstep.plan(now, cluster, group, early_stops, &mut self.copies, observer);
        self.agenda.set(index, lockstep.next_event());
    }

    fn send(&mut self, due: Nanos, message: Message) {
        self.messages_sent += 1;
        self.messages.insert((due, self.messages_sent), message);
    }

    #[inline]
    fn take_message_due(&mut self, now: Nanos) -> Option<Message> {
        let first = self.messages.first_entry()?;
        let &(due, _) = first.key();
        if due == now {
            Some(first.remove())
        } else {
            None
        }
    }

    fn take_undelivered_request(&mut self, id: RequestId) -> Option<Message> {
        let mut found = self.messages.extract_if(.., |_, message| match message {
            Message::Request(arrival) => arrival.request.id == id,
            Message::Cache(..) => false,
        });
        found.next().map(|(_, message)| message)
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
        let request = arrival.request;
        if arrival.output_len < request.max_tokens {
            self.early_stops.insert(request.id, arrival.output_len);
        }
        let block_hashes = |config: &Config| match &arrival.prefix {
            Some(prefix) => prefix.block_hashes_for(config),
            None => Vec::new(),
        };
        self.cluster.add_with_hashes_for(now, request, block_hashes);
    }

    /// Does all that the cluster has asked of its driver.
    fn handle_cluster_events(&mut self, now: Nanos, observer: &mut dyn Observer) {
        while let Some(event) = self.cluster.next_event() {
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
        self.send(now + record.time, Message::Cache(id, record));
    }
}

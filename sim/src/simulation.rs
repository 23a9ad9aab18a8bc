//! A cluster on a virtual clock.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use twinfer_scheduler::{
    Arrival, Arrivals, Cluster, Event, Nanos, Observer, RequestId, TransferRecord,
};

use crate::lockstep::{Lockstep, Stops};
use crate::{Links, WorkerGroup};

/// Something on its way.
enum Message {
    Request(Arrival),
    Cache(RequestId, TransferRecord),
}

/// The event loop. Its work grows with requests and steps; an idle replica costs nothing.
pub struct Simulation {
    cluster: Cluster,
    sides: Vec<WorkerGroup>,
    links: Links,
    groups: Vec<Lockstep>,
    /// Each worker's group.
    group_of: Vec<usize>,
    /// When groups are due. An entry that differs from `due` is stale.
    agenda: BinaryHeap<Reverse<(Nanos, usize)>>,
    due: Vec<Option<Nanos>>,
    messages: BTreeMap<(Nanos, u64), Message>,
    sent: u64,
    /// When the tokenizers, one to each worker that takes prompts, have room for another.
    tokenizers_free: Nanos,
    stops: Stops,
    /// Requests that have ended, and whose clients have yet to hear of it.
    ended: usize,
}

impl Simulation {
    /// `sides` are those of `cluster`, in its order.
    pub fn new(cluster: Cluster, mut sides: Vec<WorkerGroup>, links: Links) -> Self {
        sides[0].emits = sides.len() == 1;
        let (mut groups, mut group_of) = (Vec::new(), Vec::new());
        for (index, side) in sides
            .iter()
            .enumerate()
            .flat_map(|side| std::iter::repeat_n(side, side.1.groups))
        {
            groups.push(Lockstep::new(index, side, group_of.len()));
            group_of.extend(std::iter::repeat_n(groups.len() - 1, side.ranks));
        }
        assert_eq!(
            group_of.len(),
            cluster.workers(),
            "the sides have the cluster's workers"
        );
        Self {
            due: vec![None; groups.len()],
            cluster,
            sides,
            links,
            groups,
            group_of,
            agenda: BinaryHeap::new(),
            messages: BTreeMap::new(),
            sent: 0,
            tokenizers_free: Nanos::ZERO,
            stops: Stops::default(),
            ended: 0,
        }
    }

    /// Its cluster.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// Its worker groups, in the cluster's order.
    pub fn worker_groups(&self) -> &[WorkerGroup] {
        &self.sides
    }

    /// The same as [`Simulation::worker_groups`].
    #[deprecated(note = "use `worker_groups`")]
    pub fn sides(&self) -> &[WorkerGroup] {
        self.worker_groups()
    }

    /// Runs `arrivals` until every request has ended. While the tokenizers are busy, requests stay with their clients.
    pub fn play(&mut self, arrivals: &mut dyn Arrivals, observer: &mut dyn Observer) {
        loop {
            let arriving = arrivals
                .next_time()
                .map(|time| time.max(self.tokenizers_free));
            let Some(now) = arriving.into_iter().chain(self.next_event()).min() else {
                return;
            };
            while self.tokenizers_free <= now
                && let Some(arrival) = arrivals.take(now)
            {
                self.submit(arrival);
            }
            self.advance(now, observer);
            (0..std::mem::take(&mut self.ended)).for_each(|_| arrivals.one_ended(now));
        }
    }

    /// A client sends a request, no earlier than the time that has been advanced to.
    pub fn submit(&mut self, arrival: Arrival) {
        let (front, request) = (&self.sides[0], &arrival.request);
        let host = front.cost_model.host();
        let tokenizing =
            Nanos::from_micros(host.prompt_token_micros * f64::from(request.prompt_len));
        let start = self.tokenizers_free.max(request.arrival);
        self.tokenizers_free = start + Nanos(tokenizing.0 / (front.groups * front.ranks) as u64);
        self.send(
            start + tokenizing + Nanos::from_micros(host.request_micros),
            Message::Request(arrival),
        );
    }

    /// Ends a request: as cancelled, or as failed if there is a `reason`.
    pub fn abort(
        &mut self,
        now: Nanos,
        id: RequestId,
        reason: Option<&str>,
        observer: &mut dyn Observer,
    ) {
        let is_it = |_: &_, message: &mut Message| matches!(message, Message::Request(sent) if sent.request.id == id);
        if let Some((_, message)) = self.messages.extract_if(.., is_it).next() {
            self.deliver(now, message, observer);
        }
        self.cluster.abort(now, id, reason);
        self.settle(now, observer);
    }

    /// When something next happens.
    pub fn next_event(&self) -> Option<Nanos> {
        let message = self.messages.first_key_value().map(|((time, _), _)| *time);
        message
            .into_iter()
            .chain(self.agenda.peek().map(|entry| entry.0.0))
            .min()
    }

    /// Lets everything happen that is due by `until`.
    pub fn advance(&mut self, until: Nanos, observer: &mut dyn Observer) {
        while let Some(now) = self.next_event().filter(|&time| time <= until) {
            if let Some(message) = self
                .messages
                .first_entry()
                .filter(|entry| entry.key().0 == now)
            {
                let message = message.remove();
                self.deliver(now, message, observer);
            } else if let Some(Reverse((_, index))) = self.agenda.pop()
                && self.due[index].take_if(|due| *due == now).is_some()
            {
                let group = &mut self.groups[index];
                group.complete(now, &mut self.cluster, observer);
                group.plan(
                    now,
                    &mut self.cluster,
                    &mut self.sides[group.side],
                    &mut self.stops,
                    observer,
                );
                self.schedule(index);
            }
            self.settle(now, observer);
        }
    }

    fn send(&mut self, due: Nanos, message: Message) {
        self.sent += 1;
        self.messages.insert((due, self.sent), message);
    }

    fn deliver(&mut self, now: Nanos, message: Message, observer: &mut dyn Observer) {
        match message {
            Message::Request(Arrival {
                request,
                output_len,
                prefix,
                ..
            }) => {
                if output_len < request.max_tokens {
                    self.stops.insert(request.id, output_len);
                }
                self.cluster.add(now, request, |size| {
                    prefix
                        .as_ref()
                        .map_or_else(Vec::new, |prefix| prefix.block_hashes(size))
                });
            }
            Message::Cache(id, record) => {
                observer.transfer(&record);
                self.cluster.transferred(now, id);
            }
        }
    }

    fn schedule(&mut self, group: usize) {
        let next = self.groups[group].next_event();
        if std::mem::replace(&mut self.due[group], next) != next {
            self.agenda.extend(next.map(|time| Reverse((time, group))));
        }
    }

    fn settle(&mut self, now: Nanos, observer: &mut dyn Observer) {
        while let Some(event) = self.cluster.next_event() {
            match event {
                Event::Added(worker, _) | Event::Freed(worker) => {
                    self.groups[self.group_of[worker]].wake(now);
                    self.schedule(self.group_of[worker]);
                }
                Event::Transfer {
                    id,
                    between,
                    tokens,
                } => {
                    let cached = self
                        .cluster
                        .scheduler(between[1])
                        .held(id)
                        .map_or(0, |held| held.cached_tokens);
                    let (bytes, gpus) = (
                        self.sides[1].cache_bytes(tokens - cached),
                        [self.sides[0].gpus, self.sides[1].gpus],
                    );
                    let record = self.links.book(now, bytes, between, gpus);
                    self.send(now + record.time, Message::Cache(id, record));
                }
                Event::Left(..) => {}
                Event::Ended(record) => {
                    self.stops.remove(&record.id);
                    self.ended += 1;
                    observer.ended(&record);
                }
            }
        }
    }
}

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::{
    Batch, BlockHash, Emitted, Ending, Nanos, NewRequest, Outcome, Plan, Refusal, RequestId,
    RequestRecord, Router, Scheduler, StepCost, Workers,
};

/// Which side of a split deployment a request goes to first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Handoff {
    /// vLLM with NIXL: it is prefilled, and waits there until the decode worker has room.
    PrefillFirst,
    /// SGLang: it is prefilled only once the decode worker has made room.
    DecodeFirst,
}

/// What a [`Cluster`] asks of its driver.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A request has been added to a worker.
    Added(usize, RequestId),
    /// A worker may now be able to plan a step that it could not before.
    Freed(usize),
    /// Move the cache of a request's first `tokens`, and then call [`Cluster::transferred`].
    Transfer {
        /// The request.
        id: RequestId,
        /// The prefill worker and the decode worker. [`Scheduler::held`] names the blocks of each.
        between: [usize; 2],
        /// Its prompt, less one token.
        tokens: u32,
    },
    /// A request has left a worker.
    Left(usize, RequestId),
    /// A request has ended.
    Ended(RequestRecord),
}

/// A request's visit to one side.
struct Leg {
    worker: usize,
    /// The request, until it is added there.
    unsent: Option<NewRequest>,
    is_ready: bool,
    is_over: bool,
}

/// A request on its way through a split deployment.
struct Trip {
    /// Prefill, then decode.
    legs: [Leg; 2],
    tokens: u32,
    prefilled: Option<RequestRecord>,
}

/// Routers, schedulers and the handoff between them: a pure state machine that both twins drive. Workers are numbered
/// through the sides, prefill first.
pub struct Cluster {
    sides: Vec<(Workers, Box<dyn Router>)>,
    handoff: Handoff,
    trips: FxHashMap<RequestId, Trip>,
    events: VecDeque<Event>,
}

impl Cluster {
    /// Workers that each serve requests whole. There is at least one, and all have the same block size.
    pub fn new(workers: Vec<Scheduler>, router: Box<dyn Router>) -> Self {
        let sides = vec![(Workers::new(workers), router)];
        Self {
            sides,
            handoff: Handoff::PrefillFirst,
            trips: FxHashMap::default(),
            events: VecDeque::new(),
        }
    }

    /// Prefill workers and decode workers, whose schedulers have those roles.
    pub fn split(sides: [(Vec<Scheduler>, Box<dyn Router>); 2], handoff: Handoff) -> Self {
        let sides = sides
            .into_iter()
            .map(|(workers, router)| (Workers::new(workers), router))
            .collect();
        Self {
            sides,
            handoff,
            trips: FxHashMap::default(),
            events: VecDeque::new(),
        }
    }

    /// How many workers there are.
    pub fn workers(&self) -> usize {
        self.sides.iter().map(|(workers, _)| workers.count()).sum()
    }

    /// A worker's side, and its number there.
    #[inline]
    fn place(&self, worker: usize) -> (usize, usize) {
        worker
            .checked_sub(self.sides[0].0.count())
            .map_or((0, worker), |index| (1, index))
    }

    /// A worker's scheduler.
    pub fn scheduler(&self, worker: usize) -> &Scheduler {
        let (side, index) = self.place(worker);
        &self.sides[side].0.schedulers[index]
    }

    /// Every scheduler, to start or take recordings.
    pub fn schedulers(&mut self) -> impl Iterator<Item = &mut Scheduler> {
        self.sides
            .iter_mut()
            .flat_map(|(workers, _)| &mut workers.schedulers)
    }

    #[inline]
    fn scheduler_mut(&mut self, worker: usize) -> &mut Scheduler {
        let (side, index) = self.place(worker);
        &mut self.sides[side].0.schedulers[index]
    }

    /// Routes a request. `hashes` names its leading full blocks, given their size.
    pub fn add(&mut self, now: Nanos, request: NewRequest, hashes: impl Fn(u32) -> Vec<BlockHash>) {
        let (id, tokens, last) = (
            request.id,
            request.prompt_len.saturating_sub(1),
            self.sides.len() - 1,
        );
        let prefill = (last > 0 && tokens > 0 && request.max_tokens > 0).then(|| {
            self.route(
                0,
                NewRequest {
                    prompt_len: tokens,
                    max_tokens: 1,
                    ..request.clone()
                },
                &hashes,
            )
        });
        let mut decode = self.route(last, request, &hashes);
        let Some(mut prefill) = prefill else {
            self.send(&mut decode);
            return self.settle(now, decode.worker);
        };
        let first = if self.handoff == Handoff::PrefillFirst {
            &mut prefill
        } else {
            &mut decode
        };
        let worker = self.send(first);
        self.trips.insert(
            id,
            Trip {
                legs: [prefill, decode],
                tokens,
                prefilled: None,
            },
        );
        self.settle(now, worker);
    }

    fn route(
        &mut self,
        side: usize,
        mut request: NewRequest,
        hashes: &impl Fn(u32) -> Vec<BlockHash>,
    ) -> Leg {
        let offset = side * self.sides[0].0.count();
        let (workers, router) = &mut self.sides[side];
        let config = workers.schedulers[0].config();
        let hashes = config
            .enable_prefix_caching
            .then(|| hashes(config.block_size));
        request.hashes = hashes.filter(|hashes| !hashes.is_empty()).map(Into::into);
        let worker = offset + workers.choose(&mut **router, &request);
        Leg {
            worker,
            unsent: Some(request),
            is_ready: false,
            is_over: false,
        }
    }

    /// Takes the request of a leg that has not begun, which its worker then no longer expects.
    fn unpromise(&mut self, leg: &mut Leg) -> Option<NewRequest> {
        let (request, (side, index)) = (leg.unsent.take()?, self.place(leg.worker));
        self.sides[side].0.promised[index] -= 1;
        Some(request)
    }

    fn send(&mut self, leg: &mut Leg) -> usize {
        if let Some(request) = self.unpromise(leg) {
            self.events.push_back(Event::Added(leg.worker, request.id));
            self.scheduler_mut(leg.worker).add(request);
        }
        leg.worker
    }

    /// Ends a request wherever it is: as cancelled, or as failed if there is a `reason`. It asks every worker.
    pub fn abort(&mut self, now: Nanos, id: RequestId, reason: Option<&str>) {
        let Some(worker) = (0..self.workers()).find(|&worker| self.scheduler(worker).knows(id))
        else {
            return;
        };
        self.end_on(
            now,
            worker,
            id,
            reason.map_or(Ending::Cancelled, |text| {
                Ending::Refused(Refusal::Other(text.into()))
            }),
        );
    }

    fn end_on(&mut self, now: Nanos, worker: usize, id: RequestId, ending: Ending) {
        self.scheduler_mut(worker).end(now, id, ending);
        self.events.push_back(Event::Freed(worker));
        self.settle(now, worker);
    }

    /// Plans a step on a worker. Returns what `take` makes of its batch, or else the time until which it idles.
    #[inline]
    pub fn plan<T>(
        &mut self,
        now: Nanos,
        worker: usize,
        cost: &mut dyn StepCost,
        take: impl FnOnce(Batch) -> T,
    ) -> Result<T, Option<Nanos>> {
        let planned = match self.scheduler_mut(worker).plan(now, cost) {
            Plan::Run(batch) => Ok(take(batch)),
            Plan::Idle(until) => Err(until),
        };
        self.settle(now, worker);
        planned
    }

    /// Applies the outcome of a worker's oldest batch, and shows `take` the tokens that go to clients.
    #[inline]
    pub fn complete(
        &mut self,
        now: Nanos,
        worker: usize,
        outcome: &Outcome,
        take: impl FnOnce(&[Emitted]),
    ) {
        take(self.scheduler_mut(worker).complete(now, outcome));
        self.settle(now, worker);
    }

    /// A transfer has ended. If its request has ended first, nothing happens.
    pub fn transferred(&mut self, now: Nanos, id: RequestId) {
        for worker in self
            .trips
            .get(&id)
            .map(|trip| trip.legs.each_ref().map(|leg| leg.worker))
            .into_iter()
            .flatten()
        {
            self.scheduler_mut(worker).transferred(now, id);
            self.events.push_back(Event::Freed(worker));
            self.settle(now, worker);
        }
    }

    /// What there is to do, in order. Any other call may add to it.
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Follows up on what a worker's scheduler has done.
    #[inline]
    fn settle(&mut self, now: Nanos, worker: usize) {
        let (side, index) = self.place(worker);
        self.sides[side].0.refresh(index);
        let scheduler = self.scheduler_mut(worker);
        if scheduler.has_news() {
            let ready: Vec<RequestId> = scheduler.take_ready().collect();
            let ended: Vec<RequestRecord> = scheduler.take_ended().collect();
            ended
                .into_iter()
                .for_each(|record| self.leg_ended(now, worker, record));
            ready
                .into_iter()
                .for_each(|id| self.leg_ready(now, side, id));
        }
    }

    fn leg_ready(&mut self, now: Nanos, side: usize, id: RequestId) {
        let Some(mut trip) = self.trips.remove(&id) else {
            return;
        };
        trip.legs[side].is_ready = true;
        if trip.legs.iter().all(|leg| leg.is_ready) {
            let between = trip.legs.each_ref().map(|leg| leg.worker);
            self.events.push_back(Event::Transfer {
                id,
                between,
                tokens: trip.tokens,
            });
        }
        let other = self.send(&mut trip.legs[1 - side]);
        self.trips.insert(id, trip);
        self.settle(now, other);
    }

    fn leg_ended(&mut self, now: Nanos, worker: usize, mut record: RequestRecord) {
        self.events.push_back(Event::Left(worker, record.id));
        let Some(mut trip) = self.trips.remove(&record.id) else {
            return self.events.push_back(Event::Ended(record));
        };
        let (id, side) = (record.id, self.place(worker).0);
        trip.legs[side].is_over = true;
        let other = &mut trip.legs[1 - side];
        if self.unpromise(other).is_some() || other.is_over {
            let (side, index) = self.place(other.worker);
            self.sides[side].0.refresh(index);
            record.prompt_len = trip.tokens + 1;
            if let Some(prefilled) = trip.prefilled {
                (record.cached_tokens, record.preemptions) = (
                    prefilled.cached_tokens,
                    record.preemptions + prefilled.preemptions,
                );
            }
            return self.events.push_back(Event::Ended(record));
        }
        // The other leg is under way. If this one has failed it ends likewise, and reports for both.
        let (other, ending) = (other.worker, record.ending.clone());
        trip.prefilled = Some(record).filter(|_| side == 0);
        self.trips.insert(id, trip);
        if !ending.is_success() {
            self.end_on(now, other, id, ending);
        }
    }
}

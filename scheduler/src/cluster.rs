//! Several schedulers behind routers, and a request's way from a prefill worker to a decode worker.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::batch::Batch;
use crate::cost::StepCost;
use crate::new_request::NewRequest;
use crate::output::Outcome;
use crate::record::{Emitted, Ending, Refusal, RequestRecord};
use crate::routed_workers::{Assignment, RoutedWorkers};
use crate::router::Router;
use crate::scheduler::{Plan, Scheduler};
use crate::units::{BlockHash, Nanos, RequestId};

/// Which worker of a disaggregated deployment a request goes to first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Handoff {
    /// vLLM with NIXL: the request is prefilled, and waits there until the decode worker has room.
    PrefillFirst,
    /// SGLang: the request is prefilled only once the decode worker has made room.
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
        /// The request's prompt, less one token.
        tokens: u32,
    },
    /// A request has left a worker.
    Left(usize, RequestId),
    /// A request has ended.
    Ended(RequestRecord),
}

/// Which of a cluster's two groups a worker is in.
#[derive(Clone, Copy, PartialEq, Eq)]
enum WorkerKind {
    Prefill,
    Decode,
}

impl WorkerKind {
    fn other(self) -> Self {
        match self {
            Self::Prefill => Self::Decode,
            Self::Decode => Self::Prefill,
        }
    }
}

/// The part of a disaggregated request that one of its two workers serves.
struct SubRequest {
    assignment: Assignment,
    is_ready_for_transfer: bool,
    has_ended: bool,
}

impl SubRequest {
    fn new(assignment: Assignment) -> Self {
        Self {
            assignment,
            is_ready_for_transfer: false,
            has_ended: false,
        }
    }
}

/// A request that is prefilled on one worker and decoded on another.
struct DisaggregatedRequest {
    prefill: SubRequest,
    decode: SubRequest,
    /// The prompt, less the last token, which the decode worker computes.
    transferred_tokens: u32,
    /// The prefill worker's record, once the request has left it.
    prefill_record: Option<RequestRecord>,
}

impl DisaggregatedRequest {
    fn part_on(&mut self, kind: WorkerKind) -> &mut SubRequest {
        match kind {
            WorkerKind::Prefill => &mut self.prefill,
            WorkerKind::Decode => &mut self.decode,
        }
    }

    /// The prefill worker and the decode worker.
    fn workers(&self) -> [usize; 2] {
        [
            self.prefill.assignment.worker,
            self.decode.assignment.worker,
        ]
    }

    /// The record of the whole request, from that of the part that ended last.
    fn into_record(self, mut record: RequestRecord) -> RequestRecord {
        record.prompt_len = self.transferred_tokens + 1;
        if let Some(prefill) = self.prefill_record {
            record.cached_tokens = prefill.cached_tokens;
            record.preemptions += prefill.preemptions;
        }
        record
    }
}

/// Routers, schedulers and the handoff between them: a pure state machine that both twins drive.
/// Workers are numbered from 0, the prefill workers first.
pub struct Cluster {
    /// `None` unless prefill is disaggregated.
    prefill: Option<RoutedWorkers>,
    /// The workers that generate output. Without prefill workers they compute prompts too.
    decode: RoutedWorkers,
    handoff: Handoff,
    disaggregated: FxHashMap<RequestId, DisaggregatedRequest>,
    events: VecDeque<Event>,
}

impl Cluster {
    /// Workers that each serve requests whole. There is at least one, and all have the same block
    /// size.
    pub fn new(workers: Vec<Scheduler>, router: Box<dyn Router>) -> Self {
        Self {
            prefill: None,
            decode: RoutedWorkers::new(0, workers, router),
            handoff: Handoff::PrefillFirst,
            disaggregated: FxHashMap::default(),
            events: VecDeque::new(),
        }
    }

    /// Disaggregated prefill. `groups` has the prefill workers and then the decode workers, whose
    /// schedulers have those roles.
    pub fn split(groups: [(Vec<Scheduler>, Box<dyn Router>); 2], handoff: Handoff) -> Self {
        let [
            (prefill_workers, prefill_router),
            (decode_workers, decode_router),
        ] = groups;
        let prefill = RoutedWorkers::new(0, prefill_workers, prefill_router);
        let decode = RoutedWorkers::new(prefill.count(), decode_workers, decode_router);
        Self {
            prefill: Some(prefill),
            decode,
            handoff,
            disaggregated: FxHashMap::default(),
            events: VecDeque::new(),
        }
    }

    /// How many workers there are.
    pub fn workers(&self) -> usize {
        self.decode.first_worker + self.decode.count()
    }

    /// A worker's scheduler.
    pub fn scheduler(&self, worker: usize) -> &Scheduler {
        match (self.kind_of(worker), &self.prefill) {
            (WorkerKind::Prefill, Some(prefill)) => prefill.scheduler(worker),
            _ => self.decode.scheduler(worker),
        }
    }

    /// Every scheduler, to start or take recordings.
    pub fn schedulers(&mut self) -> impl Iterator<Item = &mut Scheduler> {
        let groups = self.prefill.iter_mut().chain([&mut self.decode]);
        groups.flat_map(RoutedWorkers::schedulers_mut)
    }

    /// Routes a request. `hashes` gives the hashes of its leading full blocks, given their size.
    pub fn add(&mut self, now: Nanos, request: NewRequest, hashes: impl Fn(u32) -> Vec<BlockHash>) {
        let id = request.id;
        let transferred_tokens = request.prompt_len.saturating_sub(1);
        let has_prefill_work = transferred_tokens > 0 && request.max_tokens > 0;
        if has_prefill_work && let Some(prefill_workers) = &mut self.prefill {
            let prefill_request = NewRequest {
                prompt_len: transferred_tokens,
                max_tokens: 1,
                ..request.clone()
            };
            let disaggregated = DisaggregatedRequest {
                prefill: SubRequest::new(prefill_workers.route(prefill_request, &hashes)),
                decode: SubRequest::new(self.decode.route(request, &hashes)),
                transferred_tokens,
                prefill_record: None,
            };
            let first = match self.handoff {
                Handoff::PrefillFirst => WorkerKind::Prefill,
                Handoff::DecodeFirst => WorkerKind::Decode,
            };
            self.start_part(now, id, disaggregated, first);
        } else {
            let mut assignment = self.decode.route(request, &hashes);
            self.send(&mut assignment);
            self.process_updates(now, assignment.worker);
        }
    }

    /// Ends a request wherever it is: as cancelled, or as failed if there is a `reason`. Finding
    /// the request takes a look at every worker.
    pub fn abort(&mut self, now: Nanos, id: RequestId, reason: Option<&str>) {
        let Some(worker) = (0..self.workers()).find(|&worker| self.scheduler(worker).contains(id))
        else {
            return;
        };
        let ending = match reason {
            Some(reason) => Ending::Refused(Refusal::Other(reason.into())),
            None => Ending::Cancelled,
        };
        self.end_on(now, worker, id, ending);
    }

    /// Plans a step on a worker. Returns what `take` makes of its batch, or else the time until
    /// which the worker idles.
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
        self.process_updates(now, worker);
        planned
    }

    /// Applies the outcome of a worker's oldest batch, and shows `take` the tokens that go to
    /// clients.
    #[inline]
    pub fn complete(
        &mut self,
        now: Nanos,
        worker: usize,
        outcome: &Outcome,
        take: impl FnOnce(&[Emitted]),
    ) {
        take(self.scheduler_mut(worker).complete(now, outcome));
        self.process_updates(now, worker);
    }

    /// A transfer has ended. If its request has ended first, nothing happens.
    pub fn transferred(&mut self, now: Nanos, id: RequestId) {
        let Some(request) = self.disaggregated.get(&id) else {
            return;
        };
        for worker in request.workers() {
            self.scheduler_mut(worker).finish_transfer(now, id);
            self.events.push_back(Event::Freed(worker));
            self.process_updates(now, worker);
        }
    }

    /// What there is to do, in order. Any other call may add to it.
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    #[inline]
    fn kind_of(&self, worker: usize) -> WorkerKind {
        if worker < self.decode.first_worker {
            WorkerKind::Prefill
        } else {
            WorkerKind::Decode
        }
    }

    #[inline]
    fn group_of(&mut self, worker: usize) -> &mut RoutedWorkers {
        match (self.kind_of(worker), &mut self.prefill) {
            (WorkerKind::Prefill, Some(prefill)) => prefill,
            _ => &mut self.decode,
        }
    }

    #[inline]
    fn scheduler_mut(&mut self, worker: usize) -> &mut Scheduler {
        self.group_of(worker).scheduler_mut(worker)
    }

    /// Adds a routed request to its worker, unless it has been added before.
    fn send(&mut self, assignment: &mut Assignment) {
        let worker = assignment.worker;
        if let Some(request) = self.group_of(worker).take_unsent(assignment) {
            self.events.push_back(Event::Added(worker, request.id));
            self.scheduler_mut(worker).add(request);
        }
    }

    /// Sends one part of a disaggregated request to its worker, and keeps track of the request.
    fn start_part(
        &mut self,
        now: Nanos,
        id: RequestId,
        mut request: DisaggregatedRequest,
        kind: WorkerKind,
    ) {
        let assignment = &mut request.part_on(kind).assignment;
        let worker = assignment.worker;
        self.send(assignment);
        self.disaggregated.insert(id, request);
        self.process_updates(now, worker);
    }

    fn end_on(&mut self, now: Nanos, worker: usize, id: RequestId, ending: Ending) {
        self.scheduler_mut(worker).end(now, id, ending);
        self.events.push_back(Event::Freed(worker));
        self.process_updates(now, worker);
    }

    /// Follows every call of a worker's scheduler: tells the router the new load, and acts on the
    /// requests that have ended or become ready for their transfer.
    #[inline]
    fn process_updates(&mut self, now: Nanos, worker: usize) {
        let group = self.group_of(worker);
        group.refresh_load(worker);
        let scheduler = group.scheduler_mut(worker);
        if !scheduler.has_ended_or_ready() {
            return;
        }
        let ready: Vec<RequestId> = scheduler.take_ready_for_transfer().collect();
        let ended: Vec<RequestRecord> = scheduler.take_ended().collect();
        for record in ended {
            self.on_ended(now, worker, record);
        }
        for id in ready {
            self.on_ready_for_transfer(now, worker, id);
        }
    }

    /// The first worker to be ready starts the other, and the second starts the transfer.
    fn on_ready_for_transfer(&mut self, now: Nanos, worker: usize, id: RequestId) {
        let Some(mut request) = self.disaggregated.remove(&id) else {
            return;
        };
        let kind = self.kind_of(worker);
        request.part_on(kind).is_ready_for_transfer = true;
        if request.part_on(kind.other()).is_ready_for_transfer {
            self.events.push_back(Event::Transfer {
                id,
                between: request.workers(),
                tokens: request.transferred_tokens,
            });
        }
        self.start_part(now, id, request, kind.other());
    }

    fn on_ended(&mut self, now: Nanos, worker: usize, record: RequestRecord) {
        self.events.push_back(Event::Left(worker, record.id));
        match self.disaggregated.remove(&record.id) {
            Some(request) => self.on_part_ended(now, request, self.kind_of(worker), record),
            None => self.events.push_back(Event::Ended(record)),
        }
    }

    /// A disaggregated request ends when neither worker has it any more.
    fn on_part_ended(
        &mut self,
        now: Nanos,
        mut request: DisaggregatedRequest,
        kind: WorkerKind,
        record: RequestRecord,
    ) {
        request.part_on(kind).has_ended = true;
        let other = request.part_on(kind.other());
        let other_worker = other.assignment.worker;
        let other_group = self.group_of(other_worker);
        let other_never_began = other_group.take_unsent(&mut other.assignment).is_some();
        if other_never_began || other.has_ended {
            other_group.refresh_load(other_worker);
            self.events
                .push_back(Event::Ended(request.into_record(record)));
            return;
        }

        let id = record.id;
        let ending = record.ending.clone();
        if kind == WorkerKind::Prefill {
            request.prefill_record = Some(record);
        }
        self.disaggregated.insert(id, request);
        // If this part has failed, the other ends likewise, and its record stands for both.
        if !ending.is_success() {
            self.end_on(now, other_worker, id, ending);
        }
    }
}

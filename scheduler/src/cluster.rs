//! Several schedulers behind routers. A request's way from a prefill worker to a decode worker is in
//! `handoff.rs`, and its way between two workers of one role in `rebalancing.rs`.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::arrival::Arrival;
use crate::batch::Batch;
use crate::cache_misses::explain_misses;
use crate::config::{Config, Role};
use crate::copy::{CopyId, CopyPlan};
use crate::cost::StepCost;
use crate::disaggregated::{DisaggregatedRequest, WorkerKind};
use crate::held_requests::{HeldRequests, Routing, UnroutedParts};
use crate::new_request::NewRequest;
use crate::observer::Observer;
use crate::output::Outcome;
use crate::prefix_tree::PrefixTree;
use crate::record::{Emitted, Ending, Load, Refusal, RequestRecord};
use crate::routed_workers::{Assignment, RoutedWorkers};
use crate::router::Router;
use crate::scheduler::{Plan, Scheduler};
use crate::slo::{RequestSlo, SloTable};
use crate::timeouts::Timeouts;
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
    /// A request has been added to a worker, or is about to migrate there.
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
    /// A request has left a worker that it had been added to.
    Left(usize, RequestId),
    /// A request has ended.
    Ended(RequestRecord),
}

/// A request on its way between two workers of one role.
#[derive(Clone, Copy)]
pub(crate) struct Migration {
    pub(crate) from: usize,
    pub(crate) to: usize,
    /// Whether the worker that it goes to knows of it.
    pub(crate) is_offered: bool,
}

/// Routers, schedulers and the handoff between them: a pure state machine that both twins drive.
/// Workers are numbered from 0, the prefill workers first.
pub struct Cluster {
    /// `None` unless prefill is disaggregated.
    prefill: Option<RoutedWorkers>,
    /// The workers that generate output. Without prefill workers they compute prompts too.
    pub(crate) decode: RoutedWorkers,
    handoff: Handoff,
    pub(crate) disaggregated: FxHashMap<RequestId, DisaggregatedRequest>,
    /// The requests that are ready for a transfer whose other end is in another process.
    pub(crate) ready_for_peer: Vec<RequestId>,
    pub(crate) migrating: FxHashMap<RequestId, Migration>,
    pub(crate) events: VecDeque<Event>,
    slos: SloTable,
    held: HeldRequests,
    /// Requests that have been routed, and have not ended.
    num_routed: usize,
    timeouts: Timeouts,
    /// Only to explain cache misses. What it has forgotten counts as never seen.
    computed: PrefixTree,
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
            ready_for_peer: Vec::new(),
            migrating: FxHashMap::default(),
            events: VecDeque::new(),
            slos: SloTable::default(),
            held: HeldRequests::default(),
            num_routed: 0,
            timeouts: Timeouts::default(),
            computed: PrefixTree::default(),
        }
    }

    /// Disaggregated prefill. `groups` has the prefill workers and then the decode workers, whose
    /// schedulers have those roles.
    pub fn split(groups: [(Vec<Scheduler>, Box<dyn Router>); 2], handoff: Handoff) -> Self {
        let [
            (prefill_workers, prefill_router),
            (decode_workers, decode_router),
        ] = groups;
        let mut cluster = Self::new(decode_workers, decode_router);
        cluster.decode.first_worker = prefill_workers.len();
        cluster.prefill = Some(RoutedWorkers::new(0, prefill_workers, prefill_router));
        cluster.handoff = handoff;
        cluster
    }

    /// Gives each request that comes without an SLO that of its class, or else the `common` one.
    pub fn set_slos(
        &mut self,
        common: RequestSlo,
        by_class: impl IntoIterator<Item = (String, RequestSlo)>,
    ) {
        self.slos = SloTable::new(common, by_class);
    }

    /// From now on, steps skip over the requests that do nothing but decode, wherever
    /// [the policy](crate::Policy::can_skip) and [the router](Router::can_skip) allow it. The decisions are
    /// the same, but a step's cost no longer grows with such requests.
    ///
    /// It is for a simulation. A batch has them in its shape and not among its sequences, so the driver must
    /// tell where each request will stop, by [`Cluster::add_arrival`], and take their tokens from
    /// [`Cluster::complete_observed`].
    pub fn skip_steps(&mut self) {
        self.decode.skip_steps();
    }

    /// How many workers there are.
    pub fn workers(&self) -> usize {
        self.decode.first_worker + self.decode.count()
    }

    /// The role of its only worker, if that is one side of a deployment whose other side is in other processes.
    #[doc(hidden)]
    pub fn lone_role(&self) -> Option<Role> {
        let role = self.scheduler(0).config().role;
        (self.workers() == 1 && role != Role::Combined).then_some(role)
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

    /// How often progress had to be forced: on [any worker](Scheduler::fcfs_takeovers), or by routing
    /// a request that [a router held](Router::hold).
    pub fn fcfs_takeovers(&self) -> u64 {
        let on_workers = (0..self.workers()).map(|worker| self.scheduler(worker).fcfs_takeovers());
        on_workers.sum::<u64>() + self.held.num_forced
    }

    /// Routes a request, unless a router holds it. `hashes` gives the hashes of its leading full
    /// blocks, given their size. A driver that knows the output's too may give them; no router or
    /// policy sees those.
    pub fn add(&mut self, now: Nanos, request: NewRequest, hashes: impl Fn(u32) -> Vec<BlockHash>) {
        self.add_with_hashes_for(now, request, |config| hashes(config.block_size));
    }

    /// As [`Cluster::add`], for a request of a workload. No router or policy sees where it will stop.
    pub fn add_arrival(&mut self, now: Nanos, arrival: Arrival) {
        let mut request = arrival.request;
        request.hidden_stop = arrival.output_len;
        let hashes = |config: &Config| match &arrival.prefix {
            Some(prefix) => prefix.first(config.max_model_len).block_hashes_for(config),
            None => Vec::new(),
        };
        self.add_with_hashes_for(now, request, hashes);
    }

    /// As [`Cluster::add`], for a driver whose hashes heed [`Config::hash_lookahead`].
    pub fn add_with_hashes_for(
        &mut self,
        now: Nanos,
        mut request: NewRequest,
        hashes: impl Fn(&Config) -> Vec<BlockHash>,
    ) {
        if request.slo.is_none() {
            request.slo = self.slos.of(request.class.as_deref());
        }
        if let Some(timeout) = request.timeout {
            let deadline = (request.arrival + timeout).max(now);
            self.timeouts.insert(request.id, deadline);
        }
        let mut prefill = None;
        if let Some(prefill_workers) = &mut self.prefill {
            let part = request.prefill_part();
            prefill = part.map(|part| prefill_workers.receive(part, &hashes));
        } else if self.lone_role() == Some(Role::Prefill) {
            request = request.prefill_part().unwrap_or(request);
        }
        let decode = self.decode.receive(request, &hashes);
        self.held.queue.push_back(UnroutedParts { prefill, decode });
        self.release_held(now);
    }

    /// Ends a request wherever it is: as cancelled, or as failed if there is a `reason`. Finding
    /// the request takes a look at every worker.
    pub fn abort(&mut self, now: Nanos, id: RequestId, reason: Option<&str>) {
        let ending = match reason {
            Some(reason) => Ending::Refused(Refusal::Other(reason.into())),
            None => Ending::Cancelled,
        };
        let has_it = |&worker: &usize| self.scheduler(worker).contains(id);
        if let Some(worker) = (0..self.workers()).find(has_it) {
            self.end_on(now, worker, id, ending);
        } else if let Some(parts) = self.held.remove(id) {
            let record = self.end_unrouted(now, &parts, ending);
            self.report_ended(record);
        }
        self.release_held(now);
    }

    /// When to call [`Cluster::wake`]. `None` unless a request has a timeout or a router holds one.
    #[inline]
    pub fn next_wake(&self) -> Option<Nanos> {
        match (self.timeouts.next(), self.held.wake_at) {
            (Some(timeout), Some(release)) => Some(timeout.min(release)),
            (timeout, release) => timeout.or(release),
        }
    }

    /// Cancels the requests whose clients have given up by `now`, and asks the routers again about
    /// those that they hold.
    pub fn wake(&mut self, now: Nanos) {
        while let Some(id) = self.timeouts.take_due(now) {
            self.abort(now, id, None);
        }
        self.release_held(now);
    }

    /// Plans a step on a worker. Returns what `take` makes of its batch, or else the time until
    /// which the worker idles. Either way, it may [begin copies](Cluster::take_copies).
    #[inline]
    pub fn plan<T>(
        &mut self,
        now: Nanos,
        worker: usize,
        cost: &mut dyn StepCost,
        take: impl FnOnce(Batch) -> T,
    ) -> Result<T, Option<Nanos>> {
        match self.plan_if_all_steady(worker) {
            Some(batch) => Ok(take(batch)),
            None => self.plan_with_policy(now, worker, cost, take),
        }
    }

    /// As [`Cluster::plan`], if the step would [skip over](Cluster::skip_steps) all its requests. Such a step
    /// begins no copies. Otherwise this does nothing.
    #[inline(always)]
    pub fn plan_if_all_steady(&mut self, worker: usize) -> Option<Batch<'_>> {
        self.group_of(worker).plan_if_all_steady(worker)
    }

    #[inline(never)]
    fn plan_with_policy<T>(
        &mut self,
        now: Nanos,
        worker: usize,
        cost: &mut dyn StepCost,
        take: impl FnOnce(Batch) -> T,
    ) -> Result<T, Option<Nanos>> {
        let load_before = self.load_if_holding(worker);
        let plan = |scheduler: &mut Scheduler| match scheduler.plan(now, cost) {
            Plan::Run(batch) => Ok(take(batch)),
            Plan::Idle(until) => Err(until),
        };
        let planned = self.group_of(worker).with_storage(worker, plan);
        if !self.scheduler(worker).table.first_admissions.is_empty() {
            self.explain_cache_misses(worker);
        }
        self.process_updates(now, worker);
        if self.has_load_changed(worker, load_before) {
            self.release_held(now);
        }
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
        self.complete_and_show(now, worker, outcome, |scheduler| take(scheduler.emitted()));
    }

    /// As [`Cluster::complete`], and `observer` gets the tokens: also those of the requests that were
    /// [skipped over](Cluster::skip_steps).
    #[inline]
    pub fn complete_observed(
        &mut self,
        now: Nanos,
        worker: usize,
        outcome: &Outcome,
        observer: &mut dyn Observer,
    ) {
        if let Some(tokens) = self.scheduler_mut(worker).complete_if_all_steady(now) {
            return observer.steady_tokens(worker, tokens);
        }
        self.complete_and_show(now, worker, outcome, |scheduler| {
            let steady_tokens = scheduler.steady_tokens();
            if let Some(tokens) = steady_tokens {
                observer.steady_tokens(worker, tokens);
            }
            if steady_tokens.is_none() || !scheduler.emitted().is_empty() {
                observer.tokens(scheduler.emitted());
            }
        });
    }

    #[inline(never)]
    fn complete_and_show(
        &mut self,
        now: Nanos,
        worker: usize,
        outcome: &Outcome,
        show: impl FnOnce(&Scheduler),
    ) {
        let load_before = self.load_if_holding(worker);
        let scheduler = self.group_of(worker).complete(now, worker, outcome);
        let is_first_token = |emitted: &Emitted| emitted.gap.is_none();
        let ends_a_prefill =
            load_before.is_some() && scheduler.emitted().iter().any(is_first_token);
        show(scheduler);
        self.process_updates(now, worker);
        if self.decode.is_due_to_rebalance(now) {
            self.rebalance(now);
        }
        if ends_a_prefill || self.has_load_changed(worker, load_before) {
            self.release_held(now);
        }
    }

    /// [The copies](Scheduler::take_copies) of a worker's latest plan.
    #[inline]
    pub fn take_copies(&mut self, worker: usize) -> Option<CopyPlan> {
        self.scheduler_mut(worker).take_copies()
    }

    /// One of a worker's copies has ended.
    pub fn copied(&mut self, now: Nanos, worker: usize, id: CopyId) {
        let report = |scheduler: &mut Scheduler| scheduler.copied(now, id);
        self.group_of(worker).with_storage(worker, report);
        self.events.push_back(Event::Freed(worker));
        self.process_updates(now, worker);
    }

    /// What there is to do, in order. Any other call may add to it.
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        if self.events.is_empty() {
            return None;
        }
        self.events.pop_front()
    }

    #[inline]
    pub(crate) fn kind_of(&self, worker: usize) -> WorkerKind {
        if worker < self.decode.first_worker {
            WorkerKind::Prefill
        } else {
            WorkerKind::Decode
        }
    }

    #[inline]
    pub(crate) fn group_of(&mut self, worker: usize) -> &mut RoutedWorkers {
        match (self.kind_of(worker), &mut self.prefill) {
            (WorkerKind::Prefill, Some(prefill)) => prefill,
            _ => &mut self.decode,
        }
    }

    #[inline]
    pub(crate) fn scheduler_mut(&mut self, worker: usize) -> &mut Scheduler {
        self.group_of(worker).scheduler_mut(worker)
    }

    /// `None` if no request is held, so that a change of load is of no interest.
    #[inline]
    fn load_if_holding(&self, worker: usize) -> Option<Load> {
        if self.held.queue.is_empty() {
            return None;
        }
        Some(self.scheduler(worker).load())
    }

    #[inline]
    fn has_load_changed(&self, worker: usize, before: Option<Load>) -> bool {
        let requests = |load: Load| (load.running, load.waiting);
        before.is_some_and(|before| requests(before) != requests(self.scheduler(worker).load()))
    }

    pub(crate) fn report_ended(&mut self, record: RequestRecord) {
        if record.worker.is_some() {
            self.num_routed -= 1;
        }
        self.timeouts.remove(record.id);
        self.events.push_back(Event::Ended(record));
    }

    #[cold]
    fn explain_cache_misses(&mut self, worker: usize) {
        for admission in std::mem::take(&mut self.scheduler_mut(worker).table.first_admissions) {
            let holders = admission.prompt.note_in(&mut self.computed, worker);
            let table_of = |worker| &self.scheduler(worker).table;
            let misses = explain_misses(worker, &admission, &holders, table_of);
            self.scheduler_mut(worker).table.requests[admission.request].cache_misses = misses;
        }
    }

    /// Adds a routed request to its worker, unless it has been added before.
    pub(crate) fn send(&mut self, assignment: &mut Assignment) {
        let worker = assignment.worker;
        if let Some(request) = self.group_of(worker).take_unsent(assignment) {
            self.events.push_back(Event::Added(worker, request.id));
            self.scheduler_mut(worker).add(request);
        }
    }

    pub(crate) fn end_on(&mut self, now: Nanos, worker: usize, id: RequestId, ending: Ending) {
        self.scheduler_mut(worker).end(now, id, ending);
        self.events.push_back(Event::Freed(worker));
        self.process_updates(now, worker);
    }

    /// Follows every call of a worker's scheduler: tells the router the new load, and acts on the
    /// requests that have ended, become ready for their transfer or got on with their migration.
    #[inline]
    pub(crate) fn process_updates(&mut self, now: Nanos, worker: usize) {
        let group = self.group_of(worker);
        group.refresh_load(worker);
        if group.scheduler(worker).has_news() {
            self.process_news(now, worker);
        }
    }

    #[cold]
    fn process_news(&mut self, now: Nanos, worker: usize) {
        let scheduler = self.scheduler_mut(worker);
        let ready = scheduler.take_ready_for_transfer();
        let generated = std::mem::take(&mut scheduler.table.generated_blocks);
        let mut ended = std::mem::take(&mut scheduler.table.ended);
        let migration_updates = std::mem::take(&mut scheduler.table.migrations.updates);
        for blocks in generated {
            blocks.note_in(&mut self.computed, worker);
        }
        for record in ended.drain(..) {
            self.on_ended(now, worker, record);
        }
        // The scheduler gets its allocation back.
        let table = &mut self.scheduler_mut(worker).table;
        ended.append(&mut table.ended);
        table.ended = ended;
        for id in ready {
            self.on_ready_for_transfer(now, worker, id);
        }
        for (id, update) in migration_updates {
            self.on_migration_update(now, id, update);
        }
    }

    fn on_ended(&mut self, now: Nanos, worker: usize, mut record: RequestRecord) {
        if record.ending == Ending::Migrated {
            self.events.push_back(Event::Left(worker, record.id));
            return;
        }
        self.call_off_migration(now, worker, record.id);
        record.worker = Some(worker as u32);
        self.group_of(worker).report_finish(Some(worker), &record);
        self.events.push_back(Event::Left(worker, record.id));
        match self.disaggregated.remove(&record.id) {
            Some(request) => self.on_part_ended(now, request, self.kind_of(worker), record),
            None => self.report_ended(record),
        }
    }
}

impl Routing for Cluster {
    fn held(&mut self) -> &mut HeldRequests {
        &mut self.held
    }

    fn groups(&mut self) -> (Option<&mut RoutedWorkers>, &mut RoutedWorkers) {
        (self.prefill.as_mut(), &mut self.decode)
    }

    fn are_workers_idle(&self) -> bool {
        self.num_routed == 0
    }

    fn route(&mut self, now: Nanos, parts: UnroutedParts) {
        self.num_routed += 1;
        let (Some(prefill_workers), Some(prefill)) = (&mut self.prefill, parts.prefill) else {
            let mut assignment = self.decode.route(parts.decode);
            self.send(&mut assignment);
            self.process_updates(now, assignment.worker);
            return;
        };
        let id = prefill.request.id;
        let transferred_tokens = prefill.request.prompt_len;
        let prefill = prefill_workers.route(prefill);
        let decode = self.decode.route(parts.decode);
        let first = match self.handoff {
            Handoff::PrefillFirst => WorkerKind::Prefill,
            Handoff::DecodeFirst => WorkerKind::Decode,
        };
        let request = DisaggregatedRequest::new(prefill, decode, transferred_tokens);
        self.start_part(now, id, request, first);
    }
}

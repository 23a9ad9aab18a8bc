//! Routers in front of workers that are in other processes, and that may go down and come back.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::config::Config;
use crate::held_requests::{HeldRequests, Routing, UnroutedParts};
use crate::new_request::NewRequest;
use crate::record::{Emitted, Ending, Load, Refusal, RequestRecord};
use crate::remote_request::{Destination, RemoteRequest};
use crate::routed_workers::RoutedWorkers;
use crate::router::Router;
use crate::slo::{RequestSlo, SloTable};
use crate::units::{BlockHash, Nanos, RequestId};

/// What a [`RemoteCluster`] asks of its driver.
#[derive(Debug, PartialEq)]
pub enum RemoteEvent {
    /// Send a request to these workers.
    Routed {
        /// The request.
        id: RequestId,
        /// `None` if the other worker computes the prompt too.
        prefill: Option<usize>,
        /// The worker that generates the output.
        decode: usize,
    },
    /// A request has ended.
    Ended(RequestRecord),
}

/// What a [`Cluster`](crate::Cluster) does with its routers, from what workers report. It too is a pure state machine.
/// Workers are numbered from 0, the prefill workers first, and are down until they have joined.
pub struct RemoteCluster {
    prefill: Option<RoutedWorkers>,
    decode: RoutedWorkers,
    slos: SloTable,
    held: HeldRequests,
    routed: FxHashMap<RequestId, RemoteRequest>,
    events: VecDeque<RemoteEvent>,
}

impl RemoteCluster {
    /// Each role has a number of workers, and their router.
    pub fn new(
        prefill: Option<(usize, Box<dyn Router>)>,
        decode: (usize, Box<dyn Router>),
    ) -> Self {
        let prefill = prefill.map(|(count, router)| RoutedWorkers::remote(0, count, router));
        let first_decode = prefill.as_ref().map_or(0, RoutedWorkers::count);
        Self {
            prefill,
            decode: RoutedWorkers::remote(first_decode, decode.0, decode.1),
            slos: SloTable::default(),
            held: HeldRequests::default(),
            routed: FxHashMap::default(),
            events: VecDeque::new(),
        }
    }

    /// As [`Cluster::set_slos`](crate::Cluster::set_slos).
    pub fn set_slos(
        &mut self,
        common: RequestSlo,
        by_class: impl IntoIterator<Item = (String, RequestSlo)>,
    ) {
        self.slos = SloTable::new(common, by_class);
    }

    /// How many requests have been routed though a router held them.
    pub fn num_forced(&self) -> u64 {
        self.held.num_forced
    }

    /// How many requests the routers hold.
    pub fn num_held(&self) -> usize {
        self.held.queue.len()
    }

    /// Whether the router of a worker has ever asked for [cached tokens](crate::Workers::cached_tokens).
    pub fn wants_cached_tokens(&mut self, worker: usize) -> bool {
        self.group_of(worker).0.workers.wants_cached_tokens.get()
    }

    /// A worker has said what its limits are. It is up from its first [load](Self::set_load) on.
    pub fn set_config(&mut self, worker: usize, config: Config) {
        let (group, own_number) = self.group_of(worker);
        group.workers.remote[own_number].config = config;
    }

    /// A worker has reported its load.
    pub fn set_load(&mut self, now: Nanos, worker: usize, load: Load) {
        let before = self.replace_load(worker, Some(load));
        let requests = |load: Load| (load.running, load.waiting);
        if before.map(requests) != Some(requests(load)) {
            self.release_held(now);
        }
    }

    /// The worker gets no more requests, and keeps those that it has.
    pub fn set_leaving(&mut self, worker: usize) {
        self.replace_load(worker, None);
    }

    /// The requests that the worker was generating for fail. Those that it was to prefill go on without it.
    pub fn set_down(&mut self, now: Nanos, worker: usize) {
        self.replace_load(worker, None);
        let mut ids = Vec::from_iter(self.routed.keys().copied());
        ids.sort();
        for id in ids {
            let request = &self.routed[&id];
            let lost = || request.bare_record(now, failure("its worker has gone down"));
            if request.decode.worker == worker {
                let record = lost();
                self.finish(now, id, record);
            } else if request.prefill.is_some_and(|to| to.worker == worker) {
                let record = lost();
                self.finish_prefill(id, &record);
            }
        }
        self.release_held(now);
    }

    /// Routes a request, unless a router holds it. `cached` has workers, each with the prompt tokens that it has cached.
    pub fn add(
        &mut self,
        now: Nanos,
        mut request: NewRequest,
        hashes: impl Fn(&Config) -> Vec<BlockHash>,
        cached: &[(usize, u32)],
    ) {
        if request.slo.is_none() {
            request.slo = self.slos.of(request.class.as_deref());
        }
        for &(worker, tokens) in cached {
            let (group, own_number) = self.group_of(worker);
            let cached = &mut group.workers.remote[own_number].cached;
            cached.insert(request.id, tokens);
        }
        let mut prefill = None;
        if let Some(prefill_workers) = &mut self.prefill {
            let part = request.prefill_part();
            prefill = part.map(|part| prefill_workers.receive(part, &hashes));
        }
        let decode = self.decode.receive(request, &hashes);
        self.held.queue.push_back(UnroutedParts { prefill, decode });
        self.release_held(now);
    }

    /// Tokens of a request have arrived. Returns them as its client sees them, unless it has ended.
    pub fn add_tokens(&mut self, now: Nanos, id: RequestId, tokens: u32) -> Option<Emitted> {
        let request = self.routed.get_mut(&id)?;
        let emitted = request.add_tokens(now, tokens);
        let own_number = request.decode.chosen - self.decode.first_worker;
        self.decode.router.on_tokens(own_number, &[emitted]);
        if emitted.gap.is_none() {
            self.release_held(now);
        }
        Some(emitted)
    }

    /// A decode worker has read a request's cache, which took this long.
    pub fn transferred(&mut self, id: RequestId, time: Nanos) {
        if let Some(request) = self.routed.get_mut(&id) {
            request.transfer_time = Some(time);
        }
    }

    /// A worker has reported the end of its part of a request.
    pub fn part_ended(&mut self, now: Nanos, worker: usize, record: RequestRecord) {
        let id = record.id;
        let Some(request) = self.routed.get_mut(&id) else {
            return;
        };
        if request.decode.worker == worker {
            self.finish(now, id, record);
        } else if request.prefill.is_some_and(|to| to.worker == worker) {
            request.prefill_record = Some(record.clone());
            self.finish_prefill(id, &record);
        }
        self.release_held(now);
    }

    /// Ends a request whose worker will not, or not in time: as cancelled, or as failed if there is a `reason`.
    pub fn abort(&mut self, now: Nanos, id: RequestId, reason: Option<&str>) {
        let ending = reason.map_or(Ending::Cancelled, failure);
        if let Some(request) = self.routed.get(&id) {
            let record = request.bare_record(now, ending);
            self.finish(now, id, record);
        } else if let Some(parts) = self.held.remove(id) {
            self.forget_cached(id);
            let record = self.end_unrouted(now, &parts, ending);
            self.events.push_back(RemoteEvent::Ended(record));
        }
        self.release_held(now);
    }

    /// When to call [`RemoteCluster::wake`].
    pub fn next_wake(&self) -> Option<Nanos> {
        self.held.wake_at
    }

    /// Asks the routers again about the requests that they hold.
    pub fn wake(&mut self, now: Nanos) {
        self.release_held(now);
    }

    /// What there is to do, in order. Any other call may add to it.
    pub fn next_event(&mut self) -> Option<RemoteEvent> {
        self.events.pop_front()
    }

    /// A worker's group, and its number there.
    fn group_of(&mut self, worker: usize) -> (&mut RoutedWorkers, usize) {
        let group = match &mut self.prefill {
            Some(prefill) if worker < self.decode.first_worker => prefill,
            _ => &mut self.decode,
        };
        let own_number = worker - group.first_worker;
        (group, own_number)
    }

    fn replace_load(&mut self, worker: usize, load: Option<Load>) -> Option<Load> {
        let (group, own_number) = self.group_of(worker);
        let before = std::mem::replace(&mut group.workers.remote[own_number].reported, load);
        group.refresh_load(worker);
        before
    }

    fn forget_cached(&mut self, id: RequestId) {
        for group in self.prefill.iter_mut().chain([&mut self.decode]) {
            for worker in &mut group.workers.remote {
                worker.cached.remove(&id);
            }
        }
    }

    fn finish_prefill(&mut self, id: RequestId, record: &RequestRecord) {
        let request = self.routed.get_mut(&id).expect("the request is routed");
        if std::mem::take(&mut request.is_on_prefill)
            && let (Some(group), Some(destination)) = (&mut self.prefill, request.prefill)
        {
            leave(group, destination, record);
        }
    }

    fn finish(&mut self, now: Nanos, id: RequestId, record: RequestRecord) {
        self.finish_prefill(id, &record);
        let request = self.routed.remove(&id).expect("the request is routed");
        let destination = request.decode;
        let record = request.into_record(now, record);
        leave(&mut self.decode, destination, &record);
        self.events.push_back(RemoteEvent::Ended(record));
    }
}

impl Routing for RemoteCluster {
    fn held(&mut self) -> &mut HeldRequests {
        &mut self.held
    }

    fn groups(&mut self) -> (Option<&mut RoutedWorkers>, &mut RoutedWorkers) {
        (self.prefill.as_mut(), &mut self.decode)
    }

    fn are_workers_idle(&self) -> bool {
        self.routed.is_empty()
    }

    fn route(&mut self, now: Nanos, parts: UnroutedParts) {
        let id = parts.decode.request.id;
        let Some(decode) = choose(&mut self.decode, &parts.decode.request) else {
            self.forget_cached(id);
            let record = self.end_unrouted(now, &parts, failure("no worker is up"));
            self.events.push_back(RemoteEvent::Ended(record));
            return;
        };
        let mut prefill = None;
        if let (Some(group), Some(part)) = (&mut self.prefill, &parts.prefill) {
            prefill = choose(group, &part.request);
            if prefill.is_none() {
                let ending = failure("no prefill worker is up");
                group.report_finish(None, &RequestRecord::new(&part.request, now, ending));
            }
        }
        self.forget_cached(id);
        self.events.push_back(RemoteEvent::Routed {
            id,
            prefill: prefill.map(|prefill| prefill.worker),
            decode: decode.worker,
        });
        let request = RemoteRequest::new(parts.decode.request, prefill, decode);
        self.routed.insert(id, request);
    }
}

fn failure(reason: &str) -> Ending {
    Ending::Refused(Refusal::Other(reason.into()))
}

/// The router's choice, or the least loaded worker if that one is down. `None` if all are.
fn choose(group: &mut RoutedWorkers, request: &NewRequest) -> Option<Destination> {
    let workers = &mut group.workers;
    let least_loaded = workers.least_loaded();
    if !workers.remote[least_loaded].is_up() {
        return None;
    }
    let chosen = group.router.route(request, workers) % workers.count();
    let worker = if workers.remote[chosen].is_up() {
        chosen
    } else {
        least_loaded
    };
    workers.expect_request(worker);
    Some(Destination {
        chosen: group.first_worker + chosen,
        worker: group.first_worker + worker,
    })
}

fn leave(group: &mut RoutedWorkers, destination: Destination, record: &RequestRecord) {
    let own_number = destination.worker - group.first_worker;
    group.workers.stop_expecting_request(own_number);
    group.refresh_load(destination.worker);
    group.report_finish(Some(destination.chosen), record);
}

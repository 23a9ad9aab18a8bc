//! The thread that has a front's routers. It never waits for a worker or a client.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;
use twinfer_engine::Transcript;
use twinfer_scheduler::{
    Nanos, Observer, RemoteCluster, RemoteEvent, RequestId, RequestRecord, Role, Router, StepRecord,
};

use super::links::{FrontCommand, Links, Placement, WorkerLink};
use super::metrics::FrontMetrics;
use super::monitor::monitor;
use crate::lifecycle::new_runtime;
use crate::protocol::{Report, WorkerEvent};
use crate::server::ServerError;

/// The workers of one role.
pub struct RoleOptions {
    /// Where they listen. There is at least one.
    pub urls: Vec<String>,
    /// What chooses among them.
    pub router: Box<dyn Router>,
}

/// A front's workers.
pub struct FrontOptions {
    /// `None` if the others are replicas.
    pub prefill: Option<RoleOptions>,
    /// The workers that generate output.
    pub decode: RoleOptions,
    /// Their API key.
    pub worker_key: Option<String>,
}

/// Routers before workers in other processes, which need not be up yet.
pub struct Front {
    pub(super) cluster: RemoteCluster,
    pub(super) links: Arc<Links>,
    pub(super) runtime: Runtime,
    commands: Receiver<FrontCommand>,
    /// Time zero on the routers' clock.
    pub(super) origin: Instant,
    /// The same for each worker that is up, as the quickest of its reports has it.
    pub(super) worker_origins: Vec<Option<Instant>>,
    /// The requests that routers hold.
    unplaced: FxHashMap<RequestId, oneshot::Sender<Placement>>,
    pub(super) transcript: Transcript,
    pub(super) has_quit: bool,
}

impl Front {
    /// Starts the HTTP thread, which begins to follow the workers.
    pub fn new(options: FrontOptions) -> Result<Self, ServerError> {
        let workers = link_workers(&options).map_err(ServerError::Workers)?;
        let addresses = workers
            .iter()
            .map(|worker| worker.client.address().as_str());
        let (sender, commands) = channel();
        let links = Arc::new(Links {
            metrics: FrontMetrics::new(addresses),
            workers,
            commands: sender,
        });
        let runtime = new_runtime()?;
        for index in 0..links.workers.len() {
            runtime.spawn(monitor(links.clone(), index));
        }
        let counted = |role: RoleOptions| (role.urls.len(), role.router);
        Ok(Self {
            cluster: RemoteCluster::new(options.prefill.map(counted), counted(options.decode)),
            worker_origins: vec![None; links.workers.len()],
            links,
            runtime,
            commands,
            origin: Instant::now(),
            unplaced: FxHashMap::default(),
            transcript: Transcript::default(),
            has_quit: false,
        })
    }

    /// The routers, to set SLOs or read counts.
    pub fn cluster(&mut self) -> &mut RemoteCluster {
        &mut self.cluster
    }

    pub(super) fn now(&self) -> Nanos {
        self.origin.elapsed().into()
    }

    /// Carries out one command, or waits for one until `until`. Returns the requests that have ended.
    pub(super) fn advance(
        &mut self,
        until: Option<Nanos>,
        observer: &mut dyn Observer,
    ) -> Vec<RequestRecord> {
        let due = until.into_iter().chain(self.cluster.next_wake()).min();
        let wait = due.map_or(Duration::MAX, |due| {
            Duration::from_nanos((due - self.now()).0)
        });
        if let Ok(command) = self.commands.recv_timeout(wait) {
            self.carry_out(command, observer);
        }
        let now = self.now();
        if self.cluster.next_wake().is_some_and(|time| time <= now) {
            self.cluster.wake(now);
        }
        self.links.metrics.held.set(self.cluster.num_held() as f64);
        self.handle_events()
    }

    fn carry_out(&mut self, command: FrontCommand, observer: &mut dyn Observer) {
        let now = self.now();
        match command {
            FrontCommand::Route {
                description,
                cached,
                reply,
            } => {
                self.unplaced.insert(description.request.id, reply);
                let hashes = |config: &_| description.prompt.block_hashes(config);
                self.cluster.add(now, description.request, hashes, &cached);
                for (index, worker) in self.links.workers.iter().enumerate() {
                    let is_asked = self.cluster.wants_cached_tokens(index);
                    worker.is_asked_for_cache.store(is_asked, Ordering::Relaxed);
                }
            }
            FrontCommand::Abort(id, reason) => self.cluster.abort(now, id, reason.as_deref()),
            FrontCommand::Report(worker, received, report) => {
                self.note_clock(worker, received, report.now);
                self.apply_report(worker, *report, observer);
            }
            FrontCommand::Down(worker) => {
                // Each failed attempt to reach it says so again.
                if self.worker_origins[worker].take().is_some() {
                    self.cluster.set_down(now, worker);
                }
            }
            FrontCommand::Quit => self.has_quit = true,
        }
    }

    fn note_clock(&mut self, worker: usize, received: Instant, sent: Nanos) {
        let origin = received.checked_sub(Duration::from_nanos(sent.0));
        let origin = origin.unwrap_or(received);
        let known = self.worker_origins[worker].get_or_insert(origin);
        *known = origin.min(*known);
    }

    fn on_own_clock(&self, worker: usize, time: Nanos) -> Nanos {
        let origin = self.worker_origins[worker].expect("the worker has reported");
        (origin + Duration::from_nanos(time.0) - self.origin).into()
    }

    fn apply_report(&mut self, worker: usize, report: Report, observer: &mut dyn Observer) {
        let now = self.now();
        if let Some(config) = report.config {
            self.cluster.set_config(worker, config);
        }
        match report.load {
            Some(load) => self.cluster.set_load(now, worker, load),
            None => self.cluster.set_leaving(worker),
        }
        for event in report.events {
            match event {
                WorkerEvent::Tokens {
                    id,
                    count,
                    token_ids,
                } => {
                    self.transcript.add_answer(id, &token_ids);
                    if let Some(emitted) = self.cluster.add_tokens(now, id, count) {
                        observer.tokens(&[emitted]);
                    }
                }
                WorkerEvent::Transfer(id, record) => {
                    self.cluster.transferred(id, record.time);
                    observer.transfer(&record);
                }
                WorkerEvent::Ended(record) => self.cluster.part_ended(now, worker, record),
                WorkerEvent::Step {
                    start,
                    end,
                    shape,
                    load,
                } => {
                    let [start, end] = [start, end].map(|time| self.on_own_clock(worker, time));
                    observer.step(&StepRecord::new(worker, start, end, &shape, load));
                }
                WorkerEvent::Copy(mut record) => {
                    record.worker = worker;
                    record.ready = self.on_own_clock(worker, record.ready);
                    record.end = self.on_own_clock(worker, record.end);
                    observer.copy(&record);
                }
                WorkerEvent::CopyStall(time) => observer.copy_stall(worker, time),
            }
        }
    }

    fn handle_events(&mut self) -> Vec<RequestRecord> {
        let mut ended = Vec::new();
        while let Some(event) = self.cluster.next_event() {
            match event {
                RemoteEvent::Routed {
                    id,
                    prefill,
                    decode,
                } => {
                    for worker in prefill.into_iter().chain([decode]) {
                        let address = self.links.workers[worker].client.address();
                        self.links.metrics.record_routed(address.as_str());
                    }
                    let reply = self.unplaced.remove(&id).expect("a request is routed once");
                    // A task that has been dropped has sent an abort.
                    let _ = reply.send(Placement { prefill, decode });
                }
                RemoteEvent::Ended(record) => {
                    self.unplaced.remove(&record.id);
                    self.transcript.finish(record.id);
                    self.links.metrics.record_latencies(&record);
                    ended.push(record);
                }
            }
        }
        ended
    }
}

fn link_workers(options: &FrontOptions) -> Result<Vec<WorkerLink>, String> {
    let roles = match &options.prefill {
        Some(prefill) => vec![(Role::Prefill, prefill), (Role::Decode, &options.decode)],
        None => vec![(Role::Combined, &options.decode)],
    };
    let mut workers: Vec<WorkerLink> = Vec::new();
    for (role, RoleOptions { urls, .. }) in roles {
        for url in urls {
            let worker = WorkerLink::new(role, url, options.worker_key.clone())?;
            let address = worker.client.address();
            if workers
                .iter()
                .any(|other| other.client.address() == address)
            {
                return Err(format!(
                    "the worker at {address} is named twice; name each once"
                ));
            }
            workers.push(worker);
        }
    }
    Ok(workers)
}

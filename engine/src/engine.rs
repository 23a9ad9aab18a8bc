//! The step loop: schedule, run, complete. Schedulers stay on the caller's thread, and ranks run on their own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use twinfer_model::Vision;
use twinfer_scheduler::{
    Arrival, Arrivals, Batch, BlockHash, Cluster, Config, CopyId, Emitted, Event, Load, Nanos,
    Observer, RequestId, Role, StepCost, StepRecord, StepShape,
};

use crate::error::{EngineError, Result};
use crate::logprobs::Logprobs;
use crate::open_copies::OpenCopy;
use crate::open_transfers::CacheTransfer;
use crate::peer_transfers::PeerTransfers;
use crate::play::play_arrivals;
use crate::pool_layout::PoolLayout;
use crate::rank_threads::{EngineMessage, FinishedStep, RankCommand, RankThreads};
use crate::request::{Submission, Token};
use crate::runner::GraphReport;
use crate::scheduler_output::{ScheduledRequest, SchedulerOutput};
use crate::transcript::Transcript;
use crate::twin::{Twin, Waker};
use crate::worker::Worker;

/// Serves requests with a cluster's schedulers and a worker for each.
pub struct Engine {
    pub(crate) cluster: Cluster,
    pub(crate) workers: Vec<WorkerHandle>,
    messages: Receiver<EngineMessage>,
    waker: Waker,
    pub(crate) started: Instant,
    /// The requests that have not been reported as ended.
    pub(crate) requests: FxHashMap<RequestId, Arc<Submission>>,
    num_submitted: u64,
    /// What has been found of each prompt that is scored. It waits here for the request's first token.
    prompt_logprobs: FxHashMap<RequestId, Vec<Logprobs>>,
    pub(crate) transfers: FxHashMap<RequestId, CacheTransfer>,
    pub(crate) peer: PeerTransfers,
    vocab_size: usize,
    /// The vision tower, if every worker has loaded it.
    tower: Option<Vision>,
    graphs: GraphReport,
    transcript: Transcript,
}

/// A running worker, and what has been asked of it.
pub(crate) struct WorkerHandle {
    pub(crate) ranks: RankThreads,
    cost: Box<dyn StepCost + Send>,
    /// The steps that have been scheduled and have not come back, the oldest first.
    pub(crate) in_flight: VecDeque<(StepShape, Load)>,
    /// The copies that its scheduler has planned, and has not been told the end of.
    pub(crate) copies: FxHashMap<CopyId, OpenCopy>,
    /// When the worker's scheduler should next be asked for a step.
    schedule_at: Option<Nanos>,
    /// The images in the ranks' encoder caches.
    encoded_images: FxHashSet<BlockHash>,
}

impl WorkerHandle {
    fn start(index: usize, worker: Worker, engine: &Sender<EngineMessage>) -> Self {
        Self {
            ranks: RankThreads::start(index, worker.ranks, engine),
            cost: worker.cost,
            in_flight: VecDeque::new(),
            copies: FxHashMap::default(),
            schedule_at: None,
            encoded_images: FxHashSet::default(),
        }
    }

    fn is_due(&self, now: Nanos) -> bool {
        self.schedule_at.is_some_and(|time| time <= now)
    }
}

impl Engine {
    /// Each worker has the memory plan of the cluster's scheduler of that number. The clock starts now.
    pub fn new(cluster: Cluster, mut workers: Vec<Worker>) -> Result<Self> {
        check_workers(&cluster, &workers)?;
        let mut peer = PeerTransfers::default();
        if cluster.lone_role().is_some() {
            peer.layout = Some(Arc::new(PoolLayout::expose(&mut workers[0].ranks)?));
        }
        let last = workers[workers.len() - 1].first_rank();
        let vocab_size = last.shard.model.vocab;
        let graphs = last.report;
        let all_have_towers = workers
            .iter()
            .all(|worker| worker.first_rank().tower.is_some());
        let tower = if all_have_towers {
            last.shard.model.vision
        } else {
            None
        };

        let (sender, messages) = channel();
        let start = |(index, worker)| WorkerHandle::start(index, worker, &sender);
        Ok(Self {
            cluster,
            workers: workers.into_iter().enumerate().map(start).collect(),
            messages,
            waker: Waker::new(move || _ = sender.send(EngineMessage::Wake)),
            started: Instant::now(),
            requests: FxHashMap::default(),
            num_submitted: 0,
            prompt_logprobs: FxHashMap::default(),
            transfers: FxHashMap::default(),
            peer,
            vocab_size,
            tower,
            graphs,
            transcript: Transcript::default(),
        })
    }

    /// The time on the engine's clock.
    pub fn now(&self) -> Nanos {
        self.started.elapsed().into()
    }

    /// The schedulers, to record or audit.
    pub fn cluster(&mut self) -> &mut Cluster {
        &mut self.cluster
    }

    /// The graphs of one rank of the last worker, and the replays of all workers.
    pub fn graphs(&self) -> GraphReport {
        self.graphs
    }

    /// What interrupts [`Engine::advance`].
    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    /// Whether every request has been reported as ended, and every step and copy has come back.
    pub fn is_idle(&self) -> bool {
        self.requests.is_empty() && (0..self.workers.len()).all(|index| self.is_worker_idle(index))
    }

    fn is_worker_idle(&self, index: usize) -> bool {
        let worker = &self.workers[index];
        // A request's last blocks are stored by the plan after its end.
        let has_host_tier = self.cluster.scheduler(index).config().offload_blocks > 0;
        let may_plan_stores = has_host_tier && worker.is_due(self.now());
        worker.in_flight.is_empty() && worker.copies.is_empty() && !may_plan_stores
    }

    /// Queues a request. One that cannot be served ends with the reason, which [`Engine::advance`] reports.
    ///
    /// # Panics
    /// If a request with the same id has not yet been reported as ended.
    pub fn submit(&mut self, request: Submission) {
        let mut problem = request.problem(self.vocab_size);
        if self.tower.is_none() && !request.pictures.is_empty() {
            problem.get_or_insert_with(|| "no vision tower is loaded".into());
        }
        let request = self.open(request);
        let now = self.now();
        let block_hashes = |config: &Config| request.block_hashes_for(config);
        self.cluster
            .add_with_hashes_for(now, request.describe(), block_hashes);
        if let Some(problem) = &problem {
            self.cluster.abort(now, request.id, Some(problem));
        }
    }

    fn open(&mut self, mut request: Submission) -> Arc<Submission> {
        request.serial = self.num_submitted;
        self.num_submitted += 1;
        if request.prompt_logprobs.is_some() {
            self.prompt_logprobs.insert(request.id, Vec::new());
        }
        let request = Arc::new(request);
        let previous = self.requests.insert(request.id, request.clone());
        assert!(previous.is_none(), "a request's id is used once");
        request
    }

    /// A request may have ended while its step ran, and a new one may have its id.
    fn is_open(&self, request: &Submission) -> bool {
        let open = self.requests.get(&request.id);
        open.is_some_and(|open| open.serial == request.serial)
    }

    /// Whether every scheduler would refuse a prompt this long.
    fn is_over_every_context(&self, prompt_len: u32) -> bool {
        (0..self.workers.len()).all(|worker| {
            let config = self.cluster.scheduler(worker).config();
            match config.role {
                // It leaves the prompt's last token to the decode worker.
                Role::Prefill => prompt_len > config.max_model_len,
                _ => prompt_len >= config.max_model_len,
            }
        })
    }

    /// Ends a request: as cancelled, or as failed if there is a `reason`.
    pub fn abort(&mut self, id: RequestId, reason: Option<&str>) {
        if !self.peer.defers_abort(id, reason) {
            self.cluster.abort(self.now(), id, reason);
        }
    }

    /// Keeps the workers busy until a step, a copy or a request has ended, the time is `until`, or the engine is
    /// woken. Returns the step's tokens, whose requests `observer` may already have seen end.
    pub fn advance(
        &mut self,
        until: Option<Nanos>,
        observer: &mut dyn Observer,
    ) -> Result<Vec<Token>> {
        let open_requests = self.requests.len();
        let was_idle = self.is_idle();
        self.schedule_due_workers(observer);
        let has_any_ended = self.requests.len() < open_requests;
        let has_become_idle = !was_idle && self.is_idle();
        let timeout = if has_any_ended || has_become_idle {
            Duration::ZERO
        } else {
            self.time_until_due(until)
        };

        let mut tokens = Vec::new();
        match self.messages.recv_timeout(timeout) {
            Ok(EngineMessage::StepFinished(step)) => tokens = self.complete_step(step, observer),
            Ok(EngineMessage::CacheExported(id, part)) => self.forward_cache(id, part),
            Ok(EngineMessage::CacheImported(id)) => self.finish_transfer(id, observer),
            Ok(EngineMessage::ClearedForRead(id)) => self.note_cleared(id),
            Ok(EngineMessage::MigrantExported(part, report)) => self.forward_migrant(part, report),
            Ok(EngineMessage::CopyFinished(report)) => self.finish_copy(report, observer),
            Ok(EngineMessage::RankFailed(error)) => {
                for worker in &mut self.workers {
                    worker.ranks.detach();
                }
                return Err(error);
            }
            Ok(EngineMessage::Wake) | Err(_) => {}
        }
        self.begin_peer_transfers();
        self.handle_events(observer);
        Ok(tokens)
    }

    /// Serves `arrivals` on a fresh engine, from time zero until every request has ended. Each request stops at its
    /// length, whatever it generates.
    pub fn play(&mut self, arrivals: &mut dyn Arrivals, observer: &mut dyn Observer) -> Result<()> {
        self.started = Instant::now();
        play_arrivals(self, arrivals, observer)
    }

    /// Drops the engine without waiting for steps that are still running, as one with a large image may for minutes.
    /// Their threads end when the steps do.
    pub fn stop_now(mut self) {
        for worker in &mut self.workers {
            if !worker.in_flight.is_empty() {
                worker.ranks.detach();
            }
        }
    }

    /// How long until `until`, or until the cluster or a scheduler should be asked again.
    fn time_until_due(&self, until: Option<Nanos>) -> Duration {
        let schedule_times = self.workers.iter().filter_map(|worker| worker.schedule_at);
        let wake = self.cluster.next_wake();
        match schedule_times.chain(until).chain(wake).min() {
            Some(due) => Duration::from_nanos((due - self.now()).0),
            None => Duration::MAX,
        }
    }

    /// Schedules until each worker has a step to run and, with async scheduling, another to follow it.
    fn schedule_due_workers(&mut self, observer: &mut dyn Observer) {
        loop {
            let now = self.now();
            if self.cluster.next_wake().is_some_and(|time| time <= now) {
                self.cluster.wake(now);
            }
            self.handle_events(observer);
            let Some(index) = self.workers.iter().position(|worker| worker.is_due(now)) else {
                return;
            };
            self.workers[index].schedule_at = None;
            let is_async = self.cluster.scheduler(index).config().async_scheduling;
            let max_in_flight = if is_async { 2 } else { 1 };
            if self.workers[index].in_flight.len() < max_in_flight {
                self.schedule_step(now, index);
            }
        }
    }

    /// Asks a worker's scheduler for a step, and sends it to the ranks with its copies. Ranks carry out their commands
    /// in order, so every copy is as good as flushed.
    fn schedule_step(&mut self, now: Nanos, index: usize) {
        let step = self.plan_step(now, index);
        let copies = self.cluster.take_copies(index).unwrap_or_default();
        for copy in copies.before_batch.into_iter().chain(copies.loads) {
            self.start_copy(now, index, copy);
        }
        self.begin_peer_transfers();
        if let Some(step) = step {
            self.workers[index]
                .ranks
                .broadcast(RankCommand::ExecuteModel(step));
        }
        for copy in copies.after_batch {
            self.start_copy(now, index, copy);
        }
    }

    fn plan_step(&mut self, now: Nanos, index: usize) -> Option<SchedulerOutput> {
        let worker = &mut self.workers[index];
        let copy_batch = |batch: Batch| {
            let mut shape = StepShape::default();
            batch.shape_into(&mut shape);
            worker.in_flight.push_back((shape, batch.load()));
            for sequence in batch.sequences() {
                let images = self.requests[&sequence.id()].images();
                let in_step = images.filter(|image| image.overlaps(sequence.chunk()));
                worker
                    .encoded_images
                    .extend(in_step.map(|image| image.hash));
            }
            batch.sequences().map(ScheduledRequest::new).collect()
        };
        match self.cluster.plan(now, index, &mut *worker.cost, copy_batch) {
            Ok(requests) => {
                let scheduler = self.cluster.scheduler(index);
                let evicted = worker
                    .encoded_images
                    .extract_if(|&hash| !scheduler.is_encoded(hash));
                worker.schedule_at = Some(now);
                Some(SchedulerOutput {
                    requests,
                    evicted_images: evicted.collect(),
                })
            }
            Err(idle_until) => {
                worker.schedule_at = idle_until;
                None
            }
        }
    }

    /// Reports a step to its scheduler and to `observer`, and returns the tokens that count.
    fn complete_step(&mut self, step: FinishedStep, observer: &mut dyn Observer) -> Vec<Token> {
        let now = self.now();
        let worker = &mut self.workers[step.worker];
        worker.schedule_at = Some(now);
        let (shape, load) = worker
            .in_flight
            .pop_front()
            .expect("the step was scheduled");
        let start = Nanos::from(step.start - self.started);
        let end = Nanos::from(step.end - self.started);
        observer.step(&StepRecord::new(step.worker, start, end, &shape, load));
        if step.output.replayed_graph {
            self.graphs.replays += 1;
        }

        for (request, reason) in &step.output.failures {
            if self.is_open(request) {
                self.cluster.abort(now, request.id, Some(reason));
            }
        }
        for chunk in step.output.scored_chunks {
            if self.is_open(&chunk.request)
                && let Some(so_far) = self.prompt_logprobs.get_mut(&chunk.request.id)
            {
                chunk.add_to(so_far);
            }
        }
        let mut tokens = step.output.tokens;
        self.cluster
            .complete(now, step.worker, &step.output.outcome, |emitted| {
                observer.tokens(emitted);
                keep_emitted(&mut tokens, emitted);
            });
        for token in &mut tokens {
            self.transcript.add_answer(token.request, &[token.id]);
            if let Some(logprobs) = self.prompt_logprobs.remove(&token.request) {
                token.prompt_logprobs = logprobs;
            }
        }
        tokens
    }

    /// Acts on what the cluster has decided since the last call.
    fn handle_events(&mut self, observer: &mut dyn Observer) {
        while let Some(event) = self.cluster.next_event() {
            match event {
                Event::Added(index, id) => {
                    let worker = &mut self.workers[index];
                    worker
                        .ranks
                        .broadcast(RankCommand::AddRequest(self.requests[&id].clone()));
                    worker.schedule_at = Some(Nanos::ZERO);
                }
                Event::Freed(index) => self.workers[index].schedule_at = Some(Nanos::ZERO),
                Event::Left(index, id) => self.workers[index]
                    .ranks
                    .broadcast(RankCommand::RemoveRequest(id)),
                Event::Transfer {
                    id,
                    between: [sender, receiver],
                    tokens,
                } => self.start_transfer(id, sender, receiver, tokens),
                Event::Ended(record) => {
                    self.requests.remove(&record.id);
                    self.prompt_logprobs.remove(&record.id);
                    self.transfers.remove(&record.id);
                    self.peer.forget(record.id);
                    self.transcript.finish(record.id);
                    observer.ended(&record);
                }
            }
        }
    }
}

fn check_workers(cluster: &Cluster, workers: &[Worker]) -> Result<()> {
    assert_eq!(
        cluster.workers(),
        workers.len(),
        "each scheduler has a worker"
    );
    let precision = workers[0].first_rank().shard.precision;
    for (index, worker) in workers.iter().enumerate() {
        let runner = worker.first_rank();
        if runner.shard.precision != precision {
            let mixed = "prefill and decode workers whose caches have different formats";
            return Err(EngineError::Unsupported(mixed.into()));
        }
        let config = cluster.scheduler(index).config();
        assert_eq!(
            config, &runner.config,
            "a scheduler hands out its worker's blocks"
        );
        if config.storage_blocks > 0 {
            return Err(EngineError::Unsupported("a storage tier".into()));
        }
    }
    Ok(())
}

/// Drops the tokens that the scheduler has not counted, which lie past their request's end. Both lists are in the
/// order of the step's requests.
fn keep_emitted(tokens: &mut Vec<Token>, emitted: &[Emitted]) {
    let mut counted = emitted
        .iter()
        .flat_map(|each| std::iter::repeat_n(each.id, each.tokens as usize))
        .peekable();
    tokens.retain(|token| counted.next_if_eq(&token.request).is_some());
}

impl Twin for Engine {
    fn now(&self) -> Nanos {
        Engine::now(self)
    }

    fn submit(&mut self, request: Submission) {
        Engine::submit(self, request);
    }

    fn submit_arrival(&mut self, arrival: Arrival) {
        if self.is_over_every_context(arrival.request.prompt_len) {
            // No rank will see it, so it needs no tokens. Its refusal still comes from a scheduler, as in a simulation.
            let request = arrival.request;
            self.open(Submission::new(request.id, request.arrival, Vec::new(), 0));
            self.cluster
                .add_with_hashes_for(self.now(), request, |_| Vec::new());
            return;
        }
        let mut request = Submission::made_up(&arrival, self.vocab_size, self.tower);
        self.transcript.begin(&arrival, &mut request.prompt);
        Engine::submit(self, request);
    }

    fn cancel(&mut self, id: RequestId) {
        self.abort(id, None);
    }

    fn advance(&mut self, until: Option<Nanos>, observer: &mut dyn Observer) -> Result<Vec<Token>> {
        Engine::advance(self, until, observer)
    }

    fn is_idle(&self) -> bool {
        Engine::is_idle(self)
    }

    fn waker(&self) -> Waker {
        Engine::waker(self)
    }

    fn cluster_state(&self) -> &Cluster {
        &self.cluster
    }

    fn as_engine(&mut self) -> Option<&mut Engine> {
        Some(self)
    }
}

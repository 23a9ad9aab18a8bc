//! The step loop: plan, run, complete. Schedulers stay on the caller's thread, and ranks run on their own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use twinfer_scheduler::{
    Arrival, Arrivals, Batch, BlockHash, Cluster, Event, Load, Nanos, Observer, RequestId,
    StepRecord, StepShape, TransferRecord,
};

use crate::play::play_arrivals;
use crate::rank::{Answer, Entry, Step};
use crate::transfer::{Cache, Place};
use crate::twin::{Twin, Waker};
use crate::worker::{Job, Reply, Threads};
use crate::{EngineError, GraphReport, Result, Submission, Token, Worker};

/// A worker, and what has been asked of it.
struct Lane {
    threads: Threads,
    /// The steps that have been planned and have not come back.
    in_flight: VecDeque<(StepShape, Load)>,
    /// When its scheduler should next be asked for a step.
    due: Option<Nanos>,
    /// The images that its ranks keep encoded.
    encoded: FxHashSet<BlockHash>,
}

/// A cache on its way.
struct Transfer {
    start: Nanos,
    receiver: usize,
    tokens: std::ops::Range<u32>,
    /// The sender's ranks that have yet to give their part.
    missing: usize,
    cache: Cache,
    bytes: u64,
}

/// Serves requests with a cluster's schedulers and a worker for each.
pub struct Engine {
    cluster: Cluster,
    lanes: Vec<Lane>,
    replies: Receiver<Reply>,
    waker: Waker,
    started: Instant,
    requests: FxHashMap<RequestId, Arc<Submission>>,
    transfers: FxHashMap<RequestId, Transfer>,
    model: twinfer_model::ModelSpec,
    graphs: GraphReport,
}

impl Engine {
    /// Each worker has the memory plan of the cluster's scheduler of that number. The clock starts now.
    pub fn new(cluster: Cluster, workers: Vec<Worker>) -> Result<Self> {
        assert_eq!(
            cluster.workers(),
            workers.len(),
            "each scheduler has a worker"
        );
        let (last, (sender, replies)) = (&workers[workers.len() - 1].ranks[0], channel());
        let (mut model, graphs, precision) =
            (last.shard.model.clone(), last.report, last.shard.precision);
        if workers
            .iter()
            .any(|worker| worker.ranks[0].shard.precision != precision)
        {
            return Err(EngineError::Unsupported(
                "prefill and decode workers whose caches have different formats".into(),
            ));
        }
        model
            .vision
            .take_if(|_| workers.iter().any(|worker| worker.ranks[0].tower.is_none()));
        let lane = |(index, worker): (usize, Worker)| {
            assert_eq!(
                cluster.scheduler(index).config(),
                &worker.ranks[0].config,
                "a scheduler hands out its worker's blocks"
            );
            Lane {
                threads: Threads::start(index, worker, &sender),
                in_flight: VecDeque::new(),
                due: None,
                encoded: FxHashSet::default(),
            }
        };
        let lanes = workers.into_iter().enumerate().map(lane).collect();
        let (requests, transfers) = Default::default();
        Ok(Self {
            cluster,
            lanes,
            replies,
            waker: Waker::new(move || _ = sender.send(Reply::Woken)),
            started: Instant::now(),
            requests,
            transfers,
            model,
            graphs,
        })
    }

    /// The time on its clock.
    pub fn now(&self) -> Nanos {
        self.started.elapsed().into()
    }

    /// Its schedulers, to record or audit.
    pub fn cluster(&mut self) -> &mut Cluster {
        &mut self.cluster
    }

    /// The graphs of one rank of the last worker, and the replays of all workers.
    pub fn graphs(&self) -> GraphReport {
        self.graphs
    }

    /// What interrupts its waits.
    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    /// Whether every request has been reported as ended, and every step has come back.
    pub fn is_idle(&self) -> bool {
        self.requests.is_empty() && self.lanes.iter().all(|lane| lane.in_flight.is_empty())
    }

    /// Queues a request. One that cannot be served ends with the reason, which [`Engine::advance`] reports.
    ///
    /// # Panics
    /// If a request of that name has not yet been reported as ended.
    pub fn submit(&mut self, request: Submission) {
        let is_blind = self.model.vision.is_none() && !request.pictures.is_empty();
        let problem = request
            .problem(self.model.vocab)
            .or(is_blind.then(|| "no vision tower is loaded".into()));
        let (now, request) = (self.now(), Arc::new(request));
        assert!(
            self.requests.insert(request.id, request.clone()).is_none(),
            "a request's name is used once"
        );
        self.cluster
            .add(now, request.describe(), |size| request.block_hashes(size));
        if problem.is_some() {
            self.cluster.abort(now, request.id, problem.as_deref());
        }
    }

    /// Ends a request: as cancelled, or as failed if there is a `reason`.
    pub fn abort(&mut self, id: RequestId, reason: Option<&str>) {
        self.cluster.abort(self.now(), id, reason);
    }

    /// Keeps the workers busy until a step has ended, a request has ended, the time is `until`, or it is woken. It
    /// returns the step's tokens, whose requests `observer` may already have seen end.
    pub fn advance(
        &mut self,
        until: Option<Nanos>,
        observer: &mut dyn Observer,
    ) -> Result<Vec<Token>> {
        let open = self.requests.len();
        self.feed(observer);
        let due = self
            .lanes
            .iter()
            .filter_map(|lane| lane.due)
            .chain(until)
            .min();
        let wait = due.map_or(Duration::MAX, |due| {
            Duration::from_nanos((due - self.now()).0)
        });
        let mut tokens = Vec::new();
        match self.replies.recv_timeout(if self.requests.len() < open {
            Duration::ZERO
        } else {
            wait
        }) {
            Ok(Reply::Stepped {
                worker,
                times,
                answer,
            }) => tokens = self.complete(worker, times, answer, observer),
            Ok(Reply::Exported(id, part)) => self.exported(id, part),
            Ok(Reply::Imported(id)) => self.imported(id, observer),
            Ok(Reply::Failed(error)) => {
                self.lanes
                    .iter_mut()
                    .for_each(|lane| lane.threads.abandon());
                return Err(error);
            }
            Ok(Reply::Woken) | Err(_) => {}
        }
        self.settle(observer);
        Ok(tokens)
    }

    /// Serves `arrivals` on a fresh engine, from time zero until every request has ended. Each request stops at its
    /// length, whatever it generates.
    pub fn play(&mut self, arrivals: &mut dyn Arrivals, observer: &mut dyn Observer) -> Result<()> {
        self.started = Instant::now();
        play_arrivals(self, arrivals, observer)
    }

    /// Plans until each worker has a step to run and, if it schedules ahead, another to follow it.
    fn feed(&mut self, observer: &mut dyn Observer) {
        loop {
            self.settle(observer);
            let now = self.now();
            let Some(worker) = self
                .lanes
                .iter_mut()
                .position(|lane| lane.due.take_if(|due| *due <= now).is_some())
            else {
                return;
            };
            if self.lanes[worker].in_flight.len()
                <= self
                    .cluster
                    .scheduler(worker)
                    .config()
                    .async_scheduling
                    .into()
            {
                self.plan(now, worker);
            }
        }
    }

    fn plan(&mut self, now: Nanos, worker: usize) {
        let lane = &mut self.lanes[worker];
        let copy = |batch: Batch| {
            let mut shape = StepShape::default();
            batch.shape_into(&mut shape);
            lane.in_flight.push_back((shape, batch.load()));
            for sequence in batch.sequences() {
                let images = self.requests[&sequence.id()]
                    .pictures
                    .iter()
                    .map(|picture| picture.image);
                lane.encoded.extend(
                    images
                        .filter(|image| image.overlaps(sequence.chunk()))
                        .map(|image| image.hash),
                );
            }
            batch.sequences().map(Entry::new).collect()
        };
        lane.due = match self
            .cluster
            .plan(now, worker, &mut *lane.threads.cost, copy)
        {
            Ok(entries) => {
                let evicted = lane
                    .encoded
                    .extract_if(|&hash| !self.cluster.scheduler(worker).is_encoded(hash))
                    .collect();
                lane.threads.send(Job::Step(Step { entries, evicted }));
                Some(now)
            }
            Err(until) => until,
        };
    }

    fn complete(
        &mut self,
        worker: usize,
        times: [Instant; 2],
        answer: Answer,
        observer: &mut dyn Observer,
    ) -> Vec<Token> {
        let (now, [start, end]) = (
            self.now(),
            times.map(|time| Nanos::from(time - self.started)),
        );
        let (shape, load) = self.lanes[worker]
            .in_flight
            .pop_front()
            .expect("the step was planned");
        observer.step(&StepRecord::new(worker, start, end, &shape, load));
        (self.lanes[worker].due, self.graphs.replays) =
            (Some(now), self.graphs.replays + u64::from(answer.replayed));
        let mut tokens = answer.tokens;
        self.cluster
            .complete(now, worker, &answer.outcome, |emitted| {
                observer.tokens(emitted);
                // Tokens past a request's end do not count.
                let mut counted = emitted
                    .iter()
                    .flat_map(|each| std::iter::repeat_n(each.id, each.tokens as usize))
                    .peekable();
                tokens.retain(|token| counted.next_if_eq(&token.request).is_some());
            });
        tokens
    }

    fn settle(&mut self, observer: &mut dyn Observer) {
        while let Some(event) = self.cluster.next_event() {
            match event {
                Event::Added(worker, id) => {
                    self.lanes[worker]
                        .threads
                        .send(Job::Add(self.requests[&id].clone()));
                    self.lanes[worker].due = Some(Nanos::ZERO);
                }
                Event::Freed(worker) => self.lanes[worker].due = Some(Nanos::ZERO),
                Event::Left(worker, id) => self.lanes[worker].threads.send(Job::Leave(id)),
                Event::Transfer {
                    id,
                    between,
                    tokens,
                } => self.export(id, between, tokens),
                Event::Ended(record) => {
                    self.requests.remove(&record.id);
                    self.transfers.remove(&record.id);
                    observer.ended(&record);
                }
            }
        }
    }

    /// A rank does its jobs in order, so blocks that are held now keep their content until this job has run.
    fn export(&mut self, id: RequestId, between @ [sender, receiver]: [usize; 2], tokens: u32) {
        let [Some(from), Some(to)] = between.map(|worker| self.cluster.scheduler(worker).held(id))
        else {
            return;
        };
        let (tokens, threads) = (
            to.cached_tokens.min(tokens)..tokens,
            &self.lanes[sender].threads,
        );
        threads.send(Job::Export(id, Place::new(from, tokens.clone())));
        self.transfers.insert(
            id,
            Transfer {
                start: self.now(),
                receiver,
                tokens,
                missing: threads.ranks(),
                cache: Cache::default(),
                bytes: 0,
            },
        );
    }

    fn exported(&mut self, id: RequestId, part: Cache) {
        let Some(transfer) = self.transfers.get_mut(&id) else {
            return;
        };
        transfer.cache.extend(part);
        transfer.missing -= 1;
        if let Some(held) = self
            .cluster
            .scheduler(transfer.receiver)
            .held(id)
            .filter(|_| transfer.missing == 0)
        {
            transfer.bytes = transfer
                .cache
                .values()
                .map(|bytes| bytes.len() as u64)
                .sum();
            let job = Job::Import(
                id,
                Place::new(held, transfer.tokens.clone()),
                std::mem::take(&mut transfer.cache),
            );
            self.lanes[transfer.receiver].threads.send(job);
        }
    }

    fn imported(&mut self, id: RequestId, observer: &mut dyn Observer) {
        let (now, Some(Transfer { start, bytes, .. })) = (self.now(), self.transfers.remove(&id))
        else {
            return;
        };
        observer.transfer(&TransferRecord::new(now - start, [now - start; 2], bytes));
        self.cluster.transferred(now, id);
    }
}

impl Twin for Engine {
    fn now(&self) -> Nanos {
        Engine::now(self)
    }

    fn submit(&mut self, request: Submission) {
        Engine::submit(self, request);
    }

    fn submit_arrival(&mut self, mut arrival: Arrival) {
        // A prompt that fills the context is refused, so there is no need to make up more tokens than that.
        let last_worker = self.cluster.workers() - 1;
        let max_model_len = self.cluster.scheduler(last_worker).config().max_model_len;
        arrival.request.prompt_len = arrival.request.prompt_len.min(max_model_len);
        let request = Submission::made_up(&arrival, self.model.vocab, self.model.vision);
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
}

//! A worker's ranks: loading them, and the thread that drives each.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use twinfer_model::backend::{Backend, BackendError, Breaker};
use twinfer_model::{Bytes, MemoryPlan, Shard};
use twinfer_scheduler::{RequestId, StepCost};

use crate::rank::{Answer, Rank, Step};
use crate::transfer::{Cache, Place};
use crate::{EngineError, Result, Runner, Submission, WeightSource, connect};

/// The ranks that share a model, and run one scheduler's steps together.
pub struct Worker {
    pub(crate) ranks: Vec<Runner>,
    cost: Box<dyn StepCost + Send>,
}

/// Lets the other ranks go if this one fails or panics.
fn breaking_on_failure<T>(breaker: Option<Breaker>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let done = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        Err(BackendError::Device(format!("it panicked: {}", text.unwrap_or_default())).into())
    });
    done.inspect_err(|_| breaker.iter().for_each(|breaker| breaker()))
}

/// Whether it only follows from another rank's.
fn is_echo(error: &EngineError) -> bool {
    matches!(error, EngineError::Backend(BackendError::Abandoned))
}

impl Worker {
    /// Each backend loads its rank's slice, and tells `progress` the size of each tensor. Policies consult `cost`.
    ///
    /// # Panics
    /// Unless there is one backend for each of the shard's ranks.
    pub fn load(
        backends: Vec<Box<dyn Backend>>,
        shard: &Shard,
        plan: &MemoryPlan,
        source: WeightSource,
        cost: Box<dyn StepCost + Send>,
        progress: &(dyn Fn(Bytes) + Sync),
    ) -> Result<Self> {
        assert_eq!(backends.len(), shard.ranks, "each rank has a backend");
        let load = |rank, backend: Box<dyn Backend>| {
            breaking_on_failure(backend.breaker(), || {
                Runner::load(backend, rank, shard, plan, source, progress)?.captured(plan)
            })
        };
        let mut loaded: Vec<Result<Runner>> = thread::scope(|scope| {
            let threads: Vec<_> = (0..)
                .zip(connect(backends))
                .map(|(rank, backend)| scope.spawn(move || load(rank, backend)))
                .collect();
            threads
                .into_iter()
                .map(|thread| thread.join().expect("panics are caught"))
                .collect()
        });
        loaded.sort_by_key(|runner| runner.as_ref().is_err_and(is_echo));
        Ok(Self {
            ranks: loaded.into_iter().collect::<Result<_>>()?,
            cost,
        })
    }

    /// The weights that each rank has loaded, counted as [`twinfer_model::WeightBytes`] counts them.
    pub fn loaded_bytes(&self) -> Vec<Bytes> {
        self.ranks.iter().map(|runner| runner.loaded).collect()
    }
}

/// What every rank of a worker does, in the same order.
pub(crate) enum Job {
    Add(Arc<Submission>),
    Step(Step),
    Export(RequestId, Place),
    Import(RequestId, Place, Cache),
    Leave(RequestId),
}

/// Every rank exports its part. Otherwise the first speaks for all.
pub(crate) enum Reply {
    Stepped {
        worker: usize,
        times: [Instant; 2],
        answer: Answer,
    },
    Exported(RequestId, Cache),
    Imported(RequestId),
    Failed(EngineError),
    Woken,
}

/// A worker at work.
pub(crate) struct Threads {
    pub(crate) cost: Box<dyn StepCost + Send>,
    jobs: Vec<Sender<Arc<Job>>>,
    handles: Vec<JoinHandle<()>>,
}

fn perform(worker: usize, rank: &mut Rank, job: &Job) -> Result<Option<Reply>> {
    let (start, speaks) = (Instant::now(), rank.runner.rank == 0);
    Ok(match job {
        Job::Add(request) => {
            rank.add(request.clone());
            None
        }
        Job::Leave(id) => {
            rank.remove(*id);
            None
        }
        Job::Step(step) => {
            let answer = rank.step(step)?;
            speaks.then(|| Reply::Stepped {
                worker,
                times: [start, Instant::now()],
                answer,
            })
        }
        Job::Export(id, place) => Some(Reply::Exported(*id, rank.runner.export(place)?)),
        Job::Import(id, place, cache) => rank
            .runner
            .import(place, cache)
            .map(|()| speaks.then_some(Reply::Imported(*id)))?,
    })
}

impl Threads {
    pub(crate) fn start(
        worker: usize,
        Worker { ranks, cost }: Worker,
        replies: &Sender<Reply>,
    ) -> Self {
        let spawn = |runner: Runner| {
            let ((sender, jobs), replies) = (channel::<Arc<Job>>(), replies.clone());
            let handle = thread::spawn(move || {
                let (number, breaker, mut rank) =
                    (runner.rank, runner.backend.breaker(), Rank::new(runner));
                let tell = |reply| _ = replies.send(reply);
                let done = breaking_on_failure(breaker, || {
                    jobs.iter().try_for_each(|job| {
                        perform(worker, &mut rank, &job)
                            .map(|reply| reply.into_iter().for_each(tell))
                    })
                });
                if let Some(error) = done.err().filter(|error| !is_echo(error)) {
                    tell(Reply::Failed(EngineError::Rank {
                        worker,
                        rank: number,
                        cause: error.to_string(),
                    }));
                }
            });
            (sender, handle)
        };
        let (jobs, handles) = ranks.into_iter().map(spawn).unzip();
        Self {
            cost,
            jobs,
            handles,
        }
    }

    pub(crate) fn ranks(&self) -> usize {
        self.jobs.len()
    }

    /// A rank that has gone has said why, or will.
    pub(crate) fn send(&self, job: Job) {
        let job = Arc::new(job);
        self.jobs.iter().for_each(|rank| _ = rank.send(job.clone()));
    }

    /// After a failure nobody waits for the threads, since a device that has failed may never answer.
    pub(crate) fn abandon(&mut self) {
        self.handles.clear();
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.jobs.clear();
        self.handles.drain(..).for_each(|handle| _ = handle.join());
    }
}

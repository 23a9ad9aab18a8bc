//! Loading a worker's ranks, each on a thread of its own.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Instant;

use twinfer_model::backend::{AbortHandle, Backend, BackendError};
use twinfer_model::{Bytes, MemoryPlan, Shard};
use twinfer_scheduler::StepCost;

use crate::collective::connect;
use crate::error::{EngineError, Result};
use crate::loader::WeightSource;
use crate::runner::Runner;

/// The ranks that share a model, and run one scheduler's steps together.
pub struct Worker {
    pub(crate) ranks: Vec<Runner>,
    pub(crate) cost: Box<dyn StepCost + Send>,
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
        Self::load_with_hosts(backends, Vec::new(), shard, plan, source, cost, progress)
    }

    /// The same with a second backend for each rank, in `hosts`. Those get
    /// [the experts that stay on the host](Shard::host_expert_layers).
    pub fn load_with_hosts(
        backends: Vec<Box<dyn Backend>>,
        hosts: Vec<Box<dyn Backend>>,
        shard: &Shard,
        plan: &MemoryPlan,
        source: WeightSource,
        cost: Box<dyn StepCost + Send>,
        progress: &(dyn Fn(Bytes) + Sync),
    ) -> Result<Self> {
        assert_eq!(backends.len(), shard.ranks, "each rank has a backend");
        let load_rank = |rank, backend: Box<dyn Backend>, host| {
            abort_peers_on_failure(backend.breaker(), || {
                let started = Instant::now();
                let mut runner = Runner::load(backend, host, rank, shard, plan, source, progress)?;
                tracing::info!(rank, size = %runner.loaded, took = ?started.elapsed(), "weights loaded");
                let started = Instant::now();
                runner.warm_up(plan)?;
                tracing::info!(rank, took = ?started.elapsed(), "warmed up");
                runner.with_graphs(plan)
            })
        };
        let mut loaded: Vec<Result<Runner>> = thread::scope(|scope| {
            let mut threads = Vec::new();
            let mut hosts = hosts.into_iter();
            for (rank, backend) in connect(backends).into_iter().enumerate() {
                let host = hosts.next();
                threads.push(scope.spawn(move || load_rank(rank, backend, host)));
            }
            let results = threads.into_iter().map(|thread| thread.join());
            results
                .map(|result| result.expect("panics are caught"))
                .collect()
        });
        // The first error is the one that is reported, and it should be the cause of the others.
        loaded.sort_by_key(|runner| runner.as_ref().is_err_and(is_caused_by_a_peer));
        Ok(Self {
            ranks: loaded.into_iter().collect::<Result<_>>()?,
            cost,
        })
    }

    /// The weights that each rank has loaded on its device, counted as [`twinfer_model::WeightBytes`] counts them.
    pub fn loaded_bytes(&self) -> Vec<Bytes> {
        self.ranks.iter().map(|runner| runner.loaded).collect()
    }

    /// The fast kernels that failed a trial on any rank as it warmed up, and that slower ones stand in for.
    pub fn failed_trials(&self) -> Vec<String> {
        let infos = self.ranks.iter().map(|runner| runner.backend.info());
        let failed: BTreeSet<String> = infos.flat_map(|info| info.failed_trials).collect();
        failed.into_iter().collect()
    }

    /// All ranks have the same shard, settings and graphs, so the first can stand for them.
    pub(crate) fn first_rank(&self) -> &Runner {
        &self.ranks[0]
    }
}

/// Does a rank's `work`. If that fails or panics, the other ranks are let go, or they would wait in a collective for
/// ever.
pub(crate) fn abort_peers_on_failure<T>(
    abort: Option<AbortHandle>,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let result = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = match panic.downcast_ref::<String>() {
            Some(formatted) => formatted.as_str(),
            None => panic.downcast_ref::<&str>().copied().unwrap_or_default(),
        };
        Err(BackendError::Device(format!("it panicked: {message}")).into())
    });
    if result.is_err()
        && let Some(abort) = abort
    {
        abort();
    }
    result
}

/// Whether a rank's error only follows from another rank's.
pub(crate) fn is_caused_by_a_peer(error: &EngineError) -> bool {
    matches!(error, EngineError::Backend(BackendError::Abandoned))
}

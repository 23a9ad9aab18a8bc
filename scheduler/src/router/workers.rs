//! What a router sees of the workers that it chooses among.

use std::cell::Cell;

use super::remote_worker::RemoteWorker;
use crate::config::Config;
use crate::new_request::NewRequest;
use crate::record::Load;
use crate::scheduler::Scheduler;
use crate::tournament::Tournament;

/// vLLM 0.35's data-parallel balancer adds `6 * waiting * max(0, cache usage - 0.5)` to a worker's
/// count of requests.
const WAITING_PENALTY: f64 = 6.0;

/// Workers are ordered by their pressure, and then by a request's number, which takes this many bits.
const LAST_ROUTED_BITS: u32 = 56;

/// What has been routed to a worker.
#[derive(Clone, Copy, Default)]
struct Routed {
    /// The requests that have yet to be added. For a remote worker, all that have yet to end.
    num_expected: u32,
    /// The number of the last request.
    last: u64,
}

/// The workers of one role. Each data-parallel rank of each replica is a worker.
pub struct Workers {
    /// Either this or `remote` is empty.
    pub(crate) schedulers: Vec<Scheduler>,
    pub(crate) remote: Vec<RemoteWorker>,
    /// Whether the router has ever asked what a remote worker has cached, which takes a message to find out.
    pub(crate) wants_cached_tokens: Cell<bool>,
    routed: Vec<Routed>,
    by_load: Tournament,
    num_routed: u64,
}

impl Workers {
    pub(crate) fn new(schedulers: Vec<Scheduler>) -> Self {
        Self::of(schedulers, Vec::new())
    }

    /// Workers in other processes, which are all down at first.
    pub(crate) fn remote(count: usize) -> Self {
        let down = (0..count).map(|_| RemoteWorker::default());
        Self::of(Vec::new(), down.collect())
    }

    fn of(schedulers: Vec<Scheduler>, remote: Vec<RemoteWorker>) -> Self {
        let count = schedulers.len() + remote.len();
        let mut by_load = Tournament::new(count);
        for worker in 0..schedulers.len() {
            by_load.set(worker, Some(0));
        }
        Self {
            routed: vec![Routed::default(); count],
            schedulers,
            remote,
            wants_cached_tokens: Cell::new(false),
            by_load,
            num_routed: 0,
        }
    }

    /// How many workers there are.
    pub fn count(&self) -> usize {
        self.routed.len()
    }

    /// A worker's limits.
    pub fn config(&self, worker: usize) -> &Config {
        match self.schedulers.get(worker) {
            Some(scheduler) => scheduler.config(),
            None => &self.remote[worker].config,
        }
    }

    /// How full a worker is. Requests that are on their way to it count as waiting. A worker in another process that
    /// is down has no free blocks, and more requests waiting than any other.
    #[inline]
    pub fn load(&self, worker: usize) -> Load {
        let num_expected = self.routed[worker].num_expected;
        let Some(scheduler) = self.schedulers.get(worker) else {
            return self.remote[worker].load(num_expected);
        };
        let mut load = scheduler.load();
        load.waiting += num_expected;
        load
    }

    /// The score of vLLM's data-parallel balancer: a worker's requests, those that wait counting
    /// for more as its pool goes from half full to full.
    #[inline]
    pub fn pressure(&self, worker: usize) -> u64 {
        let load = self.load(worker);
        if load.waiting == 0 {
            return load.running.into();
        }
        // usage - 1/2 = (used - free) / total / 2
        let used_beyond_free = f64::from(load.used_blocks.saturating_sub(load.free_blocks));
        let total_blocks = f64::from(load.used_blocks + load.free_blocks);
        let usage_above_half = used_beyond_free / total_blocks / 2.0;
        let waiting_weight = 1.0 + WAITING_PENALTY * usage_above_half;
        u64::from(load.running) + (f64::from(load.waiting) * waiting_weight) as u64
    }

    /// The worker under the least pressure; among equals, the one chosen longest ago. The workers
    /// are kept in this order, so the answer takes no search.
    pub fn least_loaded(&self) -> usize {
        self.by_load.first().map_or(0, |(worker, _)| worker)
    }

    /// The prompt tokens that `request` would find in a worker's prefix cache, or in a lower tier
    /// of its own. Blocks count once their step has ended.
    pub fn cached_tokens(&self, worker: usize, request: &NewRequest) -> u32 {
        if let Some(scheduler) = self.schedulers.get(worker) {
            return scheduler.cached_tokens(request);
        }
        self.wants_cached_tokens.set(true);
        self.remote[worker].cached_tokens(request.id)
    }

    /// The limits that all the workers have. A remote worker's are known only once it has been up.
    pub(crate) fn common_config(&self) -> &Config {
        let up = self.remote.iter().position(|worker| worker.is_up());
        self.config(up.unwrap_or(0))
    }

    /// Counts a request that has been routed to `worker` towards its load.
    pub(crate) fn expect_request(&mut self, worker: usize) {
        self.num_routed += 1;
        self.routed[worker].num_expected += 1;
        self.routed[worker].last = self.num_routed;
        self.refresh_load(worker);
    }

    /// An expected request is about to be added to `worker`, or never will be.
    pub(crate) fn stop_expecting_request(&mut self, worker: usize) {
        self.routed[worker].num_expected -= 1;
    }

    #[inline]
    pub(crate) fn expects_request(&self, worker: usize) -> bool {
        self.routed[worker].num_expected > 0
    }

    /// To be called when a worker's load may have changed.
    #[inline]
    pub(crate) fn refresh_load(&mut self, worker: usize) {
        if self.count() > 1 {
            self.update_load_key(worker);
        }
    }

    fn update_load_key(&mut self, worker: usize) {
        let pressure = u128::from(self.pressure(worker));
        let key = pressure << LAST_ROUTED_BITS | u128::from(self.routed[worker].last);
        self.by_load.set(worker, Some(key));
    }
}

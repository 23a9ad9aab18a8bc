//! What a router sees of the workers that it chooses among.

use std::collections::BTreeSet;

use crate::config::Config;
use crate::new_request::NewRequest;
use crate::record::Load;
use crate::scheduler::Scheduler;

/// vLLM 0.35's data-parallel balancer adds `6 * waiting * max(0, cache usage - 0.5)` to a worker's
/// count of requests.
const WAITING_PENALTY: f64 = 6.0;

/// A worker's place in the order of load. The fields compare from first to last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LoadKey {
    pressure: u64,
    /// The number of the last request that was routed to the worker.
    last_routed: u64,
    worker: usize,
}

/// The workers of one role. Each data-parallel rank of each replica is a worker.
pub struct Workers {
    pub(crate) schedulers: Vec<Scheduler>,
    /// Requests that have been routed to each worker, and have yet to be added.
    num_expected: Vec<u32>,
    /// Each worker's entry in `by_load`.
    load_keys: Vec<LoadKey>,
    by_load: BTreeSet<LoadKey>,
    num_routed: u64,
}

impl Workers {
    pub(crate) fn new(schedulers: Vec<Scheduler>) -> Self {
        let idle = |worker| LoadKey {
            pressure: 0,
            last_routed: 0,
            worker,
        };
        let load_keys: Vec<LoadKey> = (0..schedulers.len()).map(idle).collect();
        Self {
            num_expected: vec![0; schedulers.len()],
            schedulers,
            by_load: load_keys.iter().copied().collect(),
            load_keys,
            num_routed: 0,
        }
    }

    /// How many workers there are.
    pub fn count(&self) -> usize {
        self.schedulers.len()
    }

    /// A worker's limits.
    pub fn config(&self, worker: usize) -> &Config {
        self.schedulers[worker].config()
    }

    /// How full a worker is. Requests that are on their way to it count as waiting.
    #[inline]
    pub fn load(&self, worker: usize) -> Load {
        let mut load = self.schedulers[worker].load();
        load.waiting += self.num_expected[worker];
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
        self.by_load.first().map_or(0, |key| key.worker)
    }

    /// The prompt tokens that `request` would find in a worker's prefix cache, or in a lower tier
    /// of its own. Blocks count once their step has ended.
    pub fn cached_tokens(&self, worker: usize, request: &NewRequest) -> u32 {
        self.schedulers[worker].cached_tokens(request)
    }

    /// Counts a request that has been routed to `worker` towards its load.
    pub(crate) fn expect_request(&mut self, worker: usize) {
        self.num_expected[worker] += 1;
        self.num_routed += 1;
        self.update_load_key(worker, self.num_routed);
    }

    /// An expected request is about to be added to `worker`, or never will be.
    pub(crate) fn stop_expecting_request(&mut self, worker: usize) {
        self.num_expected[worker] -= 1;
    }

    /// To be called when a worker's load may have changed.
    #[inline]
    pub(crate) fn refresh_load(&mut self, worker: usize) {
        if self.count() > 1 {
            self.update_load_key(worker, self.load_keys[worker].last_routed);
        }
    }

    fn update_load_key(&mut self, worker: usize, last_routed: u64) {
        let key = LoadKey {
            pressure: self.pressure(worker),
            last_routed,
            worker,
        };
        let old_key = self.load_keys[worker];
        if key != old_key {
            self.load_keys[worker] = key;
            self.by_load.remove(&old_key);
            self.by_load.insert(key);
        }
    }
}

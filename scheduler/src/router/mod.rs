//! The [`Router`] trait and the built-in routers.

mod least_loaded;
mod power_of_two;
mod prefix_aware;
mod round_robin;

use std::collections::BTreeSet;

pub use least_loaded::LeastLoaded;
pub use power_of_two::PowerOfTwo;
pub use prefix_aware::PrefixAware;
pub use round_robin::RoundRobin;

use crate::{Load, NewRequest, Scheduler};

/// Picks the worker that a request goes to. Each role has a router of its own.
///
/// Like a policy, it must depend only on what it is shown.
pub trait Router: Send {
    /// A number below [`Workers::count`]; a larger one wraps around.
    fn route(&mut self, request: &NewRequest, workers: &Workers) -> usize;
}

/// The workers of one role. Each data-parallel rank of each replica is a worker.
pub struct Workers {
    pub(crate) schedulers: Vec<Scheduler>,
    /// Requests that have been routed to each, and have yet to be added.
    pub(crate) promised: Vec<u32>,
    /// Each worker's pressure, and when it was last chosen.
    keys: Vec<(u64, u64)>,
    ranking: BTreeSet<((u64, u64), usize)>,
    routed: u64,
}

impl Workers {
    pub(crate) fn new(schedulers: Vec<Scheduler>) -> Self {
        let (count, key) = (schedulers.len(), (0, 0));
        let ranking = (0..count).map(|worker| (key, worker)).collect();
        Self {
            schedulers,
            promised: vec![0; count],
            keys: vec![key; count],
            ranking,
            routed: 0,
        }
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.schedulers.len()
    }

    /// How full a worker is. Requests that are on their way to it count as waiting.
    pub fn load(&self, worker: usize) -> Load {
        let load = self.schedulers[worker].load();
        Load {
            waiting: load.waiting + self.promised[worker],
            ..load
        }
    }

    /// The score of vLLM's data-parallel balancer: a worker's requests, those that wait counting for more as its pool
    /// goes from half full to full.
    pub fn pressure(&self, worker: usize) -> u64 {
        let Load {
            running,
            waiting,
            used_blocks,
            free_blocks,
        } = self.load(worker);
        let beyond_half = f64::from(used_blocks.saturating_sub(free_blocks))
            / f64::from(used_blocks + free_blocks)
            / 2.0;
        u64::from(running) + (f64::from(waiting) * (1.0 + 6.0 * beyond_half)) as u64
    }

    /// The worker under the least pressure; among equals, the one chosen longest ago. It takes no search.
    pub fn least_loaded(&self) -> usize {
        self.ranking.first().map_or(0, |&(_, worker)| worker)
    }

    /// The prompt tokens that `request` would find in a worker's prefix cache. Blocks count once their step has ended.
    pub fn cached_tokens(&self, worker: usize, request: &NewRequest) -> u32 {
        self.schedulers[worker].cached_tokens(request)
    }

    /// Asks `router`, and promises the request to the worker that it names.
    pub(crate) fn choose(&mut self, router: &mut dyn Router, request: &NewRequest) -> usize {
        let worker = router.route(request, self) % self.count();
        self.promised[worker] += 1;
        self.routed += 1;
        self.rank(worker, self.routed);
        worker
    }

    /// To be called when a worker's load may have changed.
    #[inline]
    pub(crate) fn refresh(&mut self, worker: usize) {
        if self.count() > 1 {
            self.rank(worker, self.keys[worker].1);
        }
    }

    fn rank(&mut self, worker: usize, chosen: u64) {
        let key = (self.pressure(worker), chosen);
        if key != self.keys[worker] {
            self.ranking
                .remove(&(std::mem::replace(&mut self.keys[worker], key), worker));
            self.ranking.insert((key, worker));
        }
    }
}

//! The `prefix-aware` router.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::interface::Router;
use super::workers::Workers;
use crate::new_request::NewRequest;
use crate::units::BlockHash;

/// The most workers that are remembered for a block, and the most that are asked about a request
/// besides the least loaded one.
const MAX_CANDIDATES: usize = 8;
/// Between this many blocks and twice as many are remembered.
const BLOCKS_PER_GENERATION: usize = 1 << 19;
const DEFAULT_MAX_IMBALANCE: u32 = 16;

/// The worker that has the most of the prompt cached, unless it is much busier than the least
/// loaded one.
#[derive(Debug, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PrefixAware {
    /// How many more requests than the least loaded worker the chosen one may have.
    pub max_imbalance: u32,
    #[serde(skip)]
    history: RoutingHistory,
}

impl Default for PrefixAware {
    fn default() -> Self {
        Self {
            max_imbalance: DEFAULT_MAX_IMBALANCE,
            history: RoutingHistory::default(),
        }
    }
}

impl PrefixAware {
    /// The least loaded worker, and then those that were sent the longest prefixes of the prompt
    /// and are not too busy.
    fn candidates(&self, hashes: &[BlockHash], workers: &Workers) -> Vec<usize> {
        let least_loaded = workers.least_loaded();
        let max_pressure = workers.pressure(least_loaded) + u64::from(self.max_imbalance);
        let mut candidates = vec![least_loaded];
        for hash in hashes.iter().rev() {
            for worker in self.history.workers_sent(hash) {
                if candidates.len() <= MAX_CANDIDATES
                    && !candidates.contains(&worker)
                    && workers.pressure(worker) <= max_pressure
                {
                    candidates.push(worker);
                }
            }
        }
        candidates
    }
}

impl Router for PrefixAware {
    fn can_skip(&self) -> bool {
        true
    }

    fn route(&mut self, request: &NewRequest, workers: &Workers) -> usize {
        let hashes = request.block_hashes();
        let most_cached_then_least_loaded = |&worker: &usize| {
            let cached_tokens = workers.cached_tokens(worker, request);
            (Reverse(cached_tokens), workers.pressure(worker))
        };
        let chosen = self
            .candidates(hashes, workers)
            .into_iter()
            .min_by_key(most_cached_then_least_loaded)
            .unwrap_or_else(|| workers.least_loaded());
        self.history.record(hashes, chosen);
        chosen
    }
}

/// The workers that each block was sent to lately, the latest last, so that only those need be
/// asked what they have cached. A full generation replaces the one before it, which bounds memory.
#[derive(Debug, Default)]
struct RoutingHistory {
    current: FxHashMap<BlockHash, Vec<u32>>,
    previous: FxHashMap<BlockHash, Vec<u32>>,
}

impl RoutingHistory {
    fn workers_sent(&self, hash: &BlockHash) -> impl Iterator<Item = usize> {
        let current = self.current.get(hash).map_or(&[][..], Vec::as_slice);
        let previous = self.previous.get(hash).map_or(&[][..], Vec::as_slice);
        current
            .iter()
            .chain(previous)
            .map(|&worker| worker as usize)
    }

    fn record(&mut self, hashes: &[BlockHash], worker: usize) {
        if self.current.len() >= BLOCKS_PER_GENERATION {
            self.previous = std::mem::take(&mut self.current);
        }
        for &hash in hashes {
            let workers = self.current.entry(hash).or_default();
            workers.retain(|&other| other as usize != worker);
            if workers.len() == MAX_CANDIDATES {
                workers.remove(0);
            }
            workers.push(worker as u32);
        }
    }
}

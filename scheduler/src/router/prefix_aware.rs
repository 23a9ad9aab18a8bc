use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::{BlockHash, NewRequest, Router, Workers};

/// The workers that are remembered for a block, and the most that are asked about a request.
const CANDIDATES: usize = 8;
/// Between this many blocks and twice as many are remembered.
const REMEMBERED: usize = 1 << 19;

/// The worker that has the most of the prompt cached, unless it is much busier than the least loaded one.
#[derive(Debug, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PrefixAware {
    /// How many more requests than the least loaded worker it may have.
    pub max_imbalance: u32,
    /// Where each block was sent lately, the latest last, so that only those workers need be asked. The newer
    /// generation is first.
    #[serde(skip)]
    sent: [FxHashMap<BlockHash, Vec<u32>>; 2],
}

impl Default for PrefixAware {
    fn default() -> Self {
        Self {
            max_imbalance: 16,
            sent: Default::default(),
        }
    }
}

impl Router for PrefixAware {
    fn route(&mut self, request: &NewRequest, workers: &Workers) -> usize {
        let (hashes, least) = (
            request.hashes.as_deref().map_or(&[][..], Vec::as_slice),
            workers.least_loaded(),
        );
        let limit = workers.pressure(least) + u64::from(self.max_imbalance);
        let mut candidates = vec![least];
        for &worker in hashes
            .iter()
            .rev()
            .flat_map(|hash| self.sent.iter().filter_map(|sent| sent.get(hash)))
            .flatten()
        {
            let worker = worker as usize;
            if candidates.len() <= CANDIDATES
                && !candidates.contains(&worker)
                && workers.pressure(worker) <= limit
            {
                candidates.push(worker);
            }
        }
        let merit = |&worker: &usize| {
            (
                Reverse(workers.cached_tokens(worker, request)),
                workers.pressure(worker),
            )
        };
        let chosen = candidates.into_iter().min_by_key(merit).unwrap_or(least);

        if self.sent[0].len() >= REMEMBERED {
            self.sent[1] = std::mem::take(&mut self.sent[0]);
        }
        for &hash in hashes {
            let holders = self.sent[0].entry(hash).or_default();
            holders.retain(|&worker| worker as usize != chosen);
            holders.drain(..(holders.len() + 1).saturating_sub(CANDIDATES));
            holders.push(chosen as u32);
        }
        chosen
    }
}

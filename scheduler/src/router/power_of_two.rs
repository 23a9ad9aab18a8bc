use serde::Deserialize;

use crate::{BlockHash, NewRequest, Router, Workers};

/// The less loaded of two different workers drawn at random.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PowerOfTwo {
    /// The seed of the draws.
    pub seed: u64,
}

impl Router for PowerOfTwo {
    fn route(&mut self, request: &NewRequest, workers: &Workers) -> usize {
        let draw = |nth: u64, count: usize| {
            (BlockHash(self.seed).then(request.id.0).then(nth).0 % count.max(1) as u64) as usize
        };
        let first = draw(0, workers.count());
        let second = (first + 1 + draw(1, workers.count() - 1)) % workers.count();
        if workers.pressure(second) < workers.pressure(first) {
            second
        } else {
            first
        }
    }
}

//! The `power-of-two` router.

use serde::Deserialize;

use super::interface::Router;
use super::workers::Workers;
use crate::new_request::NewRequest;
use crate::units::BlockHash;

/// The less loaded of two different workers drawn at random.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PowerOfTwo {
    /// The seed of the draws.
    pub seed: u64,
}

impl PowerOfTwo {
    /// A request's `nth` random number, below `bound`. It is a hash of the request's id, so both
    /// twins draw the same in whatever order their requests come.
    fn draw(&self, request: &NewRequest, nth: u64, bound: usize) -> usize {
        let BlockHash(random) = BlockHash(self.seed).then(request.id.0).then(nth);
        (random % bound.max(1) as u64) as usize
    }
}

impl Router for PowerOfTwo {
    fn can_skip(&self) -> bool {
        true
    }

    fn route(&mut self, request: &NewRequest, workers: &Workers) -> usize {
        let count = workers.count();
        let first = self.draw(request, 0, count);
        let offset = 1 + self.draw(request, 1, count - 1);
        let second = (first + offset) % count;
        if workers.pressure(second) < workers.pressure(first) {
            second
        } else {
            first
        }
    }
}

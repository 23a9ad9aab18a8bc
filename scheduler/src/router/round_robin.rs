//! The `round-robin` router.

use serde::Deserialize;

use super::interface::Router;
use super::workers::Workers;
use crate::new_request::NewRequest;

/// Each worker in turn.
#[derive(Debug, Default, Deserialize)]
#[non_exhaustive]
pub struct RoundRobin {
    #[serde(skip)]
    num_routed: usize,
}

impl Router for RoundRobin {
    fn can_skip(&self) -> bool {
        true
    }

    fn route(&mut self, _: &NewRequest, _: &Workers) -> usize {
        // The cluster wraps the number around.
        let worker = self.num_routed;
        self.num_routed += 1;
        worker
    }
}

use serde::Deserialize;

use crate::{NewRequest, Router, Workers};

/// Each worker in turn.
#[derive(Debug, Default, Deserialize)]
#[non_exhaustive]
pub struct RoundRobin {
    #[serde(skip)]
    routed: usize,
}

impl Router for RoundRobin {
    fn route(&mut self, _: &NewRequest, _: &Workers) -> usize {
        self.routed += 1;
        self.routed - 1
    }
}

//! The `least-loaded` router.

use serde::Deserialize;

use super::interface::Router;
use super::workers::Workers;
use crate::new_request::NewRequest;

/// vLLM's data-parallel balancer, over every rank of every replica. See [`Workers::pressure`].
#[derive(Debug, Default, Deserialize)]
#[non_exhaustive]
pub struct LeastLoaded {}

impl Router for LeastLoaded {
    fn can_skip(&self) -> bool {
        true
    }

    fn route(&mut self, _: &NewRequest, workers: &Workers) -> usize {
        workers.least_loaded()
    }
}

//! The trait that a router implements.

use super::workers::Workers;
use crate::new_request::NewRequest;

/// Picks the worker that a request goes to. Each role has a router of its own.
///
/// Like a policy, a router must depend only on what it is shown.
pub trait Router: Send {
    /// A number below [`Workers::count`]; a larger one wraps around.
    fn route(&mut self, request: &NewRequest, workers: &Workers) -> usize;
}

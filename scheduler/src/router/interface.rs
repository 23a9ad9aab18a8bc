//! The trait that a router implements.

use super::rebalance::Rebalance;
use super::workers::Workers;
use crate::new_request::NewRequest;
use crate::record::{Emitted, RequestRecord};
use crate::units::Nanos;

/// Whether a router keeps a request from the workers for now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hold {
    /// Route it now.
    No,
    /// Ask again when a request arrives, is admitted or preempted, gets its first token, or ends.
    UntilChange,
    /// Ask again then, or at this time if it comes first.
    Until(Nanos),
    /// As [`Hold::UntilChange`], and hold all later requests too, without asking about them. The
    /// other kinds take time in proportion to the requests that are held.
    AllUntilChange,
}

/// Picks the worker that a request goes to. Each role has a router of its own, which numbers its
/// workers from 0.
///
/// Like a policy, a router must depend only on what it is shown.
pub trait Router: Send {
    /// A number below [`Workers::count`]; a larger one wraps around.
    fn route(&mut self, request: &NewRequest, workers: &Workers) -> usize;

    /// Asked before [`Router::route`], and again for as long as it holds the request, the oldest
    /// request first. If all workers are idle, the oldest is routed all the same: at once if no time
    /// is named, and else after a minute.
    fn hold(&mut self, _request: &NewRequest, _workers: &Workers, _now: Nanos) -> Hold {
        Hold::No
    }

    /// The least time between two calls of [`Router::rebalance`]. It is asked once, and with `None`
    /// no request migrates. Otherwise the driver must [carry out copies](crate::Cluster::take_copies).
    fn rebalance_interval(&self) -> Option<Nanos> {
        None
    }

    /// Moves requests between the workers, just after one of them has completed a step. The router
    /// of prefill workers is not asked.
    fn rebalance(&mut self, _moves: &mut Rebalance) {}

    /// Whether a simulation may skip over the requests that do nothing but decode, which makes it many
    /// times faster. [`Router::on_tokens`] is then not told of their tokens. It is asked once, and nothing
    /// is skipped under a router that rebalances.
    fn can_skip(&self) -> bool {
        false
    }

    /// A request has come, and is about to be held or routed.
    fn on_arrival(&mut self, _request: &NewRequest) {}

    /// A worker's step has given these tokens. A prefill worker gives none.
    fn on_tokens(&mut self, _worker: usize, _tokens: &[Emitted]) {}

    /// This role is done with a request that had arrived. It has no `worker` if it ended while held.
    fn on_finish(&mut self, _worker: Option<usize>, _record: &RequestRecord) {}
}

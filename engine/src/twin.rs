//! What the real engine and a simulation in real time have in common.

use std::panic::RefUnwindSafe;
use std::sync::Arc;

use twinfer_scheduler::{Arrival, Cluster, Nanos, Observer, RequestId};

use crate::error::Result;
use crate::request::{Submission, Token};

/// Serves requests in real time, by running a model or by predicting how long that would take.
///
/// A twin makes progress, and reports it, only within [`Twin::advance`]. Each submitted request is reported as ended
/// exactly once, and its id must not be used again before that.
pub trait Twin {
    /// The time on the twin's clock.
    fn now(&self) -> Nanos;

    /// Queues a request. One that cannot be served ends with the reason.
    fn submit(&mut self, request: Submission);

    /// Queues a workload's request, which has lengths and no tokens. It stops at its `output_len`.
    fn submit_arrival(&mut self, arrival: Arrival);

    /// Ends a request as cancelled, unless it has ended already.
    fn cancel(&mut self, id: RequestId);

    /// Works until a step has ended, a request has ended, the time is `until`, or the twin is woken; it may also
    /// return sooner. The result has the new tokens, whose requests `observer` may already have seen end.
    fn advance(&mut self, until: Option<Nanos>, observer: &mut dyn Observer) -> Result<Vec<Token>>;

    /// Whether every request has been reported as ended, and no work is left.
    fn is_idle(&self) -> bool;

    /// What interrupts [`Twin::advance`].
    fn waker(&self) -> Waker;

    /// The schedulers, for their settings and their load.
    fn cluster_state(&self) -> &Cluster;

    /// The twin itself if it is the real engine, which alone has a pool for other processes to read.
    #[doc(hidden)]
    fn as_engine(&mut self) -> Option<&mut crate::Engine> {
        None
    }
}

/// Makes [`Twin::advance`] return, from any thread.
#[derive(Clone)]
pub struct Waker(Arc<dyn Fn() + Send + Sync + RefUnwindSafe>);

impl Waker {
    /// A waker that calls `wake`, which must keep the promise of [`Waker::wake`].
    pub fn new(wake: impl Fn() + Send + Sync + RefUnwindSafe + 'static) -> Self {
        Self(Arc::new(wake))
    }

    /// Ends the twin's wait. If the twin is not waiting, its next wait ends at once.
    pub fn wake(&self) {
        (self.0)();
    }
}

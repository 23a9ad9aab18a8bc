//! The trait through which a twin hands out the records of a run.

use crate::arrival::Arrival;
use crate::record::{CopyRecord, Emitted, RequestRecord, StepRecord, TransferRecord};
use crate::steady_tokens::SteadyTokens;
use crate::units::Nanos;

/// Receives the records of a run.
pub trait Observer {
    /// A workload's client sent a request.
    fn sent(&mut self, _arrival: &Arrival) {}

    /// A step ran.
    fn step(&mut self, _step: &StepRecord) {}

    /// A step's tokens reached their clients.
    fn tokens(&mut self, _emitted: &[Emitted]) {}

    /// Whether a simulation may [skip over steady requests](crate::Cluster::skip_steps). Their tokens then
    /// go to [`Observer::steady_tokens`], and not to [`Observer::tokens`]. All other records are the same.
    fn can_skip(&self) -> bool {
        false
    }

    /// The tokens of the requests that a worker's step skipped over reached their clients.
    fn steady_tokens(&mut self, _worker: usize, _tokens: SteadyTokens) {}

    /// A cache was transferred.
    fn transfer(&mut self, _transfer: &TransferRecord) {}

    /// Blocks were copied between tiers, or a request migrated.
    fn copy(&mut self, _copy: &CopyRecord) {}

    /// A worker's GPUs had to wait this long for copies: for [flushed ones](crate::CopyPlan::flushed), or
    /// for any on a twin whose copies do not overlap with steps.
    fn copy_stall(&mut self, _worker: usize, _time: Nanos) {}

    /// A request ended.
    fn ended(&mut self, _record: &RequestRecord) {}

    /// Whether it has seen enough. The simulator's event loop then stops where it is, and its open requests never
    /// end. Only the observer that is given to that loop itself is asked.
    fn is_done(&self) -> bool {
        false
    }
}

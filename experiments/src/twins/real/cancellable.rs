//! Cancellation points in the real engine's loop, which asks its clients for requests after every step and every wait.

use twinfer_scheduler::{Arrival, Arrivals, Nanos, RequestRecord};

use crate::supervision::cancellation_point;

/// The longest that the engine then waits for the next request.
const MAX_WAIT: Nanos = Nanos(200_000_000);

/// A workload's clients, with a [`cancellation_point`] each time that they are asked.
pub(super) struct Cancellable<'a> {
    arrivals: &'a mut dyn Arrivals,
    last_asked: Nanos,
}

impl<'a> Cancellable<'a> {
    pub(super) fn new(arrivals: &'a mut dyn Arrivals) -> Self {
        Self {
            arrivals,
            last_asked: Nanos::ZERO,
        }
    }
}

impl Arrivals for Cancellable<'_> {
    fn next_time(&self) -> Option<Nanos> {
        let due = self.arrivals.next_time()?;
        Some(due.min(self.last_asked + MAX_WAIT))
    }

    fn take(&mut self, now: Nanos) -> Option<Arrival> {
        cancellation_point();
        self.last_asked = now;
        self.arrivals.take(now)
    }

    fn one_ended(&mut self, now: Nanos) {
        self.arrivals.one_ended(now);
    }

    fn ended(&mut self, now: Nanos, record: &RequestRecord) {
        self.arrivals.ended(now, record);
    }
}

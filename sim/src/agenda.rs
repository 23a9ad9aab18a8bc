//! The wake-up times that the event loop works through.

use twinfer_scheduler::{Nanos, Tournament};

/// At most one wake-up time for each of a fixed number of sleepers. Among equal times the lowest index goes first.
pub(crate) struct Agenda(Tournament);

impl Agenda {
    pub(crate) fn new(sleepers: usize) -> Self {
        Self(Tournament::new(sleepers))
    }

    /// Replaces a sleeper's wake-up time.
    #[inline]
    pub(crate) fn set(&mut self, index: usize, time: Option<Nanos>) {
        self.0.set(index, time.map(|time| time.0.into()));
    }

    /// The sleeper that wakes first, and when.
    #[inline]
    pub(crate) fn first(&self) -> Option<(usize, Nanos)> {
        let (index, time) = self.0.first()?;
        Some((index, Nanos(time as u64)))
    }
}

/// The earlier of two times, where `None` is never.
#[inline]
pub(crate) fn earliest(a: Option<Nanos>, b: Option<Nanos>) -> Option<Nanos> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        _ => a.or(b),
    }
}

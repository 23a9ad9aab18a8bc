//! The queue of wake-up times that the event loop works through.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use twinfer_scheduler::Nanos;

/// At most one wake-up time for each of a fixed number of sleepers. Among equal times the lowest index goes first.
pub(crate) struct Agenda {
    due: Vec<Option<Nanos>>,
    /// A heap cannot change an entry, so one that differs from `due` is stale, and is dropped when its turn comes.
    heap: BinaryHeap<Reverse<(Nanos, usize)>>,
}

impl Agenda {
    pub(crate) fn new(sleepers: usize) -> Self {
        Self {
            due: vec![None; sleepers],
            heap: BinaryHeap::new(),
        }
    }

    /// Replaces a sleeper's wake-up time.
    #[inline]
    pub(crate) fn set(&mut self, index: usize, time: Option<Nanos>) {
        if self.due[index] == time {
            return;
        }
        self.due[index] = time;
        if let Some(time) = time {
            self.heap.push(Reverse((time, index)));
        }
    }

    /// The time of the earliest entry, which may be stale.
    #[inline]
    pub(crate) fn next_time(&self) -> Option<Nanos> {
        self.heap.peek().map(|&Reverse((time, _))| time)
    }

    /// Removes the earliest entry, and returns its sleeper unless the entry was stale.
    #[inline]
    pub(crate) fn pop(&mut self) -> Option<usize> {
        let Reverse((time, index)) = self.heap.pop()?;
        if self.due[index] != Some(time) {
            return None;
        }
        self.due[index] = None;
        Some(index)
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

//! The steps that have been planned, and whose tokens have yet to come out.

use twinfer_scheduler::{Nanos, Outcome};

/// What a step will give one worker.
#[derive(Clone, Default)]
pub(crate) struct WorkerOutcome {
    pub(crate) has_batch: bool,
    pub(crate) outcome: Outcome,
}

/// A ring, whose buffers each step takes over from an earlier one.
pub(crate) struct StepsInFlight {
    ends: Vec<Nanos>,
    /// For each place of the ring, one for each worker.
    outcomes: Vec<WorkerOutcome>,
    workers: usize,
    len: usize,
    /// The places of the oldest step, the newest, and the next to be planned.
    oldest: usize,
    newest: usize,
    next: usize,
}

impl StepsInFlight {
    pub(crate) fn new(capacity: usize, workers: usize) -> Self {
        Self {
            ends: vec![Nanos::ZERO; capacity],
            outcomes: vec![WorkerOutcome::default(); capacity * workers],
            workers,
            len: 0,
            oldest: 0,
            newest: 0,
            next: 0,
        }
    }

    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        self.len < self.ends.len()
    }

    #[inline]
    pub(crate) fn next_end(&self) -> Option<Nanos> {
        (self.len > 0).then(|| self.ends[self.oldest])
    }

    /// Removes the oldest step, if it has ended by `now`, and returns what it gives.
    #[inline]
    pub(crate) fn take_ended(&mut self, now: Nanos) -> Option<&[WorkerOutcome]> {
        self.next_end().filter(|&end| end <= now)?;
        let place = self.oldest;
        self.oldest = self.after(place);
        self.len -= 1;
        Some(&self.outcomes[place * self.workers..][..self.workers])
    }

    /// The buffers for the step that is being planned, which there is room for.
    #[inline]
    pub(crate) fn next_outcomes(&mut self) -> &mut [WorkerOutcome] {
        &mut self.outcomes[self.next * self.workers..][..self.workers]
    }

    /// Makes the newest step end no sooner than `end`.
    #[inline]
    pub(crate) fn delay_newest(&mut self, end: Nanos) {
        let newest_end = &mut self.ends[self.newest];
        *newest_end = end.max(*newest_end);
    }

    /// Puts the step that has been planned in flight until `end`.
    #[inline]
    pub(crate) fn launch(&mut self, end: Nanos) {
        self.newest = self.next;
        self.next = self.after(self.next);
        self.ends[self.newest] = end;
        self.len += 1;
    }

    #[inline]
    fn after(&self, place: usize) -> usize {
        if place + 1 == self.ends.len() {
            0
        } else {
            place + 1
        }
    }
}

//! Where a request's time goes.

use std::ops::Add;

use serde::{Deserialize, Serialize};

use crate::units::Nanos;

/// A request's latency by what it was doing. The parts add up to the whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TimeSplit {
    /// From its arrival until its admission: with the tokenizer, the router and in the queue. In a
    /// split deployment, also its waits for the decode worker's memory and for a running slot there.
    pub queue: Nanos,
    /// From its admission until its first token.
    pub prefill: Nanos,
    /// From its first token until its last.
    pub decode: Nanos,
    /// From each preemption until its next token or, if it had none yet, its next admission.
    pub preempted: Nanos,
    /// While its cache went from a prefill worker to a decode worker, or its first hit was loaded from
    /// a lower tier. Also from each migration until its next token or, if it had none yet, until it ran.
    pub transfer: Nanos,
}

impl Add for TimeSplit {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            queue: self.queue + other.queue,
            prefill: self.prefill + other.prefill,
            decode: self.decode + other.decode,
            preempted: self.preempted + other.preempted,
            transfer: self.transfer + other.transfer,
        }
    }
}

/// One part of a [`TimeSplit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    Queue,
    Prefill,
    Decode,
    Preempted,
    Transfer,
}

impl TimeSplit {
    fn part_for(&mut self, phase: Phase) -> &mut Nanos {
        match phase {
            Phase::Queue => &mut self.queue,
            Phase::Prefill => &mut self.prefill,
            Phase::Decode => &mut self.decode,
            Phase::Preempted => &mut self.preempted,
            Phase::Transfer => &mut self.transfer,
        }
    }
}

/// Charges a request's time to the phase that it is in.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PhaseClock {
    pub(crate) phase: Phase,
    since: Nanos,
    earlier: TimeSplit,
}

impl PhaseClock {
    pub(crate) fn new(phase: Phase, since: Nanos) -> Self {
        Self {
            phase,
            since,
            earlier: TimeSplit::default(),
        }
    }

    #[cold]
    pub(crate) fn enter(&mut self, phase: Phase, now: Nanos) {
        *self.earlier.part_for(self.phase) += now - self.since;
        self.since = self.since.max(now);
        self.phase = phase;
    }

    pub(crate) fn split_until(&self, now: Nanos) -> TimeSplit {
        let mut split = self.earlier;
        *split.part_for(self.phase) += now - self.since;
        split
    }
}

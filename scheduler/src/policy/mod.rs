//! The [`Policy`] trait and the built-in policies.

mod delayed_prefill;
mod fcfs;
mod priority;
mod sglang;
mod shortest_prompt;
mod slo_aware;

pub use delayed_prefill::DelayedPrefill;
pub use fcfs::Fcfs;
pub use priority::Priority;
use serde::de::{Deserialize, Deserializer, Error, Unexpected};
pub use sglang::Sglang;
pub use shortest_prompt::ShortestPrompt;
pub use slo_aware::SloAware;

use crate::{Nanos, Request, RequestId, Step};

/// A place in the queue. The smallest is served first, and equal ranks go in order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(i64);

impl Rank {
    /// Ahead of everything that is in the queue now.
    pub const FRONT: Self = Self(i64::MIN);
    /// Behind everything that is in the queue now.
    pub const BACK: Self = Self(i64::MAX);
}

impl From<i64> for Rank {
    fn from(value: i64) -> Self {
        Self(value.clamp(i64::MIN + 1, i64::MAX - 1))
    }
}

impl From<i32> for Rank {
    fn from(value: i32) -> Self {
        Self(value.into())
    }
}

impl From<u32> for Rank {
    fn from(value: u32) -> Self {
        Self(value.into())
    }
}

impl From<u64> for Rank {
    fn from(value: u64) -> Self {
        i64::try_from(value).unwrap_or(i64::MAX).into()
    }
}

impl From<Nanos> for Rank {
    fn from(time: Nanos) -> Self {
        time.0.into()
    }
}

/// By the first number, then by the second.
impl From<(i32, u32)> for Rank {
    fn from((first, second): (i32, u32)) -> Self {
        (i64::from(first) << 32 | i64::from(second)).into()
    }
}

/// The decisions of a scheduler. Each method has vLLM's behaviour as its default.
///
/// A policy must depend only on what it is shown (no clock, no unseeded randomness), or runs cannot be replayed. It
/// need not be careful otherwise: every move is checked, and if it stops making progress the scheduler takes over.
pub trait Policy: Send {
    /// Where a request goes in the queue. Asked each time it joins: on arrival, and after a preemption.
    fn rank(&self, request: &Request) -> Rank {
        if request.preemptions() > 0 {
            Rank::FRONT
        } else {
            Rank::BACK
        }
    }

    /// Whom to preempt when a running request needs a block and none is free. With `None`, or a request that cannot
    /// be preempted, the one in need goes.
    fn victim(&self, step: &Step) -> Option<RequestId> {
        step.running().next_back().map(Request::id)
    }

    /// Builds a step.
    fn plan(&mut self, step: &mut Step) {
        step.advance_running(self);
        if step.preempted().is_empty() {
            step.admit_waiting();
        }
    }
}

fn not_negative<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    let value = f64::deserialize(deserializer)?;
    if value >= 0.0 {
        Ok(value)
    } else {
        Err(Error::invalid_value(Unexpected::Float(value), &"0 or more"))
    }
}

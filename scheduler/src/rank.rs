//! The order of the waiting queue.

use crate::units::Nanos;

/// A place in the queue. The smallest is served first, and equal ranks go in order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(i64);

impl Rank {
    /// Ahead of everything that is in the queue now.
    pub const FRONT: Self = Self(i64::MIN);
    /// Behind everything that is in the queue now.
    pub const BACK: Self = Self(i64::MAX);
}

/// The extremes are left to [`Rank::FRONT`] and [`Rank::BACK`].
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
        (i64::from(first) << u32::BITS | i64::from(second)).into()
    }
}

/// The key by which the waiting queue is sorted. No two waiting requests have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QueueKey {
    pub(crate) rank: Rank,
    tie_break: u64,
}

impl QueueKey {
    /// The key of a request that has never been in the queue.
    pub(crate) const UNQUEUED: Self = Self {
        rank: Rank::BACK,
        tie_break: 0,
    };

    /// `arrival_order` counts the requests added, and `enqueue_order` the times that any request
    /// has joined the queue.
    pub(crate) fn new(rank: Rank, arrival_order: u64, enqueue_order: u64) -> Self {
        let tie_break = match rank {
            Rank::FRONT => u64::MAX - enqueue_order,
            Rank::BACK => enqueue_order,
            _ => arrival_order,
        };
        Self { rank, tie_break }
    }

    /// The key in vLLM's second queue, which keeps the order of priorities, and else that of joining.
    pub(crate) fn for_load(self, enqueue_order: u64) -> Self {
        match self.rank {
            Rank::FRONT | Rank::BACK => Self::new(Rank::BACK, 0, enqueue_order),
            _ => self,
        }
    }
}

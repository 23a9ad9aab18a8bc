//! The order of the waiting queue.

use std::cmp::Ordering;

use crate::units::Nanos;

/// A place in the queue. The smallest is served first, and equal ranks go in order of arrival.
/// Whole numbers and floats compare by their exact values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rank {
    /// The nearest float, which is never NaN or a negative zero.
    rounded: f64,
    /// What a large whole number has beyond that.
    remainder: i16,
    /// What [`Rank::then`] was given, in the same form as `rounded`.
    second: f64,
}

impl Rank {
    /// Ahead of everything that is in the queue now.
    pub const FRONT: Self = Self {
        rounded: f64::NEG_INFINITY,
        remainder: i16::MIN,
        second: 0.0,
    };
    /// Behind everything that is in the queue now.
    pub const BACK: Self = Self {
        rounded: f64::INFINITY,
        remainder: i16::MAX,
        second: 0.0,
    };

    /// By this rank, and among equal ones by `second`, which is otherwise 0.
    #[must_use]
    pub fn then(self, second: f64) -> Self {
        let second = Self::from(second).rounded;
        Self { second, ..self }
    }
}

impl Eq for Rank {}

impl Ord for Rank {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        self.rounded
            .total_cmp(&other.rounded)
            .then_with(|| self.remainder.cmp(&other.remainder))
            .then_with(|| self.second.total_cmp(&other.second))
    }
}

impl PartialOrd for Rank {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// NaN counts as infinity.
impl From<f64> for Rank {
    fn from(value: f64) -> Self {
        let rounded = match value {
            0.0 => 0.0,
            _ if value.is_nan() => f64::INFINITY,
            _ => value,
        };
        Self {
            rounded,
            remainder: 0,
            second: 0.0,
        }
    }
}

impl From<i64> for Rank {
    fn from(value: i64) -> Self {
        let rounded = value as f64;
        // Floats of this size are at most 1,024 apart.
        let remainder = (i128::from(value) - rounded as i128) as i16;
        Self {
            rounded,
            remainder,
            second: 0.0,
        }
    }
}

impl From<i32> for Rank {
    fn from(value: i32) -> Self {
        f64::from(value).into()
    }
}

impl From<u32> for Rank {
    fn from(value: u32) -> Self {
        f64::from(value).into()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_numbers_and_floats_are_in_the_order_of_their_exact_values() {
        let large = 1_i64 << 60;
        let ascending = [
            Rank::FRONT,
            f64::NEG_INFINITY.into(),
            i64::MIN.into(),
            (i64::MIN + 1).into(),
            (-1).into(),
            (-0.5).into(),
            0.into(),
            1e-300.into(),
            2e-300.into(),
            Rank::from(1).then(-1e30),
            1_u32.into(),
            Rank::from(1).then(0.5),
            Rank::from(1).then(1e30),
            (large - 1).into(),
            (large as f64).into(),
            (large + 1).into(),
            (i64::MAX - 1).into(),
            i64::MAX.into(),
            1e19.into(),
            f64::NAN.into(),
            Rank::BACK,
        ];
        for pair in ascending.windows(2) {
            assert!(pair[0] < pair[1], "{pair:?}");
        }
        assert_eq!(Rank::from(-0.0).cmp(&0.into()), Ordering::Equal);
        assert_eq!(Rank::from(large), Rank::from(large as f64));
    }
}

//! The blocks that a tier may evict, in the order in which it does.

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeSet;

use crate::units::{BlockId, Nanos};

/// A block's place in the order of last use. The fields compare from first to last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Recency {
    /// Counts uses, so the oldest has the smallest.
    pub(crate) number: i64,
    /// Orders the blocks of one use.
    pub(crate) within: (i64, u32),
}

impl Recency {
    pub(crate) fn of_use(number: i64) -> Self {
        Self {
            number,
            ..Self::default()
        }
    }
}

/// All that decides when a block is evicted.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct QueuePlace {
    pub(crate) score: f64,
    pub(crate) pinned_until: Option<Nanos>,
    pub(crate) recency: Recency,
}

/// A score in the total order of floats, so that even NaN has a place.
#[derive(Clone, Copy)]
struct Score(f64);

impl Ord for Score {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.total_cmp(&other.0)
    }
}

impl PartialOrd for Score {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Score {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Score {}

type Key = (Score, Recency, BlockId);

#[derive(Default)]
pub(crate) struct EvictionQueue {
    unpinned: BTreeSet<Key>,
    /// The first expires soonest, and the last is the pin to break first.
    pinned: BTreeSet<(Nanos, Reverse<Key>)>,
    pub(crate) last_evicted_score: f64,
}

impl EvictionQueue {
    pub(crate) fn len(&self) -> usize {
        self.unpinned.len() + self.pinned.len()
    }

    pub(crate) fn insert(&mut self, id: BlockId, place: QueuePlace) {
        let key = (Score(place.score), place.recency, id);
        match place.pinned_until {
            Some(time) => self.pinned.insert((time, Reverse(key))),
            None => self.unpinned.insert(key),
        };
    }

    /// `place` is the one that the block was inserted with.
    pub(crate) fn remove(&mut self, id: BlockId, place: QueuePlace) {
        let key = (Score(place.score), place.recency, id);
        if !self.unpinned.remove(&key)
            && let Some(time) = place.pinned_until
        {
            self.pinned.remove(&(time, Reverse(key)));
        }
    }

    pub(crate) fn has_unpinned(&self, now: Nanos) -> bool {
        !self.unpinned.is_empty() || self.pinned.first().is_some_and(|&(time, _)| time <= now)
    }

    /// Takes the first block that is not pinned at `now`.
    pub(crate) fn pop_unpinned(&mut self, now: Nanos) -> Option<BlockId> {
        while let Some(&(time, Reverse(key))) = self.pinned.first()
            && time <= now
        {
            self.pinned.pop_first();
            self.unpinned.insert(key);
        }
        let (Score(score), _, id) = self.unpinned.pop_first()?;
        self.last_evicted_score = score;
        Some(id)
    }

    /// Takes the first block, and breaks a pin if there is no other.
    pub(crate) fn pop(&mut self, now: Nanos) -> Option<BlockId> {
        self.pop_unpinned(now).or_else(|| {
            let (_, Reverse((_, _, id))) = self.pinned.pop_last()?;
            Some(id)
        })
    }
}

//! How the tiers consult a worker's eviction policy.

use std::any::Any;
use std::sync::{Mutex, PoisonError};

use super::interface::{CachedBlock, Eviction, StateCandidate};
use super::lru::Lru;
use super::queue::{EvictionQueue, QueuePlace, Recency};
use crate::block_label::BlockLabel;
use crate::config::Config;
use crate::copy::Tier;
use crate::cost::StepCost;
use crate::request::Request;
use crate::units::{BlockHash, Nanos};

/// What a tier remembers of a block for the policy's sake.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct BlockHistory {
    pub(crate) hits: u32,
    /// `None` until it has been scored.
    pub(crate) place: Option<QueuePlace>,
}

pub(crate) struct Evictor {
    /// `None` for [`Lru`], which has nothing to be asked. The mutex is never locked: it only keeps
    /// a [`Batch`](crate::Batch), which borrows all this, `Sync` and unwind-safe.
    policy: Option<Mutex<Box<dyn Eviction>>>,
    is_prepared: bool,
    block_size: u32,
    /// The time of the scheduler's latest call.
    pub(crate) now: Nanos,
}

impl Evictor {
    pub(crate) fn new(policy: Box<dyn Eviction>, config: &Config) -> Self {
        let is_lru = (policy.as_ref() as &dyn Any).is::<Lru>();
        Self {
            policy: (!is_lru).then_some(Mutex::new(policy)),
            is_prepared: is_lru,
            block_size: config.block_size,
            now: Nanos::ZERO,
        }
    }

    #[inline]
    pub(crate) fn is_lru(&self) -> bool {
        self.policy.is_none()
    }

    #[inline]
    pub(crate) fn prepare_once(&mut self, config: &Config, cost: &mut dyn StepCost) {
        if self.is_prepared {
            return;
        }
        self.is_prepared = true;
        if let Some(policy) = get(&mut self.policy) {
            policy.prepare(config, cost);
        }
    }

    /// Where a block of `request` goes in the `queue` of its `tier`.
    pub(crate) fn place(
        &mut self,
        tier: Tier,
        queue: &EvictionQueue,
        request: &Request,
        label: BlockLabel,
        history: BlockHistory,
        recency: Recency,
    ) -> QueuePlace {
        let mut place = QueuePlace {
            recency,
            ..QueuePlace::default()
        };
        if let Some(policy) = get(&mut self.policy) {
            let block = CachedBlock {
                tier,
                kind: label.kind,
                hash: label.hash(request),
                end: (label.entry + 1) * self.block_size,
                hits: history.hits,
                previous_score: history.place.map(|place| place.score),
                last_evicted_score: queue.last_evicted_score,
                request,
                now: self.now,
            };
            place.score = policy.score(&block);
            place.pinned_until = policy.pinned_until(&block);
        }
        place
    }

    pub(crate) fn keeps_state(&mut self, state: &StateCandidate) -> bool {
        match get(&mut self.policy) {
            Some(policy) => policy.keeps_state(state),
            None => state.is_kept_by_default,
        }
    }

    pub(crate) fn on_evict(&mut self, tier: Tier, hash: BlockHash) {
        if let Some(policy) = get(&mut self.policy) {
            policy.on_evict(tier, hash);
        }
    }
}

fn get(policy: &mut Option<Mutex<Box<dyn Eviction>>>) -> Option<&mut Box<dyn Eviction>> {
    let policy = policy.as_mut()?.get_mut();
    Some(policy.unwrap_or_else(PoisonError::into_inner))
}

//! The trait that an eviction policy implements.

use std::any::Any;

use crate::config::Config;
use crate::copy::{BlockKind, Tier};
use crate::cost::StepCost;
use crate::request::Request;
use crate::units::{BlockHash, Nanos};

/// What leaves each tier of a worker's cache, and which GDN states enter it. Each method has vLLM's
/// behaviour as its default.
///
/// Like a policy, it must depend only on what it is shown. It only orders the blocks that nobody
/// needs, so no answer can lose a block or hold up a request.
pub trait Eviction: Any + Send {
    /// What a block is worth. A tier evicts its lowest score first, and among equal scores the block
    /// that was used longest ago, a prefix's tail before its head.
    ///
    /// The GPU asks when a block's last holder lets go of it. A lower tier asks when a request
    /// stores a block or first comes across it there, and again when that request ends.
    fn score(&mut self, _block: &CachedBlock) -> f64 {
        0.0
    }

    /// Asked with [`Eviction::score`]. Until this time the block is evicted only after all unpinned
    /// ones, the latest pin first, and the lowest tier turns new blocks away rather than evict it.
    fn pinned_until(&mut self, _block: &CachedBlock) -> Option<Nanos> {
        None
    }

    /// Whether a GDN state goes into the prefix cache.
    fn keeps_state(&mut self, state: &StateCandidate) -> bool {
        state.is_kept_by_default
    }

    /// Called once, as the first step is planned. `cost` is the model behind
    /// [`Step::estimate`](crate::Step::estimate).
    fn prepare(&mut self, _config: &Config, _cost: &mut dyn StepCost) {}

    /// A block that had been scored has left a tier.
    fn on_evict(&mut self, _tier: Tier, _hash: BlockHash) {}
}

/// A block of the prefix cache, as an eviction policy sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CachedBlock<'a> {
    /// The tier that has it.
    pub tier: Tier,
    /// What it holds.
    pub kind: BlockKind,
    /// Its identity, which is the same in every tier.
    pub hash: BlockHash,
    /// The length of the prefix that ends with it.
    pub end: u32,
    /// How many requests have found it in this tier since it came there.
    pub hits: u32,
    /// The score that it has had in this tier so far.
    pub previous_score: Option<f64>,
    /// The score of the block that this tier evicted last; 0 before the first. A score that is added
    /// to this ages, as in GreedyDual.
    pub last_evicted_score: f64,
    /// The request that is using it.
    pub request: &'a Request,
    /// The time.
    pub now: Nanos,
}

/// A GDN state at a block boundary, which a later request could resume from.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StateCandidate<'a> {
    /// The tokens before it.
    pub position: u32,
    /// What stands out about that position.
    pub reason: StateReason,
    /// Whether the engine that is imitated keeps it.
    pub is_kept_by_default: bool,
    /// The request that has reached it.
    pub request: &'a Request,
}

/// Why a GDN state might be worth keeping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StateReason {
    /// It is the last of its prompt, for a request that repeats or extends that prompt.
    PromptEnd,
    /// The prompt parts from an earlier one here, and others are likely to as well.
    Junction,
    /// It is the last that decoding passed, for the next turn of a conversation.
    OutputEnd,
    /// A chunk merely ended here, or decoding went by.
    Passed,
}

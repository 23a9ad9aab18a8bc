//! The `lfu` eviction policy.

use serde::Deserialize;

use super::interface::{CachedBlock, Eviction};

/// The block with the fewest hits goes first.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Lfu {
    /// Whether old hits fade, so that a prefix which was popular once does not stay for ever. This is
    /// LFU with dynamic aging.
    pub aging: bool,
}

impl Eviction for Lfu {
    fn score(&mut self, block: &CachedBlock) -> f64 {
        let uses = 1.0 + f64::from(block.hits);
        if self.aging {
            block.last_evicted_score + uses
        } else {
            uses
        }
    }
}

//! The `marconi` eviction policy, after Pan et al., "Marconi: Prefix Caching for the Era of Hybrid
//! LLMs" (arXiv:2411.19379).

use serde::Deserialize;

use super::interface::{CachedBlock, Eviction};
use crate::config::Config;
use crate::copy::Tier;
use crate::cost::{Chunk, StepCost, StepShape};
use crate::options::not_negative;

/// Keeps longer the prefixes that save more time for each byte that they hold. A GDN state has one
/// size whatever the length of its prefix, and attention takes longer the further on a token is, so
/// a long prefix is worth more than its share.
///
/// The paper adds that worth to a measure of recency, with a weight that it tunes by replaying the
/// requests. Here recency enters as in GreedyDual, which needs no tuning: a prefix of twice the
/// worth stays twice as long.
#[derive(Debug, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Marconi {
    /// The power to which a prefix's worth is raised. 0 gives LRU.
    #[serde(deserialize_with = "not_negative")]
    pub alpha: f64,
    /// The worth of prefixes of 1, 2, 4 and so on blocks, as a share of the largest.
    #[serde(skip)]
    worth: Vec<f64>,
    #[serde(skip)]
    block_size: u32,
}

impl Default for Marconi {
    fn default() -> Self {
        Self {
            alpha: 1.0,
            worth: Vec::new(),
            block_size: 1,
        }
    }
}

impl Eviction for Marconi {
    fn prepare(&mut self, config: &Config, cost: &mut dyn StepCost) {
        self.block_size = config.block_size;
        let longest = config.max_model_len.div_ceil(config.block_size);
        let lengths = (0..=longest.next_power_of_two().ilog2()).map(|power| 1 << power);
        self.worth = lengths
            .map(|num_blocks| seconds_saved_per_block(num_blocks, config, cost))
            .collect();
        let largest = self.worth.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
        for worth in &mut self.worth {
            *worth /= largest;
        }
    }

    fn score(&mut self, block: &CachedBlock) -> f64 {
        // The lower tiers keep only prompts.
        let num_tokens = match block.tier {
            Tier::Gpu => block.request.num_tokens(),
            _ => block.request.prompt_len(),
        };
        let score = block.last_evicted_score + self.worth_of(num_tokens).powf(self.alpha);
        // A block that several prefixes share must outlast each of them.
        score.max(block.previous_score.unwrap_or(score))
    }
}

impl Marconi {
    /// Interpolates between the two nearest lengths.
    fn worth_of(&self, num_tokens: u32) -> f64 {
        let num_blocks = f64::from(num_tokens) / f64::from(self.block_size);
        let power = num_blocks.max(1.0).log2();
        let at = |index: usize| self.worth.get(index).or(self.worth.last()).copied();
        let below = at(power as usize).unwrap_or(1.0);
        let above = at(power as usize + 1).unwrap_or(1.0);
        below + (above - below) * power.fract()
    }
}

/// The time to compute a prefix of `num_blocks`, over the blocks that a hit on it needs.
fn seconds_saved_per_block(num_blocks: u32, config: &Config, cost: &mut dyn StepCost) -> f64 {
    let whole = Chunk {
        start: 0,
        tokens: num_blocks * config.block_size,
    };
    let time = cost.step_time(&StepShape::of_prefill(whole));
    let window_entries = num_blocks.min(config.sliding_window.div_ceil(config.block_size));
    let window_blocks = f64::from(config.window_groups) * f64::from(window_entries);
    let state_blocks = f64::from(config.state.groups()) * f64::from(config.blocks_per_state_slot);
    let attention_blocks = f64::from(config.full_attention_blocks(num_blocks));
    time.secs() / (attention_blocks + window_blocks + state_blocks)
}

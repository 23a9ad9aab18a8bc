//! The ranges within which the fields of a [`Config`] must lie.

use std::ops::RangeInclusive;

use crate::config::{Config, StateLayout};

/// A sanity limit on groups of layers, far above the layers of any model.
const MAX_GROUPS: u32 = 4096;
/// The most blocks in a pool.
const MAX_BLOCKS: u32 = u32::MAX - 1;
/// The null block, and one for requests.
const MIN_BLOCKS: u32 = 2;
/// One prompt token and one output token.
const MIN_MODEL_LEN: u32 = 2;

/// A [`Config`] that no scheduler can work with.
#[derive(Debug, thiserror::Error)]
#[error("{key} is {value}, but must be {allowed}")]
pub struct ConfigError {
    key: &'static str,
    value: f64,
    allowed: String,
}

impl Config {
    /// Names the first field that is out of range.
    pub fn validate(&self) -> Result<(), ConfigError> {
        self.validate_sizes()?;
        match self.state {
            StateLayout::None => {}
            StateLayout::Shared { groups } => check("state_groups", groups, 1..=MAX_GROUPS)?,
            StateLayout::Separate { slots } => {
                check("state slots", slots, MIN_BLOCKS..=MAX_BLOCKS)?
            }
        }
        self.validate_windows()?;
        self.validate_tiers()?;
        if !(0.0..1.0).contains(&self.watermark) {
            return Err(ConfigError {
                key: "watermark",
                value: self.watermark,
                allowed: "at least 0 and below 1".into(),
            });
        }
        Ok(())
    }

    fn validate_sizes(&self) -> Result<(), ConfigError> {
        check("block_size", self.block_size, 1..=Self::MAX_TOKENS)?;
        check("num_blocks", self.num_blocks, MIN_BLOCKS..=MAX_BLOCKS)?;
        check(
            "max_model_len",
            self.max_model_len,
            MIN_MODEL_LEN..=Self::MAX_TOKENS,
        )?;
        check("max_num_seqs", self.max_num_seqs, 1..=Self::MAX_TOKENS)?;
        check(
            "max_num_batched_tokens",
            self.max_num_batched_tokens,
            1..=Self::MAX_TOKENS,
        )?;
        check(
            "num_speculative_tokens",
            self.num_speculative_tokens,
            0..=Self::MAX_DRAFTS,
        )?;
        check(
            "scheduler_recv_interval",
            self.scheduler_recv_interval,
            1..=u32::MAX,
        )?;
        check("encoder_batch_size", self.encoder_batch_size, 1..=u32::MAX)
    }

    fn validate_windows(&self) -> Result<(), ConfigError> {
        if self.window_groups > 0 && self.state != StateLayout::None {
            return Err(ConfigError {
                key: "window_groups",
                value: self.window_groups.into(),
                allowed: "0 for a model with GDN states".into(),
            });
        }
        let min_groups = u32::from(self.only_window_groups);
        check("window_groups", self.window_groups, min_groups..=MAX_GROUPS)?;
        let min_window = u32::from(self.has_windows());
        check(
            "sliding_window",
            self.sliding_window,
            min_window..=Self::MAX_TOKENS,
        )
    }

    fn validate_tiers(&self) -> Result<(), ConfigError> {
        let min_host_blocks = u32::from(self.storage_blocks > 0);
        check(
            "offload_blocks",
            self.offload_blocks,
            min_host_blocks..=MAX_BLOCKS,
        )?;
        check("storage_blocks", self.storage_blocks, 0..=MAX_BLOCKS)?;
        check(
            "blocks_per_state_slot",
            self.blocks_per_state_slot,
            1..=MAX_BLOCKS,
        )
    }
}

fn check(key: &'static str, value: u32, allowed: RangeInclusive<u32>) -> Result<(), ConfigError> {
    if allowed.contains(&value) {
        return Ok(());
    }
    Err(ConfigError {
        key,
        value: value.into(),
        allowed: format!("from {} to {}", allowed.start(), allowed.end()),
    })
}

//! The `[storage]` table: a simulated tier below the host's, such as an SSD or a remote store.

use serde::{Deserialize, Serialize};
use twinfer_model::{Bytes, MemoryPlan};
use twinfer_scheduler::Nanos;
use twinfer_sim::StorageLink;

use super::group::GroupSettings;
use crate::error::{Result, require};

const MAX_SIZE_GIB: f64 = 1e6;
const MIN_GB_PER_S: f64 = 1e-6;
const MAX_LATENCY_MS: f64 = 1e6;
/// The scheduler counts blocks in a `u32` below its maximum.
const MAX_BLOCKS: u32 = u32::MAX - 1;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct StorageSettings {
    /// 0 turns the tier off, so that a sweep can include that.
    size_gib: f64,
    gb_per_s: f64,
    #[serde(default)]
    latency_ms: f64,
    /// Whether the workers of a role have one tier and one link between them.
    #[serde(default)]
    shared: bool,
}

impl StorageSettings {
    pub(super) fn is_on(&self) -> bool {
        self.size_gib > 0.0
    }

    pub(super) fn validate(&self) -> Result<()> {
        require(
            (0.0..MAX_SIZE_GIB).contains(&self.size_gib),
            "storage.size_gib",
            "must be 0 or more, and below a million",
        )?;
        require(
            self.gb_per_s >= MIN_GB_PER_S,
            "storage.gb_per_s",
            "must be at least 0.000001",
        )?;
        require(
            (0.0..=MAX_LATENCY_MS).contains(&self.latency_ms),
            "storage.latency_ms",
            "must be from 0 to a million",
        )
    }

    /// Blocks reach the storage tier only through a host tier.
    pub(super) fn check_host_tier(&self, groups: &[GroupSettings]) -> Result<()> {
        let has_host_tier = groups.iter().any(|group| group.engine.has_host_tier());
        require(
            has_host_tier || !self.is_on(),
            "storage.size_gib",
            "needs a host tier to feed it; set engine.kv_offloading_size",
        )
    }

    /// Puts the tier below the host tier of `memory`, if that has one.
    pub(super) fn add_to(&self, memory: &mut MemoryPlan) -> Result<()> {
        if !self.is_on() || memory.scheduler.offload_blocks == 0 {
            return Ok(());
        }
        let block = memory.host_block_bytes;
        let blocks = Bytes::from_gib(self.size_gib) / block;
        require(
            blocks > 0,
            "storage.size_gib",
            format_args!(
                "is less than one block of {block}; raise it, or set it to 0 for no storage tier"
            ),
        )?;
        memory.scheduler.storage_blocks = blocks.min(MAX_BLOCKS.into()) as u32;
        memory.scheduler.storage_is_shared = self.shared;
        Ok(())
    }

    pub(super) fn link(&self) -> StorageLink {
        StorageLink::new(self.gb_per_s, Nanos::from_millis(self.latency_ms))
    }
}

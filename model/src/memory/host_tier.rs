//! Sizes the tier of the cache that lies in host memory.

use twinfer_scheduler::{PreemptionMode, StateLayout};

use super::plan::{MAX_BLOCKS, MemoryPlan, PLACEHOLDER_BLOCKS};
use crate::{Bytes, EngineSettings, ModelError, Preset, Shard};

/// vLLM aligns each GPU's part of a host block to this.
const HOST_PAGE_BYTES: u64 = 4096;

impl MemoryPlan {
    /// vLLM gives every GPU of a worker the same share of each host block, in whole pages. `stages` has the size of a
    /// block in each pipeline stage.
    pub(super) fn add_host_tier(
        &mut self,
        shard: &Shard,
        settings: &EngineSettings,
        stages: &[Bytes],
    ) -> Result<(), ModelError> {
        let per_gpu = stages.iter().max().map_or(0, |bytes| bytes.0);
        let gpus = shard.ranks * stages.len();
        self.host_block_bytes = Bytes(per_gpu.next_multiple_of(HOST_PAGE_BYTES)) * gpus;
        if matches!(self.scheduler.state, StateLayout::Separate { .. }) {
            let blocks = self.state_bytes.0.div_ceil(self.block_bytes.0);
            self.scheduler.blocks_per_state_slot = blocks.clamp(1, MAX_BLOCKS.into()) as u32;
        }
        if !settings.has_host_tier() {
            return Ok(());
        }
        let size = Bytes::from_gib(settings.kv_offloading_size.unwrap_or(0.0));
        let blocks = size / self.host_block_bytes;
        if blocks == 0 {
            return Err(ModelError::Setting(format!(
                "kv_offloading_size is less than one block of {}; raise it, or set it to 0 for no host tier",
                self.host_block_bytes
            )));
        }
        self.scheduler.offload_blocks = blocks.min(MAX_BLOCKS.into()) as u32;
        self.warn_of_host_tier(settings);
        Ok(())
    }

    fn warn_of_host_tier(&mut self, settings: &EngineSettings) {
        let config = &self.scheduler;
        let gpu_blocks = config.num_blocks - PLACEHOLDER_BLOCKS;
        if !config.enable_prefix_caching && config.preemption_mode == PreemptionMode::Recompute {
            let unused = "the host tier stays empty unless a policy swaps; set enable_prefix_caching = true, or \
                          preemption_mode = \"swap\"";
            self.warnings.push(unused.into());
        }
        if config.enable_prefix_caching && config.offload_blocks < gpu_blocks {
            let pool = self.host_block_bytes * gpu_blocks as usize;
            self.warnings.push(format!(
                "kv_offloading_size is less than the GPUs' pool of {pool}, so the host tier adds few hits: it mostly \
                 holds copies of what the GPUs still have"
            ));
        }
        if settings.preset == Preset::Sglang {
            let unmodelled =
                "SGLang's HiCache is not modelled, so the host tier behaves as vLLM's does";
            self.warnings.push(unmodelled.into());
        }
    }
}

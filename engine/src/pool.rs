//! The memory behind the scheduler's blocks.

use twinfer_model::backend::{Backend, Buffer, KvCache, States};
use twinfer_model::{MemoryPlan, Mixer, Shard};
use twinfer_scheduler::StateLayout;

use crate::Result;

/// What a layer remembers.
#[derive(Clone, Copy)]
pub(crate) enum LayerCache {
    Attention(KvCache),
    Gdn(States),
}

/// A block is one page in each of the pool's buffers. It holds the KV of every attention layer, or under vLLM's layout
/// the states of one group of GDN layers.
pub(crate) struct Pool {
    /// Those of the trunk, and then that of the MTP head if it drafts.
    pub(crate) layers: Vec<LayerCache>,
    /// Each buffer, with its size.
    pub(crate) buffers: Vec<(Buffer, usize)>,
}

impl Pool {
    pub(crate) fn new(backend: &mut dyn Backend, shard: &Shard, plan: &MemoryPlan) -> Result<Self> {
        let (config, precision, width) = (&plan.scheduler, shard.precision, plan.layers_per_block);
        let page_bytes = plan.block_bytes.0 as usize / width;
        let mut buffers = Vec::new();
        let mut alloc = |bytes: usize| {
            backend
                .alloc(bytes)
                .map(|buffer| buffers.push_mut((buffer, bytes)).0)
        };
        let shared = (0..width)
            .map(|_| alloc(page_bytes * config.num_blocks as usize))
            .collect::<std::result::Result<Vec<_>, _>>()?;

        let mut layers = Vec::new();
        let mut all = shard.model.layers.clone();
        all.extend(
            shard
                .drafter()
                .model
                .layers
                .into_iter()
                .filter(|_| config.num_speculative_tokens > 0),
        );
        for (index, layer) in all.iter().enumerate() {
            let nth = all[..index]
                .iter()
                .filter(|other| other.mixer == layer.mixer)
                .count();
            let Some(gdn) = shard.gdn.filter(|_| layer.mixer == Mixer::Gdn) else {
                let (heads, block_size) = (shard.attention.heads, config.block_size as usize);
                layers.push(LayerCache::Attention(KvCache {
                    buffer: shared[nth],
                    dtype: precision.kv,
                    page_bytes,
                    block_size,
                    heads,
                }));
                continue;
            };
            let (buffer, page_bytes, group) = match config.state {
                StateLayout::Separate { slots } => {
                    let slot_bytes = (shard.state_bytes(0).0 as usize).next_multiple_of(16);
                    (alloc(slot_bytes * slots as usize)?, slot_bytes, 0)
                }
                _ => (shared[nth % width], page_bytes, nth / width),
            };
            let (dtype, window_dtype) = (precision.state, precision.activations);
            layers.push(LayerCache::Gdn(States {
                buffer,
                dtype,
                window_dtype,
                page_bytes,
                group,
                gdn,
            }));
        }
        Ok(Self { layers, buffers })
    }
}

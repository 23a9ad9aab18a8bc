//! The memory behind the scheduler's blocks.

use serde::{Deserialize, Serialize};
use twinfer_model::backend::{Backend, Buffer, KvCache, States};
use twinfer_model::layers::CacheKind;
use twinfer_model::{Gdn, Heads, MemoryPlan, Shard};
use twinfer_scheduler::{BlockKind, StateLayout};

use crate::error::Result;
use crate::weights::{LoadedBlock, RankWeights};

/// Each of SGLang's slots for a state begins at a multiple of this many bytes.
const STATE_SLOT_ALIGNMENT: usize = 16;

/// What a layer remembers.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum LayerCache {
    Attention(KvCache),
    Gdn(States),
}

/// Buffers in each of which a block has one page.
#[derive(Default)]
pub(crate) struct Pages {
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) page_bytes: usize,
}

/// A scheduler's block is one page in each of the pool's paged buffers. It holds the KV of every attention layer, or
/// under vLLM's layout the states of one group of GDN layers.
pub(crate) struct Pool {
    /// Those of the trunk, and then that of the MTP head if it drafts.
    pub(crate) layers: Vec<LayerCache>,
    /// Each buffer, with its size. The paged ones come first.
    pub(crate) buffers: Vec<(Buffer, usize)>,
    /// Whether a transfer engine has been told where the buffers are.
    pub(crate) is_exposed: bool,
    pages: Pages,
    /// Under SGLang's layout, where the states are.
    state_slots: Option<Pages>,
}

impl Pool {
    /// Has a cache for each block of `weights` that asks for one.
    pub(crate) fn new(
        backend: &mut dyn Backend,
        shard: &Shard,
        weights: &RankWeights,
        plan: &MemoryPlan,
    ) -> Result<Self> {
        let mut builder = PoolBuilder {
            backend,
            shard,
            plan,
            page_bytes: plan.block_bytes.0 as usize / plan.layers_per_block,
            buffers: Vec::new(),
            state_slots: None,
            kv_layers: 0,
            state_layers: 0,
        };
        let mut pages = Pages {
            buffers: Vec::new(),
            page_bytes: builder.page_bytes,
        };
        for _ in 0..plan.layers_per_block {
            let buffer = builder.alloc(pages.page_bytes * plan.scheduler.num_blocks as usize)?;
            pages.buffers.push(buffer);
        }
        let mut layers = Vec::new();
        for kind in weights.blocks().filter_map(|block| block.cache) {
            layers.push(match kind {
                CacheKind::Kv(heads) => LayerCache::Attention(builder.next_kv_cache(heads)),
                CacheKind::State(gdn) => LayerCache::Gdn(builder.next_states(gdn)?),
                CacheKind::Latent(_) => unreachable!("`check_supported` refuses latent attention"),
            });
        }
        Ok(Self {
            layers,
            buffers: builder.buffers,
            is_exposed: false,
            pages,
            state_slots: builder.state_slots,
        })
    }

    /// Where the blocks of one kind are.
    pub(crate) fn pages(&self, kind: BlockKind) -> &Pages {
        match (kind, &self.state_slots) {
            (BlockKind::State, Some(slots)) => slots,
            _ => &self.pages,
        }
    }

    pub(crate) fn block_bytes(&self, kind: BlockKind) -> usize {
        let pages = self.pages(kind);
        pages.buffers.len() * pages.page_bytes
    }

    pub(crate) fn kv_cache(&self, block: &LoadedBlock) -> KvCache {
        let LayerCache::Attention(cache) = self.layers[block.cache_index] else {
            unreachable!("a block that attends asks for a KV cache");
        };
        cache
    }

    pub(crate) fn states(&self, block: &LoadedBlock) -> States {
        let LayerCache::Gdn(states) = self.layers[block.cache_index] else {
            unreachable!("a block with a recurrence asks for states");
        };
        states
    }
}

struct PoolBuilder<'a> {
    backend: &'a mut dyn Backend,
    shard: &'a Shard,
    plan: &'a MemoryPlan,
    page_bytes: usize,
    buffers: Vec<(Buffer, usize)>,
    state_slots: Option<Pages>,
    /// The layers so far that have each kind of cache.
    kv_layers: usize,
    state_layers: usize,
}

impl PoolBuilder<'_> {
    fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        let buffer = self.backend.alloc(bytes)?;
        self.buffers.push((buffer, bytes));
        Ok(buffer)
    }

    fn next_kv_cache(&mut self, heads: Heads) -> KvCache {
        let (buffer, _) = self.buffers[self.kv_layers];
        self.kv_layers += 1;
        KvCache {
            buffer,
            dtype: self.shard.precision.kv,
            page_bytes: self.page_bytes,
            block_size: self.plan.scheduler.block_size as usize,
            heads,
        }
    }

    fn next_states(&mut self, gdn: Gdn) -> Result<States> {
        let layer = self.state_layers;
        self.state_layers += 1;
        let layers_per_group = self.plan.layers_per_block;
        let (paged, _) = self.buffers[layer % layers_per_group];
        let mut states = States {
            buffer: paged,
            dtype: self.shard.precision.state,
            window_dtype: self.shard.precision.activations,
            page_bytes: self.page_bytes,
            group: layer / layers_per_group,
            gdn,
        };
        // SGLang keeps states apart from the KV, so each layer has a buffer of slots, and all are one group.
        if let StateLayout::Separate { slots } = self.plan.scheduler.state {
            let state_bytes = self.shard.state_bytes(0).0 as usize;
            states.page_bytes = state_bytes.next_multiple_of(STATE_SLOT_ALIGNMENT);
            states.buffer = self.alloc(states.page_bytes * slots as usize)?;
            states.group = 0;
            let slots = self.state_slots.get_or_insert_default();
            slots.buffers.push(states.buffer);
            slots.page_bytes = states.page_bytes;
        }
        Ok(states)
    }
}

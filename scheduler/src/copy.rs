//! Copies of cache blocks between tiers and workers. A scheduler plans them, and its driver carries
//! them out.

use serde::{Deserialize, Serialize};

use crate::cost::Chunk;
use crate::units::{BlockId, RequestId};

/// A level of memory that keeps cache blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Tier {
    /// The pool that steps read and write.
    Gpu,
    /// Host memory: [`Config::offload_blocks`](crate::Config::offload_blocks).
    Host,
    /// An SSD or a remote store: [`Config::storage_blocks`](crate::Config::storage_blocks).
    Storage,
}

/// What a block holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BlockKind {
    /// The state of one group of GDN layers. Under
    /// [`StateLayout::Separate`](crate::StateLayout::Separate), the GPU has it in the states' pool.
    State,
    /// The KV of one group of sliding-window layers.
    Window,
    /// The KV of the full-attention layers.
    Attention,
}

/// A block of a tier. The tiers below the GPU number theirs from 0, whatever they hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Place {
    /// The tier.
    pub tier: Tier,
    /// The block.
    pub block: BlockId,
}

impl Place {
    pub(crate) fn new(tier: Tier, block: BlockId) -> Self {
        Self { tier, block }
    }
}

/// One whole block on its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockCopy {
    /// What it holds.
    pub kind: BlockKind,
    /// Where it is read.
    pub from: Place,
    /// Where it is written.
    pub to: Place,
}

/// Names a copy among those of its worker, which numbers them in the order in which it plans them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CopyId(pub u64);

/// Why blocks are copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CopyKind {
    /// Blocks of a prompt go from the GPU to the host, for later requests.
    Store,
    /// Stored blocks go on from the host to the storage tier.
    Spill,
    /// A prefix hit goes from the host or the storage tier to the GPU.
    Load,
    /// A preempted request's cache goes from the GPU to the host.
    SwapOut,
    /// That cache goes back.
    SwapIn,
    /// A request comes from another worker. One that was waiting brings no blocks.
    Migration {
        /// The worker whose GPU is read, as its cluster counts.
        from: usize,
    },
}

/// Blocks that are copied together.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheCopy {
    /// What to report when it has ended.
    pub id: CopyId,
    /// Why it is made.
    pub kind: CopyKind,
    /// The request that it is made for, which may have ended.
    pub request: RequestId,
    /// For a copy to the GPU, the tokens that it spares the request from computing.
    pub spares: Option<Chunk>,
    /// The blocks.
    pub blocks: Vec<BlockCopy>,
}

/// The copies of one plan. Each may begin once the steps of earlier plans have run, and then
/// overlaps with later steps. A driver that works through the fields in order, with the plan's batch
/// just before `after_batch`, keeps every rule below.
///
/// The driver reports the end of each copy, also if its request has ended meanwhile.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CopyPlan {
    /// Copies to a lower tier that need not wait for the batch.
    pub before_batch: Vec<CacheCopy>,
    /// Copies from the GPU whose blocks are about to be overwritten. Nothing from here on may write
    /// to the GPU until they have ended: no step, no load and no transfer.
    pub flushed: Vec<CopyId>,
    /// Copies to the GPU. No step touches the blocks that they write until they have been reported.
    pub loads: Vec<CacheCopy>,
    /// Copies from the GPU that may begin only once the batch has run.
    pub after_batch: Vec<CacheCopy>,
}

impl CopyPlan {
    /// Every copy, in the order of the fields.
    pub fn copies(&self) -> impl Iterator<Item = &CacheCopy> {
        self.before_batch
            .iter()
            .chain(&self.loads)
            .chain(&self.after_batch)
    }
}

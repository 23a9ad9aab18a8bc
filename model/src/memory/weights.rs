//! The bytes of weights on one GPU, counted from the [layer descriptions](crate::layers).

use crate::layers::{self, Block, BlockCounts, BlockRole, Scope};
use crate::{Bytes, EngineSettings, Shard};

/// The weights that one GPU holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WeightBytes {
    /// The embedding, the head and the norms.
    pub embeddings: Bytes,
    /// Attention layers.
    pub attention: Bytes,
    /// GDN layers.
    pub gdn: Bytes,
    /// Dense MLPs, routers and shared experts.
    pub mlp: Bytes,
    /// Routed experts.
    pub experts: Bytes,
    /// The MTP head, which is loaded only if it is used.
    pub mtp: Bytes,
    /// The vision tower.
    pub vision: Bytes,
    /// What of the experts or the MLPs stays in host memory.
    pub offloaded: Bytes,
}

impl WeightBytes {
    /// Counts those of the first rank, which has the most experts and vocabulary.
    pub fn new(shard: &Shard, settings: &EngineSettings) -> Self {
        Self::of_rank(shard, settings, 0)
    }

    /// Counts one rank's from the shapes. Norms and other small tensors count 2 bytes to a number, as they are stored,
    /// and of the vision tower only the matrices count.
    pub fn of_rank(shard: &Shard, settings: &EngineSettings, rank: usize) -> Self {
        let mut weights = Self {
            embeddings: Bytes(0),
            attention: Bytes(0),
            gdn: Bytes(0),
            mlp: Bytes(0),
            experts: Bytes(0),
            mtp: Bytes(0),
            vision: Bytes(0),
            offloaded: Bytes(0),
        };
        for (block, count) in BlockCounts::of_trunk(shard, rank).by_role() {
            weights.add(&block, count);
        }
        if shard.is_last && settings.num_speculative_tokens > 0 {
            weights.mtp = mtp_bytes(shard, rank);
        }
        if let Some(tower) = shard.model.vision
            && shard.is_first
            && !settings.language_model_only
        {
            weights.vision = layers::tower_bytes(tower, shard, rank);
        }
        weights.offloaded = weights.offloaded + weights.movable().scale(shard.offloaded);
        weights
    }

    fn add(&mut self, block: &Block, count: usize) {
        let experts = block.expert_bytes();
        let others = block.weight_bytes() - experts;
        self.experts = self.experts + experts * count;
        if block.has_experts_on_host() {
            self.offloaded = self.offloaded + experts * count;
        }
        let heading = match block.role {
            BlockRole::Embedding | BlockRole::Norm | BlockRole::Reduce | BlockRole::Head => {
                &mut self.embeddings
            }
            BlockRole::Attention => &mut self.attention,
            BlockRole::Gdn => &mut self.gdn,
            BlockRole::DenseMlp | BlockRole::Moe | BlockRole::SharedExpert => &mut self.mlp,
            BlockRole::MtpInput => &mut self.mtp,
        };
        *heading = *heading + others * count;
    }

    /// In the same proportions, with this [total](Self::total).
    pub(super) fn scaled_to(mut self, total: Bytes) -> Self {
        let factor = total.gib() / self.total().gib();
        for part in [
            &mut self.attention,
            &mut self.gdn,
            &mut self.mlp,
            &mut self.experts,
            &mut self.mtp,
            &mut self.vision,
            &mut self.offloaded,
            &mut self.embeddings,
        ] {
            *part = part.scale(factor);
        }
        // Each part was rounded down.
        self.embeddings = self.embeddings + (total - self.total());
        self
    }

    /// What can be offloaded.
    pub(crate) fn movable(&self) -> Bytes {
        if self.experts > Bytes(0) {
            self.experts
        } else {
            self.mlp
        }
    }

    /// All that are on the GPU.
    pub fn total(&self) -> Bytes {
        self.embeddings
            + self.attention
            + self.gdn
            + self.mlp
            + self.experts
            + self.mtp
            + self.vision
            - self.offloaded
    }
}

/// A pass runs one of the MTP head's layers, but all are loaded.
fn mtp_bytes(shard: &Shard, rank: usize) -> Bytes {
    let mut total = Bytes(0);
    for module in layers::drafter(shard, rank) {
        let copies = match module.scope {
            Scope::MtpLayer(_) => shard.model.mtp_layers,
            _ if module.block.role.is_vocabulary_table() => 0,
            _ => 1,
        };
        total = total + module.block.weight_bytes() * copies;
    }
    total
}

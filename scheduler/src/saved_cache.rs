//! Where the cache of a swapped or migrating request lies until it is copied to new blocks.

use serde::{Deserialize, Serialize};

use crate::block_label::BlockLabel;
use crate::copy::{BlockCopy, BlockKind, Place, Tier};
use crate::units::BlockId;

/// Blocks in the order of their labels. The entry of a state's label is the number of drafts that
/// the state includes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedCache(Vec<(BlockLabel, BlockId)>);

impl SavedCache {
    pub(crate) fn new(mut blocks: Vec<(BlockLabel, BlockId)>) -> Self {
        blocks.sort_unstable();
        Self(blocks)
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = BlockId> {
        self.0.iter().map(|&(_, id)| id)
    }

    /// The copy from these blocks, which are in `tier`, to those of the GPU that are `to_fill`.
    /// `None` if one is missing, which takes a damaged recording.
    pub(crate) fn copy_to(
        &self,
        tier: Tier,
        to_fill: &[(BlockLabel, BlockId)],
        num_accepted_drafts: u32,
    ) -> Option<Vec<BlockCopy>> {
        let copy_of = |&(mut label, destination): &(BlockLabel, BlockId)| {
            if label.kind == BlockKind::State {
                label.entry = num_accepted_drafts;
            }
            let found = self.0.binary_search_by_key(&label, |&(label, _)| label);
            let (_, source) = self.0[found.ok()?];
            Some(BlockCopy {
                kind: label.kind,
                from: Place::new(tier, source),
                to: Place::new(Tier::Gpu, destination),
            })
        };
        to_fill.iter().map(copy_of).collect()
    }
}

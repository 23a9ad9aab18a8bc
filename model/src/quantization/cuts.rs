//! Where tensor parallelism cuts a matrix through weights that share a scale.

use super::format::WeightFormat;
use crate::Shard;
use crate::layers::{BlockCounts, BlockRole};

/// The side of a block of FP8 weights that has one scale.
pub const FP8_BLOCK_SIDE: usize = 128;

/// A matrix of which a rank has some columns, but no whole number of the groups that share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CutGroup {
    /// The block that has the matrix.
    pub role: BlockRole,
    /// Whether it is that of a routed expert.
    pub is_expert: bool,
    /// How it is stored.
    pub format: WeightFormat,
    /// The columns of the whole matrix.
    pub whole: usize,
    /// Those of one rank.
    pub width: usize,
    /// Those of one group.
    pub group: usize,
}

impl Shard {
    /// Those of the trunk. Engines refuse some of them.
    #[doc(hidden)]
    pub fn cut_groups(&self) -> Vec<CutGroup> {
        let mut cuts = Vec::new();
        for (block, _) in BlockCounts::of_trunk(self, 0).by_role() {
            for matrix in &block.matrices {
                let format = matrix.storage.format;
                let group = match format {
                    WeightFormat::Fp8Block => FP8_BLOCK_SIDE,
                    _ => matrix.storage.group_columns(),
                };
                let whole = matrix.slices[0].row_len();
                let width = matrix.columns.len();
                if width < whole && !width.is_multiple_of(group) {
                    cuts.push(CutGroup {
                        role: block.role,
                        is_expert: matrix.experts.is_some(),
                        format,
                        whole,
                        width,
                        group,
                    });
                }
            }
        }
        cuts
    }
}

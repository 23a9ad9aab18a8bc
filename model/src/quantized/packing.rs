//! From a tensor as a checkpoint stores it to the blocks of a band.
//!
//! A band's blocks need not follow the order of its columns: weights that share a scale must share a block, wherever a
//! cut or a reordering has put them. Each column therefore has a *place* among the band's blocks.

use std::collections::HashMap;
use std::sync::Arc;

use super::layout::{BLOCK_COLUMNS, BlockLayout, RowBlock};

/// A tensor that can be read a block at a time.
pub(crate) trait BlockSource: Sync {
    /// Its layout, whose span is for [`ColumnPlan`] to say.
    fn layout(&self) -> BlockLayout;

    /// The blocks that hold these of its columns.
    fn plan(&self, columns: &[usize]) -> ColumnPlan;

    fn read(&self, row: usize, block: &SourceBlock) -> RowBlock;
}

/// The part of a tensor's row that becomes one block.
#[derive(Clone, Debug)]
pub(crate) struct SourceBlock {
    /// Which of the tensor's groups of columns it lies in. A group has one header.
    pub(crate) group: usize,
    /// The tensor's column in each place. The places after these are padding.
    pub(crate) columns: Vec<usize>,
}

/// The blocks of a band.
#[derive(Clone, Debug)]
pub(crate) struct ColumnPlan {
    pub(super) blocks: Vec<SourceBlock>,
    /// The place of each wanted column; `None` if each lies at its own number.
    pub(super) places: Option<Arc<[u32]>>,
}

impl ColumnPlan {
    /// For a tensor of `width` columns whose blocks can only be taken whole. `group_columns` of them share a header.
    pub(crate) fn of_whole_blocks(columns: &[usize], width: usize, group_columns: usize) -> Self {
        let mut blocks = Vec::new();
        let mut block_with_first = HashMap::new();
        let mut places = Vec::new();
        for &column in columns {
            let first = column / BLOCK_COLUMNS * BLOCK_COLUMNS;
            let block = *block_with_first.entry(first).or_insert_with(|| {
                blocks.push(SourceBlock {
                    group: first / group_columns,
                    columns: (first..width.min(first + BLOCK_COLUMNS)).collect(),
                });
                blocks.len() - 1
            });
            places.push(block * BLOCK_COLUMNS + column - first);
        }
        Self::new(blocks, &places)
    }

    /// For a tensor in which any columns of one group may share a block.
    pub(crate) fn of_groups(columns: &[usize], group_of: impl Fn(usize) -> usize) -> Self {
        let mut by_group = Vec::from_iter(0..columns.len());
        by_group.sort_by_key(|&index| group_of(columns[index]));
        let mut blocks = Vec::new();
        let mut places = vec![0; columns.len()];
        for members in by_group.chunk_by(|&a, &b| group_of(columns[a]) == group_of(columns[b])) {
            for indices in members.chunks(BLOCK_COLUMNS) {
                for (place, &index) in (blocks.len() * BLOCK_COLUMNS..).zip(indices) {
                    places[index] = place;
                }
                blocks.push(SourceBlock {
                    group: group_of(columns[indices[0]]),
                    columns: indices.iter().map(|&index| columns[index]).collect(),
                });
            }
        }
        Self::new(blocks, &places)
    }

    fn new(blocks: Vec<SourceBlock>, places: &[usize]) -> Self {
        let is_in_order = places.iter().copied().eq(0..places.len());
        let places = (!is_in_order).then(|| places.iter().map(|&place| place as u32).collect());
        Self { blocks, places }
    }

    /// The most blocks that can make a span, if no span may have blocks of two groups.
    pub(super) fn span(&self) -> usize {
        let runs = self.blocks.chunk_by(|a, b| a.group == b.group);
        runs.map(<[_]>::len).fold(0, greatest_common_divisor)
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 {
        a
    } else {
        greatest_common_divisor(b, a % b)
    }
}

/// What one band is made of.
pub(crate) struct BandSource<'a> {
    pub(crate) tensor: &'a dyn BlockSource,
    /// The tensor's row for each of the band's.
    pub(crate) rows: Vec<usize>,
    pub(crate) plan: Arc<ColumnPlan>,
}

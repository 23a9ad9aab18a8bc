//! What many kernels share: a step's tables, activation functions and reductions.

use cubecl::prelude::*;

/// Below every real score.
pub const LOWEST: f32 = -3e38;
/// The smallest plane that the kernels work with.
pub const MIN_PLANE_UNITS: usize = 8;
/// The largest cube that [`cube_reduce`] takes.
const MAX_REDUCED_UNITS: usize = 256;
/// Keeps an exponential finite in float32.
const MAX_EXPONENT: f32 = 80.0;

// The words of a record of `sequences`. After these comes a state block for each group.
const SEQUENCE_FIRST_ROW: usize = 0;
const SEQUENCE_ROW_COUNT: usize = 1;
const SEQUENCE_BLOCK_TABLE: usize = 3;
const SEQUENCE_WORDS: usize = 5;

// The words of a record of `rows`. After these comes, for each group, the block that the state is saved to.
const ROW_SEQUENCE: usize = 1;
const ROW_POSITION: usize = 2;
const ROW_WORDS: usize = 4;

/// A step's tables, as `twinfer_model::backend::Tables` describes them, and where the call's sequences begin.
#[derive(CubeLaunch, CubeType)]
pub struct StepTables {
    pub rows: Array<u32>,
    pub sequences: Array<u32>,
    pub groups: usize,
    /// The group of GDN layers whose states are read and saved.
    pub group: usize,
    pub first_sequence: usize,
    pub first_row: usize,
}

#[cube]
impl StepTables {
    fn sequence_word(&self, sequence: usize, word: usize) -> usize {
        self.sequences[sequence * (SEQUENCE_WORDS + self.groups) + word] as usize
    }

    pub fn first_row_of(&self, sequence: usize) -> usize {
        self.sequence_word(sequence, SEQUENCE_FIRST_ROW)
    }

    pub fn row_count_of(&self, sequence: usize) -> usize {
        self.sequence_word(sequence, SEQUENCE_ROW_COUNT)
    }

    /// Where the sequence's block table begins in the table `blocks`.
    pub fn block_table_of(&self, sequence: usize) -> usize {
        self.sequence_word(sequence, SEQUENCE_BLOCK_TABLE)
    }

    /// The block that holds the sequence's state; 0 for a state of zeros.
    pub fn state_block_of(&self, sequence: usize) -> usize {
        self.sequence_word(sequence, SEQUENCE_WORDS + self.group)
    }

    pub fn sequence_at(&self, row: usize) -> usize {
        self.rows[row * (ROW_WORDS + self.groups) + ROW_SEQUENCE] as usize
    }

    pub fn position_at(&self, row: usize) -> usize {
        self.rows[row * (ROW_WORDS + self.groups) + ROW_POSITION] as usize
    }

    /// The block that gets the state after this row; 0 for none.
    pub fn save_block_at(&self, row: usize) -> usize {
        self.rows[row * (ROW_WORDS + self.groups) + ROW_WORDS + self.group] as usize
    }
}

/// The unit's column, in a grid with a unit for each number.
#[cube]
pub fn column() -> usize {
    (CUBE_POS_Y * CUBE_DIM + UNIT_POS) as usize
}

#[cube]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).min(MAX_EXPONENT).exp())
}

#[cube]
pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

/// The sum over the cube. Every unit gets it.
#[cube]
pub fn cube_sum(value: f32) -> f32 {
    cube_reduce(value, false)
}

/// The maximum over the cube. Every unit gets it.
#[cube]
pub fn cube_max(value: f32) -> f32 {
    cube_reduce(value, true)
}

#[cube]
fn cube_reduce(value: f32, #[comptime] is_max: bool) -> f32 {
    let mut of_planes = SharedMemory::<f32>::new(comptime!(MAX_REDUCED_UNITS / MIN_PLANE_UNITS));
    let of_own_plane = if comptime!(is_max) {
        plane_max(value)
    } else {
        plane_sum(value)
    };
    if UNIT_POS_PLANE == 0 {
        of_planes[(UNIT_POS / PLANE_DIM) as usize] = of_own_plane;
    }
    sync_cube();
    let mut all = of_planes[0];
    for plane in 1..(CUBE_DIM / PLANE_DIM) as usize {
        all = if comptime!(is_max) {
            all.max(of_planes[plane])
        } else {
            all + of_planes[plane]
        };
    }
    sync_cube();
    all
}

/// The lowest `index` among the units whose `value` is `largest`.
#[cube]
pub fn lowest_index_with(value: f32, largest: f32, index: usize) -> usize {
    let negated_index = select(value == largest, -(index as f32), LOWEST);
    (-cube_max(negated_index)) as usize
}

//! Views of memory, number formats and reductions.

use cubecl::prelude::*;
use twinfer_model::Dtype;

/// Below every real score.
pub const LOWEST: f32 = -3e38;

/// Rows of float32.
#[derive(CubeLaunch, CubeType)]
pub struct Rows {
    pub data: Array<f32>,
    pub offset: usize,
    pub stride: usize,
}

#[cube]
impl Rows {
    pub fn get(&self, row: usize, column: usize) -> f32 {
        self.data[self.offset + row * self.stride + column]
    }

    pub fn set(&mut self, row: usize, column: usize, value: f32) {
        self.data[self.offset + row * self.stride + column] = value;
    }
}

/// A step's tables, as `twinfer_model::backend::Tables` describes them, and where one part of the step begins.
#[derive(CubeLaunch, CubeType)]
pub struct Step {
    pub rows: Array<u32>,
    pub sequences: Array<u32>,
    pub groups: usize,
    pub group: usize,
    pub first_sequence: usize,
    pub first_row: usize,
}

#[cube]
impl Step {
    fn word(&self, sequence: usize, word: usize) -> usize {
        self.sequences[sequence * (5 + self.groups) + word] as usize
    }

    pub fn row_of(&self, sequence: usize) -> usize {
        self.word(sequence, 0usize)
    }

    pub fn count_of(&self, sequence: usize) -> usize {
        self.word(sequence, 1usize)
    }

    pub fn table_of(&self, sequence: usize) -> usize {
        self.word(sequence, 3usize)
    }

    pub fn state_of(&self, sequence: usize) -> usize {
        self.word(sequence, 5 + self.group)
    }

    pub fn sequence_at(&self, row: usize) -> usize {
        self.rows[row * (4 + self.groups) + 1] as usize
    }

    pub fn position_at(&self, row: usize) -> usize {
        self.rows[row * (4 + self.groups) + 2] as usize
    }

    pub fn save_at(&self, row: usize) -> usize {
        self.rows[row * (4 + self.groups) + 4 + self.group] as usize
    }
}

/// Numbers in a word.
pub fn per_word(dtype: Dtype) -> usize {
    4 / dtype.width()
}

/// The mantissa bits, the bias and the largest code of an FP8 format.
fn fp8(dtype: Dtype) -> (u32, u32, u32) {
    if dtype == Dtype::E4m3 {
        (3, 7, 0x7e)
    } else {
        (2, 15, 0x7b)
    }
}

/// Number `place` of a word.
#[cube]
pub fn unpack(word: u32, place: usize, #[comptime] dtype: Dtype) -> f32 {
    if comptime!(dtype == Dtype::F32) {
        f32::reinterpret(word)
    } else if comptime!(dtype == Dtype::Bf16) {
        f32::reinterpret((word >> (16 * place as u32)) << 16)
    } else {
        let mantissa = comptime!(fp8(dtype).0);
        let byte = word >> (8 * place as u32);
        let code = byte & 0x7f;
        let normal = f32::reinterpret(
            (code + comptime!((127 - fp8(dtype).1) << mantissa)) << comptime!(23 - mantissa),
        );
        let subnormal = code as f32 * comptime!(1.0 / (1 << (fp8(dtype).1 - 1 + mantissa)) as f32);
        let magnitude = select(code < comptime!(1u32 << mantissa), subnormal, normal);
        select(byte & 0x80 != 0, -magnitude, magnitude)
    }
}

/// The bits of number `place` of a word. It rounds to the nearest, ties to even, and FP8 saturates.
#[cube]
pub fn pack(value: f32, place: usize, #[comptime] dtype: Dtype) -> u32 {
    let bits = u32::reinterpret(value);
    if comptime!(dtype == Dtype::F32) {
        bits
    } else if comptime!(dtype == Dtype::Bf16) {
        ((bits + 0x7fff + ((bits >> 16) & 1)) >> 16) << (16 * place as u32)
    } else {
        let mantissa = comptime!(fp8(dtype).0);
        let shift = comptime!(23 - mantissa);
        let magnitude = bits & 0x7fff_ffff;
        let rounded =
            (magnitude + comptime!((1u32 << (shift - 1)) - 1) + ((magnitude >> shift) & 1))
                >> shift;
        // Adding 2^23 leaves the nearest even integer in the low bits.
        let subnormal = u32::reinterpret(
            value.abs() * comptime!((1 << (fp8(dtype).1 - 1 + mantissa)) as f32) + 8_388_608.0,
        ) & 0xff;
        let code = select(
            magnitude >> 23 > comptime!(127 - fp8(dtype).1),
            rounded - comptime!((127 - fp8(dtype).1) << mantissa),
            subnormal,
        );
        (code.min(comptime!(fp8(dtype).2)) | ((bits >> 31) << 7)) << (8 * place as u32)
    }
}

/// Number `index` of those that begin at word `first`.
#[cube]
pub fn load(words: &Array<u32>, first: usize, index: usize, #[comptime] dtype: Dtype) -> f32 {
    let count = comptime!(per_word(dtype));
    unpack(words[first + index / count], index % count, dtype)
}

/// Stores numbers `index` and `index + 1` of those that begin at word `first`, in float32 or bfloat16.
#[cube]
pub fn store_pair(
    words: &mut Array<u32>,
    first: usize,
    index: usize,
    low: f32,
    high: f32,
    #[comptime] dtype: Dtype,
) {
    if comptime!(dtype == Dtype::F32) {
        words[first + index] = u32::reinterpret(low);
        words[first + index + 1] = u32::reinterpret(high);
    } else {
        words[first + index / 2] = pack(low, 0usize, dtype) | pack(high, 1usize, dtype);
    }
}

#[cube]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).min(80.0).exp())
}

#[cube]
pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

/// The sum or the maximum over a cube of at most 256 units. Every unit gets it.
#[cube]
pub fn cube_reduce(value: f32, #[comptime] maximum: bool) -> f32 {
    let mut of_planes = SharedMemory::<f32>::new(32usize);
    let own = if comptime!(maximum) {
        plane_max(value)
    } else {
        plane_sum(value)
    };
    if UNIT_POS_PLANE == 0 {
        of_planes[(UNIT_POS / PLANE_DIM) as usize] = own;
    }
    sync_cube();
    let mut all = of_planes[0];
    for plane in 1..(CUBE_DIM / PLANE_DIM) as usize {
        all = if comptime!(maximum) {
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
pub fn first_with(value: f32, largest: f32, index: usize) -> usize {
    (-cube_reduce(select(value == largest, -(index as f32), LOWEST), true)) as usize
}

//! Made-up quantised weights, which take as long to multiply by as real ones.

use std::io;
use std::sync::Arc;

use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::layout::{BLOCK_COLUMNS, BlockLayout, Codes, FloatType, RowBlock, Scaling};
use super::matrix::QuantizedMatrix;
use super::packing::{BandSource, BlockSource, ColumnPlan, SourceBlock};
use crate::gguf::BlockType;
use crate::{Dtype, WeightFormat};

/// Blocks in a group of the usual GPTQ or AWQ checkpoint.
const INT4_SPAN: usize = 4;
/// The made-up scales of blocks lie from half of this to one and a half times it, within the six bits of GGUF's.
const TYPICAL_BLOCK_SCALE: f32 = 32.0;
/// The made-up blocks of a band repeat after so many. As a prime, it lines up with no row.
const PERIOD: usize = 1021;

/// The format of a made-up band.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoiseFormat {
    /// One with fewer than 16 bits.
    Quantized(WeightFormat),
    /// Plain numbers.
    Float(FloatType),
}

impl NoiseFormat {
    /// `None` for a format that is not kept in blocks.
    pub fn layout(self) -> Option<BlockLayout> {
        match self {
            Self::Float(float) => Some(BlockLayout::of_floats(float)),
            Self::Quantized(WeightFormat::Int4) => Some(BlockLayout {
                codes: Codes::Integer(4),
                scaling: Scaling::SpanWithZeroPoint,
                scale_type: FloatType::F16,
                span: INT4_SPAN,
            }),
            Self::Quantized(WeightFormat::Nvfp4 | WeightFormat::Nvfp4A16) => {
                Some(BlockLayout::NVFP4)
            }
            Self::Quantized(format) => BlockType::of_format(format).map(BlockType::layout),
        }
    }
}

/// Some rows of each made-up matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NoiseBand {
    /// One that has a [layout](NoiseFormat::layout).
    pub format: NoiseFormat,
    /// How many.
    pub rows: usize,
    /// Whether the columns of a group are scattered over the row, as GPTQ's `desc_act` leaves them.
    pub is_scattered: bool,
}

impl QuantizedMatrix {
    /// Seeded weights that keep activations at about their size. With no seed they are zeros that take no memory.
    #[doc(hidden)]
    pub fn noise(
        stack: usize,
        columns: usize,
        bands: &[NoiseBand],
        seed: Option<u64>,
    ) -> io::Result<Self> {
        let mut rng = Pcg64Mcg::seed_from_u64(seed.unwrap_or_default());
        let tensors: Vec<Noise> = bands
            .iter()
            .map(|band| Noise::new(band.format, columns, &mut rng))
            .collect();
        let mut order = Vec::from_iter(0..columns);
        let in_order = tensors.iter().map(|tensor| Arc::new(tensor.plan(&order)));
        let in_order: Vec<_> = in_order.collect();
        let mut sources = Vec::new();
        for matrix in 0..stack {
            for ((band, tensor), in_order) in bands.iter().zip(&tensors).zip(&in_order) {
                let plan = if band.is_scattered {
                    order.shuffle(&mut rng);
                    Arc::new(tensor.plan(&order))
                } else {
                    in_order.clone()
                };
                let rows = (matrix * band.rows..(matrix + 1) * band.rows).collect();
                sources.push(BandSource { tensor, rows, plan });
            }
        }
        let mut matrix = Self::zeros(stack, columns, &sources)?;
        if seed.is_some() {
            matrix.fill(&sources);
        }
        Ok(matrix)
    }
}

/// A tensor with any number of rows.
struct Noise {
    layout: BlockLayout,
    columns: usize,
    blocks: Vec<RowBlock>,
}

impl Noise {
    fn new(format: NoiseFormat, columns: usize, rng: &mut Pcg64Mcg) -> Self {
        let layout = format.layout().expect("the format is kept in blocks");
        // Uniform weights within this bound have a variance of 1 / columns.
        let bound = (3.0 / columns as f32).sqrt();
        let blocks = (0..PERIOD).map(|_| random_block(layout, bound, rng));
        Self {
            layout,
            columns,
            blocks: blocks.collect(),
        }
    }
}

impl BlockSource for Noise {
    fn layout(&self) -> BlockLayout {
        self.layout
    }

    fn plan(&self, columns: &[usize]) -> ColumnPlan {
        let group_columns = self.layout.span.saturating_mul(BLOCK_COLUMNS);
        ColumnPlan::of_whole_blocks(columns, self.columns, group_columns)
    }

    fn read(&self, row: usize, block: &SourceBlock) -> RowBlock {
        let first = row * self.columns.div_ceil(BLOCK_COLUMNS);
        RowBlock {
            span_scales: self.blocks[(first + block.group) % PERIOD].span_scales,
            ..self.blocks[(first + block.columns[0] / BLOCK_COLUMNS) % PERIOD]
        }
    }
}

/// Weights of up to about `bound`, with scales that differ enough for a wrong one to show.
fn random_block(layout: BlockLayout, bound: f32, rng: &mut Pcg64Mcg) -> RowBlock {
    let mut block = RowBlock::default();
    if let Codes::Float(float) = layout.codes {
        for column in 0..BLOCK_COLUMNS {
            let bits = float.bits_of(bound * rng.random_range(-1.0..1.0));
            block.set_float(float, column, bits);
        }
        return block;
    }
    block.planes = rng.random();
    let mut around = |typical: f32| typical * rng.random_range(0.5..1.5);
    let largest_level = match layout.codes.levels() {
        Some(levels) => -f32::from(*levels.iter().min().expect("there are 16")),
        None => (1 << (layout.codes.bits() - 1)) as f32,
    };
    let has_block_scales = layout.scaling.block_fields() > 0;
    let block_scale = if has_block_scales {
        TYPICAL_BLOCK_SCALE
    } else {
        1.0
    };
    let scale = around(bound / largest_level / block_scale);
    let offset = match layout.scaling {
        Scaling::SpanWithZeroPoint => (largest_level + around(2.0) - 2.5).round(),
        _ => scale * (largest_level + around(1.0) - 1.5),
    };
    block.span_scales = [scale, offset].map(|value| layout.scale_type.bits_of(value));
    let first = around(block_scale);
    block.block_scales = match layout.scaling {
        Scaling::HalfBlockE4m3 => {
            [first, around(block_scale)].map(|value| Dtype::E4m3.encode(&[value])[0])
        }
        Scaling::BlockWithMinimum => [first, first + around(4.0) - 4.0].map(|value| value as u8),
        _ => [-first, around(block_scale)].map(|value| (value as i8).cast_unsigned()),
    };
    block
}

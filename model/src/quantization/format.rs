//! The formats of weight matrices, and the memory that each takes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Bytes;
use crate::gguf::BlockType;

const BITS_PER_BYTE: f64 = 8.0;

/// How a weight matrix is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WeightFormat {
    /// Sixteen bits.
    #[serde(alias = "bfloat16", alias = "none")]
    Bf16,
    /// FP8 with a scale per tensor or per row.
    Fp8,
    /// FP8 with a scale per 128 x 128 block.
    Fp8Block,
    /// Four bits, with an FP8 scale per 16 weights.
    #[serde(alias = "fp4")]
    Nvfp4,
    /// Four-bit integers with a scale and a zero per 128 weights (AWQ, GPTQ), which are widened to be multiplied.
    #[serde(alias = "awq", alias = "gptq")]
    Int4,
    /// Four bits, with a power of two as the scale of 32 weights. They are widened to be multiplied.
    Mxfp4,
    /// Eight-bit integers with a scale per row, which are multiplied by activations of the same kind (W8A8).
    Int8,
    /// Eight-bit integers that are widened to be multiplied (W8A16).
    Int8A16,
    /// FP8 that is widened to be multiplied.
    Fp8A16,
    /// NVFP4 that is widened to be multiplied.
    Nvfp4A16,
    /// GGUF's Q4_0: four bits, with a scale per 32 weights. It is widened to be multiplied, as all of GGUF's are.
    Q4_0,
    /// GGUF's Q4_1, which also has a minimum.
    Q4_1,
    /// GGUF's Q5_0: five bits, with a scale per 32 weights.
    Q5_0,
    /// GGUF's Q5_1, which also has a minimum.
    Q5_1,
    /// GGUF's Q8_0: eight bits, with a scale per 32 weights.
    Q8_0,
    /// GGUF's Q4_K: four bits, with a small scale and minimum per 32 weights, and large ones per 256.
    #[serde(rename = "q4_k")]
    Q4K,
    /// GGUF's Q5_K: the same with five bits.
    #[serde(rename = "q5_k")]
    Q5K,
    /// GGUF's Q6_K: six bits, with a small scale per 16 weights, and a large one per 256.
    #[serde(rename = "q6_k")]
    Q6K,
    /// GGUF's IQ4_NL: four bits that pick one of 16 levels, with a scale per 32 weights.
    Iq4Nl,
    /// GGUF's IQ4_XS: the same, with a small scale per 32 weights, and a large one per 256.
    Iq4Xs,
}

impl WeightFormat {
    /// Bytes per weight, scales included.
    pub fn bytes_per_weight(self) -> f64 {
        Storage::from(self).bytes_per_weight()
    }

    /// The size of a matrix.
    pub fn size(self, rows: usize, columns: usize) -> Bytes {
        Storage::from(self).size(rows * columns)
    }

    /// Whether only the weights are narrow, so that the arithmetic has 16 bits on any GPU.
    pub fn is_weight_only(self) -> bool {
        !matches!(
            self,
            Self::Bf16 | Self::Fp8 | Self::Fp8Block | Self::Nvfp4 | Self::Int8
        )
    }

    /// Bytes per activation that is multiplied by such weights.
    pub(crate) fn bytes_per_input(self) -> f64 {
        if self.is_weight_only() {
            Self::Bf16.bytes_per_weight()
        } else {
            self.bytes_per_weight()
        }
    }

    pub(crate) fn bits(self) -> u32 {
        match self {
            Self::Bf16 => 16,
            Self::Fp8 | Self::Fp8Block | Self::Fp8A16 | Self::Int8 | Self::Int8A16 => 8,
            Self::Q8_0 => 8,
            Self::Q6K => 6,
            Self::Q5_0 | Self::Q5_1 | Self::Q5K => 5,
            Self::Q4_0 | Self::Q4_1 | Self::Q4K | Self::Iq4Nl | Self::Iq4Xs => 4,
            Self::Nvfp4 | Self::Nvfp4A16 | Self::Mxfp4 | Self::Int4 => 4,
        }
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// What a matrix stores beside its weights: so many bits of scale and zero point for each group of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Scales {
    pub(super) bits: u32,
    pub(super) group: u32,
}

impl Scales {
    /// A scale per tensor or per row takes too little to count.
    pub(super) const NONE: Self = Self { bits: 0, group: 1 };
    /// A float32 for each block of 128 x 128.
    const FP8_BLOCK: Self = Self {
        bits: 32,
        group: 128 * 128,
    };
    const NVFP4: Self = Self { bits: 8, group: 16 };
    /// The microscaling formats, MXFP4 and MXFP8.
    pub(super) const MX: Self = Self { bits: 8, group: 32 };
    /// A 16-bit scale and a 4-bit zero.
    const INT4: Self = Self {
        bits: 20,
        group: 128,
    };

    /// All of a GGUF block's bits that are not its weights' own.
    fn of_gguf(blocks: BlockType) -> Self {
        let group = blocks.weights() as u32;
        Self {
            bits: u8::BITS * blocks.bytes() as u32 - group * blocks.format().bits(),
            group,
        }
    }
}

/// The size of a matrix whose parts differ in format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Mixture {
    bytes: Bytes,
    weights: usize,
}

/// A format, with the scales that one checkpoint gives it. These change a matrix's size, but not its kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Storage {
    /// The format of the weights themselves, or of most of them.
    pub format: WeightFormat,
    scales: Scales,
    mixture: Option<Mixture>,
}

impl From<WeightFormat> for Storage {
    fn from(format: WeightFormat) -> Self {
        let scales = match format {
            WeightFormat::Fp8Block => Scales::FP8_BLOCK,
            WeightFormat::Nvfp4 | WeightFormat::Nvfp4A16 => Scales::NVFP4,
            WeightFormat::Mxfp4 => Scales::MX,
            WeightFormat::Int4 => Scales::INT4,
            _ => BlockType::of_format(format).map_or(Scales::NONE, Scales::of_gguf),
        };
        Self::new(format, scales)
    }
}

impl Storage {
    pub(super) const fn new(format: WeightFormat, scales: Scales) -> Self {
        Self {
            format,
            scales,
            mixture: None,
        }
    }

    /// That of a matrix whose parts have these formats, and so many weights.
    pub(crate) fn of_parts(parts: &[(WeightFormat, usize)]) -> Self {
        let largest = parts.iter().max_by_key(|(_, weights)| weights);
        let mut storage = Self::from(largest.map_or(WeightFormat::Bf16, |&(format, _)| format));
        if parts.iter().any(|&(format, _)| format != storage.format) {
            let sizes = parts
                .iter()
                .map(|&(format, weights)| format.size(1, weights));
            storage.mixture = Some(Mixture {
                bytes: sizes.sum(),
                weights: parts.iter().map(|(_, weights)| weights).sum(),
            });
        }
        storage
    }

    fn bytes_per_weight(self) -> f64 {
        if let Some(Mixture { bytes, weights }) = self.mixture {
            return bytes.0 as f64 / weights as f64;
        }
        let scale_bits = f64::from(self.scales.bits) / f64::from(self.scales.group);
        (f64::from(self.format.bits()) + scale_bits) / BITS_PER_BYTE
    }

    /// The columns of a row that share a scale; 1 if that is the whole row, or if there are no scales.
    pub(crate) fn group_columns(self) -> usize {
        self.scales.group as usize
    }

    /// The size of so many weights.
    pub fn size(self, weights: usize) -> Bytes {
        (Bytes(1) * weights).scale(self.bytes_per_weight())
    }
}

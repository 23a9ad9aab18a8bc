//! One tensor as a checkpoint stores it.

use std::ops::Deref;

use crate::Dtype;
use crate::quantized::layout::FloatType;

/// A tensor's bytes, in a memory map or a vector.
pub(crate) type TensorBytes = Box<dyn Deref<Target = [u8]> + Send + Sync>;

/// The number format of a stored tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoredAs {
    /// One that the engine computes with.
    Native(Dtype),
    /// IEEE half precision.
    F16,
}

impl StoredAs {
    pub(super) fn of(float: FloatType) -> Self {
        match float {
            FloatType::F16 => Self::F16,
            FloatType::Bf16 => Self::Native(Dtype::Bf16),
            FloatType::F32 => Self::Native(Dtype::F32),
        }
    }

    fn decode(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::Native(dtype) => dtype.decode(bytes),
            Self::F16 => {
                let widen = |&number| half::f16::from_le_bytes(number).to_f32();
                bytes.as_chunks().0.iter().map(widen).collect()
            }
        }
    }

    /// `None` for FP8, whose numbers mean nothing without their scales.
    pub(super) fn float_type(self) -> Option<FloatType> {
        let all = [FloatType::F16, FloatType::Bf16, FloatType::F32];
        all.into_iter().find(|&float| Self::of(float) == self)
    }
}

/// A tensor of a checkpoint.
pub struct Stored {
    /// The number format.
    pub dtype: StoredAs,
    /// The dimensions, outermost first.
    pub shape: Vec<usize>,
    pub(super) bytes: TensorBytes,
}

impl Stored {
    /// A tensor that no file holds.
    pub fn new(dtype: Dtype, shape: &[usize], bytes: Vec<u8>) -> Self {
        Self {
            dtype: StoredAs::Native(dtype),
            shape: shape.into(),
            bytes: Box::new(bytes),
        }
    }

    /// The numbers, row by row and little-endian.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The numbers, widened to float32.
    pub fn to_f32(&self) -> Vec<f32> {
        self.dtype.decode(self.bytes())
    }

    /// The same a piece at a time, so that a large tensor is never held twice.
    #[doc(hidden)]
    pub fn pieces_in_f32(&self) -> impl Iterator<Item = Vec<f32>> {
        const PIECE_BYTES: usize = 1 << 16;
        let pieces = self.bytes().chunks(PIECE_BYTES);
        pieces.map(|piece| self.dtype.decode(piece))
    }
}

//! One tensor as a checkpoint stores it.

use std::ops::Deref;

use crate::Dtype;

/// A tensor's bytes, in a memory map or a vector.
pub(super) type TensorBytes = Box<dyn Deref<Target = [u8]> + Send + Sync>;

/// The number format of a stored tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoredAs {
    /// One that the engine computes with.
    Native(Dtype),
    /// IEEE half precision.
    F16,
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
        match self.dtype {
            StoredAs::Native(dtype) => dtype.decode(self.bytes()),
            StoredAs::F16 => {
                let (numbers, _) = self.bytes().as_chunks();
                let widen = |&bytes| half::f16::from_le_bytes(bytes).to_f32();
                numbers.iter().map(widen).collect()
            }
        }
    }
}

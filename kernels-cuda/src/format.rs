//! The number formats that the kernels have, and what each may be used for.
//!
//! A kernel cannot refuse a format, so every [`Dtype`] passes through here on its way to one.

use twinfer_model::Dtype;
use twinfer_model::backend::{BackendError, Result};

/// Bytes in a `float` or an `int`.
pub(crate) const WORD_BYTES: usize = 4;
pub(crate) const BF16_BYTES: usize = 2;

/// The number in `numbers.cuh` of quantised weights, whose band table says the rest.
pub(crate) const BLOCKS_CODE: usize = 4;

/// A format, numbered as in the `enum` of `numbers.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NumberFormat {
    F32 = 0,
    Bf16 = 1,
    E4m3 = 2,
    E5m2 = 3,
}

impl NumberFormat {
    pub(crate) fn of_activations(dtype: Dtype) -> Result<Self> {
        Self::one_of(&[Self::F32, Self::Bf16], dtype, "activations")
    }

    /// For a GDN state, and for the window of its convolution.
    pub(crate) fn of_states(dtype: Dtype) -> Result<Self> {
        Self::one_of(&[Self::F32, Self::Bf16], dtype, "GDN states")
    }

    pub(crate) fn of_kv_cache(dtype: Dtype) -> Result<Self> {
        let supported = [Self::F32, Self::Bf16, Self::E4m3, Self::E5m2];
        Self::one_of(&supported, dtype, "a KV cache")
    }

    pub(crate) fn of_weights(dtype: Dtype) -> Result<Self> {
        Self::one_of(&[Self::Bf16, Self::E4m3], dtype, "weights")
    }

    /// An embedding is read without scales, so it cannot be FP8.
    pub(crate) fn of_embedding(dtype: Dtype) -> Result<Self> {
        Self::one_of(&[Self::Bf16], dtype, "an embedding")
    }

    fn one_of(supported: &[Self], dtype: Dtype, usage: &str) -> Result<Self> {
        let found = supported.iter().find(|format| format.dtype() == dtype);
        found.copied().ok_or_else(|| {
            BackendError::Unsupported(format!("no CUDA kernel takes {usage} in {dtype}"))
        })
    }

    pub(crate) fn dtype(self) -> Dtype {
        match self {
            Self::F32 => Dtype::F32,
            Self::Bf16 => Dtype::Bf16,
            Self::E4m3 => Dtype::E4m3,
            Self::E5m2 => Dtype::E5m2,
        }
    }

    /// Its number in `numbers.cuh`.
    pub(crate) fn code(self) -> usize {
        self as usize
    }

    /// Bytes in one number.
    pub(crate) fn width(self) -> usize {
        self.dtype().width()
    }
}

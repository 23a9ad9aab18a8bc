//! What every kernel needs besides its buffers. Each file of kernels adds its own methods.

use std::sync::Arc;

use twinfer_model::backend::QuantizedMatrix;

use super::packed::PackedMatrix;
use super::simd::Isa;

pub(super) enum CpuMatrix {
    Packed(PackedMatrix),
    Quantized(Arc<QuantizedMatrix>),
}

pub(super) struct CpuKernels {
    pub(super) isa: Isa,
    /// Whether the inputs of matrix products may be rounded.
    pub(super) is_fast: bool,
    /// Whether matrix products take their inputs in bfloat16. Set only where `isa` has AVX-512 BF16.
    pub(super) bf16_inputs: bool,
    /// Indexed by `Matrix::id`.
    pub(super) matrices: Vec<CpuMatrix>,
}

impl CpuKernels {
    /// The 32-bit words that two neighbouring inputs of a matrix product take.
    #[inline(always)]
    pub(super) fn words_per_pair(&self) -> usize {
        if self.bf16_inputs { 1 } else { 2 }
    }
}

//! Each operation as its definition states it, in float32 and one token at a time.

mod attention;
mod fp8;
mod gdn;
mod int8;
mod math;
mod memory;
mod pointwise;
mod products;

use std::sync::Arc;

use memory::{ReferenceMemory, StoredMatrix};
use products::ProductInputs;
use twinfer_model::Dtype;
use twinfer_model::backend::{
    Backend, BackendError, BackendInfo, Buffer, BufferAddress, Call, ExtendedCall, HostMatrix,
    Matrix, QuantizedMatrix, Result, lower,
};

use crate::arena::Arena;

/// The backend that defines what is right. Activations are always float32; caches and states have the formats that
/// the calls name.
#[derive(Default)]
pub struct Reference {
    arena: Arena,
    matrices: Vec<StoredMatrix>,
    product_inputs: ProductInputs,
}

impl Reference {
    /// A reference that rounds the inputs of matrix products to FP8, as Hopper's own kernels do.
    pub(crate) fn with_fp8_inputs() -> Self {
        Self {
            product_inputs: ProductInputs::Fp8,
            ..Self::default()
        }
    }

    /// For each number of the result of `calls`, the root of the summed squares of what it moves by if activations
    /// between two FP8 products are rounded the other way, where truncation may cause that. Empty if there are none.
    pub(crate) fn rounding_steps(&mut self, calls: &[Call]) -> Vec<f32> {
        let memory = ReferenceMemory {
            arena: &mut self.arena,
            matrices: &self.matrices,
        };
        let squares = (0..calls.len())
            .filter_map(|first| products::squared_steps_at_start(&memory, &calls[first..]))
            .reduce(|sum, term| sum + term);
        squares.iter().flatten().map(|sum| sum.sqrt()).collect()
    }

    /// The standard deviation of each number of the result of `call`, if the inputs of its products are rounded to 8
    /// bits. Empty if it has no products.
    pub(crate) fn int8_deviations(&mut self, call: &Call) -> Vec<f32> {
        let memory = ReferenceMemory {
            arena: &mut self.arena,
            matrices: &self.matrices,
        };
        let variances = products::int8_variances(&memory, call);
        variances.iter().flatten().map(|each| each.sqrt()).collect()
    }
}

impl Backend for Reference {
    fn info(&self) -> BackendInfo {
        BackendInfo::new("CPU, reference kernels", Dtype::F32)
    }

    fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        self.arena.alloc(bytes)
    }

    fn load(&mut self, matrix: &HostMatrix) -> Result<Matrix> {
        self.arena.load(matrix, || {
            self.matrices.push(StoredMatrix::copy_of(matrix));
            Ok(())
        })
    }

    fn load_quantized(&mut self, matrix: &Arc<QuantizedMatrix>) -> Result<Matrix> {
        self.matrices.push(StoredMatrix::Quantized(matrix.clone()));
        Ok(self.arena.add_quantized(matrix))
    }

    fn reads_quantized(&self) -> bool {
        true
    }

    fn address_of(&mut self, buffer: Buffer) -> Option<BufferAddress> {
        Some(self.arena.address_of(buffer))
    }

    fn write_at(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.arena.write(buffer, offset, bytes)
    }

    fn read(&mut self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.arena.read(buffer, offset, bytes)
    }

    fn run_extended(&mut self, call: &ExtendedCall) -> Result<()> {
        self.arena.check_extended(call)?;
        lower(self, call)
    }

    fn run(&mut self, calls: &[Call]) -> Result<()> {
        self.arena.run(calls, |arena, call| {
            let matrices = &self.matrices;
            let memory = &mut ReferenceMemory { arena, matrices };
            match call {
                Call::Embed(call) => pointwise::embed(memory, call),
                Call::Norm(call) => pointwise::norm(memory, call),
                Call::GatedNorm(call) => pointwise::gated_norm(memory, call),
                Call::Gate(call) => pointwise::gate(memory, call),
                Call::Select(call) => pointwise::select(memory, call),
                Call::Argmax(call) => pointwise::argmax(memory, call),
                Call::Gemm(call) => products::gemm(memory, call, self.product_inputs),
                Call::Experts(call) => products::experts(memory, call, self.product_inputs),
                Call::Rotary(call) => attention::rotary(memory, call),
                Call::Attend(call) => attention::attend(memory, call),
                Call::Conv(call) => gdn::conv(memory, call),
                Call::Delta(call) => gdn::delta(memory, call),
                Call::AllReduce(_) => return Err(BackendError::alone()),
            }
            Ok(())
        })
    }
}

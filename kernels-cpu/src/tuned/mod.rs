//! The fast CPU backend. Activations are stored in float32. The fast mode rounds the inputs of matrix products: to
//! 8 bits for quantised weights, and for the others to bfloat16 on a CPU with AVX-512 BF16.
//!
//! Kernels are reached only through [`Arena::run`]. Their `SAFETY` lines rest on what that has checked: the rows of a
//! view do not overlap, each row belongs to one sequence, no two rows write one slot of the KV cache, and no sequence
//! saves a state to a page that another uses.
#![allow(
    unsafe_code,
    reason = "vector intrinsics, and tasks that write to interleaved parts of one buffer"
)]

mod attention;
mod conv;
mod decode_attention;
mod delta;
mod experts;
mod gemm;
mod kernels;
mod key_runs;
mod math;
mod packed;
mod pointwise;
mod product;
mod quantized;
mod rotary;
mod simd;
mod tasks;
mod tiles;
mod tower;

use std::sync::Arc;
use std::time::{Duration, Instant};

use kernels::{CpuKernels, CpuMatrix};
use packed::PackedMatrix;
pub use simd::Isa;
use twinfer_kernels_reference::arena::Arena;
use twinfer_model::Dtype;
use twinfer_model::backend::{
    Backend, BackendError, BackendInfo, Buffer, BufferAddress, Call, ExtendedCall, HostMatrix,
    Matrix, QuantizedMatrix, Result, lower,
};

/// Threads and vector instructions, over weights that stay as narrow as they are stored.
pub struct Cpu {
    arena: Arena,
    kernels: CpuKernels,
    threads: rayon::ThreadPool,
}

impl Cpu {
    /// A backend on every core, or on `RAYON_NUM_THREADS`, with the best instructions that the CPU has.
    pub fn new(mode: Dtype) -> Result<Self> {
        Self::one_of(1, mode)
    }

    /// One of `count` backends that share the cores out.
    pub fn one_of(count: usize, mode: Dtype) -> Result<Self> {
        let best_isa = Isa::available()[0];
        let threads = rayon::current_num_threads() / count.max(1);
        Self::build(mode, best_isa, threads)
    }

    /// A backend with chosen instructions.
    pub fn with_isa(mode: Dtype, isa: Isa) -> Result<Self> {
        Self::build(mode, isa, rayon::current_num_threads())
    }

    fn build(mode: Dtype, isa: Isa, threads: usize) -> Result<Self> {
        let is_fast = match mode {
            Dtype::F32 => false,
            Dtype::Bf16 | Dtype::E4m3 | Dtype::E5m2 => true,
            other => return Err(BackendError::Unsupported(format!("it has no {other} mode"))),
        };
        let threads = rayon::ThreadPoolBuilder::new()
            .num_threads(threads.max(1))
            .build()
            .map_err(|error| BackendError::Unavailable(error.to_string()))?;
        let kernels = CpuKernels {
            isa,
            is_fast,
            bf16_inputs: is_fast && isa.has_bf16(),
            matrices: Vec::new(),
        };
        Ok(Self {
            arena: Arena::default(),
            kernels,
            threads,
        })
    }
}

fn dispatch(kernels: &CpuKernels, arena: &mut Arena, call: &Call) -> Result<()> {
    match call {
        Call::Embed(call) => kernels.embed(arena, call),
        Call::Norm(call) => kernels.norm(arena, call),
        Call::Gemm(call) => kernels.gemm(arena, call),
        Call::Rotary(call) => kernels.rotary(arena, call),
        Call::Attend(call) => kernels.attend(arena, call),
        Call::Conv(call) => kernels.conv(arena, call),
        Call::Delta(call) => kernels.delta(arena, call),
        Call::GatedNorm(call) => kernels.gated_norm(arena, call),
        Call::Gate(call) => kernels.gate(arena, call),
        Call::Experts(call) => kernels.experts(arena, call),
        Call::Select(call) => pointwise::select(arena, call),
        Call::Argmax(call) => kernels.argmax(arena, call),
        Call::AllReduce(_) => return Err(BackendError::alone()),
    }
    Ok(())
}

impl Backend for Cpu {
    fn info(&self) -> BackendInfo {
        let threads = self.threads.current_num_threads();
        let device = format!("CPU, {threads} threads, {}", self.kernels.isa);
        BackendInfo::new(device, Dtype::F32)
    }

    fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        self.arena.alloc(bytes)
    }

    fn load(&mut self, matrix: &HostMatrix) -> Result<Matrix> {
        self.arena.load(matrix, || {
            let packed = self.threads.install(|| PackedMatrix::new(matrix))?;
            self.kernels.matrices.push(CpuMatrix::Packed(packed));
            Ok(())
        })
    }

    fn load_quantized(&mut self, matrix: &Arc<QuantizedMatrix>) -> Result<Matrix> {
        let kept = CpuMatrix::Quantized(matrix.clone());
        self.kernels.matrices.push(kept);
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

    fn run(&mut self, calls: &[Call]) -> Result<()> {
        self.time(calls)?;
        Ok(())
    }

    fn run_extended(&mut self, call: &ExtendedCall) -> Result<()> {
        let Self {
            arena,
            kernels,
            threads,
        } = self;
        arena.check_extended(call)?;
        match call {
            ExtendedCall::AddBias(call) => threads.install(|| kernels.add_bias(arena, call)),
            ExtendedCall::LayerNorm(call) => threads.install(|| kernels.layer_norm(arena, call)),
            ExtendedCall::Rotate(call) => threads.install(|| kernels.rotate(arena, call)),
            ExtendedCall::FullAttention(call) => {
                threads.install(|| kernels.full_attention(arena, call))
            }
            _ => return lower(self, call),
        }
        Ok(())
    }

    fn time(&mut self, calls: &[Call]) -> Result<Duration> {
        // Entering the pool once for the whole step keeps its threads awake between kernels.
        self.threads.install(|| {
            let start = Instant::now();
            self.arena
                .run(calls, |arena, call| dispatch(&self.kernels, arena, call))?;
            Ok(start.elapsed())
        })
    }
}

//! The fast CPU backend. Activations are stored in float32. In the fast mode, on a CPU with AVX-512 BF16, the inputs
//! of matrix products are rounded to bfloat16.
#![allow(
    unsafe_code,
    reason = "vector intrinsics, and tasks that write to interleaved parts of one buffer"
)]

mod attention;
mod experts;
mod gdn;
mod gemm;
mod math;
mod packed;
mod pointwise;
mod simd;
mod tasks;
mod tiles;

use std::time::{Duration, Instant};

use packed::Packed;
pub use simd::Isa;
use twinfer_model::Dtype;
use twinfer_model::backend::{
    Backend, BackendError, BackendInfo, Buffer, Call, HostMatrix, Matrix, Phase, Result,
};

use twinfer_kernels_reference::arena::Arena;

/// Threads and vector instructions, over weights that stay as narrow as they are stored.
pub struct Cpu {
    arena: Arena,
    kernels: Kernels,
    threads: rayon::ThreadPool,
}

/// What every kernel needs besides its buffers.
struct Kernels {
    isa: Isa,
    /// Whether matrix products take their inputs in bfloat16.
    narrow: bool,
    matrices: Vec<Packed>,
}

impl Cpu {
    /// A backend on every core, or on `RAYON_NUM_THREADS`, with the best instructions that the CPU has.
    pub fn new(mode: Dtype) -> Result<Self> {
        Self::one_of(1, mode)
    }

    /// One of `count` backends that share the cores out.
    pub fn one_of(count: usize, mode: Dtype) -> Result<Self> {
        Self::build(
            mode,
            Isa::available()[0],
            rayon::current_num_threads() / count.max(1),
        )
    }

    /// A backend with chosen instructions.
    pub fn with_isa(mode: Dtype, isa: Isa) -> Result<Self> {
        Self::build(mode, isa, rayon::current_num_threads())
    }

    fn build(mode: Dtype, isa: Isa, threads: usize) -> Result<Self> {
        let threads = rayon::ThreadPoolBuilder::new()
            .num_threads(threads.max(1))
            .build();
        let threads = threads.map_err(|error| BackendError::Unavailable(error.to_string()))?;
        let kernels = Kernels {
            isa,
            narrow: mode != Dtype::F32 && isa.has_bf16(),
            matrices: Vec::new(),
        };
        Ok(Self {
            arena: Arena::default(),
            kernels,
            threads,
        })
    }
}

impl Kernels {
    fn run(&self, arena: &mut Arena, call: &Call) -> Result<()> {
        match call {
            Call::Embed(call) => self.embed(arena, call),
            Call::Norm(call) => self.norm(arena, call),
            Call::Gemm(call) => self.gemm(arena, call),
            Call::Rotary(call) => self.rotary(arena, call),
            Call::Attend(call) => self.attend(arena, call),
            Call::Conv(call) => self.conv(arena, call),
            Call::Delta(call) => self.delta(arena, call, call.phase == Phase::Prefill),
            Call::GatedNorm(call) => self.gated_norm(arena, call),
            Call::Gate(call) => self.gate(arena, call),
            Call::Experts(call) => self.experts(arena, call),
            Call::Select(call) => self.select(arena, call),
            Call::Argmax(call) => self.argmax(arena, call),
            Call::AllReduce(_) => return Err(BackendError::alone()),
        }
        Ok(())
    }
}

impl Backend for Cpu {
    fn info(&self) -> BackendInfo {
        BackendInfo::new(
            format!(
                "CPU, {} threads, {}",
                self.threads.current_num_threads(),
                self.kernels.isa
            ),
            Dtype::F32,
        )
    }

    fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        self.arena.alloc(bytes)
    }

    fn load(&mut self, matrix: &HostMatrix) -> Result<Matrix> {
        self.kernels
            .matrices
            .push(self.threads.install(|| Packed::new(matrix))?);
        Ok(Matrix {
            id: self.kernels.matrices.len() - 1,
            shape: matrix.shape,
        })
    }

    fn write_at(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.arena.write(buffer, offset, bytes);
        Ok(())
    }

    fn read(&mut self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.arena.read(buffer, offset, bytes);
        Ok(())
    }

    fn run(&mut self, calls: &[Call]) -> Result<()> {
        self.time(calls).map(drop)
    }

    fn time(&mut self, calls: &[Call]) -> Result<Duration> {
        // Entering the pool once for the whole step keeps its threads awake between kernels.
        self.threads.install(|| {
            let start = Instant::now();
            calls
                .iter()
                .try_for_each(|call| self.kernels.run(&mut self.arena, call))?;
            Ok(start.elapsed())
        })
    }
}

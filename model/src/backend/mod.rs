//! The seam between the engine and the kernels.
//!
//! A [`Backend`] owns buffers and runs [`Call`]s, which are plain data: coarse operations over a whole ragged step. All
//! that changes from step to step is in buffers, the [`Tables`] included, so a list of calls can be captured once and
//! replayed.

mod call;
mod collective;
mod tables;
mod tensor;

use std::time::{Duration, Instant};

pub use call::{
    AllReduce, Argmax, Attend, Call, Conv, Delta, Embed, Experts, Gate, GatedNorm, Gating, Gemm,
    KvCache, Norm, Phase, Rotary, Select, States,
};
pub use collective::{AbortHandle, Collective};
pub use tables::{GDN_CHUNK, Segment, SequenceEntry, SequenceRange, StepParts, TableWords, Tables};
pub use tensor::{Buffer, Column, HostMatrix, Matrix, MatrixShape, View};

use crate::{Bytes, Dtype};

/// The first release's name for [`AbortHandle`].
#[deprecated(note = "use `AbortHandle`")]
pub type Breaker = AbortHandle;

/// The first release's name for [`SequenceRange`].
#[deprecated(note = "use `SequenceRange`")]
pub type Part = SequenceRange;

/// Why a backend cannot do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BackendError {
    /// Its device, driver or compiler is not there.
    #[error("{0}")]
    Unavailable(String),
    /// It has no kernel for this shape.
    #[error("this backend cannot run the model: {0}")]
    Unsupported(String),
    /// An allocation failed.
    #[error(
        "cannot allocate {size}: {cause}. Lower kv_cache_memory_bytes, max_num_batched_tokens or max_num_seqs"
    )]
    OutOfMemory {
        /// What was asked for.
        size: Bytes,
        /// What the device said.
        cause: String,
    },
    /// The device reported a fault.
    #[error("{0}")]
    Device(String),
    /// A collective cannot finish.
    #[error("another rank has failed")]
    Abandoned,
}

impl BackendError {
    /// The answer to an [`AllReduce`] of a backend that has no [`Collective`].
    pub fn alone() -> Self {
        Self::Unsupported("it is not connected to other ranks".into())
    }
}

/// The result of a backend's method.
pub type Result<T> = std::result::Result<T, BackendError>;

/// What a backend is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackendInfo {
    /// The device that runs its kernels.
    pub device: String,
    /// How it stores activations. In float32 mode this is [`Dtype::F32`]; the fast mode may choose either.
    pub activations: Dtype,
    /// The memory of the GPU, if a real one runs the kernels.
    pub gpu_memory: Option<Bytes>,
    /// Whether it has [`Backend::capture`].
    pub captures: bool,
}

impl BackendInfo {
    /// A backend with no GPU and no graphs.
    pub fn new(device: impl Into<String>, activations: Dtype) -> Self {
        Self {
            device: device.into(),
            activations,
            gpu_memory: None,
            captures: false,
        }
    }
}

/// A captured list of calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Graph(pub usize);

/// Memory and kernels on one device. Calls, copies and replays take effect in the order in which they are made, and
/// may return before they have. Buffers and matrices live as long as the backend.
pub trait Backend: Send {
    /// What it is.
    fn info(&self) -> BackendInfo;

    /// A buffer of zeros that never moves.
    fn alloc(&mut self, bytes: usize) -> Result<Buffer>;

    /// Copies weights to the device, in whatever layout its kernels want.
    fn load(&mut self, matrix: &HostMatrix) -> Result<Matrix>;

    /// Overwrites a buffer from `offset` on, which is a multiple of 4.
    fn write_at(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Waits for all work, and copies from a buffer.
    fn read(&mut self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()>;

    /// Starts the calls.
    fn run(&mut self, calls: &[Call]) -> Result<()>;

    /// Runs the calls, and measures them by the device's own clock. The default suits a backend whose `run` waits.
    fn time(&mut self, calls: &[Call]) -> Result<Duration> {
        let start = Instant::now();
        self.run(calls).map(|()| start.elapsed())
    }

    /// Records calls without running them. They may be replayed with any contexts, whatever their [`SequenceRange`]s say.
    fn capture(&mut self, _calls: &[Call]) -> Result<Graph> {
        Err(BackendError::Unsupported("it has no graphs".into()))
    }

    /// Starts captured calls.
    fn replay(&mut self, _graph: Graph) -> Result<()> {
        Err(BackendError::Unsupported("it has no graphs".into()))
    }

    /// The device's free memory, if it can tell.
    fn free_memory(&mut self) -> Option<Bytes> {
        None
    }

    /// What aborts its [`Collective`], if it has one.
    fn breaker(&self) -> Option<AbortHandle> {
        None
    }

    /// Overwrites the start of a buffer.
    fn write(&mut self, buffer: Buffer, bytes: &[u8]) -> Result<()> {
        self.write_at(buffer, 0, bytes)
    }

    /// A buffer with this content.
    fn upload(&mut self, bytes: &[u8]) -> Result<Buffer> {
        let buffer = self.alloc(bytes.len())?;
        self.write(buffer, bytes).map(|()| buffer)
    }
}

//! The trait that every backend implements.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::address::BufferAddress;
use super::call::Call;
use super::collective::AbortHandle;
use super::error::{BackendError, Result};
use super::extended::{BestLogit, ExtendedCall};
use super::on_host;
use super::tensor::{Buffer, HostMatrix, Matrix};
use crate::quantized::QuantizedMatrix;
use crate::{Bytes, Dtype};

/// What the engine needs to know about a backend.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackendInfo {
    /// The device that runs the kernels.
    pub device: String,
    /// How activations are stored. In float32 mode this is [`Dtype::F32`]; the fast mode may choose either.
    pub activations: Dtype,
    /// The memory of the GPU, if a real one runs the kernels.
    pub gpu_memory: Option<Bytes>,
    /// Whether the backend implements [`Backend::capture`].
    pub captures: bool,
    /// The fast kernels that have failed a trial so far, and that slower ones stand in for.
    pub failed_trials: Vec<String>,
}

impl BackendInfo {
    /// A backend with no GPU and no graphs.
    pub fn new(device: impl Into<String>, activations: Dtype) -> Self {
        Self {
            device: device.into(),
            activations,
            gpu_memory: None,
            captures: false,
            failed_trials: Vec::new(),
        }
    }
}

/// A captured list of calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Graph(pub usize);

/// Memory and kernels on one device. Calls, copies and replays take effect in the order in which they are made, and
/// may return before they have. Buffers and matrices live as long as the backend.
///
/// Any safe code can build a [`Call`]. A backend whose kernels trust their arguments first passes them through
/// [`check`](super::check), and answers a bad one with [`BackendError::InvalidCall`].
pub trait Backend: Send {
    /// Describes the backend.
    fn info(&self) -> BackendInfo;

    /// A buffer of zeros that never moves.
    fn alloc(&mut self, bytes: usize) -> Result<Buffer>;

    /// A buffer for results that pass from one call to another. Each number that a call writes there is read by at
    /// most one later call. A backend that fuses two such calls of one list need not store it. The host reads it only
    /// in the place of a call, between two lists.
    fn alloc_temporary(&mut self, bytes: usize) -> Result<Buffer> {
        self.alloc(bytes)
    }

    /// Copies weights to the device, in whatever layout the kernels want.
    fn load(&mut self, matrix: &HostMatrix) -> Result<Matrix>;

    /// Takes weights that have a few bits each. Calls name them as they would the same weights in bfloat16, which is what
    /// the default loads. A backend with kernels for them keeps them narrow.
    fn load_quantized(&mut self, matrix: &Arc<QuantizedMatrix>) -> Result<Matrix> {
        matrix.with_widened(|widened| self.load(widened))
    }

    /// Whether it implements [`Backend::load_quantized`], and so has such weights exactly.
    fn reads_quantized(&self) -> bool {
        false
    }

    /// Overwrites a buffer from `offset` on, which is a multiple of 4.
    fn write_at(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Waits for all work, and copies from a buffer.
    fn read(&mut self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()>;

    /// Starts the calls.
    fn run(&mut self, calls: &[Call]) -> Result<()>;

    /// Starts a call that [`Call`] lacks. The default does its work with calls and copies, and so waits for the device.
    /// A backend with kernels for some of them passes the rest to [`lower`].
    fn run_extended(&mut self, call: &ExtendedCall) -> Result<()> {
        lower(self, call)
    }

    /// Does ahead of time what the first run of each of these lists of calls would have to: it compiles and loads
    /// their kernels, tunes them, and allocates their workspaces. It may leave anything in the outputs of their matrix
    /// products, and changes no other buffer. It takes part in no collective.
    fn warm_up(&mut self, _steps: &[Vec<Call>]) -> Result<()> {
        Ok(())
    }

    /// Runs the calls, and measures them by the device's own clock. The default suits a backend whose `run` waits.
    fn time(&mut self, calls: &[Call]) -> Result<Duration> {
        let start = Instant::now();
        self.run(calls)?;
        Ok(start.elapsed())
    }

    /// Records calls without running them. They may be replayed with any contexts, whatever their
    /// [`SequenceRange`](super::SequenceRange)s say.
    fn capture(&mut self, _calls: &[Call]) -> Result<Graph> {
        Err(BackendError::Unsupported("it has no graphs".into()))
    }

    /// Starts captured calls.
    fn replay(&mut self, _graph: Graph) -> Result<()> {
        Err(BackendError::Unsupported("it has no graphs".into()))
    }

    /// The device's free memory, if the backend can tell.
    fn free_memory(&mut self) -> Option<Bytes> {
        None
    }

    /// Where a buffer lies, if NIXL can reach it. Only such a backend can be a prefill or a decode worker in a process
    /// of its own.
    fn address_of(&mut self, _buffer: Buffer) -> Option<BufferAddress> {
        None
    }

    /// The handle that aborts the backend's [`Collective`](super::Collective), if there is one.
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
        self.write(buffer, bytes)?;
        Ok(buffer)
    }
}

/// Does the work of `call` with [`Call`]s and copies, which every backend has.
pub fn lower(backend: &mut (impl Backend + ?Sized), call: &ExtendedCall) -> Result<()> {
    match call {
        ExtendedCall::BestLogit(call) => lower_best_logit(backend, call),
        ExtendedCall::AddBias(call) => on_host::add_bias(backend, call),
        ExtendedCall::LayerNorm(call) => on_host::layer_norm(backend, call),
        ExtendedCall::Rotate(call) => on_host::rotate(backend, call),
        ExtendedCall::FullAttention(call) => on_host::full_attention(backend, call),
    }
}

fn lower_best_logit(backend: &mut (impl Backend + ?Sized), call: &BestLogit) -> Result<()> {
    const NUMBER_BYTES: usize = size_of::<f32>();
    backend.run(&[call.argmax()])?;
    let mut columns = vec![0u32; call.rows];
    backend.read(call.scratch, 0, bytemuck::cast_slice_mut(&mut columns))?;
    for (row, column) in columns.into_iter().enumerate() {
        let mut logit = [0; NUMBER_BYTES];
        let index = call.logits.row(row).start + column as usize;
        backend.read(call.logits.buffer, index * NUMBER_BYTES, &mut logit)?;
        // `max` turns the NaN of a row with no winner into minus infinity.
        let best = [
            f32::from_le_bytes(logit).max(f32::NEG_INFINITY),
            column as f32,
        ];
        let offset = call.out.row(row).start * NUMBER_BYTES;
        backend.write_at(call.out.buffer, offset, bytemuck::cast_slice(&best))?;
    }
    Ok(())
}

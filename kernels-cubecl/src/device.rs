//! A device on one of CubeCL's runtimes, and the memory that has been allocated on it.
//!
//! All memory comes from CubeCL's persistent pool, which allocates just what is asked for, and reuses it only for the
//! same size. Its default pools would cut a large buffer from a page of up to a quarter of the GPU, and panic once no such
//! page fits. Short-lived memory is rounded up to a power of two, so that it comes in few sizes.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cubecl::MemoryAllocationMode;
use cubecl::cuda::CudaRuntime;
use cubecl::prelude::*;
use cubecl::server::Handle;
use cubecl::stream_id::StreamId;
use cudarc::driver::CudaContext;
use twinfer_model::backend::{BackendError, BackendInfo, Matrix, MatrixShape, Result};
use twinfer_model::{Bytes, Op};

use crate::clock;
use crate::error::fault;
use crate::kernels::packing::WORD_BYTES;
use crate::kernels::tensor_cores::pieces::PIECE_WORDS;
use crate::tuning::{Candidates, Tuner};

/// CubeCL would give each thread a stream and pools of its own, and a backend moves between threads.
const STREAM: StreamId = StreamId { value: 0 };

/// A size that is tuned gets its best time of this many.
const TUNING_ROUNDS: usize = 3;

/// When the tensor-core kernels run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TensorCores {
    Never,
    /// For the calls that they suit, once they have passed a trial.
    Tried,
    /// For the calls that they suit, so that no fault is hidden from a check.
    Untried,
}

/// A GPU on CubeCL's CUDA runtime.
pub(crate) struct CudaGpu {
    pub(crate) context: Arc<CudaContext>,
    /// The device's own client, as the type that [`clock`] needs.
    pub(crate) client: ComputeClient<CudaRuntime>,
}

/// Words on the device. Their memory is at least one whole piece, which the widest load relies on.
#[derive(Clone)]
pub(crate) struct WordBuffer {
    pub(crate) handle: Handle,
    pub(crate) words: usize,
}

impl WordBuffer {
    /// As a kernel's array of `u32` or of `f32`, or of vectors of those.
    pub(crate) fn array<R: Runtime>(&self) -> ArrayArg<R> {
        // SAFETY: that is the length of the memory, and every element is a word.
        unsafe { ArrayArg::from_raw_parts(self.handle.clone(), self.words) }
    }

    /// As a kernel's array of `u16`.
    pub(crate) fn halves<R: Runtime>(&self) -> ArrayArg<R> {
        // SAFETY: that is the length of the memory, in half words.
        unsafe { ArrayArg::from_raw_parts(self.handle.clone(), 2 * self.words) }
    }
}

/// Weights on the device.
pub(crate) struct PackedMatrix {
    pub(crate) numbers: WordBuffer,
    /// For quantised weights, their band table.
    pub(crate) scales: WordBuffer,
    pub(crate) is_quantized: bool,
}

pub(crate) struct CubeDevice<R: Runtime> {
    pub(crate) client: ComputeClient<R>,
    pub(crate) info: BackendInfo,
    pub(crate) cuda: Option<CudaGpu>,
    pub(crate) tensor_cores: TensorCores,
    pub(crate) buffers: Vec<WordBuffer>,
    pub(crate) matrices: Vec<PackedMatrix>,
    /// Whether `buffers` holds the stand-ins of a warm-up.
    pub(crate) has_stand_ins: bool,
    pub(crate) tuner: Tuner,
    /// The trials that this backend has asked for, and that have failed.
    pub(crate) failed_trials: Mutex<BTreeSet<Op>>,
}

impl<R: Runtime> CubeDevice<R> {
    pub(crate) fn new(
        mut client: ComputeClient<R>,
        info: BackendInfo,
        tensor_cores: TensorCores,
    ) -> Self {
        // SAFETY: every backend on a device sets the same stream and the same mode, and none changes them again.
        unsafe {
            client.set_stream(STREAM);
            client.allocation_mode(MemoryAllocationMode::Persistent);
        }
        Self {
            client,
            info,
            cuda: None,
            tensor_cores,
            buffers: Vec::new(),
            matrices: Vec::new(),
            has_stand_ins: false,
            tuner: Tuner::new(),
            failed_trials: Mutex::default(),
        }
    }

    pub(crate) fn add_matrix(&mut self, matrix: PackedMatrix, shape: MatrixShape) -> Matrix {
        self.matrices.push(matrix);
        let id = self.matrices.len() - 1;
        Matrix { id, shape }
    }

    /// Only the scalar kernel multiplies by such a matrix.
    pub(crate) fn is_quantized(&self, matrix: Matrix) -> bool {
        self.matrices[matrix.id].is_quantized
    }

    /// Memory that holds anything.
    pub(crate) fn uninitialized(&self, words: usize) -> Result<WordBuffer> {
        let words = self.words_for(words * WORD_BYTES)?;
        let handle = self.client.empty(words * WORD_BYTES);
        Ok(WordBuffer { handle, words })
    }

    /// Memory that holds anything, for the launches of one call.
    pub(crate) fn workspace(&self, words: usize) -> Result<WordBuffer> {
        self.uninitialized(words.next_power_of_two())
    }

    /// Memory that holds `bytes`, on their way to another buffer.
    pub(crate) fn staged(&self, bytes: &[u8]) -> Result<WordBuffer> {
        let words = bytes.len().div_ceil(WORD_BYTES);
        let mut padded = bytes.to_vec();
        padded.resize(words.next_power_of_two() * WORD_BYTES, 0);
        let buffer = self.filled(padded)?;
        Ok(WordBuffer { words, ..buffer })
    }

    /// Memory that holds `bytes`, and then zeros up to a whole piece.
    pub(crate) fn filled(&self, mut bytes: Vec<u8>) -> Result<WordBuffer> {
        let words = self.words_for(bytes.len())?;
        bytes.resize(words * WORD_BYTES, 0);
        let handle = self
            .client
            .create(cubecl::bytes::Bytes::from_bytes_vec(bytes));
        Ok(WordBuffer { handle, words })
    }

    /// CubeCL panics on a request that no page can hold, and indexes words with 32 bits.
    fn words_for(&self, bytes: usize) -> Result<usize> {
        let indexable = WORD_BYTES as u64 * u64::from(u32::MAX);
        let limit = Bytes(self.client.properties().memory.max_page_size.min(indexable));
        let size = Bytes(bytes as u64);
        if size > limit {
            let cause = format!("a buffer of {} has at most {limit}", self.info.device);
            return Err(BackendError::OutOfMemory { size, cause });
        }
        Ok(bytes
            .div_ceil(WORD_BYTES)
            .max(1)
            .next_multiple_of(PIECE_WORDS))
    }

    /// The GPU's free memory, on the CUDA runtime.
    pub(crate) fn free_bytes(&self) -> Option<Bytes> {
        let context = &self.cuda.as_ref()?.context;
        // CubeCL allocates and frees on a thread of its own, which may be behind.
        self.synchronize().ok()?;
        let (free, _) = context.mem_get_info().ok()?;
        Some(Bytes(free as u64))
    }

    /// CubeCL panics if an allocation fails.
    pub(crate) fn require_room(&self, size: Bytes) -> Result<()> {
        match self.free_bytes() {
            Some(free) if free < size => {
                let cause = format!("{} has {free} free", self.info.device);
                Err(BackendError::OutOfMemory { size, cause })
            }
            _ => Ok(()),
        }
    }

    /// Waits for all work.
    pub(crate) fn synchronize(&self) -> Result<()> {
        cubecl::future::block_on(self.client.sync()).map_err(fault)
    }

    pub(crate) fn multiprocessors(&self) -> usize {
        let count = self
            .client
            .properties()
            .hardware
            .num_streaming_multiprocessors;
        count.unwrap_or(1) as usize
    }

    /// The time that the device takes for what `launch` starts, whose kernels are compiled. It may be called twice.
    pub(crate) fn device_time(&self, launch: impl Fn() -> Result<()> + Sync) -> Result<Duration> {
        self.synchronize()?;
        if let Some(gpu) = &self.cuda {
            return clock::time(&gpu.client, launch);
        }
        let (launched, profile) = self.client.profile(&launch, "calls").map_err(fault)?;
        launched?;
        Ok(cubecl::future::block_on(profile.into_future()).duration())
    }

    /// The best of a few times for what `launch` starts.
    pub(crate) fn best_time(&self, launch: impl Fn() -> Result<()> + Sync) -> Result<Duration> {
        launch()?;
        let mut best = Duration::MAX;
        for _ in 0..TUNING_ROUNDS {
            best = best.min(self.device_time(&launch)?);
        }
        Ok(best)
    }

    /// The size for the work that `key` stands for. `time` measures that work with one size.
    pub(crate) fn tuned(
        &self,
        key: impl Hash,
        candidates: Candidates,
        time: impl Fn(usize) -> Result<Duration>,
    ) -> Result<usize> {
        let key = (&self.info.device, self.info.activations, key);
        self.tuner.choose(key, candidates, time)
    }
}

/// The client outlives the backend, and its pool frees nothing unasked.
impl<R: Runtime> Drop for CubeDevice<R> {
    fn drop(&mut self) {
        self.buffers.clear();
        self.matrices.clear();
        if self.synchronize().is_ok() {
            self.client.memory_cleanup();
        }
    }
}

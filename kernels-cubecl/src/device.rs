//! A device on one of CubeCL's runtimes, and the memory that has been allocated on it.

use std::hash::Hash;
use std::sync::Mutex;

use cubecl::prelude::*;
use cubecl::server::Handle;
use twinfer_model::Bytes;
use twinfer_model::backend::{BackendError, BackendInfo, Result};

use crate::error::fault;
use crate::kernels::packing::WORD_BYTES;
use crate::tuning::{Candidates, Tuner};

/// Words on the device.
#[derive(Clone)]
pub(crate) struct WordBuffer {
    pub(crate) handle: Handle,
    pub(crate) words: usize,
}

impl WordBuffer {
    /// As a kernel's array of `u32` or of `f32`.
    pub(crate) fn array<R: Runtime>(&self) -> ArrayArg<R> {
        // SAFETY: that is the length of the memory, and every element is a word.
        unsafe { ArrayArg::from_raw_parts(self.handle.clone(), self.words) }
    }
}

/// Weights on the device.
pub(crate) struct PackedMatrix {
    pub(crate) numbers: WordBuffer,
    pub(crate) scales: WordBuffer,
}

pub(crate) struct CubeDevice<R: Runtime> {
    pub(crate) client: ComputeClient<R>,
    pub(crate) info: BackendInfo,
    /// Whether products go to tensor cores, in bfloat16.
    pub(crate) uses_tensor_cores: bool,
    pub(crate) buffers: Vec<WordBuffer>,
    pub(crate) matrices: Vec<PackedMatrix>,
    /// If present, kernels are not run, and their CUDA is put here.
    pub(crate) recorded_sources: Option<Mutex<Vec<Result<String>>>>,
    pub(crate) tuner: Tuner,
}

impl<R: Runtime> CubeDevice<R> {
    pub(crate) fn new(
        client: ComputeClient<R>,
        info: BackendInfo,
        uses_tensor_cores: bool,
    ) -> Self {
        Self {
            client,
            info,
            uses_tensor_cores,
            buffers: Vec::new(),
            matrices: Vec::new(),
            recorded_sources: None,
            tuner: Tuner::new(),
        }
    }

    /// Memory that holds anything.
    pub(crate) fn uninitialized(&self, words: usize) -> Result<WordBuffer> {
        let words = self.words_for(words * WORD_BYTES)?;
        let handle = self.client.empty(words * WORD_BYTES);
        Ok(WordBuffer { handle, words })
    }

    /// Memory that holds `bytes`, and then zeros up to a whole word.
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
        Ok(bytes.div_ceil(WORD_BYTES).max(1))
    }

    /// Waits for all work.
    pub(crate) fn synchronize(&self) -> Result<()> {
        cubecl::future::block_on(self.client.sync()).map_err(fault)
    }

    /// The size for the work that `key` stands for. `run` does that work with one size, and may be called any number
    /// of times.
    pub(crate) fn tuned(
        &self,
        key: impl Hash,
        candidates: Candidates,
        run: impl Fn(usize) -> Result<()>,
    ) -> Result<usize> {
        let key = (&self.info.device, self.uses_tensor_cores, key);
        self.tuner
            .choose(key, candidates, run, || self.synchronize())
    }
}

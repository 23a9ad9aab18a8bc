use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use cubecl::prelude::*;
use cubecl::server::Handle;
use twinfer_model::Bytes;
use twinfer_model::backend::{
    Backend, BackendError, BackendInfo, Buffer, Call, HostMatrix, Matrix, Result,
};

use crate::Tuning;
use crate::kernels::gemm::DEPTH;

/// Words on the device.
#[derive(Clone)]
pub(crate) struct Memory {
    pub(crate) handle: Handle,
    pub(crate) words: usize,
}

/// The kernels on one of CubeCL's runtimes.
pub(crate) struct Cube<R: Runtime> {
    pub(crate) client: ComputeClient<R>,
    pub(crate) info: BackendInfo,
    /// Whether products go to tensor cores, in bfloat16.
    pub(crate) tensor_cores: bool,
    pub(crate) buffers: Vec<Memory>,
    /// Each matrix's numbers and scales.
    pub(crate) matrices: Vec<[Memory; 2]>,
    /// If present, kernels are not run, and their CUDA source is noted here.
    pub(crate) sources: Option<Mutex<Vec<Result<String>>>>,
    pub(crate) tuning: Tuning,
    pub(crate) tuning_folder: PathBuf,
    pub(crate) chosen: Mutex<HashMap<u64, usize>>,
}

pub(crate) fn fault(error: impl std::fmt::Display) -> BackendError {
    BackendError::Device(format!("CubeCL: {error}"))
}

impl<R: Runtime> Cube<R> {
    pub(crate) fn new(client: ComputeClient<R>, info: BackendInfo, tensor_cores: bool) -> Self {
        let (tuning_folder, (buffers, matrices, chosen)) = (
            dirs::cache_dir()
                .unwrap_or_else(|| ".cache".into())
                .join("twinfer/tuning"),
            Default::default(),
        );
        Self {
            client,
            info,
            tensor_cores,
            buffers,
            matrices,
            sources: None,
            tuning: Tuning::Timed,
            tuning_folder,
            chosen,
        }
    }

    /// CubeCL panics on a request that no page can hold, and indexes words with 32 bits.
    fn words_for(&self, bytes: usize) -> Result<usize> {
        let most = Bytes(
            self.client
                .properties()
                .memory
                .max_page_size
                .min(4 * u64::from(u32::MAX)),
        );
        let (size, cause) = (
            Bytes(bytes as u64),
            format!("a buffer of {} has at most {most}", self.info.device),
        );
        if size > most {
            Err(BackendError::OutOfMemory { size, cause })
        } else {
            Ok(bytes.div_ceil(4).max(1))
        }
    }

    /// Memory that holds anything.
    pub(crate) fn empty(&self, words: usize) -> Result<Memory> {
        self.words_for(4 * words).map(|words| Memory {
            handle: self.client.empty(4 * words),
            words,
        })
    }

    fn filled(&self, mut bytes: Vec<u8>) -> Result<Memory> {
        let words = self.words_for(bytes.len())?;
        bytes.resize(4 * words, 0);
        Ok(Memory {
            handle: self
                .client
                .create(cubecl::bytes::Bytes::from_bytes_vec(bytes)),
            words,
        })
    }
}

impl<R: Runtime> Backend for Cube<R> {
    fn info(&self) -> BackendInfo {
        self.info.clone()
    }

    fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        let memory = self.empty(bytes.div_ceil(4))?;
        self.copy(None, &memory, 0);
        self.buffers.push(memory);
        Ok(Buffer(self.buffers.len() - 1))
    }

    fn load(&mut self, matrix: &HostMatrix) -> Result<Matrix> {
        let (shape, width) = (matrix.shape, matrix.shape.dtype().width());
        if shape.block.is_some_and(|[_, columns]| columns < 4) {
            return Err(BackendError::Unsupported(
                "an FP8 matrix is cut inside a word".into(),
            ));
        }
        let pitch = shape.columns.next_multiple_of(DEPTH) * width;
        let mut padded = vec![0; shape.stack * shape.rows * pitch];
        padded
            .chunks_mut(pitch)
            .enumerate()
            .for_each(|(row, out)| out[..shape.columns * width].copy_from_slice(matrix.row(row)));
        self.matrices.push([
            self.filled(padded)?,
            self.filled(bytemuck::cast_slice(matrix.scales).into())?,
        ]);
        Ok(Matrix {
            id: self.matrices.len() - 1,
            shape,
        })
    }

    /// It writes whole words, the last padded with zeros.
    fn write_at(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.filled(bytes.into())
            .map(|staged| self.copy(Some(&staged), &self.buffers[buffer.0], offset / 4))
    }

    fn read(&mut self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // After a launch has failed, a read would succeed with stale data.
        self.client.flush().map_err(fault)?;
        let Memory { handle, words } = self.buffers[buffer.0].clone();
        let (start, end) = (
            offset / 256 * 256,
            (offset + bytes.len()).max(offset + 1).next_multiple_of(4),
        );
        let part = self
            .client
            .read_one(
                handle
                    .offset_start(start as u64)
                    .offset_end((4 * words - end) as u64),
            )
            .map_err(fault)?;
        bytes.copy_from_slice(&part[offset - start..][..bytes.len()]);
        Ok(())
    }

    fn run(&mut self, calls: &[Call]) -> Result<()> {
        calls.iter().try_for_each(|call| self.launch(call))
    }

    /// The first pass compiles the kernels.
    fn time(&mut self, calls: &[Call]) -> Result<Duration> {
        self.run(calls)?;
        cubecl::future::block_on(self.client.sync()).map_err(fault)?;
        let (ran, profile) = self
            .client
            .profile(
                || calls.iter().try_for_each(|call| self.launch(call)),
                "calls",
            )
            .map_err(fault)?;
        ran.map(|()| cubecl::future::block_on(profile.into_future()).duration())
    }
}

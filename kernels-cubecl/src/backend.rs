//! The [`Backend`] over a CubeCL device.

use std::sync::Arc;
use std::time::Duration;

use cubecl::prelude::*;
use twinfer_model::Bytes;
use twinfer_model::backend::{
    Backend, BackendError, BackendInfo, Buffer, Call, ExtendedCall, HostMatrix, Matrix,
    QuantizedMatrix, Result, lower,
};

use crate::device::{CubeDevice, PackedMatrix};
use crate::error::fault;
use crate::kernels::packing::{Packing, WORD_BYTES};
use crate::kernels::tiles::PADDED_COLUMNS;
use crate::launches::{self, tower};

/// A read begins at a multiple of this, the coarsest alignment that Vulkan lets a device ask of a buffer's offset.
const READ_ALIGNMENT: usize = 256;
/// A longer write goes in pieces, since the memory that it is staged in is kept.
const MAX_STAGED_BYTES: usize = 16 << 20;

impl<R: Runtime> Backend for CubeDevice<R> {
    fn info(&self) -> BackendInfo {
        let failed = self.failed_trials.lock().expect("no holder panics");
        let mut info = self.info.clone();
        info.failed_trials = failed.iter().map(|op| format!("{op:?}")).collect();
        info
    }

    fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        self.require_room(Bytes(bytes as u64))?;
        let buffer = self.uninitialized(bytes.div_ceil(WORD_BYTES))?;
        launches::clear(self, &buffer);
        self.buffers.push(buffer);
        Ok(Buffer(self.buffers.len() - 1))
    }

    fn load(&mut self, matrix: &HostMatrix) -> Result<Matrix> {
        let shape = matrix.shape;
        let per_word = Packing::of_weights(shape.dtype())?.per_word();
        if shape.block.is_some_and(|[_, columns]| columns < per_word) {
            return Err(BackendError::Unsupported(
                "an FP8 matrix is cut inside a word".into(),
            ));
        }
        self.require_room(shape.size())?;
        let packed = PackedMatrix {
            numbers: self.filled(padded_rows(matrix))?,
            scales: self.filled(bytemuck::cast_slice(matrix.scales).into())?,
            is_quantized: false,
        };
        Ok(self.add_matrix(packed, shape))
    }

    fn load_quantized(&mut self, matrix: &Arc<QuantizedMatrix>) -> Result<Matrix> {
        self.require_room(matrix.size())?;
        let packed = PackedMatrix {
            numbers: self.filled(matrix.data().into())?,
            scales: self.filled(bytemuck::cast_slice(&matrix.band_table()).into())?,
            is_quantized: true,
        };
        Ok(self.add_matrix(packed, matrix.shape()))
    }

    fn reads_quantized(&self) -> bool {
        true
    }

    /// Whole words are written, the last padded with zeros.
    fn write_at(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        for (index, piece) in bytes.chunks(MAX_STAGED_BYTES).enumerate() {
            let first_word = (offset + index * MAX_STAGED_BYTES) / WORD_BYTES;
            let staged = self.staged(piece)?;
            launches::copy(self, &staged, &self.buffers[buffer.0], first_word);
        }
        Ok(())
    }

    fn read(&mut self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // After a launch has failed, a read would succeed with stale data.
        self.client.flush().map_err(fault)?;
        let buffer = self.buffers[buffer.0].clone();
        let start = offset / READ_ALIGNMENT * READ_ALIGNMENT;
        let end = (offset + bytes.len().max(1)).next_multiple_of(WORD_BYTES);
        let bytes_after_end = buffer.words * WORD_BYTES - end;
        let range = buffer
            .handle
            .offset_start(start as u64)
            .offset_end(bytes_after_end as u64);
        let read = self.client.read_one(range).map_err(fault)?;
        bytes.copy_from_slice(&read[offset - start..][..bytes.len()]);
        Ok(())
    }

    fn run(&mut self, calls: &[Call]) -> Result<()> {
        launches::launch_calls(self, calls)
    }

    fn run_extended(&mut self, call: &ExtendedCall) -> Result<()> {
        match call {
            _ if call.rows() == 0 => Ok(()),
            ExtendedCall::AddBias(call) => tower::add_bias(self, call),
            ExtendedCall::LayerNorm(call) => tower::layer_norm(self, call),
            ExtendedCall::Rotate(call) => tower::rotate(self, call),
            ExtendedCall::FullAttention(call) => tower::full_attention(self, call),
            _ => lower(self, call),
        }
    }

    /// CubeCL compiles a kernel only as it launches it. So every call is launched, but on stand-ins for the buffers:
    /// a few zeros each, outside which the kernels' bounds checks read zeros and write nothing.
    fn warm_up(&mut self, steps: &[Vec<Call>]) -> Result<()> {
        let mut calls = steps.concat();
        calls.retain(|call| !matches!(call, Call::AllReduce(_)));
        launches::tune_products(self, &calls)?;

        let stand_ins = self.buffers.iter().map(|_| self.filled(Vec::new()));
        let stand_ins = stand_ins.collect::<Result<_>>()?;
        let buffers = std::mem::replace(&mut self.buffers, stand_ins);
        self.has_stand_ins = true;
        let launched = launches::launch_calls(self, &calls);
        self.has_stand_ins = false;
        self.buffers = buffers;
        launched.and_then(|()| self.synchronize())
    }

    /// The calls run more than once, since the first pass compiles the kernels.
    fn time(&mut self, calls: &[Call]) -> Result<Duration> {
        self.run(calls)?;
        self.device_time(|| launches::launch_calls(self, calls))
    }

    fn free_memory(&mut self) -> Option<Bytes> {
        self.free_bytes()
    }
}

/// The numbers of a matrix, with each row padded with zeros to whole steps of the GEMM kernels.
fn padded_rows(matrix: &HostMatrix) -> Vec<u8> {
    let shape = matrix.shape;
    let pitch = shape.columns.next_multiple_of(PADDED_COLUMNS) * shape.dtype().width();
    let mut padded = vec![0; shape.stack * shape.rows * pitch];
    for (index, out) in padded.chunks_mut(pitch).enumerate() {
        let row = matrix.row(index);
        out[..row.len()].copy_from_slice(row);
    }
    padded
}

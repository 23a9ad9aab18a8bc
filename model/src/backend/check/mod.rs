//! Checks a backend's arguments before any kernel runs, so that safe code cannot make a kernel leave its buffers.
//!
//! The checks come in two stages, and both refuse with [`BackendError::InvalidCall`](super::BackendError::InvalidCall).
//!
//! 1. A [`CallChecker`] needs only the sizes of buffers, so it suits any device. It checks that buffers and matrices
//!    exist, that formats and widths agree, that every view lies in its buffer, and that a call writes to no buffer
//!    that it also names elsewhere. It costs O(calls).
//! 2. A [`TableChecker`] checks the indices that kernels read from memory: the [`Tables`](super::Tables) and the rows
//!    to select. It suits a backend whose buffers the host can read, and costs O(calls + rows + blocks) and a sort of
//!    the places that are written.
//!
//! # In a backend
//!
//! Keep one [`CallChecker`] beside the buffers, and begin each method with its check:
//!
//! | Method | First | Once the device has succeeded |
//! |---|---|---|
//! | `alloc` | | return [`CallChecker::add_buffer`] |
//! | `load` | [`CallChecker::check_load`] | return [`CallChecker::add_matrix`] |
//! | `load_quantized` | | return [`CallChecker::add_matrix`] |
//! | `write_at` | [`CallChecker::check_write`] | |
//! | `read` | [`CallChecker::check_read`] | |
//! | `run`, `time`, `capture` | [`CallChecker::check_calls`] | |
//! | `run_extended` | [`CallChecker::check_extended`] | |
//!
//! `check_calls` returns the [`TableChecker`]. Ask that just before each call runs, since an earlier call of the list
//! may have overwritten a table, and skip a call that has no [rows](super::Call::rows). A GPU backend drops it, since
//! reading the tables back would stall the device; a wrong block number then still reaches the GPU.
//!
//! ```
//! use twinfer_model::Dtype;
//! use twinfer_model::backend::check::CallChecker;
//! use twinfer_model::backend::{Argmax, Call, View};
//!
//! let mut checker = CallChecker::new(Dtype::F32);
//! let logits = View::new(checker.add_buffer(400), Dtype::F32, 100);
//! let out = checker.add_buffer(8);
//! let error = checker.check_calls(&[Call::Argmax(Argmax { logits, out, rows: 2 })]).unwrap_err();
//! assert_eq!(
//!     error.to_string(),
//!     "invalid call 0 (Argmax): `logits` needs 800 bytes, but buffer 0 has 400"
//! );
//! ```

mod allocations;
mod contents;
mod extended;
mod fault;
mod operands;
mod shapes;

use allocations::AllocatedSizes;
pub use contents::TableChecker;
use fault::{Checked, ensure};

use super::call::Call;
use super::error::Result;
use super::extended::ExtendedCall;
use super::tensor::{Buffer, HostMatrix, Matrix, MatrixShape};
use crate::Dtype;

/// The most rows, and the most columns, that share a scale.
const MAX_SCALE_BLOCK: usize = 128;

/// What the offset of a write is a multiple of.
const WRITE_ALIGNMENT: usize = 4;

/// Knows what a backend has allocated, and checks arguments against that.
#[derive(Clone, Debug)]
pub struct CallChecker {
    allocations: AllocatedSizes,
}

impl CallChecker {
    /// For a backend that stores activations in this format, and has allocated nothing yet.
    pub fn new(activations: Dtype) -> Self {
        let allocations = AllocatedSizes {
            activations,
            buffer_bytes: Vec::new(),
            matrices: Vec::new(),
        };
        Self { allocations }
    }

    /// Records a new buffer. Buffers are numbered from 0.
    pub fn add_buffer(&mut self, bytes: usize) -> Buffer {
        self.allocations.buffer_bytes.push(bytes);
        Buffer(self.allocations.buffer_bytes.len() - 1)
    }

    /// Records new weights, which have passed [`CallChecker::check_load`]. Matrices are numbered from 0.
    pub fn add_matrix(&mut self, shape: MatrixShape) -> Matrix {
        self.allocations.matrices.push(shape);
        let id = self.allocations.matrices.len() - 1;
        Matrix { id, shape }
    }

    /// Checks that weights have a valid shape, and all the numbers and scales that the shape calls for.
    pub fn check_load(&self, matrix: &HostMatrix) -> Result<()> {
        host_matrix(matrix).map_err(|fault| fault.in_method("load"))
    }

    /// Checks that a write of `length` bytes is aligned and stays within its buffer.
    pub fn check_write(&self, buffer: Buffer, offset: usize, length: usize) -> Result<()> {
        let check = || {
            ensure!(
                offset.is_multiple_of(WRITE_ALIGNMENT),
                "`offset` is {offset}, which is no multiple of {WRITE_ALIGNMENT}"
            );
            self.copy(buffer, offset, length)
        };
        check().map_err(|fault| fault.in_method("write_at"))
    }

    /// Checks that a read of `length` bytes stays within its buffer.
    pub fn check_read(&self, buffer: Buffer, offset: usize, length: usize) -> Result<()> {
        self.copy(buffer, offset, length)
            .map_err(|fault| fault.in_method("read"))
    }

    /// Checks all that the calls themselves say, and returns what checks the indices that they read from memory.
    pub fn check_calls<'a>(&'a self, calls: &'a [Call]) -> Result<TableChecker<'a>> {
        for (index, call) in calls.iter().enumerate() {
            shapes::check(&self.allocations, call).map_err(|fault| fault.in_call(index, call))?;
        }
        Ok(TableChecker::new(&self.allocations, calls))
    }

    /// The same for a call that [`Call`] lacks, none of which reads indices.
    pub fn check_extended(&self, call: &ExtendedCall) -> Result<()> {
        extended::check(&self.allocations, call).map_err(|fault| fault.in_method("run_extended"))
    }

    fn copy(&self, buffer: Buffer, offset: usize, length: usize) -> Checked {
        let end = offset.saturating_add(length);
        self.allocations.holds("bytes", buffer, end)
    }
}

fn host_matrix(matrix: &HostMatrix) -> Checked {
    let shape = matrix.shape;
    ensure!(
        shape.stack > 0 && shape.rows > 0 && shape.columns > 0,
        "`shape` is empty: {shape:?}"
    );
    for side in shape.block.into_iter().flatten() {
        ensure!(
            side.is_power_of_two() && side <= MAX_SCALE_BLOCK,
            "`shape.block` has a side of {side}, which is no power of two up to {MAX_SCALE_BLOCK}"
        );
    }
    let data_bytes = fault::product([
        shape.stack,
        shape.rows,
        shape.columns,
        shape.dtype().width(),
    ]);
    ensure!(
        data_bytes <= matrix.data.len(),
        "`data` has {} bytes, but the shape needs {data_bytes}",
        matrix.data.len()
    );
    let scale_count = fault::product(shape.scales());
    ensure!(
        scale_count <= matrix.scales.len(),
        "`scales` has {} numbers, but the shape needs {scale_count}",
        matrix.scales.len()
    );
    Ok(())
}

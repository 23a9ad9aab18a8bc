//! Where a backend's buffers, weights and scratch memory lie on its device.

use std::collections::HashSet;

use twinfer_model::backend::{Buffer, Matrix, MatrixShape, Result};

use crate::arguments::Address;
use crate::device::CudaDevice;

/// Regions of scratch memory are aligned as CUDA aligns an allocation.
const SCRATCH_ALIGNMENT: usize = 256;
/// Bytes of this value make NaN in every format, so a read of scratch memory that nothing wrote shows in the result.
const NAN_BYTE: u8 = 0xff;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DeviceRange {
    pub(crate) start: Address,
    pub(crate) bytes: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DeviceMatrix {
    pub(crate) numbers: Address,
    /// Null for bfloat16 weights, and the band table of quantised ones.
    pub(crate) scales: Address,
    pub(crate) is_quantized: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Allocations {
    buffers: Vec<DeviceRange>,
    /// The buffers whose content a fused kernel need not store.
    temporaries: HashSet<usize>,
    pub(crate) matrices: Vec<DeviceMatrix>,
    /// For what one call's kernels hand each other.
    pub(crate) call_scratch: Scratch<NAN_BYTE>,
    /// For one matrix product's rounded input, and the sums of its splits.
    pub(crate) product_scratch: Scratch<NAN_BYTE>,
    pub(crate) counters: Scratch<0>,
}

impl Allocations {
    /// A buffer of zeros.
    pub(crate) fn add_buffer(
        &mut self,
        device: &mut dyn CudaDevice,
        bytes: usize,
    ) -> Result<Buffer> {
        let start = device.alloc(bytes.max(1), 0)?;
        self.buffers.push(DeviceRange { start, bytes });
        Ok(Buffer(self.buffers.len() - 1))
    }

    pub(crate) fn add_matrix(&mut self, matrix: DeviceMatrix, shape: MatrixShape) -> Matrix {
        self.matrices.push(matrix);
        let id = self.matrices.len() - 1;
        Matrix { id, shape }
    }

    pub(crate) fn mark_temporary(&mut self, buffer: Buffer) {
        self.temporaries.insert(buffer.0);
    }

    pub(crate) fn is_temporary(&self, buffer: Buffer) -> bool {
        self.temporaries.contains(&buffer.0)
    }

    pub(crate) fn bytes(&self, buffer: Buffer) -> usize {
        self.buffers[buffer.0].bytes
    }

    pub(crate) fn address(&self, buffer: Buffer) -> Address {
        self.buffers[buffer.0].start
    }

    /// Where a copy of `length` bytes begins.
    pub(crate) fn copy_address(&self, buffer: Buffer, offset: usize, length: usize) -> Address {
        let DeviceRange { start, bytes } = self.buffers[buffer.0];
        assert!(offset + length <= bytes, "a copy stays within its buffer");
        start.plus(offset)
    }

    /// Makes room for the largest requests that `other` has had.
    pub(crate) fn reserve_scratch_of(
        &mut self,
        other: &Self,
        device: &mut dyn CudaDevice,
    ) -> Result<()> {
        self.call_scratch
            .regions(device, [other.call_scratch.largest_request])?;
        self.product_scratch
            .regions(device, [other.product_scratch.largest_request])?;
        self.counters
            .regions(device, [other.counters.largest_request])?;
        Ok(())
    }
}

/// Memory that begins with `FILL` in every byte, and that each request reuses. An outgrown range is never freed, since
/// graphs may use it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scratch<const FILL: u8> {
    range: DeviceRange,
    largest_request: usize,
}

impl<const FILL: u8> Scratch<FILL> {
    /// The memory in use now.
    pub(crate) fn range(&self) -> DeviceRange {
        self.range
    }

    /// Regions with these sizes in bytes.
    pub(crate) fn regions<const N: usize>(
        &mut self,
        device: &mut dyn CudaDevice,
        sizes: [usize; N],
    ) -> Result<[Address; N]> {
        let sizes = sizes.map(|size| size.next_multiple_of(SCRATCH_ALIGNMENT));
        let needed: usize = sizes.iter().sum();
        self.largest_request = self.largest_request.max(needed);
        if needed > self.range.bytes {
            let bytes = needed.max(2 * self.range.bytes);
            let start = device.alloc(bytes, FILL)?;
            self.range = DeviceRange { start, bytes };
        }
        Ok(std::array::from_fn(|region| {
            self.range.start.plus(sizes[..region].iter().sum())
        }))
    }
}

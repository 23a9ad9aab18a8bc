//! Buffers in host memory, behind the checks that make a CPU backend safe to call.

use std::sync::Arc;

use memmap2::MmapMut;
use twinfer_model::backend::check::CallChecker;
use twinfer_model::backend::{
    BackendError, Buffer, BufferAddress, Call, Column, ExtendedCall, HostMatrix, Matrix,
    QuantizedMatrix, Result, TableWords, Tables,
};
use twinfer_model::{Bytes, Dtype};

/// Zeroed, aligned memory that the system hands over only as it is touched. The length is rounded up to whole words.
pub fn pages(bytes: usize) -> Result<MmapMut> {
    let failed = |cause: String| BackendError::OutOfMemory {
        size: Bytes(bytes as u64),
        cause,
    };
    let length = bytes
        .max(1)
        .checked_next_multiple_of(size_of::<u32>())
        .ok_or_else(|| failed("the size overflows".into()))?;
    let memory = MmapMut::map_anon(length).map_err(|error| failed(error.to_string()))?;
    // Only a hint. Where the kernel grants it, there are far fewer page faults and TLB misses.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

/// The buffers of a CPU backend whose activations are float32.
///
/// The methods that return a [`Result`] take any arguments. The others are for kernels, and panic on a buffer or an
/// index that [`Arena::run`] would refuse.
pub struct Arena {
    /// A buffer is `None` while [`Arena::writing`] lends it out.
    buffers: Vec<Option<MmapMut>>,
    /// Shared, so that [`Arena::run`] can consult the checker while a kernel has the arena.
    checker: Arc<CallChecker>,
}

const APART: &str = "a call's outputs are apart from its inputs";

impl Default for Arena {
    fn default() -> Self {
        Self {
            buffers: Vec::new(),
            checker: Arc::new(CallChecker::new(Dtype::F32)),
        }
    }
}

impl Arena {
    /// A buffer of zeros.
    pub fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        self.buffers.push(Some(pages(bytes)?));
        Ok(Arc::make_mut(&mut self.checker).add_buffer(bytes))
    }

    /// Checks weights, and has `store` keep them. Ids count the matrices that were stored, from 0.
    pub fn load(
        &mut self,
        matrix: &HostMatrix,
        store: impl FnOnce() -> Result<()>,
    ) -> Result<Matrix> {
        self.checker.check_load(matrix)?;
        store()?;
        Ok(Arc::make_mut(&mut self.checker).add_matrix(matrix.shape))
    }

    /// Gives the next id to quantised weights, which are valid as they are made. The caller keeps them.
    pub fn add_quantized(&mut self, matrix: &QuantizedMatrix) -> Matrix {
        Arc::make_mut(&mut self.checker).add_matrix(matrix.shape())
    }

    /// Copies into a buffer.
    pub fn write(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.checker.check_write(buffer, offset, bytes.len())?;
        self.get_mut(buffer)[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    /// Where a buffer lies.
    #[expect(unsafe_code)]
    pub fn address_of(&mut self, buffer: Buffer) -> BufferAddress {
        let start = self.get_mut::<u8>(buffer).as_mut_ptr();
        // SAFETY: a buffer is a mapping of its own, which is never moved, and is kept until the arena is dropped.
        unsafe { BufferAddress::new(start as u64, None) }
    }

    /// Copies from a buffer.
    pub fn read(&self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.checker.check_read(buffer, offset, bytes.len())?;
        bytes.copy_from_slice(&self.get(buffer)[offset..][..bytes.len()]);
        Ok(())
    }

    /// Gives `kernel` each call that has rows to compute, once the call has passed every
    /// [check](twinfer_model::backend::check). A bad shape anywhere in the list stops all of it. A bad index in a
    /// table stops the list at the call that would follow the index.
    pub fn run(
        &mut self,
        calls: &[Call],
        mut kernel: impl FnMut(&mut Self, &Call) -> Result<()>,
    ) -> Result<()> {
        let checker = Arc::clone(&self.checker);
        let mut tables = checker.check_calls(calls)?;
        for (index, call) in calls.iter().enumerate() {
            tables.check(index, |buffer| self.get(buffer))?;
            if call.rows() > 0 {
                kernel(self, call)?;
            }
        }
        Ok(())
    }

    /// Checks a call that [`Call`] lacks, before a kernel is given it.
    pub fn check_extended(&self, call: &ExtendedCall) -> Result<()> {
        self.checker.check_extended(call)
    }

    /// The content of a buffer.
    #[inline]
    pub fn get<T: bytemuck::Pod>(&self, buffer: Buffer) -> &[T] {
        bytemuck::cast_slice(self.buffers[buffer.0].as_ref().expect(APART))
    }

    /// The content of a buffer, to change.
    pub(crate) fn get_mut<T: bytemuck::Pod>(&mut self, buffer: Buffer) -> &mut [T] {
        bytemuck::cast_slice_mut(self.buffers[buffer.0].as_mut().expect(APART))
    }

    /// The word of one record in a column.
    #[inline]
    pub fn index(&self, column: Column, record: usize) -> usize {
        self.get::<u32>(column.buffer)[record * column.stride + column.offset] as usize
    }

    /// The content of the tables.
    #[inline]
    pub fn tables(&self, tables: &Tables) -> TableWords<'_> {
        TableWords::new(tables, |buffer| self.get(buffer))
    }

    /// Lends `work` some buffers for writing, and the rest for reading.
    pub fn writing<const N: usize>(
        &mut self,
        outputs: [Buffer; N],
        work: impl FnOnce(&Self, [&mut [u8]; N]),
    ) {
        let mut lent = outputs.map(|buffer| self.buffers[buffer.0].take().expect(APART));
        work(self, lent.each_mut().map(|memory| &mut memory[..]));
        for (buffer, memory) in outputs.into_iter().zip(lent) {
            self.buffers[buffer.0] = Some(memory);
        }
    }
}

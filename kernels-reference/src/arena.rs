//! Buffers in host memory, for the backends that run on the CPU.

use memmap2::MmapMut;
use twinfer_model::Bytes;
use twinfer_model::backend::{BackendError, Buffer, Column, Result, TableWords, Tables};

/// Zeroed, aligned memory that the system hands over only as it is touched.
pub fn pages(bytes: usize) -> Result<MmapMut> {
    let failed = |error: std::io::Error| BackendError::OutOfMemory {
        size: Bytes(bytes as u64),
        cause: error.to_string(),
    };
    let memory = MmapMut::map_anon(bytes.max(1).next_multiple_of(4)).map_err(failed)?;
    // Only a hint. Where the kernel grants it, there are far fewer page faults and TLB misses.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

/// The buffers of a CPU backend.
#[derive(Default)]
pub struct Arena {
    /// A buffer is away while a call writes to it.
    buffers: Vec<Option<MmapMut>>,
}

const APART: &str = "a call's outputs are apart from its inputs";

impl Arena {
    /// A buffer of zeros.
    pub fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        self.buffers.push(Some(pages(bytes)?));
        Ok(Buffer(self.buffers.len() - 1))
    }

    /// The content of a buffer.
    pub fn get<T: bytemuck::Pod>(&self, buffer: Buffer) -> &[T] {
        bytemuck::cast_slice(self.buffers[buffer.0].as_ref().expect(APART))
    }

    /// The content of a buffer, to change.
    pub fn get_mut<T: bytemuck::Pod>(&mut self, buffer: Buffer) -> &mut [T] {
        bytemuck::cast_slice_mut(self.buffers[buffer.0].as_mut().expect(APART))
    }

    /// Copies into a buffer.
    pub fn write(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) {
        self.get_mut(buffer)[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Copies from a buffer.
    pub fn read(&self, buffer: Buffer, offset: usize, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self.get(buffer)[offset..][..bytes.len()]);
    }

    /// The word of one record in a column.
    pub fn index(&self, column: Column, record: usize) -> usize {
        self.get::<u32>(column.buffer)[record * column.stride + column.offset] as usize
    }

    /// The content of the tables.
    pub fn tables(&self, tables: &Tables) -> TableWords<'_> {
        TableWords::new(tables, |buffer| self.get(buffer))
    }

    /// Lends some buffers for writing, and the rest for reading.
    pub fn writing<const N: usize>(
        &mut self,
        outputs: [Buffer; N],
        work: impl FnOnce(&Self, [&mut [u8]; N]),
    ) {
        let mut lent = outputs.map(|buffer| self.buffers[buffer.0].take().expect(APART));
        work(self, lent.each_mut().map(|memory| &mut memory[..]));
        outputs
            .into_iter()
            .zip(lent)
            .for_each(|(buffer, memory)| self.buffers[buffer.0] = Some(memory));
    }
}

//! Where a buffer lies, for a transfer engine that reads and writes it without its backend.

/// The start of a buffer, in the memory of the host or of a CUDA device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferAddress {
    start: u64,
    gpu: Option<u32>,
}

impl BufferAddress {
    /// `gpu` is the CUDA device's ordinal, or `None` for the host's memory.
    ///
    /// # Safety
    /// The whole buffer must stay there for as long as its backend lives. Other threads, or a network card, will read
    /// and write those of its bytes that no running call uses.
    #[expect(unsafe_code, reason = "a wrong address would be written to")]
    pub unsafe fn new(start: u64, gpu: Option<u32>) -> Self {
        Self { start, gpu }
    }

    /// The address of the buffer's first byte.
    pub fn start(&self) -> u64 {
        self.start
    }

    /// The CUDA device that has the buffer, unless the host has.
    pub fn gpu(&self) -> Option<u32> {
        self.gpu
    }
}

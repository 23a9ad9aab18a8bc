//! Sizes and limits of NVIDIA GPUs, most from the technical specifications in the CUDA C++ Programming Guide.

/// Threads in a warp.
pub(crate) const WARP_SIZE: usize = 32;
pub(crate) const MAX_THREADS_PER_BLOCK: usize = 1024;
/// The widest load or store of one thread. Its address must be a multiple of this.
pub(crate) const VECTOR_BYTES: usize = 16;
/// Numbers that a thread moves at once: one such access of bfloat16, or two of float32.
pub(crate) const VECTOR_LEN: usize = 8;

/// The H100 SXM, of compute capability 9.0.
pub(crate) mod h100 {
    /// NVRTC's name for it. The `a` adds the instructions that only this architecture has, such as `wgmma`.
    pub(crate) const ARCHITECTURE: &str = "sm_90a";
    /// Streaming multiprocessors (SMs).
    pub(crate) const MULTIPROCESSORS: usize = 132;
    pub(crate) const MAX_WARPS_PER_SM: usize = 64;
    pub(crate) const MAX_BLOCKS_PER_SM: usize = 32;
    pub(crate) const REGISTERS_PER_SM: usize = 65_536;
    /// An SM's registers are split evenly among its partitions, and a warp takes all of its own from one.
    pub(crate) const PARTITIONS_PER_SM: usize = 4;
    /// A warp is given registers this many at a time.
    pub(crate) const REGISTER_ALLOCATION_UNIT: usize = 256;
    pub(crate) const SHARED_BYTES_PER_SM: usize = 228 * 1024;
    /// The shared memory that CUDA takes for each block, beyond what the block uses.
    pub(crate) const RESERVED_SHARED_BYTES_PER_BLOCK: usize = 1024;
    pub(crate) const MAX_SHARED_BYTES_PER_BLOCK: usize =
        SHARED_BYTES_PER_SM - RESERVED_SHARED_BYTES_PER_BLOCK;
}

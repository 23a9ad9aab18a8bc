//! Hand-written CUDA kernels as a [`Backend`](twinfer_model::backend::Backend). The same sources and the same launches
//! run on a GPU, compiled by NVRTC, or on the CPU, compiled by g++ against an [`Emulator`].
#![allow(
    unsafe_code,
    reason = "the driver, NVRTC and the emulator are C interfaces"
)]

mod arguments;
mod backend;
mod device;
mod emulator;
mod gpu;
mod launches;
mod nccl;
mod nvrtc;
mod resources;
mod sources;
mod trials;

pub use backend::Cuda;
pub use emulator::Emulator;
pub use nvrtc::{Compiled, compile_for};
pub use resources::Resources;
pub use sources::Module;
pub use trials::Wgmma;

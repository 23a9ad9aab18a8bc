//! The operations in CubeCL, as a [`Backend`](twinfer_model::backend::Backend) on its CUDA runtime or on wgpu.
//! Activations are stored in float32. Weights, caches and states are packed into `u32` words, since not every Vulkan
//! device has narrow types.
#![allow(
    unsafe_code,
    reason = "CubeCL trusts the length that it is told a buffer has"
)]

mod backend;
mod kernels;
mod launches;
mod open;
mod tuning;

pub use open::{cuda_sources, open, open_on_vulkan};
pub use tuning::Tuning;

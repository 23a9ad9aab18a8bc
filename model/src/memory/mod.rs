//! From a GPU's memory to a pool of blocks.
//!
//! [`MemoryPlan::new`] in `plan` is the place to start. It counts all but the cache in a [`Budget`], lets the rules of
//! `vllm` or `sglang` say what the cache gets, and divides that into blocks. `capacity` says how many requests fit.

mod activations;
mod budget;
mod capacity;
mod device;
mod host_tier;
mod plan;
mod sglang;
mod vllm;
mod weights;

pub use budget::Budget;
pub use capacity::{Fit, Limit};
pub use device::DeviceMemory;
pub use plan::MemoryPlan;
pub use weights::WeightBytes;

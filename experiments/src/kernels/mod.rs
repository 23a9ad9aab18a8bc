//! Tools for kernel developers: [`check`] holds backends to the reference, [`bench()`] times them, and [`resources`]
//! shows what the CUDA kernels take of a GPU.

mod all_reduce;
mod bench;
mod check;
mod outcome;
mod resources;
mod selection;

pub use bench::{BackendTimes, BenchSizes, KernelBench, TimedOp, bench};
pub use check::check;
pub use outcome::CheckOutcome;
pub use resources::{OpResources, resources};
pub use selection::Selection;

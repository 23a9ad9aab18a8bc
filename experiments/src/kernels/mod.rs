//! Tools for kernel developers: [`check()`] holds backends to the reference, and [`bench()`] times them. With no GPU,
//! [`resources()`] shows what the CUDA kernels take of one, [`decode_launches`] counts them, and [`compile()`] compiles
//! them all.

mod all_reduce;
mod bench;
mod benchmarks;
mod best_logit;
mod check;
mod checker;
mod checks;
mod child;
mod compile;
mod dry_run;
mod fallback;
mod launches;
mod outcome;
mod published;
mod resources;
mod selection;
mod whole_model;

pub use bench::{BackendTimes, BenchSizes, KernelBench, TimedOp, Untimed, bench};
pub(crate) use check::OUTCOMES_FILE;
pub use check::check;
pub(crate) use check::check_with;
pub(crate) use child::{ChildCommand, serve_checks};
pub use compile::{Compilation, CompileTargets, CompiledModule, compile};
pub use launches::{DecodeLaunches, decode_launches};
pub use outcome::CheckOutcome;
pub use resources::{OpResources, resources, resources_with};
pub use selection::Selection;

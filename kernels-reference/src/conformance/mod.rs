//! The cases that every backend must pass. A [`Case`] sets its calls up on a backend, from seeded data and with its
//! outputs poisoned, and [`compare`] holds two backends' results to each other.

mod benchmarks;
mod case;
mod compare;
mod fixtures;
mod harness;
mod output;
mod suite;

pub use benchmarks::{benchmarks, fused_benchmarks};
pub use case::Case;
pub use compare::{Verdict, compare, worst_row_error};
pub use output::Output;
pub use suite::{fused_suite, quantized_suite, suite, tower_suite, wgmma_suite};

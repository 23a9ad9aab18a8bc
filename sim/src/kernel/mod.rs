//! The time of one kernel: the [`Work`] that an operation asks for, and the [`KernelModel`] that turns work into time.

mod fit;
mod grid;
mod kernel_model;
mod roofline;
mod work;

pub use fit::Timing;
pub use kernel_model::KernelModel;
pub(crate) use kernel_model::unmeasured_micros;
pub use work::Kernel;
pub(crate) use work::{Work, transfer_micros};

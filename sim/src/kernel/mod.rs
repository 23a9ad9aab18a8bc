//! The time of one kernel: the [`Work`] that an operation asks for, and the [`KernelModel`] that turns work into time.

mod adjust;
mod choice;
mod decode_curve;
mod fit;
mod grid;
mod kernel_model;
mod kind;
mod roofline;
mod work;

pub(crate) use choice::{choose_model, micros_alone};
pub(crate) use decode_curve::{Contexts, DecodeCurve};
pub use fit::{OperationTiming, Timing};
pub use kernel_model::KernelModel;
pub use kind::Kernel;
pub(crate) use work::{Work, transfer_micros};

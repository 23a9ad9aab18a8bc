//! From operations to time.

mod cost_model;
mod fit;
mod grid;
mod kernel_model;
mod kernels;
mod pass_cost;
mod roofline;
mod time_breakdown;
mod work;

pub use cost_model::{CostModel, StepPrice};
pub use fit::Timing;
pub use kernel_model::KernelModel;
pub use time_breakdown::TimeBreakdown;
pub(crate) use time_breakdown::TimeCategory;
pub use work::Kernel;

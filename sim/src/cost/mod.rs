//! The time of a whole step: the sum of its kernels, and the engine's overheads.

mod cost_model;
mod decode_step;
mod kernels;
mod overheads;
mod pass_cost;
mod time_breakdown;

pub use cost_model::{CostModel, StepPrice};
pub use time_breakdown::TimeBreakdown;
pub(crate) use time_breakdown::TimeCategory;

//! The simulator: a [`Profile`] says what a GPU's kernels take, a [`CostModel`] prices a step from its operations, and
//! a [`Simulation`] drives a cluster of schedulers on a virtual clock.

mod acceptance;
mod cost;
mod device;
mod host;
mod link;
mod lockstep;
mod profile;
mod simulation;
mod worker_group;

pub use acceptance::acceptance_rates;
pub use cost::{CostModel, Kernel, KernelModel, StepPrice, TimeBreakdown, Timing};
pub use device::Device;
pub use host::Host;
pub use link::Links;
pub use profile::{Profile, ProfileError};
pub use simulation::Simulation;
pub use worker_group::WorkerGroup;

/// The same as [`KernelModel`].
#[deprecated(note = "use `KernelModel`")]
pub type Law = KernelModel;

/// The same as [`CostModel`].
#[deprecated(note = "use `CostModel`")]
pub type Pricer = CostModel;

/// The same as [`WorkerGroup`].
#[deprecated(note = "use `WorkerGroup`")]
pub type Side = WorkerGroup;

/// The same as [`TimeBreakdown`].
#[deprecated(note = "use `TimeBreakdown`")]
pub type Spent = TimeBreakdown;

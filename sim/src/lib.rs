//! The simulator: a [`Profile`] says what a GPU's kernels take, a [`Pricer`] prices a step from its operations, and
//! a [`Simulation`] drives a cluster of schedulers on a virtual clock.

mod acceptance;
mod cost;
mod device;
mod group;
mod host;
mod link;
mod profile;
mod side;
mod simulation;

pub use acceptance::acceptance_rates;
pub use cost::{Kernel, Law, Pricer, Spent, StepPrice, Timing};
pub use device::Device;
pub use host::Host;
pub use link::Links;
pub use profile::{Profile, ProfileError};
pub use side::Side;
pub use simulation::Simulation;

//! The simulator: a [`Profile`] says what a GPU's kernels take, a [`Pricer`] prices a step from its operations, and
//! [`simulate`] drives the scheduler on a virtual clock.

mod cost;
mod device;
mod event_loop;
mod profile;

pub use cost::{Kernel, Law, Pricer, StepPrice, Timing};
pub use device::Device;
pub use event_loop::simulate;
pub use profile::{Host, Profile, ProfileError};

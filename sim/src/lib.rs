//! The simulator. A [`Profile`] says what a GPU's kernels take, a [`CostModel`] prices a step from its operations, and
//! a [`Simulation`] drives a cluster of schedulers on a virtual clock.
//!
//! To follow a step through the source, start at [`Simulation::advance`]. That wakes the workers whose turn has come
//! (`lockstep.rs`). They ask their schedulers for a batch, draw its outcome (`sampling.rs`), and have their
//! [`WorkerGroup`] price it (`cost/`) and place it on the clock (`timeline.rs`). The copies that come with a plan
//! run beside the steps (`copies.rs`).

mod acceptance;
mod agenda;
mod copies;
mod copy_links;
mod cost;
mod device;
mod host;
mod kernel;
mod link;
mod lockstep;
mod messages;
mod profile;
mod sampling;
mod simulation;
mod speedup;
mod steps_in_flight;
mod timeline;
mod track_record;
mod version;
mod worker_group;

pub use acceptance::acceptance_rates;
pub use copy_links::StorageLink;
pub use cost::{CostModel, StepPrice, TimeBreakdown};
pub use device::{Arithmetic, Device};
pub use host::Host;
pub use kernel::{Kernel, KernelModel, OperationTiming, Timing};
pub use link::Links;
pub use profile::{Profile, ProfileError};
pub use simulation::Simulation;
pub use speedup::Speedup;
pub use track_record::{ErrorRanges, MeasuredGroup, TrackRecord};
pub use version::Slowdown;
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

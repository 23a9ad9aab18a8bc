//! What to run: a model, a GPU, one engine or two, a workload and an SLO.
//!
//! A [`ScenarioBuilder`] holds settings as a user gives them. It builds a [`Scenario`], in which every default is
//! filled in and every name is looked up. That in turn gives a [`Deployment`]: the model split over GPUs, with the
//! memory of each planned.

mod builder;
mod deployment;
mod document;
pub(crate) mod flags;
mod group;
mod hardware;
mod model;
mod registry;
mod report;
mod resolved;
mod sections;
mod slo;
mod workload;

pub use builder::ScenarioBuilder;
pub use deployment::Deployment;
pub(crate) use document::Document;
pub(crate) use group::RequestFit;
pub use group::{GroupPlan, GroupSettings};
pub use hardware::load_profile;
pub(crate) use model::check_model;
#[cfg(feature = "engine")]
pub(crate) use model::read_config;
pub use registry::Registry;
pub use resolved::Scenario;
pub(crate) use sections::{check_key, checked_setting};
pub use slo::Slo;
pub use twinfer_model::{Dtype, EngineSettings, GraphMode, MemoryPlan, ModelSpec, Preset};
pub use twinfer_sim::Profile;
pub use workload::{Length, WorkloadSettings};
pub(crate) use workload::{MAX_REQUESTS, MeanLengths};

//! What to run: a model, a GPU, one engine or two, a workload and an SLO.
//!
//! A [`ScenarioBuilder`] holds settings as a user gives them. It builds a [`Scenario`], in which every default is
//! filled in and every name is looked up. That in turn gives a [`Deployment`]: the model split over GPUs, with the
//! memory of each planned.

mod builder;
mod classes;
mod cures;
mod deployment;
mod distribution;
mod document;
mod factories;
pub(crate) mod flags;
mod group;
mod hardware;
mod key_check;
pub(crate) mod launch;
mod model;
pub(crate) mod plugins;
mod price;
mod refusals;
mod registry;
mod report;
mod resolved;
mod sections;
mod slo;
mod storage;
mod unused_keys;
mod workload;

pub use builder::ScenarioBuilder;
pub(crate) use classes::{Class, MAX_CLASSES, resolve_classes};
#[cfg(feature = "engine")]
pub(crate) use cures::Goal;
pub use deployment::Deployment;
pub use distribution::{Distribution, Length, Seconds};
pub(crate) use document::{Document, Rivals};
pub(crate) use group::RequestFit;
pub use group::{GroupPlan, GroupSettings};
pub use hardware::load_profile;
pub(crate) use hardware::{DEFAULT_GPU, GPU_TYPE_KEYS, find_profile};
pub(crate) use key_check::{check_engine_keys, check_key, checked_setting};
pub(crate) use model::{REVISION_KEY, check_model};
#[cfg(feature = "engine")]
pub(crate) use model::{config_of, gguf_in_place_of_config, read_config};
pub use registry::Registry;
pub use resolved::Scenario;
pub(crate) use sections::in_section;
pub use slo::Slo;
pub use twinfer_model::{Dtype, EngineSettings, GraphMode, MemoryPlan, ModelSpec, Preset};
pub use twinfer_sim::Profile;
pub(crate) use workload::{
    ALLOWED_IMAGES, ALLOWED_TOKENS, ALLOWED_TURNS, MAX_REQUESTS, MeanLengths,
};
pub use workload::{ClassSettings, TimeUnit, TraceInput, WorkloadSettings};

//! From typed results to what people read: the terminal's text, the JSON of `--json`, and the files of `--out`.
//!
//! There is a function for each kind of result. Each gives a [`Report`], and writes that result's files if it is given
//! an [`OutDir`].

mod blocks;
mod cache_plots;
mod charts;
mod commands;
mod copies;
mod explanation;
mod group_steps;
mod headline;
mod import;
#[cfg(feature = "engine")]
mod kernel_bench;
#[cfg(feature = "engine")]
mod kernel_check;
#[cfg(feature = "engine")]
mod kernel_resources;
mod lines;
#[cfg(feature = "engine")]
mod measured;
mod memory;
mod output;
mod page;
mod plan;
mod profile;
mod records;
mod replay;
pub(crate) mod rows;
mod run;
mod run_plots;
mod sizing;
mod speedups;
mod summary;
mod sweep;
mod sweep_curves;
mod sweep_differences;
mod sweep_figures;
mod sweep_infeasible;
mod sweep_labels;
mod sweep_plots;
mod sweep_tables;
mod table;
mod timeline;
mod validation;

pub use import::import;
#[cfg(feature = "engine")]
pub use kernel_bench::kernel_bench;
#[cfg(feature = "engine")]
pub use kernel_check::kernel_check;
#[cfg(feature = "engine")]
pub use kernel_resources::{kernel_compilation, kernel_resources, kernel_resources_and_launches};
#[cfg(feature = "engine")]
pub use measured::{bench, comparison, generation, measured_run};
#[cfg(feature = "engine")]
pub(crate) use measured::{comparison_page, measured_page};
pub use output::Report;
pub use plan::plan;
pub(crate) use plan::plan_page;
pub(crate) use profile::{fitted_profile_file, profile_keeping};
pub use profile::{fitted_profiles, profile};
pub(crate) use records::{request_rows, step_rows};
pub use replay::replay;
pub use run::simulation;
pub(crate) use run::simulation_page;
pub(crate) use sweep::sweep_page;
pub use sweep::{shard, sweep};
pub(crate) use sweep_figures::point_rows;
pub use validation::validation;
pub(crate) use validation::{validation_page, validation_rows};

pub use crate::out_dir::OutDir;
#[cfg(feature = "engine")]
pub(crate) use profile::profile_with_link;

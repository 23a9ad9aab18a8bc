//! The simulator against measured serving. Start from [`Measurements`].

mod bench_results;
mod bench_run;
mod case;
mod cross_validation;
mod files;
mod fit;
mod labels;
mod measurement;
mod measurements;
mod table;
mod track_record;
mod validation;

pub use fit::StartFrom;
pub use labels::UnknownLabel;
pub use measurement::{Metric, RowId};
pub use measurements::{FittedProfiles, Measurements};
pub(crate) use validation::Basis;
pub use validation::{Comparison, ErrorGroup, MetricErrors, Prediction, Validation, ValidationRow};

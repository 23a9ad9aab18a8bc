//! From the record stream of either twin to typed results: a [`Run`], with its [`Summary`] and its records.

mod collector;
mod ended;
mod roles;
mod run;
mod stats;
mod summary;
mod uncertainty;

pub(crate) use collector::Collector;
pub(crate) use ended::EndedRequests;
pub use roles::{RoleSummary, TransferSummary};
pub use run::{Keep, Run, StepRow};
pub use stats::Stats;
pub(crate) use stats::percentile;
pub use summary::Summary;
pub(crate) use summary::{FORMAT, describe_ending, name_of_limit};
pub use twinfer_model::Limit;
pub use twinfer_scheduler::{
    Emitted, Ending, Observer, Refusal, RequestRecord, StepRecord, TransferRecord,
};
pub use uncertainty::{Evidence, Grade, Interval};

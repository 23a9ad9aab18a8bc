//! From the record stream of either twin to typed results: a [`Run`], with its [`Summary`] and its records.

mod busy_time;
mod collector;
mod copies;
mod copy_tally;
mod fairness;
mod roles;
mod run;
mod stats;
mod summary;
mod tallies;
mod tally;
mod token_gaps;
mod uncertainty;
mod usage;

pub(crate) use collector::Collector;
pub(crate) use copies::Link;
pub use copies::{CopyFigures, CopySummary, LinkUse};
pub(crate) use copy_tally::LinkCurves;
pub use roles::{RoleSummary, TransferSummary};
pub(crate) use run::SentRequest;
pub use run::{Keep, Run, StepRow};
pub use stats::Stats;
pub(crate) use stats::percentile;
pub use summary::{CacheMissTokens, Summary};
pub(crate) use summary::{FORMAT, describe_ending, name_of_limit};
pub(crate) use tallies::Tallies;
pub use twinfer_model::Limit;
pub use twinfer_scheduler::{
    CacheMisses, CopyKind, CopyRecord, Emitted, Ending, Membership, Observer, Refusal,
    RequestRecord, SteadyTokens, StepRecord, TimeSplit, TransferRecord,
};
pub use uncertainty::{Evidence, Grade, Interval};

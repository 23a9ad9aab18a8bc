//! The scheduler that twinfer's simulator and its real engine share.
//!
//! [`Scheduler`] is a pure state machine: it has no clock, I/O or threads, and it sees lengths and opaque block
//! hashes, never token ids. A driver [adds](Scheduler::add) requests, asks for a [plan](Scheduler::plan), runs or
//! prices the [`Batch`], and reports the [`Outcome`]. A [`Policy`] makes the decisions through the checked moves of a
//! [`Step`]; the scheduler keeps the books. A [`Cluster`] puts several schedulers behind a [`Router`].

mod arrivals;
mod batch;
mod books;
mod chunk;
mod cluster;
mod config;
mod cost;
mod encoder;
mod handoff;
mod memory;
pub mod policy;
mod record;
mod recording;
mod request;
pub mod router;
mod scheduler;
mod step;
mod units;

pub use arrivals::{Arrival, Arrivals, SharedPrefix};
pub use batch::{Batch, Outcome, Sampled, Sequence, StateAccess};
pub use cluster::{Cluster, Event, Handoff};
pub use config::{Config, ConfigError, StateLayout};
pub use cost::{Chunk, StepCost, StepShape};
pub use encoder::Image;
pub use handoff::Held;
pub use policy::{Policy, Rank};
pub use record::{
    Emitted, Ending, Load, Observer, Refusal, RequestRecord, StepRecord, TransferRecord,
};
pub use recording::{Decision, Difference, Recording};
pub use request::{NewRequest, Request, Role};
pub use router::{Router, Workers};
pub use scheduler::{Plan, Scheduler};
pub use step::{Blocked, Step};
pub use units::{BlockHash, BlockId, Nanos, RequestId};

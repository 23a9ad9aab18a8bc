//! The scheduler that twinfer's simulator and its real engine share.
//!
//! [`Scheduler`] is a pure state machine: it has no clock, I/O or threads, and it sees lengths and
//! opaque block hashes, never token ids. A driver [adds](Scheduler::add) requests, asks for a
//! [plan](Scheduler::plan), runs or prices the [`Batch`], and reports the [`Outcome`]. A [`Policy`]
//! makes the decisions through the checked moves of a [`Step`], and the scheduler keeps track of
//! every request and block. An [`Eviction`] policy chooses what the caches keep. A [`Cluster`] puts
//! several schedulers behind a [`Router`].
//!
//! | In vLLM | Here | File |
//! |---|---|---|
//! | `Scheduler.add_request` | [`Scheduler::add`] | `request_table.rs` |
//! | `Scheduler.schedule` | [`Scheduler::plan`], which calls [`Policy::plan`] | `policy/interface.rs`, `step.rs`, `admission.rs` |
//! | `SchedulerOutput` | [`Batch`] | `batch.rs` |
//! | `ModelRunnerOutput` | [`Outcome`] | `output.rs` |
//! | `Scheduler.update_from_output` | [`Scheduler::complete`] | `output.rs` |
//! | `KVCacheManager`, `BlockPool` | private | `kv_cache/` |
//! | `EncoderCacheManager` | private | `encoder_cache.rs` |
//! | The NIXL connector and its proxy | [`Cluster::split`] | `kv_transfer.rs`, `handoff.rs` |
//! | `OffloadingConnector` | [`Scheduler::take_copies`] | `loading.rs`, `storing.rs`, `offload/` |

// Each module uses only those of earlier groups, and its own group's without a circle.

// Plain data.
mod arrival;
mod arrivals;
mod block_phases;
mod blocked;
mod config;
mod config_check;
mod copy;
mod cost;
mod new_request;
mod options;
mod prefix_tree;
mod rank;
mod recent;
mod record;
mod shared_prefix;
mod slo;
mod time_split;
mod tournament;
mod units;

// A request and its memory.
mod alignment;
mod allocation;
mod block_label;
mod computed_blocks;
mod encoder_cache;
pub mod eviction;
mod kv_cache;
mod migrant;
mod observer;
mod offload;
mod open_copies;
mod request;
mod saved_cache;
mod steady_decodes;
mod steady_drafts;
mod steady_tokens;

// All the requests of a worker, and one step over them.
mod admission;
mod batch;
mod kv_transfer;
mod loading;
mod migration;
mod output;
mod request_table;
mod skipping;
mod step;
mod storing;
mod swapping;

// One worker.
pub mod policy;
mod recording;
mod replay;
mod scheduler;
mod scheduler_copies;
mod stall;

// Several workers.
mod cache_misses;
mod cluster;
mod disaggregated;
mod handoff;
mod held_requests;
mod rebalancing;
mod remote_cluster;
mod remote_request;
mod routed_workers;
pub mod router;
mod timeouts;

#[cfg(test)]
mod lookup_counts;

pub use arrival::Arrival;
pub use arrivals::Arrivals;
pub use batch::{Batch, Sequence, StateAccess};
pub use blocked::Blocked;
pub use cluster::{Cluster, Event, Handoff};
pub use config::{CacheRules, Config, PreemptionMode, Role, StateLayout};
pub use config_check::ConfigError;
pub use copy::{BlockCopy, BlockKind, CacheCopy, CopyId, CopyKind, CopyPlan, Place, Tier};
pub use cost::{Chunk, StepCost, StepShape};
pub use eviction::{CachedBlock, Eviction, StateCandidate, StateReason};
pub use kv_transfer::Held;
pub use new_request::{Image, NewRequest, Turn};
pub use observer::Observer;
pub use output::{NewTokens, Outcome, Sampled};
pub use policy::{Policy, Rank};
pub use record::{
    CacheMisses, CopyRecord, Emitted, Ending, Load, Refusal, RequestRecord, StepRecord,
    TransferRecord,
};
pub use recording::{Decision, Recording};
// For `twinfer-server` alone, and promised to nobody.
#[doc(hidden)]
pub use remote_cluster::{RemoteCluster, RemoteEvent};
pub use replay::Difference;
pub use request::Request;
pub use router::{Hold, Rebalance, Router, Workers};
pub use scheduler::{Plan, Scheduler};
pub use shared_prefix::SharedPrefix;
pub use slo::RequestSlo;
pub use steady_tokens::{Membership, SteadyTokens};
pub use step::Step;
pub use time_split::TimeSplit;
// For `twinfer-sim` alone, and promised to nobody.
#[doc(hidden)]
pub use tournament::Tournament;
pub use units::{BlockHash, BlockId, Nanos, RequestId};

//! Simulates LLM serving on a scheduler that also drives a real engine.
//!
//! ```
//! use twinfer::ScenarioBuilder;
//!
//! let scenario = ScenarioBuilder::new("llama-3.1-8b")
//!     .set("workload.request_rate", 10.0)?
//!     .set("workload.num_prompts", 100)?
//!     .build()?;
//! let run = twinfer::simulate(&scenario)?;
//! println!("p99 TTFT: {:.0} ms", run.summary.p99_ttft_ms);
//! assert_eq!(run.requests.len(), 100);
//! # Ok::<(), twinfer::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Load or build a scenario, and see its memory plan | [`ScenarioBuilder`], [`Scenario::deploy`] |
//! | Start from a server's command, config or log | [`import`] |
//! | Simulate it, or run it on the real engine | [`simulate`], or `run` and `compare` in [`twins`] |
//! | Try many settings, or search for a deployment | [`Sweep`] |
//! | Hold the simulator to measured runs | [`validate::Measurements`] |
//! | Add a [`Policy`] or a [`Router`] | [`Registry`] |
//! | Add kernels of your own | `backend`, with the feature `engine` |
//! | Bring your own arrivals, observer or step cost | [`RunOptions`], [`ScenarioBuilder::step_cost`] |
//! | Write the tables, plots and pages that the command writes | [`report`] |
//! | Give your program every command of `twinfer` | [`App`] |
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | None | The simulator, sweeps, validation, reports, and their commands |
//! | `hub` | Models by their Hugging Face id |
//! | `engine`, the default | `hub`, the real engine with its CPU and CUDA backends, the server, `bench` and the kernel tools |
//! | `cubecl` | `engine`, and the CubeCL backend |

// A module uses only those above it. A test holds them to this order.
mod terminal;

mod error;

mod locks;

mod program;

mod supervision;

mod progress;

#[cfg(feature = "engine")]
mod child_output;

mod parallel;

mod out_dir;

mod input;

#[cfg(feature = "engine")]
pub mod backend;

pub mod scenario;

pub mod import;

pub mod workload;

pub mod metrics;

pub mod twins;

pub mod sweep;

pub mod validate;

pub mod calibrate;

#[cfg(feature = "engine")]
pub mod kernels;

pub mod report;

mod commands;

// For `twinfer-python` alone, and promised to nobody.
#[doc(hidden)]
pub mod embedding;

pub use commands::App;
pub use error::{Error, ErrorKind, Result};
pub use metrics::{Keep, Observer, RequestRecord, Run, Summary};
pub use progress::show_progress;
pub use scenario::{Registry, Scenario, ScenarioBuilder, Slo};
pub use sweep::Sweep;
pub use twinfer_model::ModelError;
pub use twinfer_scheduler::{
    BlockHash, BlockKind, Blocked, CachedBlock, Chunk, Config, Emitted, Eviction, Hold, Load,
    Nanos, NewRequest, NewTokens, Policy, PreemptionMode, Rank, Rebalance, Request, RequestId,
    RequestSlo, Role, Router, StateCandidate, StateReason, Step, StepCost, StepShape, Tier, Turn,
    Workers, eviction, policy, router,
};
pub use twins::{RunOptions, simulate, simulate_with};
#[cfg(feature = "engine")]
pub use twins::{compare, run, run_with};

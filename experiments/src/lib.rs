//! The `twinfer` command as a library, so that a program with a [`Policy`] of its own has every command.
//!
//! ```
//! use twinfer::{App, Policy, Rank, Request};
//!
//! #[derive(serde::Deserialize)]
//! struct LongestFirst;
//!
//! impl Policy for LongestFirst {
//!     fn rank(&self, request: &Request) -> Rank {
//!         Rank::from(u32::MAX - request.prompt_len())
//!     }
//! }
//!
//! let app = App::new().policy::<LongestFirst>("longest-first");
//! let summary = app.call(["simulate", "--set", "engine.policy=longest-first", "--set", "workload.num_prompts=20"])?;
//! assert_eq!(summary["completed"], 20);
//! # Ok::<(), anyhow::Error>(())
//! ```

mod app;
mod commands;
mod input;
mod load;
mod real;
mod registry;
mod report;
mod scenario;
mod sweep;
mod twins {
    pub(crate) mod real_time;
}
mod validate;
mod workload;

pub use app::App;
pub use twinfer_scheduler::{
    Blocked, Chunk, Config, Load, Nanos, NewRequest, Policy, Rank, Request, RequestId, Router,
    Step, StepShape, Workers, policy, router,
};

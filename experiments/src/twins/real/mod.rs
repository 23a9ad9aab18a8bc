//! All that needs the real engine, or HTTP.

mod bench;
mod cancellable;
mod compare;
mod generate;
mod peers;
mod processes;
mod route;
mod run;
mod serve;
mod setup;
mod timing;

pub use bench::{BenchOptions, BenchRun, bench};
pub use compare::{TwinComparison, compare, compare_with_replay_under};
pub use generate::{GenerateRequest, Generation, Prompt, generate};
pub(crate) use processes::{
    Hosts, Launch, MeasuredLink, calibrate_in_processes, compare_in_processes, do_job,
    run_in_processes,
};
pub(crate) use route::{WorkerUrls, route};
pub(crate) use run::rehearse_run;
pub use run::{MeasuredRun, run, run_with};
pub use serve::{ServeOptions, serve};
pub(crate) use timing::{rehearse_timing, time_backend, warn_if_unoptimised};

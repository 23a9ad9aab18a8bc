//! The command line. Each command has a file, in which it parses its flags and calls the library.

mod app;
#[cfg(feature = "engine")]
mod bench;
mod calibrate;
mod cli;
#[cfg(feature = "engine")]
mod compare;
#[cfg(feature = "engine")]
mod engine_flags;
#[cfg(feature = "engine")]
mod generate;
mod import;
mod init;
#[cfg(feature = "engine")]
mod kernels;
mod kernels_flag;
mod launch_args;
#[cfg(feature = "engine")]
mod listen_args;
mod logging;
pub(crate) mod out_args;
mod plan;
mod replay;
#[cfg(feature = "engine")]
mod route;
#[cfg(feature = "engine")]
mod run;
mod scenario_args;
#[cfg(feature = "engine")]
mod serve;
mod simulate;
mod sweep;
mod validate;

pub use app::App;

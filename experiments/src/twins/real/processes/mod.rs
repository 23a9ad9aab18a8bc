//! A scenario's workers as processes of their own, here or on other hosts, for the length of one command.
//!
//! | File | Process | Job |
//! |---|---|---|
//! | `launch.rs` | The command's | Says how each worker is started |
//! | `messages.rs` | Both | What goes through a worker's standard input and output |
//! | `child.rs`, `fleet.rs` | The command's | Start the workers, and stop them |
//! | `worker.rs` | A worker's | Serves, or times its backend |
//! | `link.rs` | The command's | Times the transfers between two workers |
//! | `commands.rs` | The command's | `run`, `compare` and `calibrate` on those workers |

mod child;
mod commands;
mod fleet;
mod launch;
mod link;
mod messages;
mod worker;

pub(crate) use commands::{calibrate_in_processes, compare_in_processes, run_in_processes};
pub(crate) use launch::{Hosts, Launch};
pub(crate) use link::MeasuredLink;
pub(crate) use worker::do_job;

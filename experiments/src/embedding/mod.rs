//! What a host program in another language needs beside the library: policies of its own, work that it can follow and
//! stop, and results as pages and rows. The Python package is built on it.

mod finished;
mod messages;
mod operations;

use std::ffi::OsString;
use std::sync::Arc;

pub use finished::Finished;
pub use messages::{Progress, collect_warnings};
pub use operations::{PreparedSimulation, plan, sweep, validate};
#[cfg(feature = "engine")]
pub use operations::{compare, run};

use crate::commands::App;
pub use crate::program::Program;
pub use crate::report::rows::{Cell, Rows};
use crate::scenario::Registry;
pub use crate::scenario::plugins::{Plugins, Signature};
pub use crate::supervision::{
    Cause, Stopped, Supervisor, abort, cancellation_point, unless_stopped,
};
pub use crate::sweep::delegation::JobRunner;

/// The built-in policies, routers and eviction policies, and a host's.
pub fn registry(plugins: Arc<dyn Plugins>) -> Registry {
    Registry::new().with_plugins(plugins)
}

/// Whether a policy, a router or an eviction policy has this name, which a plugin then cannot have.
pub fn is_built_in(name: &str) -> bool {
    let registry = Registry::new();
    registry.policies.contains(name)
        || registry.routers.contains(name)
        || registry.evictions.contains(name)
}

/// As the column `ending` has it.
pub fn describe_ending(ending: &twinfer_scheduler::Ending) -> String {
    crate::metrics::describe_ending(ending)
}

/// Runs a command line, which begins with the program's name, and returns the exit code.
pub fn command(registry: Registry, words: &[OsString]) -> u8 {
    App::with_registry(registry).run_command_line(words)
}

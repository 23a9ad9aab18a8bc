//! vLLM's and SGLang's command-line flags. One table says what each means in a scenario. `serve` takes its options
//! from it, `validate` reads a server's flags by it, and launch commands are written by it.

mod command_line;
mod launch;
mod read;
mod table;

pub(crate) use read::apply;
pub(crate) use table::Engine;
#[cfg(feature = "engine")]
pub(crate) use table::{FLAGS, Flag, Meaning, ValueKind};

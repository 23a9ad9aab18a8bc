//! vLLM's and SGLang's command-line flags. One table says what each means in a scenario. `serve` takes its options
//! from it, `validate` reads a server's flags by it, and launch commands are written by it.

mod launch;
mod read;
mod table;

pub(crate) use read::apply;
#[cfg(feature = "engine")]
pub(crate) use table::{Engine, FLAGS, Flag, Meaning, ValueKind};

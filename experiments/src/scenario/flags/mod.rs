//! vLLM's and SGLang's command-line flags. A table for each says what they mean in a scenario. `serve` takes its options
//! from vLLM's, `import` and `validate` read a server's flags by them, and launch commands are written by them.

mod command_line;
mod flag;
mod read;
mod sglang;
mod sglang_reading;
mod vllm;

pub(crate) use command_line::{CommandLine, GivenFlag, last_flag};
#[cfg(feature = "engine")]
pub(crate) use flag::Flag;
pub(crate) use flag::{Engine, Meaning, ValueKind};
pub(super) use flag::{Launched, Written};
pub(crate) use read::{apply, apply_flags, quantization_of};

//! The running program, as far as twinfer starts it again or tells one build of it from another.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::sync::OnceLock;

static EMBEDDED: OnceLock<Program> = OnceLock::new();

/// The process's executable, unless that is an interpreter which has loaded twinfer.
#[derive(Clone)]
pub struct Program {
    /// The executable that starts the command.
    pub executable: PathBuf,
    /// What goes before the command's own arguments.
    pub first_arguments: Vec<OsString>,
    /// The file that has twinfer's code.
    pub code: PathBuf,
}

impl Program {
    /// Makes this the program, for the rest of the process.
    pub fn install(self) {
        EMBEDDED.get_or_init(|| self);
    }

    pub(crate) fn current() -> io::Result<Self> {
        if let Some(program) = EMBEDDED.get() {
            return Ok(program.clone());
        }
        let executable = std::env::current_exe()?;
        Ok(Self {
            code: executable.clone(),
            first_arguments: Vec::new(),
            executable,
        })
    }
}

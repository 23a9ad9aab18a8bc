//! The flags that give each worker a process of its own.

use clap::{ArgGroup, Args};

#[derive(Args)]
#[command(next_help_heading = "Workers in processes of their own")]
#[group(skip)]
#[command(group = ArgGroup::new("hosts").args(["processes", "slurm", "launcher"]))]
pub(super) struct LaunchArgs {
    /// Start each worker as a process on this host
    #[arg(long, hide = cfg!(not(feature = "engine")))]
    processes: bool,
    /// Start each worker with srun, on one node
    #[arg(long, hide = cfg!(not(feature = "engine")))]
    slurm: bool,
    /// An option for srun, as in --srun=--partition=gpu
    #[arg(long, value_name = "OPTION", requires = "slurm", allow_hyphen_values = true, hide = cfg!(not(feature = "engine")))]
    srun: Vec<String>,
    /// Start a worker with this command before it, as in 'ssh node1'. Give it once for each, the prefill workers first
    #[arg(long, value_name = "COMMAND", hide = cfg!(not(feature = "engine")))]
    launcher: Vec<String>,
}

#[cfg(feature = "engine")]
mod with_engine {
    use std::ffi::OsString;

    use super::LaunchArgs;
    use crate::commands::kernels_flag::KernelsFlag;
    use crate::error::{Error, Result};
    use crate::twins::{Hosts, Launch};

    impl LaunchArgs {
        /// `None` if the workers are threads of this process. `own_arguments` are as for a command's `run`.
        pub(in crate::commands) fn launch(
            &self,
            kernels: &KernelsFlag,
            own_arguments: Option<&[OsString]>,
        ) -> Result<Option<Launch>> {
            let hosts = if self.processes {
                Hosts::Here
            } else if self.slurm {
                Hosts::Slurm(self.srun.clone())
            } else if !self.launcher.is_empty() {
                Hosts::Launchers(
                    self.launcher
                        .iter()
                        .map(|line| words_of(line))
                        .collect::<Result<_>>()?,
                )
            } else {
                return Ok(None);
            };
            if own_arguments.is_none() {
                return Err(Error::unsupported(
                    "each worker is this program started again, so it must run its command line, by `App::run`",
                ));
            }
            let arguments = kernels.words();
            Ok(Some(Launch { hosts, arguments }))
        }
    }

    fn words_of(line: &str) -> Result<Vec<String>> {
        let unbalanced = || {
            Error::setting(
                "launcher",
                format!("--launcher {line}: a quote is not closed"),
            )
        };
        shlex::split(line).ok_or_else(unbalanced)
    }
}

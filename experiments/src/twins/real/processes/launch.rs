//! The commands that start a scenario's workers.

use std::ffi::OsString;
use std::process::Command;

use crate::error::{Error, Result};
use crate::program::Program;
use crate::scenario::{GroupSettings, Scenario};
use crate::twins::real::setup::{HostRanks, WorkerPlace};

/// Where the workers run.
pub(crate) enum Hosts {
    /// They share this host's cores or GPUs out, and listen on loopback.
    Here,
    /// Each has a host to itself. There is a command for each worker, or one for all, that takes a program to run there.
    Launchers(Vec<Vec<String>>),
    /// Each is a task of its own, with these further options of `srun`.
    Slurm(Vec<String>),
}

pub(crate) struct Launch {
    pub(crate) hosts: Hosts,
    /// For the command `worker`.
    pub(crate) arguments: Vec<OsString>,
}

/// One worker, before it is started.
pub(super) struct PlannedWorker {
    /// As in `worker 0 (prefill)`.
    pub(super) name: String,
    pub(super) place: WorkerPlace,
    pub(super) command: Command,
}

impl Launch {
    pub(super) fn is_on_loopback(&self) -> bool {
        matches!(self.hosts, Hosts::Here)
    }

    /// In the order in which a cluster numbers its workers.
    pub(super) fn plan(&self, scenario: &Scenario) -> Result<Vec<PlannedWorker>> {
        self.check_count(
            scenario
                .groups()
                .iter()
                .map(GroupSettings::num_workers)
                .sum(),
        )?;
        let program = Program::current().map_err(Error::external)?;
        let mut planned = Vec::new();
        let mut first_rank = 0;
        for group in scenario.groups() {
            let ranks = group.engine.tensor_parallel_size as usize;
            for _ in 0..group.num_workers() {
                let number = planned.len();
                let mut words =
                    Vec::from_iter(self.prefix(number, group).into_iter().map(OsString::from));
                words.push(program.executable.clone().into());
                let mut command = Command::new(&words[0]);
                command.args(&words[1..]).args(&program.first_arguments);
                command.arg("worker").args(&self.arguments);
                let host = self.is_on_loopback().then_some(HostRanks {
                    first: first_rank,
                    total: scenario.num_gpus() as usize,
                });
                planned.push(PlannedWorker {
                    name: format!("worker {number} ({})", group.role_name()),
                    place: WorkerPlace {
                        role: group.role,
                        host,
                    },
                    command,
                });
                first_rank += ranks;
            }
        }
        Ok(planned)
    }

    fn check_count(&self, num_workers: usize) -> Result<()> {
        match &self.hosts {
            Hosts::Launchers(launchers) if ![1, num_workers].contains(&launchers.len()) => {
                let message = format!(
                    "--launcher is given {} times, and the scenario has {num_workers} workers; give it once, or once for each, the prefill workers first",
                    launchers.len()
                );
                Err(Error::setting("launcher", message))
            }
            _ => Ok(()),
        }
    }

    /// The words before the program's name.
    fn prefix(&self, worker: usize, group: &GroupSettings) -> Vec<String> {
        match &self.hosts {
            Hosts::Here => Vec::new(),
            Hosts::Launchers(launchers) => launchers[worker % launchers.len()].clone(),
            Hosts::Slurm(options) => {
                let mut words = Vec::from(["srun", "--nodes=1", "--ntasks=1"].map(String::from));
                if group.engine.backend == "cuda" {
                    words.push(format!(
                        "--gpus-per-node={}",
                        group.engine.tensor_parallel_size
                    ));
                }
                words.extend_from_slice(options);
                words
            }
        }
    }
}

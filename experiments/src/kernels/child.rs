//! Runs checks in a child process, which is replaced after a kernel has faulted, crashed or hung in it.
//!
//! The child is this program again. It reads a request from each line of its stdin, and answers on its stdout.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::checker::{Abilities, Checker, InProcess};
use super::checks::Check;
use super::outcome::Finding;
use crate::child_output::read_answers;
use crate::error::{Error, Result};
use crate::program::Program;
use crate::scenario::Registry;

/// Comes before each answer, since kernels may print too.
const ANSWER_MARK: &str = "twinfer-check-answer: ";
/// For starting the program and opening a device.
const PROBE_TIME_LIMIT: Duration = Duration::from_secs(300);
/// Compiling for all checks may take as long as this many checks. What it has not finished, they compile themselves.
const COMPILE_TIME_LIMITS: u32 = 2;

/// How to start a process that calls [`serve_checks`] with the same backends as this one has.
pub(crate) struct ChildCommand {
    pub(crate) arguments: Vec<OsString>,
    /// For one check of one backend.
    pub(crate) time_limit: Duration,
}

/// A call of a [`Checker`].
#[derive(Serialize, Deserialize)]
struct Request {
    backend: String,
    task: Task,
}

#[derive(Serialize, Deserialize)]
enum Task {
    Probe,
    Compile(Vec<usize>),
    Check(usize),
}

/// The call's result, or its error's message.
type Answer = Result<Value, String>;

/// Answers the parent's requests, and ends the process when the parent has gone.
pub(crate) fn serve_checks(registry: &Registry) -> ! {
    let (sender, requests) = mpsc::channel();
    // The exit comes from this thread, so that a kernel that hangs cannot outlive the parent.
    thread::spawn(move || {
        for line in io::stdin().lines().map_while(Result::ok) {
            let _ = sender.send(line);
        }
        std::process::exit(0);
    });
    let mut checker = InProcess::new(&registry.backends);
    loop {
        let line = requests.recv().expect("the reader ends the process");
        let answer: Answer = answer(&mut checker, &line).map_err(|error| error.to_string());
        // Only a parent that has gone fails to read it.
        let _ = writeln!(io::stdout(), "{ANSWER_MARK}{}", json!(answer));
    }
}

fn answer(checker: &mut InProcess, line: &str) -> Result<Value> {
    let Request { backend, task } = serde_json::from_str(line).map_err(Error::malformed)?;
    Ok(match task {
        Task::Probe => json!(checker.probe(&backend)?),
        Task::Compile(checks) => json!(checker.compile(&backend, &checks)?),
        Task::Check(check) => json!(checker.check(&backend, check)?),
    })
}

pub(super) struct InChild<'a> {
    command: &'a ChildCommand,
    checks: &'a [Check],
    /// It is started when it is needed.
    process: Option<Process>,
}

/// Why a child gave no answer.
struct Lost(String);

impl<'a> InChild<'a> {
    pub(super) fn new(command: &'a ChildCommand, checks: &'a [Check]) -> Self {
        Self {
            command,
            checks,
            process: None,
        }
    }

    fn ask<T: DeserializeOwned>(
        &mut self,
        backend: &str,
        task: Task,
        time_limit: Duration,
    ) -> Result<Result<T, Lost>> {
        let mut process = match self.process.take() {
            Some(process) => process,
            None => Process::start(self.command).map_err(|cause| {
                Error::external(format!(
                    "cannot start this program again to run kernels in: {cause}; use --in-process"
                ))
            })?,
        };
        let backend = backend.into();
        let line = match process.ask(&Request { backend, task }, time_limit) {
            Ok(line) => line,
            Err(lost) => return Ok(Err(lost)),
        };
        let answer: Result<T, String> = serde_json::from_str(&line).map_err(Error::malformed)?;
        // A child that has had an error may be unfit for more.
        let value = answer.map_err(Error::external)?;
        self.process = Some(process);
        Ok(Ok(value))
    }
}

impl Checker for InChild<'_> {
    fn probe(&mut self, backend: &str) -> Result<Abilities> {
        let answer = self.ask(backend, Task::Probe, PROBE_TIME_LIMIT)?;
        answer.map_err(|Lost(cause)| {
            Error::external(format!("the backend `{backend}` did not open: {cause}"))
        })
    }

    fn compile(&mut self, backend: &str, checks: &[usize]) -> Result<()> {
        let time_limit = self.command.time_limit.saturating_mul(COMPILE_TIME_LIMITS);
        let answer = self.ask(backend, Task::Compile(checks.into()), time_limit)?;
        answer.map_err(|Lost(cause)| Error::external(cause))
    }

    fn check(&mut self, backend: &str, check: usize) -> Result<Vec<Finding>> {
        let answer = self.ask(backend, Task::Check(check), self.command.time_limit)?;
        let findings = answer.unwrap_or_else(|Lost(cause)| {
            vec![Finding::did_not_run(self.checks[check].shape(), cause)]
        });
        // After a fault, CUDA fails every call for the rest of the process.
        if !findings.iter().all(Finding::has_run) {
            self.process = None;
        }
        Ok(findings)
    }
}

/// A running child, which is killed when this is dropped.
struct Process {
    child: Child,
    requests: ChildStdin,
    answers: Receiver<String>,
}

impl Process {
    fn start(command: &ChildCommand) -> io::Result<Self> {
        let program = Program::current()?;
        let mut child = Command::new(program.executable)
            .args(program.first_arguments)
            .args(&command.arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        Ok(Self {
            requests: child.stdin.take().expect("stdin is piped"),
            answers: read_answers(child.stdout.take().expect("stdout is piped"), ANSWER_MARK),
            child,
        })
    }

    fn ask(&mut self, request: &Request, time_limit: Duration) -> Result<String, Lost> {
        // A child that cannot be written to has ended, which the wait below finds.
        let _ = writeln!(self.requests, "{}", json!(request));
        self.answers
            .recv_timeout(time_limit)
            .map_err(|error| match error {
                RecvTimeoutError::Timeout => Lost(format!(
                    "it had not ended after {} s; if it is only slow, raise --time-limit",
                    time_limit.as_secs()
                )),
                RecvTimeoutError::Disconnected => Lost(match self.child.wait() {
                    Ok(status) => format!("its process ended with {status}"),
                    Err(cause) => format!("its process was lost: {cause}"),
                }),
            })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Either fails only for a child that has ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

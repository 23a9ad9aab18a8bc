//! One worker's process, as the command that has started it sees it.

use std::io::Write;
use std::process::{Child, ChildStdin, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::launch::PlannedWorker;
use super::messages::{ANSWER_MARK, Job, Service};
use crate::child_output::read_answers;
use crate::error::{Error, Result};
use crate::supervision::cancellation_point;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a launcher has to end by itself. One that is killed may leave its worker's job behind.
const EXIT_TIME: Duration = Duration::from_secs(5);

/// Dropping it ends the worker, as does any end of this process, since both close the worker's input.
pub(super) struct WorkerProcess {
    name: String,
    child: Child,
    input: Option<ChildStdin>,
    answers: Receiver<String>,
}

impl WorkerProcess {
    pub(super) fn start(
        planned: PlannedWorker,
        scenario: String,
        service: Option<Service>,
    ) -> Result<Self> {
        let PlannedWorker {
            name,
            place,
            mut command,
        } = planned;
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = spawned.map_err(|cause| {
            let program = command.get_program().display();
            Error::external(format!("cannot start {name} with `{program}`: {cause}"))
        })?;
        let output = child.stdout.take().expect("stdout is piped");
        let answers = read_answers(output, ANSWER_MARK);
        let mut process = Self {
            name,
            input: child.stdin.take(),
            child,
            answers,
        };
        let job = Job {
            scenario,
            place,
            service,
        };
        process.write_line(&serde_json::to_string(&job).expect("its keys are strings"));
        Ok(process)
    }

    /// The worker's next answer, if it gives one soon.
    pub(super) fn poll<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        cancellation_point();
        let name = &self.name;
        match self.answers.recv_timeout(POLL_INTERVAL) {
            Ok(line) => serde_json::from_str(&line).map_err(|cause| {
                Error::external(format!("{name} is of another release of twinfer: {cause}"))
            }),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => Err(Error::external(format!(
                "{name} has stopped; its own message, or its launcher's, is above"
            ))),
        }
    }

    pub(super) fn wait_for<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            if let Some(answer) = self.poll()? {
                return Ok(answer);
            }
        }
    }

    pub(super) fn ask_to_stop(&mut self) {
        self.write_line("stop");
    }

    /// A worker that has gone misses the line, and its end shows when it is polled.
    fn write_line(&mut self, line: &str) {
        if let Some(input) = &mut self.input {
            let _ = writeln!(input, "{line}");
        }
    }
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        self.input = None;
        let deadline = Instant::now() + EXIT_TIME;
        while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
            thread::sleep(POLL_INTERVAL);
        }
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

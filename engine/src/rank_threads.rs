//! The threads that drive a worker's ranks, and the messages between them and the engine.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use twinfer_scheduler::{CacheCopy, RequestId};

use crate::error::{EngineError, Result};
use crate::rank::RankExecutor;
use crate::rank_copies::{CopyReport, MigrantPart};
use crate::request::Submission;
use crate::runner::Runner;
use crate::scheduler_output::{ModelRunnerOutput, SchedulerOutput};
use crate::transfer::{CacheLocation, HostCache};
use crate::worker::{abort_peers_on_failure, is_caused_by_a_peer};

/// What every rank of a worker does, in the same order.
pub(crate) enum RankCommand {
    AddRequest(Arc<Submission>),
    RemoveRequest(RequestId),
    ExecuteModel(SchedulerOutput),
    ExportCache(RequestId, CacheLocation),
    ImportCache(RequestId, CacheLocation, HostCache),
    /// Before a cache is read from another process.
    ClearForRead(RequestId, Arc<CacheLocation>),
    /// Between the GPU and the host tier.
    CopyBlocks(Arc<CacheCopy>),
    /// With the worker that has planned the migration, and receives the request.
    ExportMigrant(usize, Arc<CacheCopy>),
    ImportMigrant(Arc<CacheCopy>, Vec<MigrantPart>),
}

/// What the engine waits for. Every rank exports its own part of a cache, and reports its own part in a copy;
/// otherwise the first rank answers for all.
pub(crate) enum EngineMessage {
    StepFinished(FinishedStep),
    CacheExported(RequestId, HostCache),
    CacheImported(RequestId),
    /// From every rank.
    ClearedForRead(RequestId),
    MigrantExported(MigrantPart, CopyReport),
    CopyFinished(CopyReport),
    RankFailed(EngineError),
    /// From a [`Waker`](crate::Waker).
    Wake,
}

pub(crate) struct FinishedStep {
    pub(crate) worker: usize,
    pub(crate) start: Instant,
    pub(crate) end: Instant,
    pub(crate) output: ModelRunnerOutput,
}

/// The threads of one worker's ranks. Dropping them waits for the commands that have been sent.
pub(crate) struct RankThreads {
    commands: Vec<Sender<Arc<RankCommand>>>,
    handles: Vec<JoinHandle<()>>,
}

impl RankThreads {
    pub(crate) fn start(worker: usize, ranks: Vec<Runner>, engine: &Sender<EngineMessage>) -> Self {
        let mut commands = Vec::new();
        let mut handles = Vec::new();
        for runner in ranks {
            let (sender, receiver) = channel();
            let engine = engine.clone();
            commands.push(sender);
            handles.push(thread::spawn(move || {
                run_rank(worker, runner, receiver, engine)
            }));
        }
        Self { commands, handles }
    }

    pub(crate) fn num_ranks(&self) -> usize {
        self.commands.len()
    }

    /// A rank that has stopped misses the command, and its error is on the way to the engine.
    pub(crate) fn broadcast(&self, command: RankCommand) {
        let command = Arc::new(command);
        for rank in &self.commands {
            let _ = rank.send(command.clone());
        }
    }

    /// Nobody will wait for the threads. A device that has failed, for one, may never answer.
    pub(crate) fn detach(&mut self) {
        self.handles.clear();
    }
}

impl Drop for RankThreads {
    fn drop(&mut self) {
        // Closing a thread's channel ends its loop.
        self.commands.clear();
        for handle in self.handles.drain(..) {
            let _ = handle.join();
        }
    }
}

/// Carries out commands until the channel is closed or the rank fails.
fn run_rank(
    worker: usize,
    runner: Runner,
    commands: Receiver<Arc<RankCommand>>,
    engine: Sender<EngineMessage>,
) {
    let rank = runner.rank;
    let abort = runner.backend.breaker();
    let mut executor = RankExecutor::new(runner);
    let result = abort_peers_on_failure(abort, || {
        for command in &commands {
            if let Some(message) = execute(worker, &mut executor, &command)? {
                let _ = engine.send(message);
            }
        }
        Ok(())
    });
    if executor.runner.pool.is_exposed {
        // A transfer may still be using the pool, and nothing here can tell.
        std::mem::forget(executor);
    }
    if let Err(error) = result
        && !is_caused_by_a_peer(&error)
    {
        let cause = error.to_string();
        let _ = engine.send(EngineMessage::RankFailed(EngineError::Rank {
            worker,
            rank,
            cause,
        }));
    }
}

/// Returns what this rank must tell the engine, if anything.
fn execute(
    worker: usize,
    executor: &mut RankExecutor,
    command: &RankCommand,
) -> Result<Option<EngineMessage>> {
    let answers_for_all = executor.runner.rank == 0;
    match command {
        RankCommand::AddRequest(request) => executor.add_request(request.clone()),
        RankCommand::RemoveRequest(id) => executor.remove_request(*id),
        RankCommand::ExecuteModel(step) => {
            let start = Instant::now();
            let output = executor.execute_model(step)?;
            let end = Instant::now();
            executor.last_step_end = Some(end);
            if answers_for_all {
                return Ok(Some(EngineMessage::StepFinished(FinishedStep {
                    worker,
                    start,
                    end,
                    output,
                })));
            }
        }
        RankCommand::ExportCache(id, location) => {
            let part = executor.runner.export(location)?;
            return Ok(Some(EngineMessage::CacheExported(*id, part)));
        }
        RankCommand::ImportCache(id, location, cache) => {
            executor.runner.import(location, cache)?;
            if answers_for_all {
                return Ok(Some(EngineMessage::CacheImported(*id)));
            }
        }
        RankCommand::ClearForRead(id, location) => {
            executor.runner.clear_for_read(location)?;
            return Ok(Some(EngineMessage::ClearedForRead(*id)));
        }
        RankCommand::CopyBlocks(copy) => {
            let report = executor.copy_blocks(worker, copy)?;
            return Ok(Some(EngineMessage::CopyFinished(report)));
        }
        RankCommand::ExportMigrant(receiver, copy) => {
            let (part, report) = executor.export_migrant([worker, *receiver], copy)?;
            return Ok(Some(EngineMessage::MigrantExported(part, report)));
        }
        RankCommand::ImportMigrant(copy, parts) => {
            let report = executor.import_migrant(worker, copy, parts)?;
            return Ok(Some(EngineMessage::CopyFinished(report)));
        }
    }
    Ok(None)
}

//! Holds backends to the reference and to each other.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Mutex;
use std::thread;

use serde_json::json;

use super::checker::{Abilities, Checker, InProcess};
use super::checks::Check;
use super::child::{ChildCommand, InChild};
use super::outcome::CheckOutcome;
use super::selection::Selection;
use crate::backend::BackendEntry;
use crate::error::{Error, Result};
use crate::locks::lock;
use crate::out_dir::OutDir;
use crate::progress::{self, Counter};

/// The emulator uses one core, so up to this many checks run on it at a time.
const MAX_EMULATOR_CHECKERS: usize = 4;
const JOURNAL_FILE: &str = "check.jsonl";
/// What the report writes once all have run.
pub(crate) const OUTCOMES_FILE: &str = "check.json";

type Candidate = (BackendEntry, Abilities);

/// One check, and the backends that can have it.
struct Job<'a> {
    /// Its place in [`Check::all`].
    index: usize,
    check: &'a Check,
    backends: Vec<&'a Candidate>,
}

/// Runs the conformance suites, a whole model and an all-reduce on the selected backends, in this process. A case that
/// fails is an outcome, not an error.
pub fn check(selection: &Selection) -> Result<Vec<CheckOutcome>> {
    check_with(selection, None, None)
}

/// With a `child`, the kernels run in such processes. Each outcome is added to a file in `out` as it comes.
pub(crate) fn check_with(
    selection: &Selection,
    child: Option<&ChildCommand>,
    out: Option<&OutDir>,
) -> Result<Vec<CheckOutcome>> {
    let checks = Check::all();
    let new_checker = || -> Box<dyn Checker> {
        match child {
            Some(command) => Box::new(InChild::new(command, &checks)),
            None => Box::new(InProcess::new(&selection.registry.backends)),
        }
    };
    let mut first = new_checker();
    let backends = selection.available_backends(|backend| first.probe(&backend.name))?;
    let jobs = plan(selection, &checks, &backends)?;
    let journal = Journal::new(&jobs, out)?;
    compile_ahead(&mut *first, &jobs, &backends);

    let mut checkers = vec![first];
    checkers.resize_with(checker_count(&backends), new_checker);
    let queue = Mutex::new(jobs.iter());
    let journal = Mutex::new(journal);
    let work = |mut checker: Box<dyn Checker>| -> Result<()> {
        let next_job = || lock(&queue).next();
        while let Some(job) = next_job() {
            run(job, &mut *checker, &journal)?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let spawn = |checker| scope.spawn(|| work(checker));
        let threads: Vec<_> = checkers.into_iter().map(spawn).collect();
        threads.into_iter().try_for_each(|thread| {
            let joined = thread.join();
            joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })?;
    Ok(lock(&journal).take_in_order())
}

fn plan<'a>(
    selection: &Selection,
    checks: &'a [Check],
    backends: &'a [Candidate],
) -> Result<Vec<Job<'a>>> {
    let mut jobs = Vec::new();
    let mut left_out = BTreeSet::new();
    for (index, check) in checks.iter().enumerate() {
        if !selection.has_op(check.op()) {
            continue;
        }
        let mut able = Vec::new();
        for candidate @ (backend, abilities) in backends {
            match abilities.lack_for(check) {
                Some(lack) => _ = left_out.insert(format!("{lack}, which {} lacks", backend.name)),
                None => able.push(candidate),
            }
        }
        if !able.is_empty() {
            jobs.push(Job {
                index,
                check,
                backends: able,
            });
        }
    }
    if jobs.is_empty() {
        return Err(match left_out.first() {
            Some(lack) => Error::setting("op", format!("--op {} needs {lack}", selection.op)),
            None => selection.matches_none_of(checks.iter().map(Check::op)),
        });
    }
    for lack in left_out {
        progress::notice(format_args!("Leaving out the cases that need {lack}."));
    }
    Ok(jobs)
}

/// Only for GPUs. The emulator compiles as it goes, for several checks at a time.
fn compile_ahead(checker: &mut dyn Checker, jobs: &[Job], backends: &[Candidate]) {
    for (backend, _) in backends.iter().filter(|(_, abilities)| abilities.is_gpu) {
        progress::notice(format_args!("Compiling the kernels of {}.", backend.name));
        let is_for_it = |job: &&Job| {
            job.backends
                .iter()
                .any(|(able, _)| able.name == backend.name)
        };
        let checks: Vec<usize> = jobs.iter().filter(is_for_it).map(|job| job.index).collect();
        // Each check that needs what has failed here will fail by itself, and say why.
        if let Err(error) = checker.compile(&backend.name, &checks) {
            tracing::info!("not all kernels of {} compile: {error}", backend.name);
        }
    }
}

fn checker_count(backends: &[Candidate]) -> usize {
    if !backends.iter().any(|(_, abilities)| abilities.is_emulated) {
        return 1;
    }
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    cores.min(MAX_EMULATOR_CHECKERS)
}

fn run(job: &Job, checker: &mut dyn Checker, journal: &Mutex<Journal>) -> Result<()> {
    let op = job.check.op();
    for (backend, abilities) in &job.backends {
        let findings = checker.check(&backend.name, job.index)?;
        let mut journal = lock(journal);
        for finding in findings {
            let outcome = finding.into_outcome(op, &backend.name, &abilities.device);
            journal.add(job.index, outcome)?;
        }
        let item = format_args!("{op} on {}", backend.name);
        journal.counter.count(item);
    }
    Ok(())
}

/// The outcomes so far.
struct Journal {
    /// Each with the place of its check.
    outcomes: Vec<(usize, CheckOutcome)>,
    file: Option<(PathBuf, File)>,
    counter: Counter,
}

impl Journal {
    fn new(jobs: &[Job], out: Option<&OutDir>) -> Result<Self> {
        let create = |out: &OutDir| {
            // An earlier check's outcomes must not stand beside this one's journal.
            out.remove(OUTCOMES_FILE)?;
            out.remove(JOURNAL_FILE)?;
            let path = out.path().join(JOURNAL_FILE);
            let file = File::create(&path).map_err(|cause| Error::io("write", &path, cause));
            file.map(|file| (path, file))
        };
        let runs = jobs.iter().map(|job| job.backends.len()).sum();
        Ok(Self {
            outcomes: Vec::new(),
            file: out.map(create).transpose()?,
            counter: Counter::new(runs, "cases"),
        })
    }

    fn add(&mut self, check: usize, outcome: CheckOutcome) -> Result<()> {
        if let Some((path, file)) = &mut self.file {
            let line = format!("{}\n", json!(outcome));
            file.write_all(line.as_bytes())
                .map_err(|cause| Error::io("write", path, cause))?;
        }
        if !outcome.passed {
            self.counter.notice(format_args!(
                "FAILED {} on {} against {} ({})",
                outcome.op, outcome.backend, outcome.against, outcome.shape
            ));
        }
        self.outcomes.push((check, outcome));
        Ok(())
    }

    fn take_in_order(&mut self) -> Vec<CheckOutcome> {
        self.outcomes.sort_by_key(|&(check, _)| check);
        let outcomes = self.outcomes.drain(..);
        outcomes.map(|(_, outcome)| outcome).collect()
    }
}

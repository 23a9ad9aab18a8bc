//! The engine's part in the copies that schedulers plan: it hands each to the ranks, and reports its end. The ranks'
//! part is in `rank_copies.rs`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use twinfer_scheduler::{CacheCopy, CopyKind, CopyRecord, Nanos, Observer};

use crate::engine::Engine;
use crate::rank_copies::{CopyReport, MigrantPart};
use crate::rank_threads::RankCommand;

/// A copy that some rank has yet to finish.
pub(crate) struct OpenCopy {
    copy: Arc<CacheCopy>,
    planned: Nanos,
    /// For a migration, what the ranks of the other worker have exported so far.
    exported: Vec<MigrantPart>,
    /// Of the ranks that have read the blocks of a migration.
    exports: Vec<CopyReport>,
    /// Of the worker's own ranks that have finished.
    finished: Vec<CopyReport>,
}

impl Engine {
    /// A rank carries out its commands in order, so the blocks that it reads keep their content until it has, even if
    /// they are freed meanwhile.
    pub(crate) fn start_copy(&mut self, now: Nanos, worker: usize, copy: CacheCopy) {
        let copy = Arc::new(copy);
        if let CopyKind::Migration { from } = copy.kind {
            let export = RankCommand::ExportMigrant(worker, copy.clone());
            self.workers[from].ranks.broadcast(export);
        } else {
            let command = RankCommand::CopyBlocks(copy.clone());
            self.workers[worker].ranks.broadcast(command);
        }
        let open = OpenCopy {
            copy,
            planned: now,
            exported: Vec::new(),
            exports: Vec::new(),
            finished: Vec::new(),
        };
        self.workers[worker].copies.insert(open.copy.id, open);
    }

    /// Takes one rank's part of a migrating request. With the last part, all go to the receiver's ranks.
    pub(crate) fn forward_migrant(&mut self, part: MigrantPart, report: CopyReport) {
        let num_parts = self.workers[part.sender].ranks.num_ranks();
        let receiver = &mut self.workers[report.worker];
        let open = receiver.copies.get_mut(&report.id);
        let open = open.expect("a copy is open until it is reported");
        open.exported.push(part);
        open.exports.push(report);
        if open.exported.len() < num_parts {
            return;
        }
        let mut parts = std::mem::take(&mut open.exported);
        parts.sort_by_key(|part| part.rank);
        receiver
            .ranks
            .broadcast(RankCommand::ImportMigrant(open.copy.clone(), parts));
    }

    /// Takes one rank's report. The copy ends with the last, whether or not its request has ended.
    pub(crate) fn finish_copy(&mut self, report: CopyReport, observer: &mut dyn Observer) {
        let now = self.now();
        let worker = &mut self.workers[report.worker];
        let open = worker.copies.get_mut(&report.id);
        let open = open.expect("a copy is open until it is reported");
        open.finished.push(report);
        // The first rank's steps have come back as far as this copy, so those in flight have waited for it.
        if report.rank == 0 && !worker.in_flight.is_empty() {
            observer.copy_stall(report.worker, report.duration().into());
        }
        if open.finished.len() < worker.ranks.num_ranks() {
            return;
        }

        let record = open.record(report.worker, self.started);
        worker.copies.remove(&report.id);
        observer.copy(&record);
        self.cluster.copied(now, report.worker, report.id);
    }
}

impl OpenCopy {
    /// `origin` is time zero on the engine's clock.
    fn record(&self, worker: usize, origin: Instant) -> CopyRecord {
        let on_clock = |time: Option<Instant>| Nanos::from(time.unwrap_or(origin) - origin);
        let readers = if self.exports.is_empty() {
            &self.finished
        } else {
            &self.exports
        };
        let steps_ended = readers.iter().map(|report| report.last_step_end).min();
        let ready = on_clock(steps_ended.flatten()).max(self.planned);
        let end = on_clock(self.finished.iter().map(|report| report.end).max());
        let bytes = self.finished.iter().map(|report| report.bytes).sum();

        let mut record = CopyRecord::new(worker, self.copy.kind, ready, end, bytes);
        record.link_busy = (slowest(&self.exports) + slowest(&self.finished)).into();
        record
    }
}

/// Ranks copy side by side.
fn slowest(reports: &[CopyReport]) -> Duration {
    let durations = reports.iter().map(CopyReport::duration);
    durations.max().unwrap_or_default()
}

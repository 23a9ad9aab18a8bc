use indicatif::ProgressBar;
use rustc_hash::FxHashMap;
use twinfer_scheduler::{
    Emitted, Nanos, Observer, RequestId, RequestRecord, StepRecord, TransferRecord,
};

use super::stats::Gaps;
use super::timeline::Timeline;
use crate::scenario::Deployment;

/// Keeps what reports need from the record stream of either twin.
#[derive(Default)]
pub(crate) struct Collector {
    /// In order of ending.
    pub(crate) requests: Vec<RequestRecord>,
    pub(super) gaps: Gaps,
    pub(super) steps: u64,
    pub(super) peak_running: u32,
    pub(super) peak_pool_use: f64,
    pub(super) timeline: Option<Timeline>,
    pub(super) workers: Vec<WorkerTotals>,
    pub(super) transfers: TransferTotals,
    /// Decode steps of single requests, and the tokens that they gave.
    decoded: [u64; 2],
    stream_interval: u32,
    /// For each request, the tokens that its client has yet to be sent, and the time since it was last sent any.
    unsent: FxHashMap<RequestId, (u32, Nanos)>,
    progress: Option<ProgressBar>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct WorkerTotals {
    pub(super) busy: Nanos,
    /// Running requests, integrated over seconds.
    pub(super) running: f64,
    last_end: Nanos,
}

#[derive(Default)]
pub(super) struct TransferTotals {
    pub(super) times: Gaps,
    pub(super) count: u64,
    pub(super) bytes: u64,
    pub(super) busy: [Nanos; 2],
}

impl Collector {
    pub(crate) fn new(stream_interval: u32) -> Self {
        Self {
            stream_interval,
            ..Self::default()
        }
    }

    /// Shows progress towards this many requests.
    pub(crate) fn with_progress(self, requests: u64) -> Self {
        Self {
            progress: Some(super::progress_bar(requests, "requests"))
                .filter(|bar| !bar.is_hidden()),
            ..self
        }
    }

    /// The mean tokens that a decode step gave a request, if there were drafts.
    pub(crate) fn acceptance_length(&self, deployment: &Deployment) -> Option<f64> {
        let [steps, tokens] = self.decoded;
        (deployment.scenario.engine().num_speculative_tokens > 0 && steps > 0)
            .then(|| tokens as f64 / steps as f64)
    }

    /// Keeps the steps too, if `wanted`.
    pub(crate) fn with_timeline(self, wanted: bool) -> Self {
        Self {
            timeline: wanted.then(Timeline::default),
            ..self
        }
    }
}

impl Observer for Collector {
    fn step(&mut self, step: &StepRecord) {
        let load = step.load;
        self.steps += 1;
        if self.workers.len() <= step.worker {
            self.workers
                .resize(step.worker + 1, WorkerTotals::default());
        }
        let worker = &mut self.workers[step.worker];
        let time = step.end
            - step
                .start
                .max(std::mem::replace(&mut worker.last_end, step.end));
        worker.busy += time;
        worker.running += time.secs() * f64::from(load.running);
        self.peak_running = self.peak_running.max(load.running);
        self.peak_pool_use = self
            .peak_pool_use
            .max(f64::from(load.used_blocks) / f64::from(load.used_blocks + load.free_blocks));
        if let Some(timeline) = &mut self.timeline {
            timeline.push(step);
        }
    }

    fn tokens(&mut self, emitted: &[Emitted]) {
        for run in emitted.chunk_by(|a, b| (a.gap, a.tokens) == (b.gap, b.tokens)) {
            let (
                Emitted {
                    gap: Some(gap),
                    tokens,
                    ..
                },
                count,
            ) = (run[0], run.len() as u64)
            else {
                continue;
            };
            self.decoded = [
                self.decoded[0] + count,
                self.decoded[1] + count * u64::from(tokens),
            ];
            if self.stream_interval <= 1 {
                self.gaps.add(gap, count);
                continue;
            }
            for each in run {
                let unsent = self.unsent.entry(each.id).or_default();
                *unsent = (unsent.0 + tokens, unsent.1 + gap);
                if unsent.0 >= self.stream_interval {
                    self.gaps.add(std::mem::take(unsent).1, 1);
                }
            }
        }
    }

    fn transfer(&mut self, transfer: &TransferRecord) {
        let totals = &mut self.transfers;
        totals.times.add(transfer.time, 1);
        (totals.count, totals.bytes) = (
            totals.count + 1,
            totals.bytes.saturating_add(transfer.bytes),
        );
        totals.busy = [0, 1].map(|side| totals.busy[side] + transfer.busy[side]);
    }

    fn ended(&mut self, record: &RequestRecord) {
        if let Some((1.., gap)) = self.unsent.remove(&record.id) {
            self.gaps.add(gap, 1);
        }
        self.requests.push(record.clone());
        if let Some(bar) = &self.progress {
            bar.inc(1);
            if bar.length() == Some(bar.position()) {
                bar.finish_and_clear();
            }
        }
    }
}

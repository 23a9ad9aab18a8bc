use indicatif::ProgressBar;
use twinfer_scheduler::{Emitted, Observer, RequestRecord, StepRecord};

use super::stats::Gaps;
use super::timeline::Timeline;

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
    progress: Option<ProgressBar>,
}

impl Collector {
    /// Shows progress towards this many requests.
    pub(crate) fn with_progress(self, requests: u64) -> Self {
        Self { progress: Some(super::progress_bar(requests, "requests")).filter(|bar| !bar.is_hidden()), ..self }
    }

    /// Keeps the steps too, if `wanted`.
    pub(crate) fn with_timeline(self, wanted: bool) -> Self {
        Self { timeline: wanted.then(Timeline::default), ..self }
    }
}

impl Observer for Collector {
    fn step(&mut self, step: &StepRecord) {
        let load = step.load;
        self.steps += 1;
        self.peak_running = self.peak_running.max(load.running);
        self.peak_pool_use =
            self.peak_pool_use.max(f64::from(load.used_blocks) / f64::from(load.used_blocks + load.free_blocks));
        if let Some(timeline) = &mut self.timeline {
            timeline.push(step);
        }
    }

    fn tokens(&mut self, emitted: &[Emitted]) {
        for run in emitted.chunk_by(|a, b| a.gap == b.gap) {
            if let Some(gap) = run[0].gap {
                self.gaps.add(gap, run.len() as u64);
            }
        }
    }

    fn ended(&mut self, record: &RequestRecord) {
        self.requests.push(record.clone());
        if let Some(bar) = &self.progress {
            bar.inc(1);
            if bar.length() == Some(bar.position()) {
                bar.finish_and_clear();
            }
        }
    }
}

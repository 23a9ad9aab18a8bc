//! Follows the record stream of either twin, and sums it up.

use indicatif::ProgressBar;
use twinfer_scheduler::{
    Arrival, CopyRecord, Emitted, Nanos, Observer, RequestRecord, SteadyTokens, StepRecord,
    TransferRecord,
};

use super::copy_tally::CopyTally;
use super::run::{Keep, Run, SentRequest, StepRow};
use super::tallies::Tallies;
use super::usage::Usage;
use crate::progress;
use crate::scenario::{Deployment, MeanLengths, Scenario};

pub(crate) struct Collector<'a> {
    keep: Keep,
    tallies: Tallies,
    /// When the warm-up ends.
    start: Nanos,
    /// Whether a step has begun since.
    is_warm: bool,
    /// In order of ending.
    requests: Vec<RequestRecord>,
    sent: Vec<SentRequest>,
    steps: Vec<StepRow>,
    usage: Usage,
    copies: CopyTally,
    progress: Option<ProgressBar>,
    /// The user's observer, which sees every record too.
    forward_to: Option<&'a mut dyn Observer>,
}

impl<'a> Collector<'a> {
    pub(crate) fn new(scenario: &Scenario, keep: Keep) -> Self {
        Self::with_stream_interval(scenario, scenario.engine().stream_interval, keep)
    }

    /// For a server's client, who counts chunks as they come, whatever the server's stream interval.
    #[cfg(feature = "engine")]
    pub(crate) fn for_client(scenario: &Scenario) -> Self {
        Self::with_stream_interval(scenario, 1, Keep::Requests)
    }

    fn with_stream_interval(scenario: &Scenario, stream_interval: u32, keep: Keep) -> Self {
        let tallies = Tallies::new(scenario, stream_interval);
        let start = tallies.start();
        Self {
            keep,
            start,
            is_warm: false,
            tallies,
            requests: Vec::new(),
            sent: Vec::new(),
            steps: Vec::new(),
            usage: Usage::default(),
            copies: CopyTally::new(scenario, start),
            progress: None,
            forward_to: None,
        }
    }

    /// Shows progress towards this many requests.
    pub(crate) fn show_progress(&mut self, requests: u64) {
        let bar = progress::bar(requests, "requests");
        if progress::is_followed(&bar) {
            self.progress = Some(bar);
        }
    }

    pub(crate) fn forward_to(&mut self, observer: &'a mut dyn Observer) {
        self.forward_to = Some(observer);
    }

    /// The run of a deployment. `lengths` are its workload's; without them those of the requests are taken.
    pub(crate) fn finish(
        self,
        deployment: &Deployment,
        lengths: Option<MeanLengths>,
        fcfs_takeovers: u64,
    ) -> Run {
        let elapsed = self.tallies.elapsed();
        let tokens_per_step = self.tallies.mean_tokens_per_decode_step();
        let mut summary = self.tallies.into_summary();
        let has_prefix_cache = deployment.groups[0].memory.scheduler.enable_prefix_caching;
        summary.set_for_all(|summary| {
            summary.peak_running = self.usage.peak_running;
            summary.peak_pool_use = self.usage.peak_pool_use;
            summary.steps = self.usage.num_steps;
            summary.fcfs_takeovers = fcfs_takeovers;
            if !has_prefix_cache {
                summary.cache_miss_tokens = None;
                summary.ceiling_hit_rate = None;
            }
        });
        summary.copies = self.copies.summary(deployment, elapsed);
        if deployment.scenario.engine().num_speculative_tokens > 0 {
            summary.spec_decode_acceptance_length = tokens_per_step;
        }

        let requests = summary.completed.max(1);
        let lengths = lengths.unwrap_or(MeanLengths {
            input: (summary.total_input_tokens / requests) as u32,
            output: (summary.total_output_tokens / requests) as u32,
        });
        self.usage
            .add_roles(&mut summary, deployment, lengths, elapsed);
        let request_fit = deployment.output_group().request_fit(lengths);
        summary.requests_that_fit = Some(request_fit.fit.requests);
        summary.limit = Some(request_fit.fit.limit);

        let mut run = Run::with_requests(summary, self.requests, self.sent);
        run.steps = self.steps;
        if self.keep >= Keep::Steps {
            run.link_curves = self.copies.link_curves(deployment, self.start + elapsed);
        }
        run.request_fit = Some(request_fit);
        run
    }

    /// The run as a client sees it, who knows nothing of workers, and can end an answer only by `max_tokens`.
    #[cfg(feature = "engine")]
    pub(crate) fn finish_as_client(self) -> Run {
        let mut summary = self.tallies.into_summary();
        summary.set_for_all(|summary| {
            summary.max_tokens_reveals_length = true;
            summary.cache_miss_tokens = None;
            summary.ceiling_hit_rate = None;
            summary.mean_queue_ms = None;
            summary.mean_prefill_ms = None;
            summary.mean_decode_ms = None;
            summary.mean_preempted_ms = None;
            summary.mean_transfer_ms = None;
        });
        Run::with_requests(summary, self.requests, self.sent)
    }
}

impl Observer for Collector<'_> {
    fn sent(&mut self, arrival: &Arrival) {
        self.tallies.sent(arrival);
        if self.keep >= Keep::Requests {
            self.sent.push(arrival.into());
        }
        if let Some(observer) = &mut self.forward_to {
            observer.sent(arrival);
        }
    }

    fn step(&mut self, step: &StepRecord) {
        if step.start >= self.start {
            self.is_warm = true;
            self.usage.add_step(step);
        }
        if self.keep >= Keep::Steps && self.steps.len() < Run::MAX_STEPS {
            self.steps.push(step.into());
        }
        if let Some(observer) = &mut self.forward_to {
            observer.step(step);
        }
    }

    fn tokens(&mut self, emitted: &[Emitted]) {
        self.tallies.add_tokens(emitted);
        if let Some(observer) = &mut self.forward_to {
            observer.tokens(emitted);
        }
    }

    fn can_skip(&self) -> bool {
        let observer = self.forward_to.as_ref();
        observer.is_none_or(|observer| observer.can_skip())
    }

    fn steady_tokens(&mut self, worker: usize, tokens: SteadyTokens) {
        self.tallies.add_steady_tokens(worker, tokens);
        if let Some(observer) = &mut self.forward_to {
            observer.steady_tokens(worker, tokens);
        }
    }

    fn transfer(&mut self, transfer: &TransferRecord) {
        if self.is_warm {
            self.usage.add_transfer(transfer);
        }
        if let Some(observer) = &mut self.forward_to {
            observer.transfer(transfer);
        }
    }

    fn copy(&mut self, copy: &CopyRecord) {
        self.copies.add(copy);
        if let Some(observer) = &mut self.forward_to {
            observer.copy(copy);
        }
    }

    fn copy_stall(&mut self, worker: usize, time: Nanos) {
        if self.is_warm {
            self.copies.add_stall(time);
        }
        if let Some(observer) = &mut self.forward_to {
            observer.copy_stall(worker, time);
        }
    }

    fn ended(&mut self, record: &RequestRecord) {
        self.tallies.ended(record);
        if self.keep >= Keep::Requests {
            self.requests.push(record.clone());
        }
        if let Some(bar) = &self.progress {
            bar.inc(1);
        }
        if let Some(observer) = &mut self.forward_to {
            observer.ended(record);
        }
    }
}

#[cfg(all(test, feature = "engine"))]
mod tests {
    use super::*;
    use crate::scenario::ScenarioBuilder;

    #[test]
    fn a_servers_client_knows_no_ceiling() {
        let scenario = ScenarioBuilder::load("vtc-study").unwrap().build().unwrap();
        let summary = Collector::for_client(&scenario).finish_as_client().summary;
        assert_eq!(summary.ceiling_hit_rate, None);
        assert_eq!(summary.class("light").unwrap().ceiling_hit_rate, None);
    }
}

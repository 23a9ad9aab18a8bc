//! Follows the record stream of either twin, and sums it up.

use indicatif::ProgressBar;
use rustc_hash::FxHashMap;
use twinfer_scheduler::{
    Emitted, Nanos, Observer, RequestId, RequestRecord, Role, StepRecord, TransferRecord,
};

use super::roles::{RoleSummary, TransferSummary};
use super::run::{Keep, Run, StepRow};
use super::stats::LatencyHistogram;
use super::summary::Summary;
use crate::progress;
use crate::scenario::{Deployment, GroupPlan, MeanLengths, Scenario};

/// Stands for the duration of a run that took no time.
const MIN_DURATION_S: f64 = 1e-9;
const BYTES_PER_MIB: f64 = (1 << 20) as f64;

pub(crate) struct Collector<'a> {
    keep: Keep,
    /// In order of ending.
    requests: Vec<RequestRecord>,
    steps: Vec<StepRow>,
    num_steps: u64,
    peak_running: u32,
    peak_pool_use: f64,
    workers: Vec<WorkerTotals>,
    transfers: TransferTotals,
    tokens: TokenGaps,
    progress: Option<ProgressBar>,
    /// The user's observer, which sees every record too.
    forward_to: Option<&'a mut dyn Observer>,
}

#[derive(Clone, Copy, Default)]
struct WorkerTotals {
    busy: Nanos,
    /// Running requests, integrated over time.
    request_seconds: f64,
    last_end: Nanos,
}

#[derive(Default)]
struct TransferTotals {
    times: LatencyHistogram,
    bytes: u64,
    /// The links of the prefill workers, and those of the decode workers.
    busy: [Nanos; 2],
}

/// The tokens after each request's first.
#[derive(Default)]
struct TokenGaps {
    /// As clients see them.
    gaps: LatencyHistogram,
    /// Each request's decode steps, summed, and the tokens that they gave.
    decode_steps: u64,
    decoded_tokens: u64,
    stream_interval: u32,
    unsent: FxHashMap<RequestId, UnsentTokens>,
}

/// What a stream holds back from its client until it has `stream_interval` tokens.
#[derive(Default)]
struct UnsentTokens {
    tokens: u32,
    since_last_sent: Nanos,
}

impl<'a> Collector<'a> {
    pub(crate) fn new(stream_interval: u32, keep: Keep) -> Self {
        Self {
            keep,
            requests: Vec::new(),
            steps: Vec::new(),
            num_steps: 0,
            peak_running: 0,
            peak_pool_use: 0.0,
            workers: Vec::new(),
            transfers: TransferTotals::default(),
            tokens: TokenGaps {
                stream_interval,
                ..TokenGaps::default()
            },
            progress: None,
            forward_to: None,
        }
    }

    /// Shows progress towards this many requests.
    pub(crate) fn show_progress(&mut self, requests: u64) {
        let bar = progress::bar(requests, "requests");
        if !bar.is_hidden() {
            self.progress = Some(bar);
        }
    }

    pub(crate) fn forward_to(&mut self, observer: &'a mut dyn Observer) {
        self.forward_to = Some(observer);
    }

    /// The run of a deployment. `lengths` are its workload's; without them those of the requests are taken.
    pub(crate) fn finish(self, deployment: &Deployment, lengths: Option<MeanLengths>) -> Run {
        let lengths = lengths.unwrap_or_else(|| {
            let requests = self.requests.iter();
            MeanLengths::of(requests.map(|request| (request.prompt_len, request.output_len)))
        });
        let mut summary = self.summary(&deployment.scenario);
        if deployment.scenario.engine().num_speculative_tokens > 0 {
            summary.spec_decode_acceptance_length = self.tokens.mean_per_decode_step();
        }
        self.add_roles(&mut summary, deployment, lengths);

        let request_fit = deployment.output_group().request_fit(lengths);
        summary.requests_that_fit = Some(request_fit.fit.requests);
        summary.limit = Some(request_fit.fit.limit);
        let mut run = self.into_run(summary);
        run.request_fit = Some(request_fit);
        run
    }

    /// The run as a client sees it, who knows nothing of workers.
    #[cfg(feature = "engine")]
    pub(crate) fn finish_as_client(self, scenario: &Scenario) -> Run {
        let summary = self.summary(scenario);
        self.into_run(summary)
    }

    fn summary(&self, scenario: &Scenario) -> Summary {
        let itl = self.tokens.gaps.stats();
        let num_gpus = scenario.num_gpus();
        let mut summary = Summary::of_requests(&self.requests, itl, scenario.slo(), num_gpus);
        summary.peak_running = self.peak_running;
        summary.peak_pool_use = self.peak_pool_use;
        summary.steps = self.num_steps;
        summary
    }

    fn into_run(self, summary: Summary) -> Run {
        let mut run = Run::from_summary(summary);
        if self.keep >= Keep::Requests {
            run.requests = self.requests;
            run.requests.sort_unstable_by_key(|request| request.id);
        }
        run.steps = self.steps;
        run
    }

    fn add_roles(&self, summary: &mut Summary, deployment: &Deployment, lengths: MeanLengths) {
        let duration_s = summary.duration.max(MIN_DURATION_S);
        let mut workers = self.workers.iter().copied();
        for group in &deployment.groups {
            let own: Vec<_> = workers
                .by_ref()
                .take(group.settings.num_workers())
                .collect();
            let role = role_summary(group, &own, lengths, duration_s);
            summary
                .roles
                .insert(group.settings.role_name().into(), role);
        }
        if deployment.groups.len() > 1 {
            let transfer = self.transfers.summary(&deployment.groups, duration_s);
            summary.bottleneck = Some(bottleneck(summary, &transfer).into());
            summary.transfer = Some(transfer);
        }
    }
}

fn role_summary(
    group: &GroupPlan,
    workers: &[WorkerTotals],
    lengths: MeanLengths,
    duration_s: f64,
) -> RoleSummary {
    let worker_seconds = duration_s * group.settings.num_workers() as f64;
    let mut busy_seconds = 0.0;
    let mut request_seconds = 0.0;
    for worker in workers {
        busy_seconds += worker.busy.secs();
        request_seconds += worker.request_seconds;
    }
    let utilization = busy_seconds / worker_seconds;
    let mean_running = request_seconds / worker_seconds;
    let max_running = group.request_fit(lengths).fit.requests.max(1);
    let occupancy = match group.settings.role {
        Role::Prefill => utilization,
        _ => (mean_running / f64::from(max_running)).min(1.0),
    };
    RoleSummary {
        topology: group.settings.topology(),
        num_gpus: group.settings.engine.gpus(),
        utilization,
        occupancy,
        step_time_shares: Default::default(),
        extrapolated_share: None,
    }
}

/// Whichever has the largest share of its capacity in use.
fn bottleneck<'a>(summary: &'a Summary, transfer: &TransferSummary) -> &'a str {
    let links = ("transfer", transfer.utilization);
    let roles = summary.roles().map(|(name, role)| (name, role.occupancy));
    let fullest = roles.chain([links]).max_by(|a, b| a.1.total_cmp(&b.1));
    fullest.unwrap_or(links).0
}

impl TransferTotals {
    fn summary(&self, groups: &[GroupPlan], duration_s: f64) -> TransferSummary {
        let mut utilization: f64 = 0.0;
        for (busy, group) in self.busy.iter().zip(groups) {
            let share = busy.secs() / duration_s / group.settings.num_workers() as f64;
            utilization = utilization.max(share);
        }
        let count = self.times.len();
        let times = self.times.stats();
        TransferSummary {
            count,
            mean_ms: times.mean,
            p99_ms: times.p99,
            mean_mib: self.bytes as f64 / count.max(1) as f64 / BYTES_PER_MIB,
            utilization,
        }
    }
}

impl TokenGaps {
    fn add(&mut self, emitted: &[Emitted]) {
        // Most requests of a step get the same tokens after the same gap, and are counted together.
        for alike in emitted.chunk_by(|a, b| (a.gap, a.tokens) == (b.gap, b.tokens)) {
            let Some(gap) = alike[0].gap else { continue };
            let requests = alike.len() as u64;
            self.decode_steps += requests;
            self.decoded_tokens += requests * u64::from(alike[0].tokens);
            if self.stream_interval <= 1 {
                self.gaps.add(gap, requests);
                continue;
            }
            for each in alike {
                self.hold_back(each, gap);
            }
        }
    }

    fn hold_back(&mut self, emitted: &Emitted, gap: Nanos) {
        let unsent = self.unsent.entry(emitted.id).or_default();
        unsent.tokens += emitted.tokens;
        unsent.since_last_sent += gap;
        if unsent.tokens >= self.stream_interval {
            self.gaps.add(unsent.since_last_sent, 1);
            *unsent = UnsentTokens::default();
        }
    }

    /// Sends what is left of a request that has ended.
    fn flush(&mut self, id: RequestId) {
        if let Some(unsent) = self.unsent.remove(&id)
            && unsent.tokens > 0
        {
            self.gaps.add(unsent.since_last_sent, 1);
        }
    }

    fn mean_per_decode_step(&self) -> Option<f64> {
        if self.decode_steps == 0 {
            return None;
        }
        Some(self.decoded_tokens as f64 / self.decode_steps as f64)
    }
}

impl Observer for Collector<'_> {
    fn step(&mut self, step: &StepRecord) {
        let load = step.load;
        let pool_use = f64::from(load.used_blocks) / f64::from(load.used_blocks + load.free_blocks);
        self.num_steps += 1;
        self.peak_running = self.peak_running.max(load.running);
        self.peak_pool_use = self.peak_pool_use.max(pool_use);

        if self.workers.len() <= step.worker {
            self.workers
                .resize(step.worker + 1, WorkerTotals::default());
        }
        let worker = &mut self.workers[step.worker];
        // Steps overlap in a pipeline, and that time counts once.
        let busy = step.end - step.start.max(worker.last_end);
        worker.last_end = step.end;
        worker.busy += busy;
        worker.request_seconds += busy.secs() * f64::from(load.running);

        if self.keep >= Keep::Steps && self.steps.len() < Run::MAX_STEPS {
            self.steps.push(step.into());
        }
        if let Some(observer) = &mut self.forward_to {
            observer.step(step);
        }
    }

    fn tokens(&mut self, emitted: &[Emitted]) {
        self.tokens.add(emitted);
        if let Some(observer) = &mut self.forward_to {
            observer.tokens(emitted);
        }
    }

    fn transfer(&mut self, transfer: &TransferRecord) {
        let totals = &mut self.transfers;
        totals.times.add(transfer.time, 1);
        totals.bytes = totals.bytes.saturating_add(transfer.bytes);
        for (total, busy) in totals.busy.iter_mut().zip(transfer.busy) {
            *total += busy;
        }
        if let Some(observer) = &mut self.forward_to {
            observer.transfer(transfer);
        }
    }

    fn ended(&mut self, record: &RequestRecord) {
        self.tokens.flush(record.id);
        self.requests.push(record.clone());
        if let Some(bar) = &self.progress {
            bar.inc(1);
        }
        if let Some(observer) = &mut self.forward_to {
            observer.ended(record);
        }
    }
}

#[cfg(test)]
mod tests {
    use twinfer_scheduler::policy::Fcfs;
    use twinfer_scheduler::{Config, NewRequest, Outcome, Plan, Scheduler, StepShape};

    use super::*;
    use crate::scenario::Slo;

    /// Steps take 10 ms. The pool makes the second request give way after its first token (inference-sim issue 1095).
    #[test]
    fn a_preemption_leaves_ttft_alone_and_its_gap_counts_once() {
        let config = Config::new(4, 4, 64);
        let mut scheduler = Scheduler::new(config, Box::new(Fcfs::default())).unwrap();
        for id in 0..2 {
            scheduler.add(NewRequest::new(RequestId(id), Nanos::ZERO, 4, 4));
        }
        let mut collector = Collector::new(1, Keep::Summary);
        let mut now = Nanos::ZERO;
        while let Plan::Run(batch) = scheduler.plan(now, &mut |_: &StepShape| Nanos::ZERO) {
            let outcome = Outcome::plain(&batch);
            now += Nanos::from_millis(10.0);
            collector.tokens(scheduler.complete(now, &outcome));
            for record in scheduler.take_ended() {
                collector.ended(&record);
            }
        }
        let itl = collector.tokens.gaps.stats();
        let summary = Summary::of_requests(&collector.requests, itl, &Slo::new(1e9, 10.0), 1);
        assert_eq!(summary.preemptions, 1);
        assert_eq!(summary.slo_attainment, Some(0.5));
        assert_eq!(summary.mean_ttft_ms, 10.0);
        assert_eq!(summary.mean_itl_ms, 15.0);
        assert_eq!(summary.mean_tpot_ms, 15.0);
        assert_eq!(summary.mean_e2el_ms, 55.0);
    }
}

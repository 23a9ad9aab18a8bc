//! The running sums of some requests: all of a run's, or those of a class.

use std::collections::BTreeMap;

use twinfer_scheduler::{Arrival, Emitted, Ending, Nanos, RequestRecord, TimeSplit};

use super::stats::Stats;
use super::summary::{CacheMissTokens, FORMAT, Summary, describe_ending};
use super::token_gaps::TokenGaps;
use crate::scenario::Slo;

/// It keeps three numbers for each request.
#[derive(Default)]
pub(super) struct Tally {
    pub(super) gaps: TokenGaps,
    ttft_ms: Vec<f64>,
    tpot_ms: Vec<f64>,
    e2el_ms: Vec<f64>,
    failure_reasons: BTreeMap<String, u64>,
    truncated: u64,
    preemptions: u64,
    swaps: u64,
    migrations: u64,
    input_tokens: u64,
    output_tokens: u64,
    cached_tokens: u64,
    loaded_tokens: u64,
    storage_tokens: u64,
    cache_misses: CacheMissTokens,
    time: TimeSplit,
    /// The requests that had bounds, and those that met them.
    with_bounds: u64,
    within_bounds: u64,
    /// Whether any of its requests can have bounds to meet.
    has_slo: bool,
    /// Whether any request was to stop at its `max_tokens`, and whether any was to stop before.
    has_stop_at_limit: bool,
    has_early_stop: bool,
    /// When the warm-up ends.
    pub(super) start: Nanos,
    /// The output tokens that requests of the warm-up got after that.
    leftover_tokens: u64,
    pub(super) last_end: Nanos,
}

impl Tally {
    pub(super) fn new(stream_interval: u32, has_slo: bool, start: Nanos) -> Self {
        Self {
            gaps: TokenGaps::new(stream_interval),
            has_slo,
            start,
            ..Self::default()
        }
    }

    pub(super) fn add_sent(&mut self, arrival: &Arrival) {
        if arrival.output_len < arrival.request.max_tokens {
            self.has_early_stop = true;
        } else {
            self.has_stop_at_limit = true;
        }
    }

    /// A request of the warm-up counts only for the time that it takes from the others.
    pub(super) fn add_warm_up(&mut self, request: &RequestRecord, outputs: &[Emitted]) {
        self.last_end = self.last_end.max(request.end);
        let mut time = request.first_token.unwrap_or_default();
        for output in outputs {
            time += output.gap.unwrap_or_default();
            if time > self.start {
                self.leftover_tokens += u64::from(output.tokens);
            }
        }
    }

    /// The time from the warm-up until `end`, less the share that went to what the warm-up left to do.
    fn duration(&self, end: Nanos) -> f64 {
        let elapsed_s = (end - self.start).secs();
        if self.output_tokens == 0 {
            return elapsed_s;
        }
        let own_share =
            self.output_tokens as f64 / (self.output_tokens + self.leftover_tokens) as f64;
        elapsed_s * own_share
    }

    pub(super) fn add(&mut self, request: &RequestRecord, slo: &Slo) {
        self.gaps.flush(request.id);
        self.last_end = self.last_end.max(request.end);
        self.preemptions += u64::from(request.preemptions);
        self.swaps += u64::from(request.swaps);
        self.migrations += u64::from(request.migrations);
        self.with_bounds += u64::from(slo.has_bounds());
        if !request.ending.is_success() {
            let reason = describe_ending(&request.ending);
            *self.failure_reasons.entry(reason).or_default() += 1;
            return;
        }
        self.ttft_ms.extend(request.ttft_ms());
        self.tpot_ms.extend(request.tpot_ms());
        self.e2el_ms.push(request.e2el_ms());
        self.time = self.time + request.time_split;
        self.input_tokens += u64::from(request.prompt_len);
        self.output_tokens += u64::from(request.output_len);
        self.cached_tokens += u64::from(request.cached_tokens);
        self.loaded_tokens += u64::from(request.loaded_tokens);
        self.storage_tokens += u64::from(request.storage_tokens);
        self.cache_misses.add(request);
        if request.ending == Ending::ContextFull {
            self.truncated += 1;
        }
        if slo.has_bounds() && slo.is_met_by(request) {
            self.within_bounds += 1;
        }
    }

    /// The figures that follow from the requests alone, and from the gaps between their tokens.
    pub(super) fn into_summary(self, end: Nanos, num_gpus: u32) -> Summary {
        let duration = self.duration(end);
        let completed = self.e2el_ms.len() as u64;
        let failed: u64 = self.failure_reasons.values().sum();
        let mean_ms = |total: Nanos| Some(total.millis() / completed.max(1) as f64);
        let share_of_prompts = |tokens: u64| tokens as f64 / self.input_tokens.max(1) as f64;
        let seen_tokens = self.input_tokens - self.cache_misses.never_seen;
        let ttft = Stats::of(self.ttft_ms);
        let tpot = Stats::of(self.tpot_ms);
        let itl = self.gaps.stats();
        let e2el = Stats::of(self.e2el_ms);
        let mut summary = Summary {
            format: FORMAT,
            completed,
            failed,
            failure_reasons: self.failure_reasons,
            truncated: self.truncated,
            duration,
            max_tokens_reveals_length: self.has_stop_at_limit && !self.has_early_stop,
            total_input_tokens: self.input_tokens,
            total_output_tokens: self.output_tokens,
            num_gpus,
            preemptions: self.preemptions,
            swaps: self.swaps,
            migrations: self.migrations,
            prefix_hit_rate: share_of_prompts(self.cached_tokens),
            host_hit_rate: share_of_prompts(self.loaded_tokens),
            storage_hit_rate: share_of_prompts(self.storage_tokens),
            ceiling_hit_rate: Some(share_of_prompts(seen_tokens)),
            cache_miss_tokens: Some(self.cache_misses),
            mean_ttft_ms: ttft.mean,
            median_ttft_ms: ttft.median,
            std_ttft_ms: ttft.std,
            p90_ttft_ms: ttft.p90,
            p99_ttft_ms: ttft.p99,
            mean_tpot_ms: tpot.mean,
            median_tpot_ms: tpot.median,
            std_tpot_ms: tpot.std,
            p90_tpot_ms: tpot.p90,
            p99_tpot_ms: tpot.p99,
            mean_itl_ms: itl.mean,
            median_itl_ms: itl.median,
            std_itl_ms: itl.std,
            p90_itl_ms: itl.p90,
            p99_itl_ms: itl.p99,
            mean_e2el_ms: e2el.mean,
            median_e2el_ms: e2el.median,
            std_e2el_ms: e2el.std,
            p90_e2el_ms: e2el.p90,
            p99_e2el_ms: e2el.p99,
            mean_queue_ms: mean_ms(self.time.queue),
            mean_prefill_ms: mean_ms(self.time.prefill),
            mean_decode_ms: mean_ms(self.time.decode),
            mean_preempted_ms: mean_ms(self.time.preempted),
            mean_transfer_ms: mean_ms(self.time.transfer),
            ..Summary::default()
        };
        summary.set_throughputs();
        if self.has_slo {
            summary.request_goodput = Some(summary.per_second(self.within_bounds));
        }
        if self.with_bounds > 0 {
            summary.slo_attainment = Some(self.within_bounds as f64 / self.with_bounds as f64);
        }
        summary
    }
}

#[cfg(test)]
mod tests {
    use twinfer_scheduler::policy::Fcfs;
    use twinfer_scheduler::{Config, NewRequest, Outcome, Plan, RequestId, Scheduler, StepShape};

    use super::*;

    /// Steps take 10 ms. The pool makes the second request give way after its first token (inference-sim issue 1095).
    #[test]
    fn a_preemption_leaves_ttft_alone_and_its_gap_counts_once() {
        let config = Config::new(4, 4, 64);
        let mut scheduler = Scheduler::new(config, Box::new(Fcfs::default())).unwrap();
        for id in 0..2 {
            scheduler.add(NewRequest::new(RequestId(id), Nanos::ZERO, 4, 4));
        }
        let mut tally = Tally::new(1, true, Nanos::ZERO);
        let mut now = Nanos::ZERO;
        while let Plan::Run(batch) = scheduler.plan(now, &mut |_: &StepShape| Nanos::ZERO) {
            let outcome = Outcome::plain(&batch);
            now += Nanos::from_millis(10.0);
            tally.gaps.add(scheduler.complete(now, &outcome));
            for record in scheduler.take_ended() {
                tally.add(&record, &Slo::new(1e9, 10.0));
            }
        }
        let summary = tally.into_summary(now, 1);
        assert_eq!(summary.preemptions, 1);
        assert_eq!(summary.slo_attainment, Some(0.5));
        assert_eq!(summary.mean_ttft_ms, 10.0);
        assert_eq!(summary.mean_itl_ms, 15.0);
        assert_eq!(summary.mean_tpot_ms, 15.0);
        assert_eq!(summary.mean_e2el_ms, 55.0);
        let parts = [
            summary.mean_queue_ms,
            summary.mean_prefill_ms,
            summary.mean_decode_ms,
            summary.mean_preempted_ms,
        ];
        assert_eq!(parts, [0.0, 10.0, 25.0, 20.0].map(Some));
    }
}

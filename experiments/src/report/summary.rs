//! The figures of a run, with the names and definitions of `vllm bench serve`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use twinfer_scheduler::{Ending, Nanos, RequestRecord};

use super::roles::{self, RoleReport, TransferReport};
use super::stats::Stats;
use super::{Collector, FORMAT};
use crate::scenario::Deployment;
use crate::workload::Workload;

/// The `[slo]` table: inclusive bounds that a request must meet to count towards goodput.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Slo {
    pub(crate) ttft_ms: Option<f64>,
    pub(crate) tpot_ms: Option<f64>,
    pub(crate) e2el_ms: Option<f64>,
}

impl Slo {
    pub(crate) fn validate(&self) -> Result<()> {
        for (key, bound) in [
            ("ttft_ms", self.ttft_ms),
            ("tpot_ms", self.tpot_ms),
            ("e2el_ms", self.e2el_ms),
        ] {
            ensure!(
                bound.is_none_or(|ms| ms > 0.0),
                "slo.{key} must be above 0, or left out"
            );
        }
        Ok(())
    }

    fn is_met(&self, request: &RequestRecord) -> bool {
        let checks = [
            (self.ttft_ms, ttft(request)),
            (self.tpot_ms, tpot(request)),
            (self.e2el_ms, Some(e2el(request))),
        ];
        checks
            .into_iter()
            .all(|(bound, ms)| bound.is_none_or(|bound| ms.unwrap_or(0.0) <= bound))
    }
}

pub(crate) fn ttft(request: &RequestRecord) -> Option<f64> {
    request
        .first_token
        .map(|first| (first - request.arrival).millis())
}

pub(crate) fn tpot(request: &RequestRecord) -> Option<f64> {
    let first = request.first_token.filter(|_| request.output_len > 1)?;
    Some((request.end - first).millis() / f64::from(request.output_len - 1))
}

pub(super) fn e2el(request: &RequestRecord) -> f64 {
    (request.end - request.arrival).millis()
}

pub(super) fn ending(request: &RequestRecord) -> String {
    match &request.ending {
        Ending::Length => "length".into(),
        Ending::ContextFull => "max_model_len".into(),
        Ending::Stop => "stop".into(),
        Ending::Refused(refusal) => format!("refused: {refusal}"),
        _ => "cancelled".into(),
    }
}

/// Only requests that completed count, but for `failures` and `preemptions`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Summary {
    pub(crate) completed: u64,
    pub(crate) failures: BTreeMap<String, u64>,
    /// Completed requests that `max_model_len` cut short.
    pub(crate) truncated: u64,
    pub(crate) duration: f64,
    pub(crate) input_tokens: u64,
    pub(crate) output_tokens: u64,
    /// Requests within the SLO, if there is one.
    pub(crate) good: Option<u64>,
    pub(crate) ttft: Stats,
    pub(crate) tpot: Stats,
    pub(crate) itl: Stats,
    pub(crate) e2el: Stats,
    pub(crate) num_gpus: u32,
    pub(crate) preemptions: u64,
    pub(crate) prefix_hit_rate: f64,
    pub(crate) peak_running: u32,
    pub(crate) peak_pool_use: f64,
    pub(crate) steps: u64,
    /// The mean tokens that a decode step gave a request, if there were drafts.
    pub(crate) acceptance_length: Option<f64>,
    pub(crate) roles: Vec<RoleReport>,
    pub(super) transfers: Option<TransferReport>,
}

impl Summary {
    pub(crate) fn new(run: &Collector, slo: &Slo, num_gpus: u32) -> Self {
        let done = || {
            run.requests
                .iter()
                .filter(|request| request.ending.is_success())
        };
        let total = |count: fn(&RequestRecord) -> u32| {
            done().map(|request| u64::from(count(request))).sum::<u64>()
        };
        let mut failures = BTreeMap::new();
        for request in run
            .requests
            .iter()
            .filter(|request| !request.ending.is_success())
        {
            *failures.entry(ending(request)).or_default() += 1;
        }
        let input_tokens = total(|request| request.prompt_len);
        Self {
            completed: total(|_| 1),
            failures,
            truncated: total(|request| (request.ending == Ending::ContextFull).into()),
            duration: run
                .requests
                .iter()
                .map(|request| request.end)
                .max()
                .unwrap_or(Nanos::ZERO)
                .secs(),
            input_tokens,
            output_tokens: total(|request| request.output_len),
            good: (*slo != Slo::default())
                .then(|| done().filter(|request| slo.is_met(request)).count() as u64),
            ttft: Stats::of(done().filter_map(ttft)),
            tpot: Stats::of(done().filter_map(tpot)),
            itl: run.gaps.stats(),
            e2el: Stats::of(done().map(e2el)),
            num_gpus,
            preemptions: run
                .requests
                .iter()
                .map(|request| u64::from(request.preemptions))
                .sum(),
            prefix_hit_rate: total(|request| request.cached_tokens) as f64
                / input_tokens.max(1) as f64,
            peak_running: run.peak_running,
            peak_pool_use: run.peak_pool_use,
            steps: run.steps,
            acceptance_length: None,
            roles: Vec::new(),
            transfers: None,
        }
    }

    /// With what is known of the deployment that ran it.
    pub(crate) fn of(deployment: &Deployment, workload: &Workload, run: &Collector) -> Self {
        let scenario = &deployment.scenario;
        let summary = Self::new(run, &scenario.slo, scenario.num_gpus());
        Self {
            acceptance_length: run.acceptance_length(deployment),
            roles: roles::roles(deployment, workload.mean_lengths(), run, summary.duration),
            transfers: roles::transfers(deployment, run, summary.duration),
            ..summary
        }
    }

    pub(crate) fn failed(&self) -> u64 {
        self.failures.values().sum()
    }

    pub(crate) fn per_second(&self, count: u64) -> f64 {
        if count == 0 {
            0.0
        } else {
            count as f64 / self.duration
        }
    }

    pub(crate) fn latencies(&self) -> [(&'static str, Stats); 4] {
        [
            ("ttft", self.ttft),
            ("tpot", self.tpot),
            ("itl", self.itl),
            ("e2el", self.e2el),
        ]
    }

    pub(crate) fn to_json(&self) -> Value {
        let mut json = json!({
            "format": FORMAT,
            "completed": self.completed,
            "failed": self.failed(),
            "failure_reasons": self.failures,
            "truncated": self.truncated,
            "duration": self.duration,
            "total_input_tokens": self.input_tokens,
            "total_output_tokens": self.output_tokens,
            "request_throughput": self.per_second(self.completed),
            "request_goodput": self.good.map(|good| self.per_second(good)),
            "slo_attainment": self.good.map(|good| good as f64 / (self.completed + self.failed()).max(1) as f64),
            "output_throughput": self.per_second(self.output_tokens),
            "total_token_throughput": self.per_second(self.input_tokens + self.output_tokens),
            "output_throughput_per_gpu": self.per_second(self.output_tokens) / f64::from(self.num_gpus),
            "total_token_throughput_per_gpu": self.per_second(self.input_tokens + self.output_tokens) / f64::from(self.num_gpus),
            "num_gpus": self.num_gpus,
            "preemptions": self.preemptions,
            "prefix_hit_rate": self.prefix_hit_rate,
            "peak_running": self.peak_running,
            "peak_pool_use": self.peak_pool_use,
            "steps": self.steps,
        });
        for (metric, stats) in self.latencies() {
            stats
                .named()
                .into_iter()
                .for_each(|(name, ms)| json[format!("{name}_{metric}_ms")] = ms.into());
        }
        if let Some(length) = self.acceptance_length {
            json["spec_decode_acceptance_length"] = length.into();
        }
        roles::add_to_json(&self.roles, self.transfers.as_ref(), &mut json);
        json
    }
}

#[cfg(test)]
mod tests {
    use twinfer_scheduler::{
        Config, NewRequest, Observer, Outcome, Plan, RequestId, Scheduler, StepShape, policy::Fcfs,
    };

    use super::*;

    /// Steps take 10 ms. The pool makes the second request give way after its first token (inference-sim issue 1095).
    #[test]
    fn a_preemption_leaves_ttft_alone_and_its_gap_counts_once() {
        let mut scheduler =
            Scheduler::new(Config::new(4, 4, 64), Box::new(Fcfs::default())).unwrap();
        (0..2).for_each(|id| scheduler.add(NewRequest::new(RequestId(id), Nanos::ZERO, 4, 4)));
        let (mut run, mut now) = (Collector::default(), Nanos::ZERO);
        while let Plan::Run(batch) = scheduler.plan(now, &mut |_: &StepShape| Nanos::ZERO) {
            let outcome = Outcome::plain(&batch);
            now += Nanos::from_millis(10.0);
            run.tokens(scheduler.complete(now, &outcome));
            scheduler.take_ended().for_each(|record| run.ended(&record));
        }
        let summary = Summary::new(
            &run,
            &Slo {
                tpot_ms: Some(10.0),
                ..Slo::default()
            },
            1,
        );
        assert_eq!(
            (summary.preemptions, summary.ttft.mean, summary.good),
            (1, 10.0, Some(1))
        );
        assert_eq!(
            (summary.itl.mean, summary.tpot.mean, summary.e2el.mean),
            (15.0, 15.0, 55.0)
        );
    }
}

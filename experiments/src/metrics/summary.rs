//! The figures of a run, with the names and definitions of `vllm bench serve`.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use twinfer_model::Limit;
use twinfer_scheduler::{Ending, Nanos, RequestRecord};

use super::roles::{RoleSummary, TransferSummary};
use super::stats::Stats;
use super::uncertainty::{Evidence, Interval};
use crate::scenario::Slo;

/// The version of the layout of results.
pub(crate) const FORMAT: u32 = 1;

/// The figures of a run. Each field is the key of that name in `--json`, and has the definition that `vllm bench serve`
/// gives it. Only requests that completed count, but for `failed` and `preemptions`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    format: u32,
    /// Requests that got a whole answer.
    pub completed: u64,
    /// Requests that were refused or cancelled.
    pub failed: u64,
    /// Those, by reason.
    pub failure_reasons: BTreeMap<String, u64>,
    /// Completed requests that `max_model_len` cut short.
    pub truncated: u64,
    /// Seconds until the last request ended.
    pub duration: f64,
    /// Prompt tokens.
    pub total_input_tokens: u64,
    /// Generated tokens.
    pub total_output_tokens: u64,
    /// Requests per second.
    pub request_throughput: f64,
    /// Requests per second that met the SLO, if there is one.
    pub request_goodput: Option<f64>,
    /// The share of all requests that met the SLO, if there is one.
    pub slo_attainment: Option<f64>,
    /// Generated tokens per second.
    pub output_throughput: f64,
    /// Prompt and generated tokens per second.
    pub total_token_throughput: f64,
    /// Generated tokens per second and GPU.
    pub output_throughput_per_gpu: f64,
    /// Prompt and generated tokens per second and GPU.
    pub total_token_throughput_per_gpu: f64,
    /// Those of prefill and decode together.
    pub num_gpus: u32,
    /// How often a request lost its KV cache and went back to the queue.
    pub preemptions: u64,
    /// The share of prompt tokens that a first admission found cached.
    pub prefix_hit_rate: f64,
    /// The most requests that ran at once on one worker.
    pub peak_running: u32,
    /// The largest share of one worker's blocks that requests held.
    pub peak_pool_use: f64,
    /// The steps of all workers.
    pub steps: u64,
    /// The mean time to first token.
    pub mean_ttft_ms: f64,
    /// The median time to first token.
    pub median_ttft_ms: f64,
    /// The standard deviation of the time to first token.
    pub std_ttft_ms: f64,
    /// The 90th percentile of the time to first token.
    pub p90_ttft_ms: f64,
    /// The 99th percentile of the time to first token.
    pub p99_ttft_ms: f64,
    /// The mean time per output token.
    pub mean_tpot_ms: f64,
    /// The median time per output token.
    pub median_tpot_ms: f64,
    /// The standard deviation of the time per output token.
    pub std_tpot_ms: f64,
    /// The 90th percentile of the time per output token.
    pub p90_tpot_ms: f64,
    /// The 99th percentile of the time per output token.
    pub p99_tpot_ms: f64,
    /// The mean inter-token latency.
    pub mean_itl_ms: f64,
    /// The median inter-token latency.
    pub median_itl_ms: f64,
    /// The standard deviation of the inter-token latency.
    pub std_itl_ms: f64,
    /// The 90th percentile of the inter-token latency.
    pub p90_itl_ms: f64,
    /// The 99th percentile of the inter-token latency.
    pub p99_itl_ms: f64,
    /// The mean end-to-end latency.
    pub mean_e2el_ms: f64,
    /// The median end-to-end latency.
    pub median_e2el_ms: f64,
    /// The standard deviation of the end-to-end latency.
    pub std_e2el_ms: f64,
    /// The 90th percentile of the end-to-end latency.
    pub p90_e2el_ms: f64,
    /// The 99th percentile of the end-to-end latency.
    pub p99_e2el_ms: f64,
    /// With drafts, the mean tokens that a decode step gave a request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spec_decode_acceptance_length: Option<f64>,
    /// How many requests of the mean length can run at once on a worker that decodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requests_that_fit: Option<u32>,
    /// What keeps more from running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Limit>,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub(super) roles: IndexMap<String, RoleSummary>,
    /// In a split deployment, the KV transfers from prefill to decode workers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transfer: Option<TransferSummary>,
    /// In a split deployment, what has the most of its capacity in use: `prefill`, `decode` or `transfer`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bottleneck: Option<String>,
    /// For a simulation, what keeps the throughput from being higher, in words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bound_by: Option<String>,
    /// For a simulation, where 80% of measurements would fall.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval: Option<Interval>,
    /// For a simulation, how far it is from what was measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evidence: Option<Evidence>,
}

/// How a request ended, as `requests.csv` and `failure_reasons` say it.
pub(crate) fn describe_ending(ending: &Ending) -> String {
    match ending {
        Ending::Length => "length".into(),
        Ending::ContextFull => "max_model_len".into(),
        Ending::Stop => "stop".into(),
        Ending::Refused(refusal) => format!("refused: {refusal}"),
        _ => "cancelled".into(),
    }
}

/// As a sentence has it.
pub(crate) fn name_of_limit(limit: Limit) -> &'static str {
    match limit {
        Limit::MaxNumSeqs => "max_num_seqs",
        Limit::MaxNumBatchedTokens => "max_num_batched_tokens",
        Limit::GdnState => "the memory for GDN state",
        _ => "the memory for attention KV",
    }
}

impl Summary {
    /// Each worker group under its role: `combined`, or `prefill` and then `decode`.
    pub fn roles(&self) -> impl ExactSizeIterator<Item = (&str, &RoleSummary)> {
        self.roles.iter().map(|(name, role)| (name.as_str(), role))
    }

    pub(crate) fn to_json(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    /// The figures that follow from the requests alone, and from the gaps between their tokens.
    pub(super) fn of_requests(
        requests: &[RequestRecord],
        itl: Stats,
        slo: &Slo,
        num_gpus: u32,
    ) -> Self {
        let completed = || {
            requests
                .iter()
                .filter(|request| request.ending.is_success())
        };
        let ttft = Stats::of(completed().filter_map(RequestRecord::ttft_ms));
        let tpot = Stats::of(completed().filter_map(RequestRecord::tpot_ms));
        let e2el = Stats::of(completed().map(RequestRecord::e2el_ms));
        let last_end = requests.iter().map(|request| request.end).max();
        let mut summary = Self {
            format: FORMAT,
            duration: last_end.unwrap_or(Nanos::ZERO).secs(),
            num_gpus,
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
            ..Self::default()
        };
        summary.count(requests);
        summary.set_throughputs();
        if slo.has_bounds() {
            let good = requests
                .iter()
                .filter(|request| slo.is_met_by(request))
                .count();
            summary.request_goodput = Some(summary.per_second(good as u64));
            summary.slo_attainment = Some(good as f64 / requests.len().max(1) as f64);
        }
        summary
    }

    fn count(&mut self, requests: &[RequestRecord]) {
        let mut cached_tokens = 0;
        for request in requests {
            self.preemptions += u64::from(request.preemptions);
            if !request.ending.is_success() {
                self.failed += 1;
                let reason = describe_ending(&request.ending);
                *self.failure_reasons.entry(reason).or_default() += 1;
                continue;
            }
            self.completed += 1;
            self.total_input_tokens += u64::from(request.prompt_len);
            self.total_output_tokens += u64::from(request.output_len);
            cached_tokens += u64::from(request.cached_tokens);
            if request.ending == Ending::ContextFull {
                self.truncated += 1;
            }
        }
        self.prefix_hit_rate = cached_tokens as f64 / self.total_input_tokens.max(1) as f64;
    }

    fn set_throughputs(&mut self) {
        let all_tokens = self.total_input_tokens + self.total_output_tokens;
        let gpus = f64::from(self.num_gpus);
        self.request_throughput = self.per_second(self.completed);
        self.output_throughput = self.per_second(self.total_output_tokens);
        self.total_token_throughput = self.per_second(all_tokens);
        self.output_throughput_per_gpu = self.output_throughput / gpus;
        self.total_token_throughput_per_gpu = self.total_token_throughput / gpus;
    }

    pub(crate) fn per_second(&self, count: u64) -> f64 {
        if count == 0 {
            return 0.0;
        }
        count as f64 / self.duration
    }
}

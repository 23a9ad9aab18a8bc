//! The figures of a run, with the names and definitions of `vllm bench serve`.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use twinfer_model::Limit;
use twinfer_scheduler::{Ending, RequestRecord};

use super::copies::CopySummary;
use super::roles::{RoleSummary, TransferSummary};
use super::uncertainty::{Evidence, Interval};

/// The version of the layout of results.
pub(crate) const FORMAT: u32 = 1;
const SECONDS_PER_HOUR: f64 = 3600.0;
const MILLION: f64 = 1e6;

/// The figures of a run. Each field is the key of that name in `--json`, and has the definition that `vllm bench serve`
/// gives it. Only requests that completed count, but for `failed`, `preemptions`, `swaps` and `migrations`, and none
/// of the warm-up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    pub(super) format: u32,
    /// Requests that got a whole answer.
    pub completed: u64,
    /// Requests that were refused or cancelled.
    pub failed: u64,
    /// Those, by reason.
    pub failure_reasons: BTreeMap<String, u64>,
    /// Completed requests that `max_model_len` cut short.
    pub truncated: u64,
    /// Seconds from the end of the warm-up until the last request ended.
    pub duration: f64,
    /// Prompt tokens.
    pub total_input_tokens: u64,
    /// Generated tokens.
    pub total_output_tokens: u64,
    /// Requests per second.
    pub request_throughput: f64,
    /// Requests per second that met the SLO, if there is one.
    pub request_goodput: Option<f64>,
    /// The share of the requests with an SLO that met it.
    pub slo_attainment: Option<f64>,
    /// The lowest such share among the classes that the scenario lists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worst_class_slo_attainment: Option<f64>,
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
    /// With a price, what the GPUs cost over the run for each million generated tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_per_million_output_tokens: Option<f64>,
    /// How often a request lost its KV cache and went back to the queue.
    pub preemptions: u64,
    /// How many of those times it was swapped out, and not left to be computed again.
    #[serde(default)]
    pub swaps: u64,
    /// How often a request moved to another worker.
    #[serde(default)]
    pub migrations: u64,
    /// The share of prompt tokens that a first admission found cached on the GPU.
    pub prefix_hit_rate: f64,
    /// The further share that it loaded from a lower tier: the host's, or storage.
    #[serde(default)]
    pub host_hit_rate: f64,
    /// The part of `host_hit_rate` that came from the storage tier.
    #[serde(default)]
    pub storage_hit_rate: f64,
    /// The hit rate of an infinite cache that all workers share and that keeps every state: all prompt tokens but
    /// those never seen. Only a twin with a prefix cache can tell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ceiling_hit_rate: Option<f64>,
    /// The prompt tokens that no tier had, by why not. Only a twin with a prefix cache can tell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_miss_tokens: Option<CacheMissTokens>,
    /// How often the scheduler had to force progress, because a policy or a router made none.
    #[serde(default)]
    pub fcfs_takeovers: u64,
    /// Whether `max_tokens` told the policy where all requests, or all of a class, would stop, as no real client does.
    #[serde(default)]
    pub max_tokens_reveals_length: bool,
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
    /// The mean time in the queue. It and the next four are [the parts](super::TimeSplit) of `mean_e2el_ms`, which a
    /// server's client cannot see.
    pub mean_queue_ms: Option<f64>,
    /// The mean time in prefill.
    pub mean_prefill_ms: Option<f64>,
    /// The mean time in decode.
    pub mean_decode_ms: Option<f64>,
    /// The mean time lost to preemptions.
    pub mean_preempted_ms: Option<f64>,
    /// The mean time in KV transfer.
    pub mean_transfer_ms: Option<f64>,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub(super) classes: IndexMap<String, Summary>,
    /// With classes, Jain's index of their `fair_share`s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub jain_fairness: Option<f64>,
    /// For a class, the tokens that it had been served by the last arrival, over its max-min fair share of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fair_share: Option<f64>,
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
    /// With a lower tier, or if a cache migrated, the copies between tiers and workers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub copies: Option<CopySummary>,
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

/// The prompt tokens that were computed, by [why they were not cached](super::CacheMisses).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CacheMissTokens {
    /// No worker had computed them before.
    pub never_seen: u64,
    /// They had been evicted.
    pub evicted: u64,
    /// Another worker had them.
    pub other_worker: u64,
    /// No GDN state or sliding window had been kept at that point.
    pub no_state: u64,
}

impl CacheMissTokens {
    pub(crate) fn add(&mut self, request: &RequestRecord) {
        let misses = request.cache_misses;
        self.never_seen += u64::from(request.never_seen_tokens());
        self.evicted += u64::from(misses.evicted);
        self.other_worker += u64::from(misses.other_worker);
        self.no_state += u64::from(misses.no_state);
    }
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

    /// Each class with the figures of its own requests. Those of the workers, such as `steps`, are the whole run's.
    pub fn classes(&self) -> impl ExactSizeIterator<Item = (&str, &Summary)> {
        self.classes
            .iter()
            .map(|(name, class)| (name.as_str(), class))
    }

    /// One of [`Summary::classes`].
    pub fn class(&self, name: &str) -> Option<&Summary> {
        self.classes.get(name)
    }

    /// The share of prompt tokens that came from any tier.
    pub(crate) fn total_hit_rate(&self) -> f64 {
        self.prefix_hit_rate + self.host_hit_rate
    }

    /// Whether a lower tier served as a prefix cache.
    pub(crate) fn has_stored_prompts(&self) -> bool {
        let has_stores = |copies: &CopySummary| copies.store.is_some();
        self.host_hit_rate > 0.0 || self.copies.as_ref().is_some_and(has_stores)
    }

    /// Changes this summary, and that of each class likewise.
    pub(super) fn set_for_all(&mut self, set: impl Fn(&mut Summary)) {
        set(self);
        for class in self.classes.values_mut() {
            set(class);
        }
    }

    pub(crate) fn to_json(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    pub(super) fn set_throughputs(&mut self) {
        let all_tokens = self.total_input_tokens + self.total_output_tokens;
        let gpus = f64::from(self.num_gpus);
        self.request_throughput = self.per_second(self.completed);
        self.output_throughput = self.per_second(self.total_output_tokens);
        self.total_token_throughput = self.per_second(all_tokens);
        self.output_throughput_per_gpu = self.output_throughput / gpus;
        self.total_token_throughput_per_gpu = self.total_token_throughput / gpus;
    }

    pub(super) fn set_cost(&mut self, price_per_hour: f64) {
        let millions_per_hour = self.output_throughput * SECONDS_PER_HOUR / MILLION;
        if millions_per_hour > 0.0 {
            self.cost_per_million_output_tokens = Some(price_per_hour / millions_per_hour);
        }
    }

    pub(crate) fn per_second(&self, count: u64) -> f64 {
        if count == 0 || self.duration == 0.0 {
            return 0.0;
        }
        count as f64 / self.duration
    }
}

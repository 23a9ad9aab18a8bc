//! Prometheus metrics under vLLM's names, summed over the workers.

use prometheus::{Gauge, Histogram, IntCounter, IntCounterVec, Opts, Registry};
use twinfer_scheduler::{Cluster, Config, Emitted, RequestRecord, Role, StepShape, TransferRecord};

use crate::metric_factory::{MILLIS_PER_SEC, MetricFactory, to_text};
use crate::reporter::total_load;

/// What `/metrics` shows.
pub(crate) struct ServerMetrics {
    registry: Registry,
    load: LoadGauges,
    counters: RequestCounters,
    drafts: DraftCounters,
    transfers: TransferMetrics,
    histograms: RequestHistograms,
    has_host_tier: bool,
}

impl ServerMetrics {
    pub(crate) fn new(model_name: &str, cluster: &Cluster) -> Self {
        let labels = [("model_name", model_name), ("engine", "0")];
        let factory = MetricFactory::new("vllm", &labels);
        let mut configs = (0..cluster.workers()).map(|worker| cluster.scheduler(worker).config());
        factory.register(cache_config_info(cluster)).set(1.0);
        Self {
            has_host_tier: configs.any(|config| config.offload_blocks > 0),
            load: LoadGauges::new(&factory),
            counters: RequestCounters::new(&factory),
            drafts: DraftCounters::new(&factory),
            transfers: TransferMetrics::new(&factory),
            histograms: RequestHistograms::new(&factory),
            registry: factory.into_registry(),
        }
    }

    pub(crate) fn set_load(&self, cluster: &Cluster) {
        let load = total_load(cluster);
        self.load.running.set(load.running.into());
        self.load.waiting.set(load.waiting.into());
        let used_blocks = f64::from(load.used_blocks);
        let usage = used_blocks / (used_blocks + f64::from(load.free_blocks));
        self.load.kv_cache_usage.set(usage);
    }

    pub(crate) fn record_step(&self, shape: &StepShape) {
        let tokens = shape.prefills.iter().map(|chunk| u64::from(chunk.tokens));
        self.counters.prefill_tokens.inc_by(tokens.sum());
    }

    /// A decode worker has read the KV of `tokens`, and the states.
    pub(crate) fn record_transfer(&self, tokens: u32, record: &TransferRecord) {
        self.counters.external_queries.inc_by(tokens.into());
        self.counters.external_hits.inc_by(tokens.into());
        self.transfers.bytes.observe(record.bytes as f64);
        self.transfers.time.observe(record.busy[0].secs());
    }

    pub(crate) fn record_failed_transfer(&self) {
        self.transfers.failed.inc();
    }

    pub(crate) fn record_expired_lease(&self) {
        self.transfers.expired.inc();
    }

    /// Counts the tokens that a step gave one request. Each step after the request's first verifies `num_drafts`.
    pub(crate) fn record_emitted(&self, emitted: &Emitted, num_drafts: u32) {
        self.counters
            .generation_tokens
            .inc_by(emitted.tokens.into());
        let Some(gap) = emitted.gap else { return };
        self.histograms.itl.observe(gap.secs());
        if num_drafts > 0 {
            let accepted = emitted.tokens.saturating_sub(1);
            self.drafts.verifications.inc();
            self.drafts.drafted_tokens.inc_by(num_drafts.into());
            self.drafts.accepted_tokens.inc_by(accepted.into());
        }
    }

    /// A request that got no token counts towards neither the latencies nor the lengths. A prefill that was read counts
    /// towards the prompt tokens.
    pub(crate) fn record_ended(&self, record: &RequestRecord, reason: &str) {
        let counters = &self.counters;
        counters.ended.with_label_values(&[reason]).inc();
        counters.preemptions.inc_by(record.preemptions.into());
        if record.first_token.is_none() && !record.ending.is_success() {
            return;
        }
        counters.prompt_tokens.inc_by(record.prompt_len.into());
        counters.prefix_queries.inc_by(record.prompt_len.into());
        counters.prefix_hits.inc_by(record.cached_tokens.into());
        if self.has_host_tier {
            let missed_on_gpu = record.prompt_len.saturating_sub(record.cached_tokens);
            counters.external_queries.inc_by(missed_on_gpu.into());
            counters.external_hits.inc_by(record.loaded_tokens.into());
        }

        let Some(ttft_ms) = record.ttft_ms() else {
            return;
        };
        let histograms = &self.histograms;
        histograms.ttft.observe(ttft_ms / MILLIS_PER_SEC);
        if let Some(tpot_ms) = record.tpot_ms() {
            histograms.tpot.observe(tpot_ms / MILLIS_PER_SEC);
        }
        histograms
            .e2el
            .observe((record.end - record.arrival).secs());
        histograms.prompt_len.observe(record.prompt_len.into());
        histograms.output_len.observe(record.output_len.into());
    }

    pub(crate) fn to_text(&self) -> String {
        to_text(&self.registry)
    }
}

/// Its labels tell a router how many tokens the cache holds. Prefill workers keep none for long, and count only alone.
fn cache_config_info(cluster: &Cluster) -> prometheus::Result<Gauge> {
    let configs = (0..cluster.workers()).map(|worker| cluster.scheduler(worker).config());
    let decoding: Vec<&Config> = configs
        .filter(|config| config.role != Role::Prefill || cluster.workers() == 1)
        .collect();
    let num_blocks: u64 = decoding
        .iter()
        .map(|config| u64::from(config.num_blocks))
        .sum();
    let as_in_python = if decoding[0].enable_prefix_caching {
        "True"
    } else {
        "False"
    };
    let opts = Opts::new(
        "vllm:cache_config_info",
        "The size and the settings of the KV cache.",
    )
    .const_label("engine", "0")
    .const_label("block_size", decoding[0].block_size.to_string())
    .const_label("num_gpu_blocks", num_blocks.to_string())
    .const_label("enable_prefix_caching", as_in_python);
    Gauge::with_opts(opts)
}

struct LoadGauges {
    running: Gauge,
    waiting: Gauge,
    kv_cache_usage: Gauge,
}

impl LoadGauges {
    fn new(factory: &MetricFactory) -> Self {
        Self {
            running: factory.gauge("num_requests_running", "Requests that are running."),
            waiting: factory.gauge("num_requests_waiting", "Requests in the queue."),
            kv_cache_usage: factory.gauge(
                "kv_cache_usage_perc",
                "The share of blocks that requests hold, from 0 to 1.",
            ),
        }
    }
}

struct RequestCounters {
    ended: IntCounterVec,
    prompt_tokens: IntCounter,
    prefill_tokens: IntCounter,
    generation_tokens: IntCounter,
    preemptions: IntCounter,
    prefix_queries: IntCounter,
    prefix_hits: IntCounter,
    external_queries: IntCounter,
    external_hits: IntCounter,
}

impl RequestCounters {
    fn new(factory: &MetricFactory) -> Self {
        let ended = factory.opts("request_success_total", "Ended requests.");
        Self {
            ended: factory.register(IntCounterVec::new(ended, &["finished_reason"])),
            prompt_tokens: factory
                .counter("prompt_tokens_total", "Prompt tokens of ended requests."),
            prefill_tokens: factory.counter("prefill_tokens_computed_total", "Tokens that steps have computed as parts of prompts."),
            generation_tokens: factory.counter("generation_tokens_total", "Generated tokens."),
            preemptions: factory.counter("num_preemptions_total", "Preemptions of ended requests."),
            prefix_queries: factory.counter(
                "prefix_cache_queries_total",
                "Prompt tokens looked up in the prefix cache.",
            ),
            prefix_hits: factory.counter(
                "prefix_cache_hits_total",
                "Prompt tokens found in the prefix cache.",
            ),
            external_queries: factory.counter(
                "external_prefix_cache_queries_total",
                "Prompt tokens that the GPU lacked, and that were looked up in the lower tiers or read from a prefill worker.",
            ),
            external_hits: factory.counter(
                "external_prefix_cache_hits_total",
                "Prompt tokens loaded from the lower tiers, or read from a prefill worker.",
            ),
        }
    }
}

struct DraftCounters {
    verifications: IntCounter,
    drafted_tokens: IntCounter,
    accepted_tokens: IntCounter,
}

impl DraftCounters {
    fn new(factory: &MetricFactory) -> Self {
        Self {
            verifications: factory.counter(
                "spec_decode_num_drafts_total",
                "Times that a request's drafts were verified.",
            ),
            drafted_tokens: factory
                .counter("spec_decode_num_draft_tokens_total", "Drafted tokens."),
            accepted_tokens: factory.counter(
                "spec_decode_num_accepted_tokens_total",
                "Drafted tokens that were right.",
            ),
        }
    }
}

struct TransferMetrics {
    bytes: Histogram,
    time: Histogram,
    failed: IntCounter,
    expired: IntCounter,
}

impl TransferMetrics {
    fn new(factory: &MetricFactory) -> Self {
        /// The first bucket ends at 10 kB.
        const BYTES_RESOLUTION: f64 = 1e-4;
        Self {
            bytes: factory.histogram(
                "nixl_bytes_transferred",
                "The size of a cache that was read.",
                BYTES_RESOLUTION,
            ),
            time: factory.histogram(
                "nixl_xfer_time_seconds",
                "The time that its read took.",
                MILLIS_PER_SEC,
            ),
            failed: factory.counter(
                "nixl_num_failed_transfers_total",
                "Caches that were not read, so that their prompts were computed again.",
            ),
            expired: factory.counter(
                "nixl_num_kv_expired_reqs_total",
                "Prefills that nobody read before their lease ended.",
            ),
        }
    }
}

struct RequestHistograms {
    ttft: Histogram,
    itl: Histogram,
    tpot: Histogram,
    e2el: Histogram,
    prompt_len: Histogram,
    output_len: Histogram,
}

impl RequestHistograms {
    fn new(factory: &MetricFactory) -> Self {
        let seconds = |name, help| factory.histogram(name, help, MILLIS_PER_SEC);
        let tokens = |name, help| factory.histogram(name, help, 1.0);
        Self {
            ttft: seconds(
                "time_to_first_token_seconds",
                "From arrival to the first token.",
            ),
            itl: seconds(
                "inter_token_latency_seconds",
                "Between a request's outputs.",
            ),
            tpot: seconds(
                "request_time_per_output_token_seconds",
                "A request's mean time per later token.",
            ),
            e2el: seconds("e2e_request_latency_seconds", "From arrival to the end."),
            prompt_len: tokens("request_prompt_tokens", "A request's prompt tokens."),
            output_len: tokens("request_generation_tokens", "A request's generated tokens."),
        }
    }
}

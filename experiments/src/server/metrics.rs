//! Prometheus metrics under vLLM's names, summed over the workers.

use prometheus::core::Collector;
use prometheus::{
    Gauge, Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry, TextEncoder,
};
use twinfer_scheduler::{Cluster, Emitted, RequestRecord};

use crate::report::{tpot, ttft};

pub(super) struct Metrics {
    registry: Registry,
    running: Gauge,
    waiting: Gauge,
    usage: Gauge,
    ended: IntCounterVec,
    prompt_tokens: IntCounter,
    generation_tokens: IntCounter,
    preemptions: IntCounter,
    prefix_queries: IntCounter,
    prefix_hits: IntCounter,
    drafts: IntCounter,
    draft_tokens: IntCounter,
    accepted_tokens: IntCounter,
    ttft: Histogram,
    itl: Histogram,
    tpot: Histogram,
    e2el: Histogram,
    prompt_lengths: Histogram,
    output_lengths: Histogram,
}

fn registered<M: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<M>,
) -> M {
    metric
        .and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric))
        .expect("its name is valid and new")
}

impl Metrics {
    pub(super) fn new(model: &str) -> Self {
        let registry = Registry::new();
        let opts = |name: &str, help: &str| {
            Opts::new(format!("vllm:{name}"), help)
                .const_label("model_name", model)
                .const_label("engine", "0")
        };
        let gauge = |name, help| registered(&registry, Gauge::with_opts(opts(name, help)));
        let counter = |name, help| registered(&registry, IntCounter::with_opts(opts(name, help)));
        let histogram = |name, help, least: f64| {
            let buckets = (0..6).flat_map(|power| {
                [1, 2, 5].map(|step| f64::from(step * 10i32.pow(power)) / least.recip())
            });
            registered(
                &registry,
                Histogram::with_opts(
                    HistogramOpts::from(opts(name, help)).buckets(buckets.collect()),
                ),
            )
        };
        Self {
            running: gauge("num_requests_running", "Requests that have a seat."),
            waiting: gauge("num_requests_waiting", "Requests in the queue."),
            usage: gauge(
                "kv_cache_usage_perc",
                "The share of blocks that requests hold, from 0 to 1.",
            ),
            ended: registered(
                &registry,
                IntCounterVec::new(
                    opts("request_success_total", "Ended requests."),
                    &["finished_reason"],
                ),
            ),
            prompt_tokens: counter("prompt_tokens_total", "Prompt tokens of ended requests."),
            generation_tokens: counter("generation_tokens_total", "Generated tokens."),
            preemptions: counter("num_preemptions_total", "Preemptions of ended requests."),
            prefix_queries: counter(
                "prefix_cache_queries_total",
                "Prompt tokens looked up in the prefix cache.",
            ),
            prefix_hits: counter(
                "prefix_cache_hits_total",
                "Prompt tokens found in the prefix cache.",
            ),
            drafts: counter(
                "spec_decode_num_drafts_total",
                "Times that a request's drafts were verified.",
            ),
            draft_tokens: counter("spec_decode_num_draft_tokens_total", "Drafted tokens."),
            accepted_tokens: counter(
                "spec_decode_num_accepted_tokens_total",
                "Drafted tokens that were right.",
            ),
            ttft: histogram(
                "time_to_first_token_seconds",
                "From arrival to the first token.",
                1e-3,
            ),
            itl: histogram(
                "inter_token_latency_seconds",
                "Between a request's outputs.",
                1e-3,
            ),
            tpot: histogram(
                "request_time_per_output_token_seconds",
                "A request's mean time per later token.",
                1e-3,
            ),
            e2el: histogram(
                "e2e_request_latency_seconds",
                "From arrival to the end.",
                1e-3,
            ),
            prompt_lengths: histogram("request_prompt_tokens", "A request's prompt tokens.", 1.0),
            output_lengths: histogram(
                "request_generation_tokens",
                "A request's generated tokens.",
                1.0,
            ),
            registry,
        }
    }

    pub(super) fn set_load(&self, cluster: &Cluster) {
        let loads = (0..cluster.workers()).map(|worker| cluster.scheduler(worker).load());
        let counts = loads.map(|load| {
            [
                load.running,
                load.waiting,
                load.used_blocks,
                load.free_blocks,
            ]
        });
        let [running, waiting, used, free] = counts.fold([0.0; 4], |sum, each| {
            std::array::from_fn(|at| sum[at] + f64::from(each[at]))
        });
        self.running.set(running);
        self.waiting.set(waiting);
        self.usage.set(used / (used + free));
    }

    pub(super) fn emitted(&self, &Emitted { tokens, gap, .. }: &Emitted, drafts: u32) {
        self.generation_tokens.inc_by(tokens.into());
        gap.inspect(|gap| self.itl.observe(gap.secs()));
        if gap.is_some() && drafts > 0 {
            self.drafts.inc();
            self.draft_tokens.inc_by(drafts.into());
            self.accepted_tokens.inc_by(tokens.saturating_sub(1).into());
        }
    }

    pub(super) fn ended(&self, record: &RequestRecord, reason: &str) {
        self.ended.with_label_values(&[reason]).inc();
        self.preemptions.inc_by(record.preemptions.into());
        let Some(ms) = ttft(record) else { return };
        self.ttft.observe(ms / 1e3);
        tpot(record).inspect(|ms| self.tpot.observe(ms / 1e3));
        self.e2el.observe((record.end - record.arrival).secs());
        self.prompt_tokens.inc_by(record.prompt_len.into());
        self.prefix_queries.inc_by(record.prompt_len.into());
        self.prefix_hits.inc_by(record.cached_tokens.into());
        self.prompt_lengths.observe(record.prompt_len.into());
        self.output_lengths.observe(record.output_len.into());
    }

    pub(super) fn to_text(&self) -> String {
        TextEncoder::new()
            .encode_to_string(&self.registry.gather())
            .expect("gathered metrics are valid")
    }
}

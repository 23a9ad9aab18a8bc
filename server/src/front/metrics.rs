//! A front's Prometheus metrics. Each worker has its own, under vLLM's names.

use prometheus::{Gauge, GaugeVec, Histogram, IntCounter, IntCounterVec, Registry};
use twinfer_scheduler::RequestRecord;

use crate::metric_factory::{MILLIS_PER_SEC, MetricFactory, to_text};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    Answered,
    Cancelled,
    Failed,
    /// Its worker had gone, so it is routed again.
    Undelivered,
}

pub(super) struct FrontMetrics {
    registry: Registry,
    up: GaugeVec,
    routed: IntCounterVec,
    ended: IntCounterVec,
    pub(super) held: Gauge,
    pub(super) failed_prefills: IntCounter,
    ttft: Histogram,
    e2el: Histogram,
}

impl FrontMetrics {
    pub(super) fn new<'a>(addresses: impl Iterator<Item = &'a str>) -> Self {
        let factory = MetricFactory::new("twinfer", &[]);
        let up = factory.opts("worker_up", "1 while a worker takes requests.");
        let routed = factory.opts(
            "routed_requests_total",
            "Requests that were routed to a worker.",
        );
        let ended = factory.opts(
            "ended_requests_total",
            "Requests that the routers have been shown, by how they ended.",
        );
        let seconds = |name, help| factory.histogram(name, help, MILLIS_PER_SEC);
        let metrics = Self {
            up: factory.register(GaugeVec::new(up, &["worker"])),
            routed: factory.register(IntCounterVec::new(routed, &["worker"])),
            ended: factory.register(IntCounterVec::new(ended, &["outcome"])),
            held: factory.gauge(
                "held_requests",
                "Requests that a router keeps from the workers.",
            ),
            failed_prefills: factory.counter(
                "failed_prefills_total",
                "Requests whose prefill worker failed, and that went on without it.",
            ),
            ttft: seconds(
                "time_to_first_token_seconds",
                "From arrival at the front to the first token.",
            ),
            e2el: seconds(
                "e2e_request_latency_seconds",
                "From arrival at the front to the last token.",
            ),
            registry: factory.into_registry(),
        };
        for address in addresses {
            metrics.set_up(address, false);
            metrics.routed.with_label_values(&[address]).reset();
        }
        metrics
    }

    pub(super) fn set_up(&self, address: &str, is_up: bool) {
        self.up.with_label_values(&[address]).set(is_up.into());
    }

    pub(super) fn record_routed(&self, address: &str) {
        self.routed.with_label_values(&[address]).inc();
    }

    pub(super) fn record_outcome(&self, outcome: Outcome) {
        let name = match outcome {
            Outcome::Answered => "answered",
            Outcome::Cancelled => "cancelled",
            Outcome::Failed => "failed",
            Outcome::Undelivered => "undelivered",
        };
        self.ended.with_label_values(&[name]).inc();
    }

    pub(super) fn record_latencies(&self, record: &RequestRecord) {
        if let Some(ttft_ms) = record.ttft_ms() {
            self.ttft.observe(ttft_ms / MILLIS_PER_SEC);
            self.e2el.observe(record.e2el_ms() / MILLIS_PER_SEC);
        }
    }

    pub(super) fn to_text(&self) -> String {
        to_text(&self.registry)
    }
}

//! Makes Prometheus metrics with a common prefix and labels, and registers them.

use std::collections::HashMap;

use prometheus::core::Collector;
use prometheus::{Gauge, Histogram, HistogramOpts, IntCounter, Opts, Registry, TextEncoder};

pub(crate) const MILLIS_PER_SEC: f64 = 1e3;
/// A histogram's buckets end at 1, 2, 5, 10, 20, 50 and so on, over this many powers of ten.
const BUCKET_DECADES: u32 = 6;

pub(crate) struct MetricFactory {
    registry: Registry,
    prefix: &'static str,
    labels: HashMap<String, String>,
}

impl MetricFactory {
    pub(crate) fn new(prefix: &'static str, labels: &[(&str, &str)]) -> Self {
        let labels = labels
            .iter()
            .map(|&(name, value)| (name.into(), value.into()));
        Self {
            registry: Registry::new(),
            prefix,
            labels: labels.collect(),
        }
    }

    pub(crate) fn into_registry(self) -> Registry {
        self.registry
    }

    pub(crate) fn opts(&self, name: &str, help: &str) -> Opts {
        Opts::new(format!("{}:{name}", self.prefix), help).const_labels(self.labels.clone())
    }

    pub(crate) fn register<M: Collector + Clone + 'static>(
        &self,
        metric: prometheus::Result<M>,
    ) -> M {
        let metric = metric.expect("the metric's name is valid");
        let registered = self.registry.register(Box::new(metric.clone()));
        registered.expect("the metric's name is new");
        metric
    }

    pub(crate) fn gauge(&self, name: &str, help: &str) -> Gauge {
        self.register(Gauge::with_opts(self.opts(name, help)))
    }

    pub(crate) fn counter(&self, name: &str, help: &str) -> IntCounter {
        self.register(IntCounter::with_opts(self.opts(name, help)))
    }

    /// The first bucket ends at `1 / resolution`.
    pub(crate) fn histogram(&self, name: &str, help: &str, resolution: f64) -> Histogram {
        let buckets = (0..BUCKET_DECADES)
            .flat_map(|decade| [1, 2, 5].map(|step| step * 10u32.pow(decade)))
            .map(|bound| f64::from(bound) / resolution);
        let opts = HistogramOpts::from(self.opts(name, help)).buckets(buckets.collect());
        self.register(Histogram::with_opts(opts))
    }
}

pub(crate) fn to_text(registry: &Registry) -> String {
    TextEncoder::new()
        .encode_to_string(&registry.gather())
        .expect("gathered metrics are valid")
}

//! What tells the points of a sweep apart.

use crate::sweep::{Point, SweepResult, is_scheduling_key};

pub(super) const TOPOLOGY: &str = "topology";
pub(super) const POLICY: &str = "policy";
pub(super) const ROUTER: &str = "router";
const GPU: &str = "gpu";
const EVICTION: &str = "eviction";
pub(super) const HOST_SIZE: &str = "kv_offloading_size";
/// A key with one of these in it is shown as part of the topology.
const LAYOUT_WORDS: [&str; 3] = ["parallel", "replicas", "num_speculative_tokens"];
const LOAD_KEYS: [&str; 3] = ["max_concurrency", "request_rate", "rate_multiplier"];
const COUNT_KEYS: [&str; 2] = ["num_prompts", "num_conversations"];

/// One way in which a point differs from the others.
#[derive(Clone)]
pub(super) struct Label {
    /// A key without its section, or [`TOPOLOGY`].
    pub(super) name: String,
    pub(super) value: String,
    /// Whether it is a policy, a router or a parameter of one.
    pub(super) is_scheduling: bool,
}

impl Label {
    /// Whether it moves a point along a curve, where any other label makes a new curve.
    pub(super) fn is_load(&self) -> bool {
        LOAD_KEYS.iter().any(|key| self.name.ends_with(key))
    }

    /// Whether it only goes with the load, and is no axis of its own.
    pub(super) fn is_count(&self) -> bool {
        COUNT_KEYS.iter().any(|key| self.name.ends_with(key))
    }
}

/// The dotted keys that any point sets, in order of first appearance.
pub(super) fn all_keys(points: &[Point]) -> Vec<&str> {
    let mut keys = Vec::new();
    for key in points.iter().flat_map(|point| point.settings.keys()) {
        if !keys.contains(&key.as_str()) {
            keys.push(key);
        }
    }
    keys
}

/// What a point sets a key to, as plain text; empty if it does not.
pub(super) fn setting_text(point: &Point, key: &str) -> String {
    match point.settings.get(key) {
        None => String::new(),
        Some(toml::Value::String(text)) => text.clone(),
        Some(value) => value.to_string(),
    }
}

pub(super) struct Labeller<'a> {
    sweep: &'a SweepResult,
    topology_varies: bool,
    other_varying_keys: Vec<&'a str>,
}

impl<'a> Labeller<'a> {
    pub(super) fn new(sweep: &'a SweepResult) -> Self {
        let points = &sweep.points;
        let varies = |key: &&str| {
            let differs = |point: &Point| point.settings.get(*key) != points[0].settings.get(*key);
            points.len() == 1 || points.iter().any(differs)
        };
        let is_layout = |key: &&str| LAYOUT_WORDS.iter().any(|word| key.contains(word));
        // A search's prices go with its types of GPU.
        let is_implied = |key: &&str| sweep.is_search() && key.ends_with("price_per_gpu_hour");
        let varying = all_keys(points)
            .into_iter()
            .filter(varies)
            .filter(|key| !is_implied(key));
        let (layout_keys, other_varying_keys): (Vec<_>, Vec<_>) = varying.partition(is_layout);
        Self {
            sweep,
            topology_varies: !layout_keys.is_empty(),
            other_varying_keys,
        }
    }

    /// Whether the sweep has a lower tier, or varies what the cache keeps. Its hit rates then get more room.
    pub(super) fn is_about_the_cache(&self) -> bool {
        let is_of_cache = |key: &&str| key.contains(EVICTION) || key.ends_with(HOST_SIZE);
        let mut runs = self.sweep.finished().flat_map(|(_, result)| &result.runs);
        self.other_varying_keys.iter().any(is_of_cache)
            || runs.any(|run| run.summary.has_stored_prompts())
    }

    pub(super) fn labels_at(&self, index: usize) -> Vec<Label> {
        self.labels(&self.sweep.points[index])
    }

    /// The point's topology, where that varies, and each other key that does.
    pub(super) fn labels(&self, point: &Point) -> Vec<Label> {
        let mut labels = Vec::new();
        if self.topology_varies {
            let topology = self
                .sweep
                .scenario(point)
                .map(|scenario| scenario.topology());
            labels.push(Label {
                name: TOPOLOGY.into(),
                value: topology.unwrap_or_default(),
                is_scheduling: false,
            });
        }
        for key in &self.other_varying_keys {
            let name = match key.split_once('.').unwrap_or_default() {
                ("prefill" | "decode", GPU) => key,
                (_section, name) => name,
            };
            labels.push(Label {
                name: name.trim_start_matches("classes.").replace('.', " "),
                value: setting_text(point, key),
                is_scheduling: is_scheduling_key(key),
            });
        }
        labels
    }
}

/// As in `TP8, fcfs, max_num_seqs 64`.
pub(super) fn describe<'a>(labels: impl IntoIterator<Item = &'a Label>) -> String {
    let text = |Label { name, value, .. }: &Label| match name.as_str() {
        TOPOLOGY | POLICY | ROUTER | EVICTION => value.clone(),
        GPU => format!("on {value}"),
        "prefill gpu" | "decode gpu" => format!("{} on {value}", name.trim_end_matches(" gpu")),
        _ => format!("{name} {value}"),
    };
    let given = labels.into_iter().filter(|label| !label.value.is_empty());
    Vec::from_iter(given.map(text)).join(", ")
}

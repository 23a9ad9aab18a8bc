use anyhow::{Result, ensure};
use rand::{Rng, RngExt};
use serde::{Deserialize, Serialize};
use twinfer_scheduler::Config;

/// The most requests in a run.
pub(super) const MOST_REQUESTS: u64 = 50_000_000;
/// The latest that a request may be sent: ten years in.
pub(super) const MOST_SECONDS: f64 = 3.2e8;

/// The keys that a trace takes the place of.
pub(crate) const SYNTHETIC_KEYS: [&str; 11] = [
    "input_len",
    "output_len",
    "request_rate",
    "burstiness",
    "prefix_len",
    "num_prefixes",
    "priorities",
    "images_per_prompt",
    "frames_per_prompt",
    "image_size",
    "num_distinct_images",
];

/// A count of tokens, or a range from which one is drawn uniformly.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = "expected a whole number of tokens, or [min, max]"
)]
pub(crate) enum Length {
    Fixed(u32),
    Range([u32; 2]),
}

impl Length {
    pub(super) fn bounds(self) -> [u32; 2] {
        match self {
            Self::Fixed(length) => [length; 2],
            Self::Range(bounds) => bounds,
        }
    }

    pub(super) fn draw(self, rng: &mut impl Rng) -> u32 {
        let [least, most] = self.bounds();
        if least == most {
            least
        } else {
            rng.random_range(least..=most)
        }
    }
}

/// The `[workload]` table. docs/scenarios.md describes each key.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct WorkloadSettings {
    pub(crate) trace: Option<String>,
    pub(crate) input_len: Option<Length>,
    pub(crate) output_len: Option<Length>,
    pub(crate) max_tokens: Option<u32>,
    pub(crate) num_prompts: Option<u64>,
    pub(crate) prompts_per_client: Option<u32>,
    pub(crate) request_rate: Option<f64>,
    pub(crate) burstiness: Option<f64>,
    pub(crate) rate_multiplier: Option<f64>,
    pub(crate) max_concurrency: Option<u32>,
    pub(crate) prefix_len: Option<u32>,
    pub(crate) num_prefixes: Option<u32>,
    pub(crate) priorities: Option<Vec<i32>>,
    pub(crate) images_per_prompt: Option<Length>,
    pub(crate) frames_per_prompt: Option<Length>,
    pub(crate) image_size: Option<Length>,
    pub(crate) num_distinct_images: Option<u32>,
    pub(crate) seed: u64,
}

impl WorkloadSettings {
    /// The requests to send, if that is stated.
    pub(super) fn count(&self) -> Option<u64> {
        let by_clients = self
            .prompts_per_client
            .zip(self.max_concurrency)
            .map(|(each, clients)| u64::from(each) * u64::from(clients));
        self.num_prompts.or(by_clients)
    }

    /// Checks every key, and fills in the defaults of a synthetic workload or drops the keys that a trace replaces.
    pub(crate) fn resolve(&mut self) -> Result<()> {
        let most = Config::MAX_TOKENS;
        for (key, length) in [
            ("input_len", self.input_len),
            ("output_len", self.output_len),
        ] {
            let [least, longest] = length.map_or([1; 2], Length::bounds);
            ensure!(
                1 <= least && least <= longest && longest <= most,
                "workload.{key} must be from 1 to {most}, the smaller bound first"
            );
        }
        for (key, count) in [
            ("images_per_prompt", self.images_per_prompt),
            ("frames_per_prompt", self.frames_per_prompt),
        ] {
            let [least, most] = count.map_or([0; 2], Length::bounds);
            ensure!(
                least <= most && most <= 4096,
                "workload.{key} must be from 0 to 4096, the smaller bound first"
            );
        }
        ensure!(
            self.image_size.is_none_or(|size| size
                .bounds()
                .iter()
                .all(|side| (1..=1 << 15).contains(side))),
            "workload.image_size must be from 1 to 32768 pixels, or [width, height]"
        );
        let rates = [
            ("request_rate", self.request_rate),
            ("burstiness", self.burstiness),
            ("rate_multiplier", self.rate_multiplier),
        ];
        for (key, value) in rates {
            ensure!(
                value.is_none_or(|value| value >= 1e-6),
                "workload.{key} must be at least 0.000001, or left out"
            );
        }
        for (key, value) in [
            ("max_tokens", self.max_tokens),
            ("max_concurrency", self.max_concurrency),
            ("num_prefixes", self.num_prefixes),
            ("num_distinct_images", self.num_distinct_images),
            ("prompts_per_client", self.prompts_per_client),
        ] {
            ensure!(
                value != Some(0),
                "workload.{key} must be at least 1, or left out"
            );
        }
        ensure!(
            self.count()
                .is_none_or(|count| (1..=MOST_REQUESTS).contains(&count)),
            "workload.num_prompts must be from 1 to {MOST_REQUESTS}"
        );
        ensure!(
            self.priorities.as_ref().is_none_or(|list| !list.is_empty()),
            "workload.priorities must list at least one"
        );
        if self.trace.is_some() {
            let Self {
                trace,
                max_tokens,
                num_prompts,
                prompts_per_client,
                rate_multiplier,
                max_concurrency,
                seed,
                ..
            } = self.clone();
            *self = Self {
                trace,
                max_tokens,
                num_prompts,
                prompts_per_client,
                rate_multiplier,
                max_concurrency,
                seed,
                ..Self::default()
            };
            return Ok(());
        }
        let [_, longest] = self.input_len.get_or_insert(Length::Fixed(1024)).bounds();
        self.output_len.get_or_insert(Length::Fixed(128));
        if self.count().is_none() {
            self.num_prompts = Some(1000);
        }
        ensure!(
            self.prefix_len.unwrap_or(0) <= longest,
            "workload.prefix_len is part of input_len, so it must be at most {longest}"
        );
        Ok(())
    }
}

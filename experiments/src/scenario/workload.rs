//! The `[workload]` table.

use serde::{Deserialize, Serialize};
use twinfer_scheduler::Config;

use crate::error::{Result, require};

/// The most requests in a run.
pub(crate) const MAX_REQUESTS: u64 = 50_000_000;
const MAX_IMAGES_PER_PROMPT: u32 = 4096;
const MAX_IMAGE_SIDE: u32 = 1 << 15;
const MIN_RATE: f64 = 1e-6;

// The defaults of `vllm bench serve`'s random dataset.
const DEFAULT_INPUT_LEN: u32 = 1024;
const DEFAULT_OUTPUT_LEN: u32 = 128;
const DEFAULT_NUM_PROMPTS: u64 = 1000;

/// The keys that a trace takes the place of.
pub(super) const SYNTHETIC_KEYS: [&str; 11] = [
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

/// A count, or a range from which one is drawn uniformly.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = "expected a whole number of tokens, or [min, max]"
)]
#[non_exhaustive]
pub enum Length {
    /// Always this.
    Fixed(u32),
    /// From the first to the second, both included.
    Range([u32; 2]),
}

impl Length {
    /// The least and the most.
    pub(crate) fn bounds(self) -> [u32; 2] {
        match self {
            Self::Fixed(length) => [length; 2],
            Self::Range(bounds) => bounds,
        }
    }
}

/// The tokens of a typical request, by which the number that fit in memory is judged.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MeanLengths {
    pub(crate) input: u32,
    pub(crate) output: u32,
}

impl MeanLengths {
    /// The means of pairs of an input and an output length.
    pub(crate) fn of(lengths: impl ExactSizeIterator<Item = (u32, u32)>) -> Self {
        let count = lengths.len().max(1) as u64;
        let mut inputs = 0;
        let mut outputs = 0;
        for (input, output) in lengths {
            inputs += u64::from(input);
            outputs += u64::from(output);
        }
        Self {
            input: (inputs / count) as u32,
            output: (outputs / count) as u32,
        }
    }
}

/// The requests of a run and when they are sent. What is `None` takes its default, which docs/scenarios.md gives.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct WorkloadSettings {
    /// A file of recorded traffic, in place of the lengths, the rate, the prefixes, the priorities and the images.
    pub trace: Option<String>,
    /// Prompt tokens.
    pub input_len: Option<Length>,
    /// Output tokens.
    pub output_len: Option<Length>,
    /// The limit that the scheduler sees. Above `output_len`, it hides where requests stop.
    pub max_tokens: Option<u32>,
    /// Requests in all.
    pub num_prompts: Option<u64>,
    /// Requests for each client of a closed loop, if `num_prompts` is not given.
    pub prompts_per_client: Option<u32>,
    /// Requests per second.
    pub request_rate: Option<f64>,
    /// The shape of the gamma-distributed gaps: 1 is Poisson, less is burstier.
    pub burstiness: Option<f64>,
    /// Plays arrivals this many times as fast.
    pub rate_multiplier: Option<f64>,
    /// Clients in a closed loop.
    pub max_concurrency: Option<u32>,
    /// The leading tokens of each prompt that are a shared prefix.
    pub prefix_len: Option<u32>,
    /// How many such prefixes there are.
    pub num_prefixes: Option<u32>,
    /// Each request draws one of these; smaller is more urgent.
    pub priorities: Option<Vec<i32>>,
    /// Still images in a prompt.
    pub images_per_prompt: Option<Length>,
    /// Video frames in a prompt.
    pub frames_per_prompt: Option<Length>,
    /// The side of an image in pixels, or as a [`Length::Range`] its width and height.
    pub image_size: Option<Length>,
    /// How many images there are to draw from.
    pub num_distinct_images: Option<u32>,
    /// Decides every draw.
    pub seed: u64,
}

impl WorkloadSettings {
    /// The requests to send, if that is stated.
    pub(crate) fn num_requests(&self) -> Option<u64> {
        if self.num_prompts.is_some() {
            return self.num_prompts;
        }
        Some(u64::from(self.prompts_per_client?) * u64::from(self.max_concurrency?))
    }

    /// Checks every key, and then fills in the defaults of a synthetic workload or drops what a trace replaces.
    pub(super) fn resolve(self) -> Result<Self> {
        self.validate_lengths()?;
        self.validate_load()?;
        if self.trace.is_some() {
            Ok(self.without_synthetic_keys())
        } else {
            self.with_synthetic_defaults()
        }
    }

    fn validate_lengths(&self) -> Result<()> {
        let max_tokens = Config::MAX_TOKENS;
        let max_images = MAX_IMAGES_PER_PROMPT;
        for (key, length, min, max) in [
            ("workload.input_len", self.input_len, 1, max_tokens),
            ("workload.output_len", self.output_len, 1, max_tokens),
            (
                "workload.images_per_prompt",
                self.images_per_prompt,
                0,
                max_images,
            ),
            (
                "workload.frames_per_prompt",
                self.frames_per_prompt,
                0,
                max_images,
            ),
        ] {
            let [low, high] = length.map_or([min; 2], Length::bounds);
            let rule = format_args!("must be from {min} to {max}, the smaller bound first");
            require(min <= low && low <= high && high <= max, key, rule)?;
        }
        let sides = self.image_size.map_or([1; 2], Length::bounds);
        require(
            sides.iter().all(|side| (1..=MAX_IMAGE_SIDE).contains(side)),
            "workload.image_size",
            format_args!("must be from 1 to {MAX_IMAGE_SIDE} pixels, or [width, height]"),
        )
    }

    fn validate_load(&self) -> Result<()> {
        for (key, rate) in [
            ("workload.request_rate", self.request_rate),
            ("workload.burstiness", self.burstiness),
            ("workload.rate_multiplier", self.rate_multiplier),
        ] {
            let rule = format_args!("must be at least {MIN_RATE}, or left out");
            require(rate.is_none_or(|rate| rate >= MIN_RATE), key, rule)?;
        }
        for (key, count) in [
            ("workload.max_tokens", self.max_tokens),
            ("workload.max_concurrency", self.max_concurrency),
            ("workload.num_prefixes", self.num_prefixes),
            ("workload.num_distinct_images", self.num_distinct_images),
            ("workload.prompts_per_client", self.prompts_per_client),
        ] {
            require(count != Some(0), key, "must be at least 1, or left out")?;
        }
        require(
            (1..=MAX_REQUESTS).contains(&self.num_requests().unwrap_or(1)),
            "workload.num_prompts",
            format_args!("must be from 1 to {MAX_REQUESTS}"),
        )?;
        require(
            self.priorities.as_ref().is_none_or(|list| !list.is_empty()),
            "workload.priorities",
            "must list at least one",
        )
    }

    fn without_synthetic_keys(self) -> Self {
        Self {
            trace: self.trace,
            max_tokens: self.max_tokens,
            num_prompts: self.num_prompts,
            prompts_per_client: self.prompts_per_client,
            rate_multiplier: self.rate_multiplier,
            max_concurrency: self.max_concurrency,
            seed: self.seed,
            ..Self::default()
        }
    }

    fn with_synthetic_defaults(mut self) -> Result<Self> {
        let input_len = self.input_len.unwrap_or(Length::Fixed(DEFAULT_INPUT_LEN));
        let output_len = self.output_len.unwrap_or(Length::Fixed(DEFAULT_OUTPUT_LEN));
        self.input_len = Some(input_len);
        self.output_len = Some(output_len);
        if self.num_requests().is_none() {
            self.num_prompts = Some(DEFAULT_NUM_PROMPTS);
        }
        let [_, longest] = input_len.bounds();
        require(
            self.prefix_len.unwrap_or(0) <= longest,
            "workload.prefix_len",
            format_args!("is part of input_len, so it must be at most {longest}"),
        )?;
        Ok(self)
    }
}

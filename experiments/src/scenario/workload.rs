//! The `[workload]` table.

use serde::{Deserialize, Serialize};
use toml::Table;
use twinfer_scheduler::Config;

use super::distribution::{Length, Seconds};
use crate::error::{Error, Locate, Result, require};
use crate::input::absolute;

/// The most requests in a run.
pub(crate) const MAX_REQUESTS: u64 = 50_000_000;
// The least and the most of what is drawn.
pub(crate) const ALLOWED_TOKENS: [u32; 2] = [1, Config::MAX_TOKENS];
pub(crate) const ALLOWED_IMAGES: [u32; 2] = [0, 4096];
pub(crate) const ALLOWED_TURNS: [u32; 2] = [1, 100_000];
const MAX_IMAGE_SIDE: u32 = 1 << 15;
const MIN_RATE: f64 = 1e-6;

// The defaults of `vllm bench serve`'s random dataset.
const DEFAULT_INPUT_LEN: u32 = 1024;
const DEFAULT_OUTPUT_LEN: u32 = 128;
const DEFAULT_NUM_PROMPTS: u64 = 1000;

/// The keys that a trace takes the place of.
pub(super) const SYNTHETIC_KEYS: [&str; 16] = [
    "input_len",
    "output_len",
    "dataset",
    "dataset_tokenizer",
    "turns",
    "request_rate",
    "rate_schedule",
    "rate_ramp",
    "burstiness",
    "prefix_len",
    "num_prefixes",
    "priorities",
    "images_per_prompt",
    "frames_per_prompt",
    "image_size",
    "num_distinct_images",
];
/// The keys whose value is the path of a file or a folder.
pub(super) const FILE_KEYS: [&str; 3] = ["trace", "dataset", "dataset_tokenizer"];

/// The keys that `key` takes the place of when it is set on top of them, by `--set` or by a class.
pub(super) fn displaced_by(key: &str) -> &'static [&'static str] {
    match key {
        "num_prompts" => &["num_conversations"],
        "num_conversations" => &["num_prompts"],
        "duration_s" => &["num_prompts", "num_conversations", "prompts_per_client"],
        "request_rate" => &["rate_schedule", "rate_ramp"],
        "rate_schedule" => &["request_rate"],
        "priority" => &["priorities"],
        "priorities" => &["priority"],
        "dataset" => &["input_len", "output_len"],
        "input_len" | "output_len" => &["dataset", "dataset_tokenizer"],
        _ => &[],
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

/// The unit of a trace's times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is named after its unit")]
pub enum TimeUnit {
    #[serde(rename = "s", alias = "seconds")]
    Seconds,
    #[serde(rename = "ms", alias = "milliseconds")]
    Milliseconds,
    #[serde(rename = "us", alias = "microseconds")]
    Microseconds,
    #[serde(rename = "ns", alias = "nanoseconds")]
    Nanoseconds,
}

/// Whether the input length of a trace's later turn has the turns before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TraceInput {
    /// It is the whole prompt.
    Whole,
    /// It is what the turn adds.
    New,
}

/// A tenant, or a kind of traffic: one of `[[workload.classes]]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClassSettings {
    /// What policies and reports call it.
    pub name: String,
    /// The bounds in which it differs from `[slo]`.
    #[serde(default, skip_serializing_if = "Table::is_empty")]
    pub slo: Table,
    /// The keys in which it differs from `[workload]`.
    #[serde(flatten)]
    pub keys: Table,
}

/// The requests of a run and when they are sent. What is `None` takes its default, which docs/workloads.md gives.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct WorkloadSettings {
    /// A file of recorded traffic, in place of the lengths, the rate, the prefixes, the priorities and the images.
    pub trace: Option<String>,
    /// Prompt tokens; in a conversation, those that each turn adds.
    pub input_len: Option<Length>,
    /// Output tokens.
    pub output_len: Option<Length>,
    /// The limit that the scheduler sees. Above `output_len`, it hides where requests stop.
    pub max_tokens: Option<u32>,
    /// Requests in all.
    pub num_prompts: Option<u64>,
    /// Requests or conversations for each client of a closed loop, if `num_prompts` is not given.
    pub prompts_per_client: Option<u32>,
    /// Requests or conversations per second.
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
    /// A ShareGPT file, in place of the lengths.
    pub dataset: Option<String>,
    /// A folder with the `tokenizer.json` that counts its tokens.
    pub dataset_tokenizer: Option<String>,
    /// The requests of a conversation.
    pub turns: Option<Length>,
    /// Conversations in all, in place of `num_prompts`.
    pub num_conversations: Option<u64>,
    /// From the end of a turn until the next is sent.
    pub think_time_s: Option<Seconds>,
    /// Pairs of a time in seconds and the rate from then on, in place of `request_rate`.
    pub rate_schedule: Option<Vec<[f64; 2]>>,
    /// Whether the rate goes from one pair to the next in a line, and not in a step.
    pub rate_ramp: Option<bool>,
    /// Nothing is sent after this time.
    pub duration_s: Option<f64>,
    /// What is sent before this time is left out of the figures.
    pub warmup_s: Option<f64>,
    /// A client gives up this long after it has sent a request.
    pub timeout_s: Option<f64>,
    /// The priority of every request.
    pub priority: Option<i32>,
    /// Policies get a predicted output length, whose logarithm is off by this standard deviation.
    pub prediction_error: Option<f64>,
    /// The tokens that each of a trace's `hash_ids` stands for.
    pub trace_block_size: Option<u32>,
    /// The unit of a trace's times.
    pub trace_time_unit: Option<TimeUnit>,
    /// What the input lengths of a trace's later turns count.
    pub trace_input: Option<TraceInput>,
    /// Each has the other keys as its defaults.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub classes: Vec<ClassSettings>,
}

impl WorkloadSettings {
    /// The conversations to begin, if that is stated. A request by itself counts as one.
    pub(crate) fn stated_conversations(&self) -> Option<u64> {
        if self.num_conversations.is_some() || self.num_prompts.is_some() {
            return self.num_conversations;
        }
        Some(u64::from(self.prompts_per_client?) * u64::from(self.max_concurrency?))
    }

    /// The requests to send, if that is stated.
    pub(crate) fn stated_requests(&self) -> Option<u64> {
        match self.num_conversations {
            Some(_) => None,
            None => self.num_prompts,
        }
    }

    /// The most tokens that its fixed lengths and ranges give a request. Other lengths count as one token.
    pub(super) fn longest_stated_request(&self) -> u32 {
        let longest = |length: &Option<Length>| match *length {
            Some(Length::Fixed(tokens) | Length::Range([_, tokens])) => tokens,
            _ => 1,
        };
        longest(&self.input_len).saturating_add(longest(&self.output_len))
    }

    /// Whether requests come at set times.
    pub(crate) fn follows_a_clock(&self) -> bool {
        let has_rate = self.request_rate.is_some_and(f64::is_finite);
        has_rate || self.trace.is_some() || self.rate_schedule.is_some()
    }

    /// Checks every key, and then fills in the defaults of a synthetic workload or drops what a trace replaces. With
    /// classes, each gets its own defaults.
    pub(super) fn resolve(mut self) -> Result<Self> {
        self.validate_lengths()?;
        self.validate_load()?;
        self.validate_times()?;
        self.make_paths_absolute()?;
        if self.trace.is_some() {
            Ok(self.without_synthetic_keys())
        } else if self.classes.is_empty() {
            self.with_synthetic_defaults()
        } else {
            Ok(self)
        }
    }

    fn validate_lengths(&self) -> Result<()> {
        for (key, length, allowed) in [
            ("workload.input_len", &self.input_len, ALLOWED_TOKENS),
            ("workload.output_len", &self.output_len, ALLOWED_TOKENS),
            ("workload.turns", &self.turns, ALLOWED_TURNS),
            (
                "workload.images_per_prompt",
                &self.images_per_prompt,
                ALLOWED_IMAGES,
            ),
            (
                "workload.frames_per_prompt",
                &self.frames_per_prompt,
                ALLOWED_IMAGES,
            ),
        ] {
            let [min, max] = allowed;
            let [low, high] = length
                .as_ref()
                .map_or(allowed, |length| length.bounds(allowed));
            let rule = format_args!("must be from {min} to {max}, the smaller bound first");
            require(min <= low && low <= high && high <= max, key, rule)?;
        }
        // A distribution has no one size, and so gets none that is allowed.
        let sides = self
            .image_size
            .as_ref()
            .map_or([1; 2], |size| size.bounds([0; 2]));
        require(
            sides.iter().all(|side| (1..=MAX_IMAGE_SIDE).contains(side)),
            "workload.image_size",
            format_args!("must be from 1 to {MAX_IMAGE_SIDE} pixels, or [width, height]"),
        )?;
        require(
            self.prediction_error
                .is_none_or(|error| (0.0..f64::INFINITY).contains(&error)),
            "workload.prediction_error",
            "must be 0 or more, or left out",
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
            ("workload.trace_block_size", self.trace_block_size),
        ] {
            require(count != Some(0), key, "must be at least 1, or left out")?;
        }
        for (key, count) in [
            ("workload.num_conversations", self.num_conversations),
            (
                "workload.num_prompts",
                self.num_prompts.or(self.stated_conversations()),
            ),
        ] {
            let rule = format_args!("must be from 1 to {MAX_REQUESTS}");
            require((1..=MAX_REQUESTS).contains(&count.unwrap_or(1)), key, rule)?;
        }
        require(
            self.priorities.as_ref().is_none_or(|list| !list.is_empty()),
            "workload.priorities",
            "must list at least one",
        )
    }

    fn validate_times(&self) -> Result<()> {
        for (key, seconds) in [
            ("workload.duration_s", self.duration_s),
            ("workload.timeout_s", self.timeout_s),
        ] {
            let is_positive = seconds.is_none_or(|seconds| seconds > 0.0 && seconds.is_finite());
            require(is_positive, key, "must be above 0 and finite, or left out")?;
        }
        let warmup_s = self.warmup_s.unwrap_or(0.0);
        require(
            (0.0..self.duration_s.unwrap_or(f64::INFINITY)).contains(&warmup_s),
            "workload.warmup_s",
            "must be 0 or more, and less than duration_s, which it is a part of",
        )?;
        require(
            self.think_time_s.as_ref().is_none_or(Seconds::is_valid),
            "workload.think_time_s",
            "must be 0 or more, the smaller bound first",
        )?;
        let Some(schedule) = &self.rate_schedule else {
            return Ok(());
        };
        let is_in_range = |number: &f64| (0.0..f64::INFINITY).contains(number);
        require(
            schedule.iter().flatten().all(is_in_range)
                && schedule.is_sorted_by(|[earlier, _], [later, _]| earlier < later)
                && schedule.iter().any(|&[_, rate]| rate >= MIN_RATE),
            "workload.rate_schedule",
            "must list [seconds, rate] in order of time, as in [[0, 2], [60, 8]], with no number below 0 and a rate above it",
        )
    }

    fn make_paths_absolute(&mut self) -> Result<()> {
        let paths = [
            &mut self.trace,
            &mut self.dataset,
            &mut self.dataset_tokenizer,
        ];
        for (key, path) in FILE_KEYS.into_iter().zip(paths) {
            if let Some(path) = path {
                let rule = "is empty; name a file, or leave it out";
                require(!path.is_empty(), &format!("workload.{key}"), rule)?;
                *path = absolute(&*path).at(format_args!("workload.{key}"))?;
            }
            for class in &mut self.classes {
                if let Some(toml::Value::String(path)) = class.keys.get_mut(key)
                    && !path.is_empty()
                {
                    *path = absolute(&*path).at(format_args!("workload.classes.{key}"))?;
                }
            }
        }
        Ok(())
    }

    fn without_synthetic_keys(self) -> Self {
        Self {
            input_len: None,
            output_len: None,
            dataset: None,
            dataset_tokenizer: None,
            turns: None,
            request_rate: None,
            rate_schedule: None,
            rate_ramp: None,
            burstiness: None,
            prefix_len: None,
            num_prefixes: None,
            priorities: None,
            images_per_prompt: None,
            frames_per_prompt: None,
            image_size: None,
            num_distinct_images: None,
            ..self
        }
    }

    fn with_synthetic_defaults(mut self) -> Result<Self> {
        if self.dataset.is_none() {
            self.input_len
                .get_or_insert(Length::Fixed(DEFAULT_INPUT_LEN));
            self.output_len
                .get_or_insert(Length::Fixed(DEFAULT_OUTPUT_LEN));
        }
        if self.num_prompts.is_none() && self.stated_conversations().is_none() {
            self.give_it_an_end()?;
        }
        let input_len = self.input_len.as_ref();
        let [_, longest] = input_len.map_or(ALLOWED_TOKENS, |length| length.bounds(ALLOWED_TOKENS));
        require(
            self.prefix_len.unwrap_or(0) <= longest,
            "workload.prefix_len",
            format_args!("is part of input_len, so it must be at most {longest}"),
        )?;
        Ok(self)
    }

    /// For a workload with no count.
    fn give_it_an_end(&mut self) -> Result<()> {
        let last_step = self.rate_schedule.as_ref().and_then(|steps| steps.last());
        match (self.duration_s, last_step) {
            (Some(_), _) if !self.follows_a_clock() && self.max_concurrency.is_none() => {
                let message = "workload.duration_s: any number of requests would be sent at once; set request_rate or max_concurrency";
                return Err(Error::setting("workload.duration_s", message));
            }
            (Some(_), _) | (None, Some([_, 0.0])) => {}
            (None, Some(_)) => {
                let message = "workload.rate_schedule: its last rate would hold for ever; set duration_s, or end with a rate of 0";
                return Err(Error::setting("workload.rate_schedule", message));
            }
            (None, None) if self.turns.is_some() => {
                self.num_conversations = Some(DEFAULT_NUM_PROMPTS)
            }
            (None, None) => self.num_prompts = Some(DEFAULT_NUM_PROMPTS),
        }
        Ok(())
    }
}

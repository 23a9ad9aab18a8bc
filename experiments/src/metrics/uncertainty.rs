//! How far a simulated result can be trusted.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Where 80% of measurements would fall, each as a low and a high value.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Interval {
    /// The mean time to first token.
    pub mean_ttft_ms: [f64; 2],
    /// The mean time per output token.
    pub mean_tpot_ms: [f64; 2],
    /// Generated tokens per second.
    pub output_throughput: [f64; 2],
}

/// What a result rests on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Evidence {
    /// How far the scenario is from measured serving.
    pub grade: Grade,
    /// Why, in sentences.
    pub reasons: Vec<String>,
}

/// How far a scenario is from the serving that its profile was fitted to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Grade {
    /// Its model was measured on its GPU and engine, and under like conditions.
    Measured,
    /// Models of its family were, on GPUs of the same generation.
    Near,
    /// Nothing like it was.
    Extrapolated,
}

impl fmt::Display for Grade {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use twinfer_model::DeviceMemory;

use crate::{Device, Law, Timing};

const FORMAT: u32 = 1;
const BUILT_IN: &[(&str, &str)] = &[("h100", include_str!("../profiles/h100.toml"))];

/// What an engine adds to its kernels' time. All figures are microseconds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Host {
    /// Planning a step and preparing its inputs. Async scheduling hides this behind the step before.
    pub step_micros: f64,
    /// The same, for each request in the step.
    pub sequence_micros: f64,
    /// Launching one operation outside a graph.
    pub eager_op_micros: f64,
    /// Launching one layer's graph piece, and the attention or GDN kernels after it.
    pub piecewise_layer_micros: f64,
    /// Launching a whole graph.
    pub graph_micros: f64,
    /// Device time of a step outside its operations: copies, sampling, synchronisation.
    pub gap_micros: f64,
    /// From a client to the scheduler and back.
    pub request_micros: f64,
    /// Tokenising, which requests queue for.
    pub prompt_token_micros: f64,
}

/// All that the simulator knows of a device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Profile {
    format: u32,
    /// Where the figures come from, by the table that they are in.
    #[serde(default)]
    pub sources: BTreeMap<String, String>,
    /// The datasheet.
    pub device: Device,
    /// Its memory.
    pub memory: DeviceMemory,
    /// Overheads, by engine.
    #[serde(default)]
    pub host: BTreeMap<String, Host>,
    /// Kernel times.
    #[serde(default)]
    pub laws: Vec<Law>,
}

/// Why a profile cannot be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ProfileError {
    /// It is not TOML, or a key is missing or unknown.
    #[error(transparent)]
    Syntax(#[from] toml::de::Error),
    /// A later release wrote it.
    #[error("it has format {0}, and this release reads format {FORMAT}; upgrade twinfer")]
    Format(i64),
    /// A figure is negative, zero where it divides, or not finite.
    #[error("{0} is out of range; give a positive, finite number")]
    Range(String),
}

impl Profile {
    /// The names of the built-in profiles.
    pub fn built_in_names() -> impl Iterator<Item = &'static str> {
        BUILT_IN.iter().map(|&(name, _)| name)
    }

    /// A built-in profile, by its name in any letter case, with or without `_sxm`.
    pub fn built_in(name: &str) -> Option<Self> {
        let name = name.to_lowercase();
        let (_, text) = BUILT_IN.iter().find(|&&(known, _)| known == name.trim_end_matches("_sxm"))?;
        Some(Self::from_toml(text).expect("the built-in profiles are valid"))
    }

    /// Reads the text of a profile.
    pub fn from_toml(text: &str) -> Result<Self, ProfileError> {
        let table: toml::Table = text.parse()?;
        if let Some(format) = table.get("format").and_then(toml::Value::as_integer).filter(|&n| n != i64::from(FORMAT))
        {
            return Err(ProfileError::Format(format));
        }
        let profile: Self = table.try_into()?;
        profile.broken_key().map_or(Ok(profile), |key| Err(ProfileError::Range(key)))
    }

    /// The text that [`Profile::from_toml`] reads.
    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("a profile has only tables, strings and numbers")
    }

    /// This GPU with the kernels that `backend` has timed on it, and their overheads. Collectives keep their laws.
    #[must_use]
    pub fn with_timings(mut self, backend: &str, timings: &[Timing], host: Host) -> Self {
        self.laws.retain(|law| law.kernel.is_collective());
        self.laws.extend(Law::fit(backend, &self.device, timings));
        self.host = [(backend.into(), host)].into();
        for table in ["laws", "host"] {
            self.sources.insert(table.into(), format!("Timed by `twinfer calibrate` on the backend `{backend}`."));
        }
        self
    }

    /// The same for a device with no datasheet: its peaks are the best that the timings show.
    #[must_use]
    pub fn with_timings_alone(mut self, name: &str, backend: &str, timings: &[Timing], host: Host) -> Self {
        self.device = self.device.scaled_to(name, timings);
        self.sources = [("device".into(), "The best rates among the timings.".into())].into();
        self.laws.clear();
        self.with_timings(backend, timings, host)
    }

    /// The overheads of `engine`, or else those of the engine that the profile has.
    pub fn host(&self, engine: &str) -> Host {
        self.host.get(engine).or(self.host.values().next_back()).cloned().unwrap_or_default()
    }

    fn broken_key(&self) -> Option<String> {
        fn negative(name: &str, table: impl Serialize) -> Option<String> {
            let is_broken = |value: &toml::Value| value.as_float().is_some_and(|x| !(0.0..1e9).contains(&x));
            let table = toml::Table::try_from(table).ok()?;
            table.iter().find(|(_, value)| is_broken(value)).map(|(key, _)| format!("{name}.{key}"))
        }
        (self.device.broken_key().map(|key| format!("device.{key}")))
            .or_else(|| negative("memory", &self.memory))
            .or_else(|| self.host.iter().find_map(|(engine, host)| negative(&format!("host.{engine}"), host)))
            .or_else(|| self.laws.iter().position(|law| !law.is_sound()).map(|index| format!("laws[{index}]")))
    }
}

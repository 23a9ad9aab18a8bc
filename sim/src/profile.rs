use std::collections::BTreeMap;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use twinfer_model::DeviceMemory;

use crate::{Device, Host, KernelModel, Timing};

const FORMAT: u32 = 1;
const BUILT_IN: &[(&str, &str)] = &[
    ("h100", include_str!("../profiles/h100.toml")),
    ("h200", include_str!("../profiles/h200.toml")),
    ("b200", include_str!("../profiles/b200.toml")),
    ("gb300", include_str!("../profiles/gb300.toml")),
];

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
    /// Whether the kernel models were measured on another device.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub borrowed_laws: bool,
    /// Kernel times.
    #[serde(default)]
    pub laws: Vec<KernelModel>,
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
    /// It builds on a GPU that is not built in.
    #[error("like = {0} names no built-in GPU; use h100, h200, b200 or gb300")]
    Like(String),
    /// A figure is negative, zero where it divides, or not finite.
    #[error("{0} is out of range; give a positive, finite number")]
    Range(String),
}

fn overlay(base: &mut toml::Table, given: toml::Table) {
    for (key, value) in given {
        match (base.get_mut(&key), value) {
            (Some(toml::Value::Table(base)), toml::Value::Table(given)) => overlay(base, given),
            (_, value) => _ = base.insert(key, value),
        }
    }
}

impl Profile {
    /// The names of the built-in profiles.
    pub fn built_in_names() -> impl Iterator<Item = &'static str> {
        BUILT_IN.iter().map(|&(name, _)| name)
    }

    /// A built-in profile, by its name in any letter case, with or without `_sxm`.
    pub fn built_in(name: &str) -> Option<Self> {
        let name = name.to_lowercase();
        static PARSED: [OnceLock<Profile>; BUILT_IN.len()] =
            [const { OnceLock::new() }; BUILT_IN.len()];
        let index = BUILT_IN
            .iter()
            .position(|&(known, _)| known == name.trim_end_matches("_sxm"))?;
        Some(
            PARSED[index]
                .get_or_init(|| {
                    Self::from_toml(BUILT_IN[index].1).expect("the built-in profiles are valid")
                })
                .clone(),
        )
    }

    /// Reads the text of a profile. With `like = "h100"`, say, what it leaves out is that GPU's. Kernel models are relative to
    /// the datasheet, so they scale with it.
    pub fn from_toml(text: &str) -> Result<Self, ProfileError> {
        let mut table: toml::Table = text.parse()?;
        if let Some(like) = table.remove("like") {
            let base = like
                .as_str()
                .and_then(Self::built_in)
                .ok_or_else(|| ProfileError::Like(like.to_string()))?;
            let mut base = toml::Table::try_from(base).expect("a profile is a table");
            if !table.contains_key("laws") {
                table.insert("borrowed_laws".into(), true.into());
            }
            overlay(&mut base, table);
            table = base;
        }
        if let Some(format) = table
            .get("format")
            .and_then(toml::Value::as_integer)
            .filter(|&n| n != i64::from(FORMAT))
        {
            return Err(ProfileError::Format(format));
        }
        let profile: Self = table.try_into()?;
        profile.validate().map(|()| profile)
    }

    /// Names the first figure that is out of range.
    pub fn validate(&self) -> Result<(), ProfileError> {
        self.broken_key()
            .map_or(Ok(()), |key| Err(ProfileError::Range(key)))
    }

    /// The text that [`Profile::from_toml`] reads.
    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("a profile has only tables, strings and numbers")
    }

    /// This GPU with the kernels that `backend` has timed on it, and their overheads. Collectives keep their kernel models.
    #[must_use]
    pub fn with_timings(mut self, backend: &str, timings: &[Timing], host: Host) -> Self {
        self.laws.retain(|model| model.kernel.is_collective());
        self.laws
            .extend(KernelModel::fit(backend, &self.device, timings));
        (self.host, self.borrowed_laws) = ([(backend.into(), host)].into(), false);
        for table in ["laws", "host"] {
            self.sources.insert(
                table.into(),
                format!("Timed by `twinfer calibrate` on the backend `{backend}`."),
            );
        }
        self
    }

    /// The same for a device with no datasheet: its peaks are the best that the timings show.
    #[must_use]
    pub fn with_timings_alone(
        mut self,
        name: &str,
        backend: &str,
        timings: &[Timing],
        host: Host,
    ) -> Self {
        self.device = self.device.scaled_to(name, timings);
        self.sources = [("device".into(), "The best rates among the timings.".into())].into();
        self.laws.clear();
        self.with_timings(backend, timings, host)
    }

    /// The overheads of `engine`, or else those of the engine that the profile has.
    pub fn host(&self, engine: &str) -> Host {
        self.host
            .get(engine)
            .or(self.host.values().next_back())
            .cloned()
            .unwrap_or_default()
    }

    fn broken_key(&self) -> Option<String> {
        fn negative(name: &str, table: impl Serialize) -> Option<String> {
            let is_broken =
                |value: &toml::Value| value.as_float().is_some_and(|x| !(0.0..1e9).contains(&x));
            let table = toml::Table::try_from(table).ok()?;
            table
                .iter()
                .find(|(_, value)| is_broken(value))
                .map(|(key, _)| format!("{name}.{key}"))
        }
        (self.device.broken_key().map(|key| format!("device.{key}")))
            .or_else(|| negative("memory", &self.memory))
            .or_else(|| {
                self.host
                    .iter()
                    .find_map(|(engine, host)| negative(&format!("host.{engine}"), host))
            })
            .or_else(|| {
                self.laws
                    .iter()
                    .position(|model| !model.is_sound())
                    .map(|index| format!("laws[{index}]"))
            })
    }
}

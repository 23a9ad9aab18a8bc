//! Hardware profiles: the built-in ones, reading and checking a user's, and making one from timings.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use twinfer_model::{DeviceMemory, EngineVersion, Operation};

use crate::device::Device;
use crate::host::Host;
use crate::kernel::{KernelModel, OperationTiming, Timing};
use crate::speedup::Speedup;
use crate::track_record::TrackRecord;
use crate::version::Slowdown;

/// The version of the file format.
const FORMAT: u32 = 1;
/// What a figure of `[memory]` or `[host]` may be.
const VALID_FIGURES: Range<f64> = 0.0..1e9;

/// A built-in profile's name, and what `build.rs` has made of its file in `profiles`.
macro_rules! built_in {
    ($name:literal) => {
        (
            $name,
            include_str!(concat!(env!("OUT_DIR"), "/", $name, ".json")),
        )
    };
}

const BUILT_IN: &[(&str, &str)] = &[
    built_in!("h100"),
    built_in!("h200"),
    built_in!("b200"),
    built_in!("gb300"),
    built_in!("a100"),
    built_in!("l40s"),
    built_in!("rtx-pro-6000"),
    built_in!("b300"),
    built_in!("gb200"),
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
    /// The device's memory, and what software takes of it.
    pub memory: DeviceMemory,
    /// Overheads, by engine. They are those of its newest version that was measured.
    #[serde(default)]
    pub host: BTreeMap<String, Host>,
    /// Whether the kernel models were measured on another device.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub borrowed_laws: bool,
    /// The kernel models.
    #[serde(default)]
    pub laws: Vec<KernelModel>,
    /// By engine, how each version that was measured differs from the overheads in `host`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub versions: BTreeMap<String, BTreeMap<EngineVersion, Slowdown>>,
    /// What the overheads were fitted to, and how far they can be trusted.
    #[serde(default, skip_serializing_if = "TrackRecord::is_empty")]
    pub track_record: TrackRecord,
    /// What is assumed of its kernels. That is a scenario's to say, so no file has it.
    #[serde(skip)]
    pub speedup: Speedup,
}

/// Why a profile cannot be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ProfileError {
    /// The text is not TOML, or a key is missing or unknown.
    #[error(transparent)]
    Syntax(#[from] toml::de::Error),
    /// A later release wrote the profile.
    #[error("it has format {0}, and this release reads format {FORMAT}; upgrade twinfer")]
    Format(i64),
    /// The profile builds on a GPU that is not built in.
    #[error("like = {0} names no built-in GPU; use one of {names}", names = Profile::built_in_names().collect::<Vec<_>>().join(", "))]
    Like(String),
    /// A figure is negative, zero where it divides, or not finite.
    #[error("{0} is out of range; give a positive, finite number")]
    Range(String),
}

impl Profile {
    /// The names of the built-in profiles.
    pub fn built_in_names() -> impl Iterator<Item = &'static str> {
        BUILT_IN.iter().map(|&(name, _)| name)
    }

    /// A built-in profile, by its name in any letter case, with hyphens or underscores, and with or without `_sxm`.
    pub fn built_in(name: &str) -> Option<Self> {
        static PARSED: [OnceLock<Profile>; BUILT_IN.len()] =
            [const { OnceLock::new() }; BUILT_IN.len()];

        let name = name.to_lowercase().replace(['_', ' '], "-");
        let name = name.trim_end_matches("-sxm");
        let index = Self::built_in_names().position(|known| known == name)?;
        let (_, text) = BUILT_IN[index];
        // Every command waits for this, so it skips the steps and checks that a user's profile needs.
        let parse = || serde_json::from_str(text).expect("the built-in profiles are valid");
        Some(PARSED[index].get_or_init(parse).clone())
    }

    /// Reads the text of a profile. With `like = "h100"`, say, whatever the text leaves out is that GPU's. Kernel
    /// models are relative to the datasheet, so they scale with it.
    pub fn from_toml(text: &str) -> Result<Self, ProfileError> {
        let mut table: toml::Table = text.parse()?;
        if let Some(like) = table.remove("like") {
            table = based_on_built_in(&like, table)?;
        }
        // A later format may have keys that this release does not know, so the format is checked before the keys.
        if let Some(format) = table.get("format").and_then(toml::Value::as_integer)
            && format != i64::from(FORMAT)
        {
            return Err(ProfileError::Format(format));
        }
        let profile: Self = table.try_into()?;
        profile.validate()?;
        tracing::debug!(
            device = profile.device.name,
            kernel_models = profile.laws.len(),
            borrowed = profile.borrowed_laws,
            "parsed a profile"
        );
        Ok(profile)
    }

    /// Names the first figure that is out of range.
    pub fn validate(&self) -> Result<(), ProfileError> {
        if let Some(key) = self.device.invalid_key() {
            return Err(ProfileError::Range(format!("device.{key}")));
        }
        if let Some(kind) = self.speedup.invalid_kind() {
            return Err(ProfileError::Range(format!(
                "speedup.{kind}, which may be from 0.001 to a million,"
            )));
        }
        check_figures("memory", &self.memory)?;
        for (engine, host) in &self.host {
            check_figures(&format!("host.{engine}"), host)?;
        }
        for (engine, versions) in &self.versions {
            for (version, slowdown) in versions {
                check_figures(&format!("versions.{engine}.\"{version}\""), slowdown)?;
            }
        }
        if !self.track_record.is_valid() {
            return Err(ProfileError::Range("an error in track_record".into()));
        }
        match self.laws.iter().position(|model| !model.is_valid()) {
            Some(index) => Err(ProfileError::Range(format!("laws[{index}]"))),
            None => Ok(()),
        }
    }

    /// The text that [`Profile::from_toml`] reads.
    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("a profile has only tables, strings and numbers")
    }

    /// This GPU with the kernels that `backend` has timed on it, and their overheads. Collectives keep their models.
    #[must_use]
    pub fn with_timings(mut self, backend: &str, timings: &[Timing], host: Host) -> Self {
        let fitted = KernelModel::fit(backend, &self.device, timings);
        self.laws.retain(|model| model.kernel.is_collective());
        self.laws.extend(fitted);
        self.borrowed_laws = false;
        self.host = BTreeMap::from([(backend.into(), host)]);
        self.versions.clear();
        self.track_record = TrackRecord::default();
        let source = format!("Timed by `twinfer calibrate` on the backend `{backend}`.");
        self.sources.insert("laws".into(), source.clone());
        self.sources.insert("host".into(), source);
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
        self.device = self.device.with_peaks_of(name, timings);
        let source = "The best rates among the timings.";
        self.sources = BTreeMap::from([("device".into(), source.into())]);
        self.laws.clear();
        self.with_timings(backend, timings, host)
    }

    /// With kernel models for the experts that a backend's host has computed in these `timings`. The host's peaks
    /// become the best that those show.
    #[doc(hidden)]
    #[must_use]
    pub fn with_host_timings(mut self, backend: &str, timings: &[Timing]) -> Self {
        if timings.is_empty() {
            return self;
        }
        let host = self.device.host().with_peaks_of("", timings);
        self.device.host_gb_per_s = Some(host.memory_gb_per_s);
        self.device.host_tflops = Some(host.bf16_tflops);
        let on_host =
            |timing: &Timing| OperationTiming::new(Operation::OnHost(timing.op), timing.micros);
        let timings = Vec::from_iter(timings.iter().map(on_host));
        let fitted = KernelModel::fit_operations(backend, &self, &timings);
        self.laws.extend(fitted);
        self
    }

    /// The overheads of `engine`. A profile that lacks those gives another engine's, or none if it has none.
    pub fn host(&self, engine: &str) -> Host {
        let fallback = self.host.values().next_back();
        let host = self.host.get(engine).or(fallback);
        host.cloned().unwrap_or_default()
    }

    /// The same in one `version` of it. `None` is the newest that was measured.
    pub fn host_of_version(&self, engine: &str, version: Option<EngineVersion>) -> Host {
        let host = self.host(engine);
        match version.zip(self.versions.get(engine)) {
            Some((version, measured)) => host.slowed(&Slowdown::of(version, measured)),
            None => host,
        }
    }
}

/// The built-in profile that `like` names, with the values of `given` in place of its own.
fn based_on_built_in(
    like: &toml::Value,
    mut given: toml::Table,
) -> Result<toml::Table, ProfileError> {
    let Some(base) = like.as_str().and_then(Profile::built_in) else {
        return Err(ProfileError::Like(like.to_string()));
    };
    if !given.contains_key("laws") {
        given.insert("borrowed_laws".into(), true.into());
    }
    let mut table = toml::Table::try_from(base).expect("a profile is a table");
    overlay(&mut table, given);
    Ok(table)
}

/// Tables are merged key by key. Any other value, a list included, replaces the one in `base`.
fn overlay(base: &mut toml::Table, given: toml::Table) {
    for (key, value) in given {
        match (base.get_mut(&key), value) {
            (Some(toml::Value::Table(base)), toml::Value::Table(given)) => overlay(base, given),
            (_, value) => {
                base.insert(key, value);
            }
        }
    }
}

/// Checks every number of the table called `name`. Going through TOML gives the keys without listing them here.
fn check_figures(name: &str, figures: impl Serialize) -> Result<(), ProfileError> {
    let table = toml::Table::try_from(figures).expect("a struct of numbers is a table");
    for (key, value) in table {
        if let Some(figure) = value.as_float()
            && !VALID_FIGURES.contains(&figure)
        {
            return Err(ProfileError::Range(format!("{name}.{key}")));
        }
    }
    Ok(())
}

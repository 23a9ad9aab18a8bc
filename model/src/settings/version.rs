//! The version of a serving engine.

use std::fmt;
use std::str::FromStr;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A release of vLLM or SGLang, such as `0.24.0`. What follows the numbers, such as `.post1` or `rc1`, is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EngineVersion([u32; 3]);

/// A text that is not an [`EngineVersion`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{0}` is not a version; write one like \"0.24.0\"")]
pub struct NotAVersion(String);

impl EngineVersion {
    /// The version `major.minor.patch`.
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self([major, minor, patch])
    }
}

impl FromStr for EngineVersion {
    type Err = NotAVersion;

    fn from_str(text: &str) -> Result<Self, NotAVersion> {
        let from_first_digit = text.trim().trim_start_matches(['v', 'V']);
        let is_suffix = |letter: char| !letter.is_ascii_digit() && letter != '.';
        let digits = from_first_digit.split(is_suffix).next().unwrap_or_default();
        let numbers: Vec<u32> = digits
            .split('.')
            .map_while(|part| part.parse().ok())
            .collect();
        match numbers[..] {
            [major, minor] => Ok(Self::new(major, minor, 0)),
            [major, minor, patch, ..] => Ok(Self::new(major, minor, patch)),
            _ => Err(NotAVersion(text.into())),
        }
    }
}

impl fmt::Display for EngineVersion {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(f, "{major}.{minor}.{patch}")
    }
}

impl Serialize for EngineVersion {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Without quotes, TOML takes `0.24` for a number.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a version such as \"0.24.0\"")]
enum Written {
    Text(String),
    Number(f64),
}

impl<'de> Deserialize<'de> for EngineVersion {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match Written::deserialize(deserializer)? {
            Written::Text(text) => text,
            Written::Number(number) if number.fract() == 0.0 => format!("{number}.0"),
            Written::Number(number) if format!("{number:.1}") == number.to_string() => {
                return Err(D::Error::custom(format!(
                    "the number {number} may be version {number}.0 or {number}0.0; write all three parts"
                )));
            }
            Written::Number(number) => number.to_string(),
        };
        text.parse().map_err(D::Error::custom)
    }
}

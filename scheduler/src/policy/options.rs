//! Checks on the options that the built-in policies read from a scenario.

use serde::de::{Deserialize, Deserializer, Error, Unexpected};

/// Reads a number that is 0 or more, and not NaN.
pub(super) fn not_negative<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    let value = f64::deserialize(deserializer)?;
    if value >= 0.0 {
        Ok(value)
    } else {
        Err(Error::invalid_value(Unexpected::Float(value), &"0 or more"))
    }
}

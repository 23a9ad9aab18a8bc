//! Checks on the options that the built-in policies and routers read from a scenario.

use std::collections::BTreeMap;

use serde::de::{Deserialize, Deserializer, Error, Unexpected};

/// Reads a number that is 0 or more, and not NaN.
pub(crate) fn not_negative<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    let value = f64::deserialize(deserializer)?;
    if value >= 0.0 {
        Ok(value)
    } else {
        Err(Error::invalid_value(Unexpected::Float(value), &"0 or more"))
    }
}

/// Reads a number that is above 0.
pub(crate) fn positive<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    check_positive(f64::deserialize(deserializer)?)
}

/// Reads a table of numbers that are above 0.
pub(crate) fn positive_values<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<String, f64>, D::Error> {
    let table = BTreeMap::deserialize(deserializer)?;
    for &value in table.values() {
        check_positive(value)?;
    }
    Ok(table)
}

fn check_positive<E: Error>(value: f64) -> Result<f64, E> {
    if value > 0.0 {
        Ok(value)
    } else {
        Err(E::invalid_value(Unexpected::Float(value), &"more than 0"))
    }
}

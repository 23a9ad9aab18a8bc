//! Looking values up in a `config.json`, with messages that name the key.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::ModelError;

// Limits far above any real model's sizes, which keep products of sizes from overflowing.
pub(super) const MAX_LAYERS: usize = 1 << 12;
pub(super) const MAX_HEADS: usize = 1 << 12;
pub(super) const MAX_HEAD_DIM: usize = 1 << 12;
pub(super) const MAX_WIDTH: usize = 1 << 22;

/// JSON objects to look a key up in, the most specific first.
pub(crate) struct Keys<'a>(pub(crate) Vec<&'a Value>);

impl<'a> Keys<'a> {
    /// A null counts as a key that is left out.
    pub(crate) fn value(&self, key: &str) -> Option<&'a Value> {
        self.0
            .iter()
            .map(|object| &object[key])
            .find(|value| !value.is_null())
    }

    /// The first of several names for one thing that has a value; else the first of all.
    pub(crate) fn spelling<'k>(&self, names: &[&'k str]) -> &'k str {
        let given = names.iter().find(|name| self.value(name).is_some());
        given.unwrap_or(&names[0])
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, ModelError> {
        let parse = |value| {
            T::deserialize(value).map_err(|error| ModelError::Config(format!("{key}: {error}")))
        };
        self.value(key).map(parse).transpose()
    }

    pub(crate) fn get_or<T: DeserializeOwned>(
        &self,
        key: &str,
        default: T,
    ) -> Result<T, ModelError> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub(crate) fn need<T: DeserializeOwned>(&self, key: &str) -> Result<T, ModelError> {
        self.get(key)?
            .ok_or_else(|| ModelError::Config(format!("{key} is missing")))
    }

    /// A count from 1 to `max`.
    pub(super) fn size(&self, key: &str, max: usize) -> Result<usize, ModelError> {
        checked_size(key, self.need(key)?, max)
    }

    pub(super) fn size_or(
        &self,
        key: &str,
        default: usize,
        max: usize,
    ) -> Result<usize, ModelError> {
        checked_size(key, self.get_or(key, default)?, max)
    }

    /// The size of a part that a null turns off, whatever the family's default.
    pub(super) fn size_unless_null(
        &self,
        key: &str,
        max: usize,
    ) -> Result<Option<usize>, ModelError> {
        match self.0.iter().find_map(|object| object.get(key)) {
            None | Some(Value::Null) => Ok(None),
            Some(_) => self.size(key, max).map(Some),
        }
    }
}

pub(super) fn checked_size(key: &str, size: usize, max: usize) -> Result<usize, ModelError> {
    if !(1..=max).contains(&size) {
        return refuse(format!("{key} is {size}, but must be from 1 to {max}"));
    }
    Ok(size)
}

pub(crate) fn refuse<T>(message: impl Into<String>) -> Result<T, ModelError> {
    Err(ModelError::Config(message.into()))
}

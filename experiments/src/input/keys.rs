//! Tables of settings, with errors that name the key and the cure.

use serde::de::{DeserializeOwned, Deserializer};
pub(crate) use serde_aux::serde_introspection::serde_introspect as field_names;

use crate::error::{Error, ErrorKind, Result};

/// With more choices than this, advice names only the nearest.
const MAX_LISTED_CHOICES: usize = 20;

/// A key as the code spells it: in lower case, with underscores.
pub(crate) fn plain_key(key: &str) -> String {
    key.trim().to_lowercase().replace('-', "_")
}

/// A value from a command line: TOML, or else a bare word.
pub(crate) fn parse_value(text: &str) -> toml::Value {
    text.trim().parse().unwrap_or_else(|_| text.into())
}

/// Advice for a name that is not among `known`.
pub(crate) fn suggest(name: &str, known: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let known: Vec<String> = known.into_iter().map(|name| name.as_ref().into()).collect();
    let nearest = known
        .iter()
        .max_by(|a, b| likeness(name, a).total_cmp(&likeness(name, b)));
    match nearest {
        None => "there are none".into(),
        Some(nearest) if known.len() > MAX_LISTED_CHOICES => format!("did you mean `{nearest}`?"),
        Some(nearest) => format!(
            "did you mean `{nearest}`? The choices are {}",
            known.join(", ")
        ),
    }
}

fn likeness(typed: &str, candidate: &str) -> f64 {
    let completion = f64::from(candidate.starts_with(typed));
    let by_edits = strsim::normalized_damerau_levenshtein(typed, candidate);
    let by_letter_pairs = strsim::sorensen_dice(typed, candidate);
    completion + by_edits + by_letter_pairs
}

/// The error for `dotted`, whose part `name` is not among `known`.
pub(crate) fn unknown_key(dotted: &str, name: &str, known: &[&str]) -> Error {
    let key = dotted.into();
    let advice = suggest(name, known);
    ErrorKind::UnknownKey { key, advice }.into()
}

/// Reads a value, and names the key under `section` at which that fails.
pub(crate) fn typed<'de, T: DeserializeOwned>(
    section: &str,
    value: impl Deserializer<'de>,
) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let cause = error.inner().to_string();
        let cause = cause.lines().next().unwrap_or_default();
        match format!("{section}.{}", error.path()).trim_matches('.') {
            "" => Error::malformed(cause),
            key => Error::setting(key, format!("{key}: {cause}")),
        }
    })
}

/// As [`typed`], but a key that `T` does not have is an error.
pub(crate) fn strict<T: DeserializeOwned>(section: &str, table: toml::Table) -> Result<T> {
    check_keys(section, &table, field_names::<T>())?;
    typed(section, toml::Value::Table(table))
}

fn check_keys(section: &str, table: &toml::Table, known: &[&str]) -> Result<()> {
    let Some(key) = table.keys().find(|key| !known.contains(&key.as_str())) else {
        return Ok(());
    };
    let dotted = format!("{section}.{key}");
    Err(unknown_key(dotted.trim_start_matches('.'), key, known))
}

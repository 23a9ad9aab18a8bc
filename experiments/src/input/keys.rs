//! Tables of settings, with errors that name the key and the cure.

use anyhow::{Result, anyhow, bail};
use serde::de::{DeserializeOwned, Deserializer};
use serde_aux::serde_introspection::serde_introspect;

/// Advice for a name that is not among `known`.
pub(crate) fn choices(name: &str, known: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let known: Vec<String> = known
        .into_iter()
        .map(|name| name.as_ref().to_owned())
        .collect();
    let likeness = |other: &String| {
        f64::from(other.starts_with(name))
            + strsim::normalized_damerau_levenshtein(name, other)
            + strsim::sorensen_dice(name, other)
    };
    match known
        .iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
    {
        None => "there are none".into(),
        Some(nearest) if known.len() > 20 => format!("did you mean `{nearest}`?"),
        Some(nearest) => format!(
            "did you mean `{nearest}`? The choices are {}",
            known.join(", ")
        ),
    }
}

/// Reads a value, and names the key under `section` at which that fails.
pub(crate) fn typed<'de, T: DeserializeOwned>(
    section: &str,
    value: impl Deserializer<'de>,
) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let (path, cause) = (error.path().to_string(), error.inner().to_string());
        let cause = cause.lines().next().unwrap_or_default();
        match format!("{section}.{path}").trim_matches('.') {
            "" => anyhow!("{cause}"),
            key => anyhow!("{key}: {cause}"),
        }
    })
}

/// The same, but a key that `T` does not have is an error.
pub(crate) fn strict<T: DeserializeOwned>(section: &str, table: toml::Table) -> Result<T> {
    let known = serde_introspect::<T>();
    if let Some(key) = table.keys().find(|key| !known.contains(&key.as_str())) {
        bail!(
            "unknown key `{}`; {}",
            format!("{section}.{key}").trim_start_matches('.'),
            choices(key, known)
        );
    }
    typed(section, table)
}

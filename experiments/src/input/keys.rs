//! Tables of settings, with errors that name the key and the cure.

use serde::de::{DeserializeOwned, Deserializer};
pub(crate) use serde_aux::serde_introspection::serde_introspect as field_names;

use crate::error::{Error, ErrorKind, Result};

/// The name of a policy, a router or a backend, as it is looked up.
pub(crate) fn canonical_name(name: &str) -> String {
    name.to_lowercase().replace('_', "-")
}

/// With more choices than this, advice lists them only if none is near.
const MAX_LISTED_CHOICES: usize = 20;
/// A longer text is no misspelt name, and comparing it would take long.
const MAX_NAME_BYTES: usize = 128;
/// A name whose [`likeness`] is below this is not what was meant.
const MIN_LIKENESS: f64 = 0.6;
/// Two words whose spellings agree less than this are different words.
const MIN_WORD_LIKENESS: f64 = 0.6;
/// A word stands for a longer one that it begins, if it has this many letters.
const MIN_ABBREVIATION: usize = 3;
const ABBREVIATION_LIKENESS: f64 = 0.9;
/// How much more it counts that each typed word is in a name than that each of the name's words was typed.
const WEIGHT_OF_TYPED_WORDS: f64 = 0.7;
/// Between names with the same words, the letters decide.
const WEIGHT_OF_TIE_BREAK: f64 = 0.01;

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
    let choices = known.join(", ");
    match nearest(name, &known) {
        _ if known.is_empty() => "there are none".into(),
        None => format!("the choices are {choices}"),
        Some(nearest) if known.len() > MAX_LISTED_CHOICES => format!("did you mean `{nearest}`?"),
        Some(nearest) => format!("did you mean `{nearest}`? The choices are {choices}"),
    }
}

/// The one of `known` that `typed` most likely stands for, if any is near.
pub(crate) fn nearest(
    typed: &str,
    known: impl IntoIterator<Item = impl AsRef<str>>,
) -> Option<String> {
    if typed.len() > MAX_NAME_BYTES {
        return None;
    }
    let typed = typed.to_lowercase();
    let scored = known
        .into_iter()
        .filter(|name| name.as_ref().len() <= MAX_NAME_BYTES)
        .map(|name| (likeness(&typed, name.as_ref()), name));
    let (score, name) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (score >= MIN_LIKENESS).then(|| name.as_ref().into())
}

/// From 0 to about 1: by the letters, as for a slip of the fingers, or by the words in any order, as for one of the memory.
fn likeness(typed: &str, name: &str) -> f64 {
    let by_letters = strsim::normalized_damerau_levenshtein(typed, name);
    let by_words = WEIGHT_OF_TYPED_WORDS * share_of_words(typed, name)
        + (1.0 - WEIGHT_OF_TYPED_WORDS) * share_of_words(name, typed);
    by_letters.max(by_words) + WEIGHT_OF_TIE_BREAK * by_letters
}

/// How far the words of `these` are among those of `others`.
fn share_of_words(these: &str, others: &str) -> f64 {
    let best_match = |word| {
        words(others)
            .map(|other| word_likeness(word, other))
            .fold(0.0, f64::max)
    };
    words(these).map(best_match).sum::<f64>() / words(these).count().max(1) as f64
}

fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(['_', '-', ' ']).filter(|word| !word.is_empty())
}

fn word_likeness(a: &str, b: &str) -> f64 {
    let is_abbreviation =
        a.len().min(b.len()) >= MIN_ABBREVIATION && (a.starts_with(b) || b.starts_with(a));
    match strsim::normalized_damerau_levenshtein(a, b) {
        likeness if is_abbreviation => likeness.max(ABBREVIATION_LIKENESS),
        likeness if likeness >= MIN_WORD_LIKENESS => likeness,
        _ => 0.0,
    }
}

/// The error for `dotted`, whose part `name` is not among `known`.
fn unknown_key(dotted: &str, name: &str, known: &[&str]) -> Error {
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

/// Refuses the first key of `table` that is not among `known`.
pub(crate) fn check_keys(section: &str, table: &toml::Table, known: &[&str]) -> Result<()> {
    let Some(key) = table.keys().find(|key| !known.contains(&key.as_str())) else {
        return Ok(());
    };
    let dotted = format!("{section}.{key}");
    Err(unknown_key(dotted.trim_start_matches('.'), key, known))
}

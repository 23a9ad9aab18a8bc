//! Models that are named by their Hugging Face id.

#[cfg(feature = "hub")]
mod download;

#[cfg(feature = "engine")]
pub(crate) use download::checkpoint;
#[cfg(feature = "hub")]
pub(crate) use download::config;

/// The hub allows no longer name of a publisher or a model.
const MAX_NAME_LEN: usize = 96;

/// Whether `name` has the form `publisher/model`.
pub(crate) fn is_id(name: &str) -> bool {
    let Some((publisher, model)) = name.split_once('/') else {
        return false;
    };
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let is_word = |part: &str| {
        part.len() <= MAX_NAME_LEN
            && part.starts_with(char::is_alphanumeric)
            && part.chars().all(is_allowed)
    };
    is_word(publisher) && is_word(model) && !model.ends_with(".json")
}

#[cfg(not(feature = "hub"))]
pub(crate) fn config(id: &str) -> crate::error::Result<std::path::PathBuf> {
    Err(crate::error::Error::unsupported(format!(
        "model.name: `{id}` is no preset and no folder here, and this build cannot download it; \
         name its config.json, or turn on twinfer's feature `hub`"
    )))
}

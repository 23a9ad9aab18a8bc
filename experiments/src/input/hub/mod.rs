//! Models that are named by their Hugging Face id.
//!
//! The behaviour and the cache are those of Python's `huggingface_hub`. The crate hf-hub gives the cache's layout, and
//! not the client: that of 0.5 wants a file's headers on a ranged GET, where mirrors send them only for HEAD, and that
//! of 1.0 resumes no download, and brings Xet and a second TLS library into every build.

#[cfg(feature = "hub")]
mod cache;
#[cfg(feature = "engine")]
mod checkpoint;
#[cfg(feature = "hub")]
mod client;
#[cfg(feature = "hub")]
mod config;
#[cfg(feature = "hub")]
mod download;
#[cfg(feature = "hub")]
mod environment;
#[cfg(feature = "hub")]
mod remote;
#[cfg(feature = "hub")]
mod retry;
#[cfg(feature = "hub")]
mod snapshot;

#[cfg(feature = "engine")]
pub(crate) use checkpoint::checkpoint;
#[cfg(feature = "hub")]
pub(crate) use config::config;

/// The hub allows no longer name of a publisher or a model.
const MAX_NAME_LEN: usize = 96;
/// File systems allow none longer.
const MAX_FILE_NAME_LEN: usize = 255;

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

/// Whether `name` could be a branch, a tag or a commit, such as `refs/pr/3`. It becomes a path in the cache.
pub(crate) fn is_revision(name: &str) -> bool {
    name.split('/').all(is_file_name)
}

/// Whether a path that ends with `name` stays in its folder.
fn is_file_name(name: &str) -> bool {
    let is_forbidden = |c: char| c.is_control() || "/\\:".contains(c);
    let is_special = ["", ".", ".."].contains(&name);
    name.len() <= MAX_FILE_NAME_LEN && !is_special && !name.contains(is_forbidden)
}

#[cfg(not(feature = "hub"))]
pub(crate) fn config(
    id: &str,
    _revision: Option<&str>,
) -> crate::error::Result<std::path::PathBuf> {
    Err(crate::error::Error::unsupported(format!(
        "model.name: `{id}` is no preset and no folder here, and this build cannot download it; \
         name its config.json, or turn on twinfer's feature `hub`"
    )))
}

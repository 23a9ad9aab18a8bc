//! The variables that `huggingface_hub` reads, with its defaults (`constants.py`).

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use crate::error::{Error, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const TRUE_WORDS: [&str; 4] = ["1", "ON", "YES", "TRUE"];
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Users write huge numbers for "never", and those would overflow a clock.
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

pub(super) struct Environment {
    /// With no slash at its end.
    pub(super) endpoint: String,
    pub(super) cache: PathBuf,
    pub(super) token: Option<String>,
    pub(super) is_offline: bool,
    /// For the whole of a request that asks about a file.
    pub(super) etag_timeout: Duration,
    /// For each silence within a download.
    pub(super) download_timeout: Duration,
}

impl Environment {
    pub(super) fn read() -> Result<Self> {
        let endpoint = variable(&["HF_ENDPOINT"]).unwrap_or(DEFAULT_ENDPOINT.into());
        let Some(cache) = cache_folder() else {
            return Err(Error::external(
                "there is no home folder for Hugging Face's cache; set HF_HOME",
            ));
        };
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            cache,
            token: token(),
            is_offline: is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            etag_timeout: timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
        })
    }
}

/// The first of several names for one thing that is set, and not empty.
fn variable(names: &[&str]) -> Option<String> {
    let mut values = names.iter().filter_map(|name| env::var(name).ok());
    values.find(|value| !value.is_empty())
}

fn is_on(names: &[&str]) -> bool {
    variable(names).is_some_and(|value| TRUE_WORDS.contains(&value.to_uppercase().as_str()))
}

fn timeout(name: &str) -> Duration {
    match variable(&[name]).map(|seconds| seconds.trim().parse::<f64>()) {
        Some(Ok(seconds)) if seconds > 0.0 => {
            Duration::from_secs_f64(seconds.min(MAX_TIMEOUT.as_secs_f64()))
        }
        _ => DEFAULT_TIMEOUT,
    }
}

/// A `~` that no shell has expanded, as in a container's settings, is the home folder.
fn path(names: &[&str]) -> Option<PathBuf> {
    let path = PathBuf::from(variable(names)?);
    match path.strip_prefix("~") {
        Ok(within_home) => Some(env::home_dir()?.join(within_home)),
        Err(_) => Some(path),
    }
}

fn home() -> Option<PathBuf> {
    if let Some(home) = path(&["HF_HOME"]) {
        return Some(home);
    }
    let caches = path(&["XDG_CACHE_HOME"]).or_else(|| Some(env::home_dir()?.join(".cache")))?;
    Some(caches.join("huggingface"))
}

fn cache_folder() -> Option<PathBuf> {
    path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or_else(|| Some(home()?.join("hub")))
}

fn token() -> Option<String> {
    if is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return None;
    }
    let text = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(stored_token)?;
    let token = text.trim();
    (!token.is_empty()).then(|| token.into())
}

/// What `hf auth login` has saved.
fn stored_token() -> Option<String> {
    let file = path(&["HF_TOKEN_PATH"]).or_else(|| Some(home()?.join("token")))?;
    std::fs::read_to_string(file).ok()
}

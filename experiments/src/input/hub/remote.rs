//! From a branch or a tag to the one commit that all of a model's files come from.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use super::cache::{RepoCache, is_whole_commit};
use super::client::{Client, Entry};
use super::environment::Environment;
use super::retry::{Failure, Outlook, with_retries};
use crate::error::{Error, Result};
use crate::locks::lock;

/// Every model has it, so it is the file by which a revision is looked up.
pub(super) const CONFIG_FILE: &str = "config.json";
const DEFAULT_REVISION: &str = "main";

/// By a repository's folder in the cache, and a revision. A process looks each up once: it builds a scenario many
/// times, and loads the weights later still, while the branch may move.
static PINS: Mutex<BTreeMap<(PathBuf, String), Arc<Pin>>> = Mutex::new(BTreeMap::new());

/// What a revision was found to be.
pub(super) struct Pin {
    pub(super) commit: String,
    /// Unset while there has been no need to ask the hub.
    pub(super) is_reachable: OnceLock<bool>,
    /// Files that got a 404 with no reason. A proxy may give one by mistake, so the next process asks again.
    pub(super) presumed_absent: Mutex<BTreeSet<String>>,
}

impl Pin {
    fn new(commit: String, is_reachable: OnceLock<bool>) -> Self {
        Self {
            commit,
            is_reachable,
            presumed_absent: Mutex::default(),
        }
    }
}

/// A repository at a revision that may move.
pub(super) struct Remote {
    pub(super) id: String,
    pub(super) revision: String,
    pub(super) client: Client,
    pub(super) cache: RepoCache,
}

impl Remote {
    pub(super) fn new(id: &str, revision: Option<&str>) -> Result<Self> {
        let environment = Environment::read()?;
        Ok(Self {
            id: id.into(),
            revision: revision.unwrap_or(DEFAULT_REVISION).into(),
            cache: RepoCache::new(&environment.cache, id),
            client: Client::new(id, environment),
        })
    }

    pub(super) fn pin(&self) -> Result<Arc<Pin>> {
        let key = (self.cache.folder().into(), self.revision.clone());
        // The lock is held while the hub is asked, since two threads could get two answers.
        let mut pins = lock(&PINS);
        if let Some(pin) = pins.get(&key) {
            return Ok(pin.clone());
        }
        let pin = Arc::new(self.look_up()?);
        tracing::info!(
            "{} at `{}` is commit {}",
            self.id,
            self.revision,
            pin.commit
        );
        pins.insert(key, pin.clone());
        Ok(pin)
    }

    fn look_up(&self) -> Result<Pin> {
        let has_config = |commit: &String| self.cache.snapshot(commit).join(CONFIG_FILE).exists();
        let Some(cached) = self.cache.commit_of(&self.revision).filter(has_config) else {
            self.refuse_if_offline(CONFIG_FILE)?;
            let commit = with_retries(CONFIG_FILE, || self.current_commit());
            let commit = commit.map_err(|failure| self.not_given(CONFIG_FILE, failure))?;
            return Ok(Pin::new(commit, true.into()));
        };
        if self.client.environment.is_offline || is_whole_commit(&self.revision) {
            return Ok(Pin::new(cached, OnceLock::new()));
        }
        // With a copy to fall back on, one try is enough.
        let (commit, is_reachable) = match self.current_commit() {
            Ok(commit) => (commit, true),
            Err(failure) if failure.outlook == Outlook::Gone => {
                return Err(self.not_given(CONFIG_FILE, failure));
            }
            Err(failure) => {
                self.warn_of_fallback(&failure);
                (cached, false)
            }
        };
        Ok(Pin::new(commit, is_reachable.into()))
    }

    pub(super) fn current_commit(&self) -> Result<String, Failure> {
        const NO_CONFIG: &str = "there is no such file; check the name, and model.revision";
        const NO_COMMIT: &str = "the answer names no commit; check HF_ENDPOINT, and any proxy";

        match self.client.entry(&self.revision, CONFIG_FILE)? {
            Entry::File(_) if is_whole_commit(&self.revision) => Ok(self.revision.clone()),
            Entry::File(file) => file.commit.ok_or_else(|| Failure::lasting(NO_COMMIT)),
            Entry::Absent { is_certain: true } => Err(Failure::new(Outlook::Gone, NO_CONFIG)),
            Entry::Absent { is_certain: false } => Err(Failure::lasting(NO_CONFIG)),
        }
    }

    pub(super) fn warn_of_fallback(&self, failure: &Failure) {
        tracing::warn!(
            "the cached copy of {} is used, since Hugging Face did not give it: {}",
            self.id,
            failure.error
        );
    }

    pub(super) fn refuse_if_offline(&self, file: &str) -> Result<()> {
        if !self.client.environment.is_offline {
            return Ok(());
        }
        let message = format!(
            "model.name: `{}` is no folder here, and {} lacks its {file} at `{}`; unset HF_HUB_OFFLINE to download it",
            self.id,
            self.client.environment.cache.display(),
            self.revision
        );
        Err(Error::setting("model.name", message))
    }

    pub(super) fn not_given(&self, file: &str, failure: Failure) -> Error {
        failure.error.at(format_args!(
            "model.name: `{}` is no folder here, and Hugging Face did not give its {file} at `{}`",
            self.id, self.revision
        ))
    }
}

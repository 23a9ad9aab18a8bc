//! The files of one commit of a repository, from the cache or else from the hub.
//!
//! The files that a repository may lack are fetched before those that it must have. A copy with all of the latter is
//! therefore complete, and can be used without the hub.

use std::path::PathBuf;
use std::sync::Arc;

use super::client::{Entry, Metadata};
use super::download::Download;
use super::is_file_name;
use super::remote::{Pin, Remote};
use super::retry::{Failure, with_retries};
use crate::error::{Error, Result};
use crate::locks::lock;

pub(super) struct Snapshot {
    remote: Remote,
    pin: Arc<Pin>,
}

impl Snapshot {
    pub(super) fn open(id: &str, revision: Option<&str>) -> Result<Self> {
        let remote = Remote::new(id, revision)?;
        let pin = remote.pin()?;
        Ok(Self { remote, pin })
    }

    pub(super) fn folder(&self) -> PathBuf {
        self.remote.cache.snapshot(&self.pin.commit)
    }

    pub(super) fn has(&self, file: &str) -> bool {
        self.folder().join(file).exists()
    }

    /// Whether the cache has the file, or knows that there is none.
    fn knows(&self, file: &str) -> bool {
        self.has(file)
            || self.remote.cache.is_marked_absent(&self.pin.commit, file)
            || lock(&self.pin.presumed_absent).contains(file)
    }

    pub(super) fn is_offline(&self) -> bool {
        self.remote.client.environment.is_offline
    }

    fn is_reachable(&self) -> bool {
        if self.is_offline() {
            return false;
        }
        *self.pin.is_reachable.get_or_init(|| {
            let answer = self.remote.current_commit();
            answer
                .inspect_err(|failure| self.remote.warn_of_fallback(failure))
                .is_ok()
        })
    }

    /// The folder that the cache has under this revision, which may be that of an earlier commit.
    pub(super) fn recorded_folder(&self) -> Option<PathBuf> {
        let commit = self.remote.cache.commit_of(&self.remote.revision)?;
        Some(self.remote.cache.snapshot(&commit))
    }

    /// Makes this the copy to use without the hub.
    pub(super) fn record_revision(&self) {
        // A commit that only the cache has named may be older than what another process has recorded since.
        if self.pin.is_reachable.get() != Some(&true) {
            return;
        }
        let Remote {
            cache, revision, ..
        } = &self.remote;
        note_if_unwritable(cache.set_commit_of(revision, &self.pin.commit));
    }

    /// Fetches files that the repository may lack. Only the hub's word makes one absent, and no failure does.
    pub(super) fn fetch_those_present(&self, files: &[&str]) -> Result<()> {
        for file in files {
            if !self.knows(file) {
                self.fetch(file)?;
            }
        }
        Ok(())
    }

    /// The same for a copy that is complete, so that it is no error if the hub cannot be reached. The copy's maker may
    /// not have asked for these files, or not have noted their absence.
    pub(super) fn top_up(&self, files: &[&str]) -> Result<()> {
        if files.iter().all(|file| self.knows(file)) || !self.is_reachable() {
            return Ok(());
        }
        self.fetch_those_present(files)
    }

    pub(super) fn fetch_required(&self, file: &str) -> Result<PathBuf> {
        if !is_file_name(file) {
            let failure = Failure::lasting("it names a path outside the cache");
            return Err(self.remote.not_given(file, failure));
        }
        if !self.has(file) && !self.fetch(file)? {
            let Remote { id, revision, .. } = &self.remote;
            let message = format!(
                "model.name: `{id}` has no {file} on Hugging Face at `{revision}`; name a model that has its weights in safetensors"
            );
            return Err(Error::setting("model.name", message));
        }
        Ok(self.folder().join(file))
    }

    /// Returns whether the commit has such a file.
    fn fetch(&self, file: &str) -> Result<bool> {
        self.remote.refuse_if_offline(file)?;
        let not_given = |failure| self.remote.not_given(file, failure);
        let entry = with_retries(file, || self.remote.client.entry(&self.pin.commit, file));
        match entry.map_err(not_given)? {
            Entry::File(metadata) => self.download(file, metadata).map_err(not_given)?,
            Entry::Absent { is_certain: true } => {
                note_if_unwritable(self.remote.cache.mark_absent(&self.pin.commit, file));
            }
            Entry::Absent { is_certain: false } => {
                lock(&self.pin.presumed_absent).insert(file.into());
            }
        }
        Ok(self.has(file))
    }

    fn download(&self, file: &str, metadata: Metadata) -> Result<(), Failure> {
        let Remote { client, cache, .. } = &self.remote;
        let commit = &self.pin.commit;
        let etag = metadata
            .etag
            .unwrap_or_else(|| format!("{commit}-{file}").replace('/', "-"));
        let blob = cache.lock_blob(&etag, file)?;
        // Another process may have held the lock.
        if self.has(file) {
            return Ok(());
        }
        tracing::info!("downloading {file} of {}", self.remote.id);
        let download = Download {
            client,
            commit,
            file,
            size: metadata.size,
            blob: &blob,
        };
        download.run()?;
        Ok(cache.link(&blob, commit, file)?)
    }
}

/// A cache that can only be read still serves what it has.
fn note_if_unwritable(written: Result<()>) {
    if let Err(error) = written {
        tracing::info!("{error}");
    }
}

//! One repository's folder in Hugging Face's cache, which other programs read and write at the same time.
//!
//! | Path | Holds |
//! |---|---|
//! | `blobs/ETAG` | A file's content, which commits share |
//! | `snapshots/COMMIT/FILE` | A link to a blob, or the file itself |
//! | `.no_exist/COMMIT/FILE` | Nothing; the commit has no such file |
//! | `refs/REVISION` | The commit of a branch or a tag |

use std::fs::{self, File, TryLockError};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hf_hub::{Cache, CacheRepo, Repo};

use super::retry::pause;
use crate::error::{Error, Result};
use crate::out_dir::OutDir;
use crate::progress;

const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The digits of a commit's hash, by SHA-1 and at most.
const COMMIT_DIGITS: usize = 40;
const MAX_COMMIT_DIGITS: usize = 64;

/// Whether a revision is a whole commit hash, which cannot move.
pub(super) fn is_whole_commit(revision: &str) -> bool {
    let has_capitals = revision.contains(char::is_uppercase);
    revision.len() == COMMIT_DIGITS && is_hash(revision) && !has_capitals
}

pub(super) fn is_hash(text: &str) -> bool {
    (1..=MAX_COMMIT_DIGITS).contains(&text.len()) && text.chars().all(|c| c.is_ascii_hexdigit())
}

/// The folders of a path with slashes, which may be none, and its last part.
fn split_off_name(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

pub(super) struct RepoCache {
    layout: CacheRepo,
    folder: PathBuf,
    locks: PathBuf,
}

/// The right to write a blob.
pub(super) struct Blob {
    pub(super) path: PathBuf,
    /// Where it grows. A later run goes on from what is there.
    pub(super) partial: PathBuf,
    _lock: Option<File>,
}

impl RepoCache {
    pub(super) fn new(root: &Path, id: &str) -> Self {
        let repo = Repo::model(id.into());
        Self {
            folder: root.join(repo.folder_name()),
            locks: root.join(".locks").join(repo.folder_name()),
            layout: Cache::new(root.into()).repo(repo),
        }
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.layout.pointer_path(commit)
    }

    /// What a revision was when it was last fetched.
    pub(super) fn commit_of(&self, revision: &str) -> Option<String> {
        if is_whole_commit(revision) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        let commit = text.trim();
        is_hash(commit).then(|| commit.into())
    }

    /// hf-hub's `create_ref` writes in place, where another process could read the file while it is empty.
    pub(super) fn set_commit_of(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let (folders, name) = split_off_name(revision);
        OutDir::create(self.folder.join("refs").join(folders))?.write_text(name, commit)?;
        Ok(())
    }

    pub(super) fn is_marked_absent(&self, commit: &str, file: &str) -> bool {
        self.absent_files(commit).join(file).exists()
    }

    pub(super) fn mark_absent(&self, commit: &str, file: &str) -> Result<()> {
        let (folders, name) = split_off_name(file);
        OutDir::create(self.absent_files(commit).join(folders))?.write_text(name, "")?;
        Ok(())
    }

    fn absent_files(&self, commit: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit)
    }

    /// Waits until no other process writes the blob, which holds `file`.
    pub(super) fn lock_blob(&self, etag: &str, file: &str) -> Result<Blob> {
        let blobs = self.folder.join("blobs");
        OutDir::create(&blobs)?;
        let lock = self.lock(etag, file).ok();
        // Python's own partial file may have been written in parallel and have gaps, so ours has another name.
        let partial = match lock {
            Some(_) => format!("{etag}.twinfer.incomplete"),
            // Some network file systems have no locks. Each process then writes a file of its own.
            None => format!("{etag}.{}.incomplete", std::process::id()),
        };
        Ok(Blob {
            path: blobs.join(etag),
            partial: blobs.join(partial),
            _lock: lock,
        })
    }

    /// The same `flock` on the same file as in Python.
    fn lock(&self, etag: &str, file: &str) -> io::Result<File> {
        fs::create_dir_all(&self.locks)?;
        let path = self.locks.join(format!("{etag}.lock"));
        let lock = File::options().create(true).append(true).open(path)?;
        let mut has_told = false;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(lock),
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) => {}
            }
            if !has_told {
                progress::notice(format_args!("Waiting for another download of {file}."));
                has_told = true;
            }
            pause(LOCK_POLL_INTERVAL);
        }
    }

    /// Makes a whole blob a file of a snapshot.
    pub(super) fn link(&self, blob: &Blob, commit: &str, file: &str) -> Result<()> {
        let snapshot = self.snapshot(commit);
        OutDir::create(snapshot.join(split_off_name(file).0))?;
        let pointer = snapshot.join(file);
        // A link may be left whose blob was deleted.
        if pointer.is_symlink() && !pointer.exists() {
            let _ = fs::remove_file(&pointer);
        }
        // The link is relative, so that the cache can be moved or mounted.
        let out_of_folders = "../".repeat(file.matches('/').count());
        let blobs = Path::new(&out_of_folders).join("../../blobs");
        let target = blobs.join(blob.path.file_name().unwrap_or_default());
        if symlink(&target, &pointer).is_ok() || pointer.exists() {
            return Ok(());
        }
        fs::rename(&blob.path, &pointer).map_err(|cause| Error::io("write", &pointer, cause))
    }
}

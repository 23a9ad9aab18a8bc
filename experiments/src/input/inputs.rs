//! The files that the many scenarios of one command name, each read once.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::files::{MAX_SETTINGS_MIB, read_text};
use crate::error::Result;
use crate::locks::lock;

/// The text of a larger file is not kept, unless it cannot be read again.
const MAX_KEPT_BYTES: usize = (MAX_SETTINGS_MIB as usize) << 20;

/// What has been read. Its clones share that. The default keeps nothing, so a program that builds a scenario twice
/// sees a file that has changed in between.
#[derive(Clone, Default)]
pub(crate) struct Inputs(Option<Arc<Kept>>);

#[derive(Default)]
struct Kept {
    texts: Mutex<HashMap<PathBuf, Arc<String>>>,
    values: Mutex<HashMap<(TypeId, String), Box<dyn Any + Send>>>,
}

impl Inputs {
    /// From now on, it keeps what it reads.
    pub(crate) fn keep(&mut self) {
        self.0.get_or_insert_default();
    }

    /// As [`read_text`].
    pub(crate) fn text(&self, path: &Path, max_mib: u64) -> Result<Arc<String>> {
        let Some(kept) = &self.0 else {
            return Ok(Arc::new(read_text(path, max_mib)?));
        };
        let key = std::path::absolute(path).unwrap_or_else(|_| path.into());
        // The lock is held while the file is read, since two readers of a pipe would each get a part.
        let mut texts = lock(&kept.texts);
        if let Some(text) = texts.get(&key) {
            return Ok(text.clone());
        }
        let text = Arc::new(read_text(path, max_mib)?);
        if text.len() <= MAX_KEPT_BYTES || !path.is_file() {
            texts.insert(key, text.clone());
        }
        Ok(text)
    }

    /// What `load` gives, or has given before for `key`, which must show all that it depends on.
    pub(crate) fn loaded<T: Clone + Send + 'static>(
        &self,
        key: impl fmt::Debug,
        load: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(kept) = &self.0 else {
            return load();
        };
        let key = (TypeId::of::<T>(), format!("{key:?}"));
        if let Some(value) = lock(&kept.values)
            .get(&key)
            .and_then(|value| value.downcast_ref())
        {
            return Ok(T::clone(value));
        }
        // No lock is held, since a thread that waits for rayon within `load` may take up another caller's work.
        let value = load()?;
        lock(&kept.values).insert(key, Box::new(value.clone()));
        Ok(value)
    }
}

impl fmt::Debug for Inputs {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Inputs").finish_non_exhaustive()
    }
}

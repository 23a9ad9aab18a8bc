//! Finished simulations, a file each, so that an interrupted or sharded sweep repeats none.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::report::OutDir;

pub(super) struct Store {
    folder: Option<OutDir>,
    /// Of the running program, whose policies and built-in profiles decide results too.
    program: u64,
}

pub(super) fn fingerprint(content: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    content.hash(&mut hasher);
    hasher.finish()
}

impl Store {
    pub(super) fn open(out: Option<&OutDir>) -> Result<Self> {
        let Some(out) = out else {
            return Ok(Self {
                folder: None,
                program: 0,
            });
        };
        let program = std::env::current_exe()
            .and_then(std::fs::read)
            .context("cannot read this program's own file")?;
        Ok(Self {
            folder: Some(OutDir::create(&out.0.join("runs"))?),
            program: fingerprint(program),
        })
    }

    /// A name for `inputs` under this program; `None` if nothing is kept.
    pub(super) fn name<T: Hash>(&self, inputs: impl FnOnce() -> Result<T>) -> Result<Option<u64>> {
        self.folder
            .as_ref()
            .map(|_| Ok(fingerprint((self.program, inputs()?))))
            .transpose()
    }

    /// What is kept under `name`, or else what `compute` gives, which is then kept.
    pub(super) fn get_or(
        &self,
        name: Option<u64>,
        compute: impl FnOnce() -> Result<Value>,
    ) -> Result<Value> {
        let Some((folder, file)) = self
            .folder
            .as_ref()
            .zip(name.map(|name| format!("{name:016x}.json")))
        else {
            return compute();
        };
        let kept = std::fs::read(folder.0.join(&file))
            .ok()
            .and_then(|bytes| serde_json::from_slice(&bytes).ok());
        kept.map_or_else(
            || compute().and_then(|summary| folder.json(&file, &summary).map(|_| summary)),
            Ok,
        )
    }
}

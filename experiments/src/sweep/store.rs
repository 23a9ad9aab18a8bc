//! Finished simulations, a file each, so that an interrupted or sharded sweep repeats none.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::out_dir::OutDir;
use crate::program::Program;
use crate::scenario::{GroupSettings, Scenario};
use crate::workload::Workload;

pub(super) struct Store {
    /// The sweep's folder.
    pub(super) out: OutDir,
    runs: OutDir,
    /// Has hashed the running program, whose policies and built-in profiles decide results too.
    program: DefaultHasher,
}

impl Store {
    pub(super) fn open(out: &OutDir) -> Result<Self> {
        let file = Program::current().and_then(|program| std::fs::read(program.code));
        let file =
            file.map_err(|cause| Error::io("read", Path::new("this program's own file"), cause))?;
        let mut program = DefaultHasher::new();
        file.hash(&mut program);
        Ok(Self {
            out: out.clone(),
            runs: OutDir::create(out.path().join("runs"))?,
            program,
        })
    }

    /// A name that stands for `inputs` under this program.
    pub(super) fn name(&self, inputs: impl Hash) -> String {
        let mut hasher = self.program.clone();
        inputs.hash(&mut hasher);
        format!("{:016x}", hasher.finish())
    }

    /// The name of a simulation's file. It covers the content of every file that the scenario names.
    pub(super) fn file_name(
        &self,
        scenario: &Scenario,
        workload: &Workload,
        purpose: impl Hash,
    ) -> Result<String> {
        let mut files = DefaultHasher::new();
        workload.hash_files(&mut files);
        let loaded = format!(
            "{:?} {:?} {}",
            scenario.model(),
            Vec::from_iter(scenario.groups().iter().map(GroupSettings::profile)),
            scenario.slowdown
        );
        Ok(self.name((scenario.to_toml()?, loaded, files.finish(), purpose)) + ".json")
    }

    /// `None` if the file is missing or damaged.
    pub(super) fn read<T: DeserializeOwned>(&self, file_name: &str) -> Option<T> {
        let bytes = std::fs::read(self.runs.path().join(file_name)).ok()?;
        serde_json::from_slice(&bytes).ok()
    }

    pub(super) fn write(&self, file_name: &str, result: &impl Serialize) -> Result<()> {
        let json = serde_json::to_value(result).map_err(Error::malformed)?;
        self.runs.write_json(file_name, &json)?;
        Ok(())
    }
}

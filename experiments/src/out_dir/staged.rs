//! A result whose files are all written before any takes its place.

use std::fs::{self, File};
use std::io::{self, Write};

use serde_json::Value;

use super::folder::OutDir;
use super::pending_file::PendingFile;
use super::result_kind::{PROFILE_FILE, RESOLVED_SCENARIO_FILE, ResultKind};
use crate::error::Result;

/// Until [`StagedResult::commit`], the folder is as it was.
pub(crate) struct StagedResult<'a> {
    out: &'a OutDir,
    kind: ResultKind,
    files: Vec<(String, PendingFile)>,
}

impl<'a> StagedResult<'a> {
    pub(crate) fn new(out: &'a OutDir, kind: ResultKind) -> Self {
        let files = Vec::new();
        Self { out, kind, files }
    }

    /// A file that is an input stays as it is. Commands let only those through that say the same: the scenario that
    /// is run, and its profile.
    pub(crate) fn write(
        &mut self,
        name: &str,
        content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        debug_assert!(
            name == PROFILE_FILE || self.kind.files().contains(&name.into()),
            "ResultKind::files lacks {name}"
        );
        if !self.out.is_input(name) {
            let file = self.out.write_pending(name, content)?;
            self.files.push((name.into(), file));
        }
        Ok(())
    }

    pub(crate) fn write_text(&mut self, name: &str, text: &str) -> Result<()> {
        self.write(name, |file| file.write_all(text.as_bytes()))
    }

    pub(crate) fn write_json(&mut self, name: &str, json: &Value) -> Result<()> {
        self.write_text(name, &format!("{json:#}\n"))
    }

    /// Puts the files in the place of the earlier result's, and `json` last, as the main file.
    pub(crate) fn commit(mut self, json: &Value) -> Result<()> {
        self.write_json(self.kind.main_file(), json)?;
        let _lock = self.lock_folder();

        self.spare_a_runs_scenario();
        for name in self.outdated_files() {
            if !self.out.is_input(&name) {
                self.out.remove(&name)?;
            }
        }
        for (name, file) in self.files {
            self.out.publish(&name, file)?;
        }
        Ok(())
    }

    /// Two commands that end together take turns, where the system can lock a folder.
    fn lock_folder(&self) -> io::Result<File> {
        let folder = File::open(self.out.path())?;
        folder.lock()?;
        Ok(folder)
    }

    /// Those of the earlier result of this kind, its main file first.
    fn outdated_files(&self) -> Vec<String> {
        let mut files = self.kind.files_in(self.out.path());
        // It may be a run's.
        files.retain(|name| name != RESOLVED_SCENARIO_FILE);
        files
    }

    /// A plan may share a run's folder, but the scenario there stays the run's.
    fn spare_a_runs_scenario(&mut self) {
        if self.kind == ResultKind::Plan
            && self.out.holds(ResultKind::Run)
            && self.changes_scenario()
        {
            tracing::warn!(
                "{} holds a run of another scenario, so {RESOLVED_SCENARIO_FILE} stays that run's",
                self.out.path().display()
            );
            self.files
                .retain(|(name, _)| name != RESOLVED_SCENARIO_FILE);
        }
    }

    fn changes_scenario(&self) -> bool {
        let mut files = self.files.iter();
        let Some((name, new)) = files.find(|(name, _)| name == RESOLVED_SCENARIO_FILE) else {
            return false;
        };
        let old = self.out.path().join(name);
        !old.is_file() || fs::read(old).ok() != fs::read(new.path()).ok()
    }
}

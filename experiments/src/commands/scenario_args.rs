//! The arguments that most commands share: a scenario, `--set` and `--out`.

use std::path::PathBuf;

use clap::Args;

use crate::error::{Error, Result};
use crate::input::parse_value;
use crate::metrics::Keep;
use crate::report::OutDir;
use crate::scenario::{Registry, ScenarioBuilder};

// What a command runs when it is given no scenario.
pub(super) const SIMULATED_SCENARIO: &str = "qwen35-h100";
#[cfg(feature = "engine")]
pub(super) const REAL_SCENARIO: &str = "smollm2-cpu";

#[derive(Args, Clone)]
pub(super) struct ScenarioArgs {
    /// A TOML file, or the name of a built-in scenario [default: qwen35-h100, or smollm2-cpu on the real engine]
    pub(super) scenario: Option<String>,
    /// Override a key, as in engine.max_num_seqs=64
    #[arg(long, value_name = "KEY=VALUE")]
    pub(super) set: Vec<String>,
    /// Write the results into this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

impl ScenarioArgs {
    pub(super) fn builder(&self, default: &str, registry: &Registry) -> Result<ScenarioBuilder> {
        let mut builder = ScenarioBuilder::load(self.scenario.as_deref().unwrap_or(default))?;
        builder.document.inputs.keep();
        apply_settings(builder.registry(registry), &self.set)
    }

    pub(super) fn out_dir(&self) -> Result<Option<OutDir>> {
        create_out_dir(self.out.as_ref())
    }

    /// Only the files of `--out` need a run's records.
    pub(super) fn records_needed(&self) -> Keep {
        if self.out.is_some() {
            Keep::Steps
        } else {
            Keep::Summary
        }
    }

    /// The words that give `command` these arguments again.
    pub(super) fn command_line(&self, command: &str) -> Vec<String> {
        let mut words = vec![command.to_owned()];
        words.extend(self.scenario.clone());
        words.extend(self.set.iter().map(|setting| format!("--set={setting}")));
        words.extend(
            self.out
                .iter()
                .map(|out| format!("--out={}", out.display())),
        );
        words
    }
}

/// Commands call this before their work, so that a folder that cannot be made is found at once.
pub(super) fn create_out_dir(path: Option<&PathBuf>) -> Result<Option<OutDir>> {
    path.map(OutDir::create).transpose()
}

pub(super) fn apply_settings(
    mut builder: ScenarioBuilder,
    options: &[String],
) -> Result<ScenarioBuilder> {
    for option in options {
        let (key, value) = parse_setting(option)?;
        builder = builder.set(key, value)?;
    }
    Ok(builder)
}

/// The key and the value of one `--set`.
pub(super) fn parse_setting(option: &str) -> Result<(&str, toml::Value)> {
    match option.split_once('=') {
        Some((key, text)) => Ok((key, parse_value(text))),
        None => Err(Error::setting(
            option,
            format!("--set {option}: write it as KEY=VALUE"),
        )),
    }
}

//! The arguments that most commands share: a scenario, `--set` and `--out`.

use std::path::PathBuf;

use clap::Args;

use super::out_args;
use crate::error::{Error, Result};
use crate::input::parse_value;
use crate::metrics::Keep;
use crate::out_dir::{OutDir, ResultKind};
use crate::scenario::{REVISION_KEY, Registry, Scenario, ScenarioBuilder};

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
    pub(super) out: Option<PathBuf>,
}

impl ScenarioArgs {
    pub(super) fn builder(&self, default: &str, registry: &Registry) -> Result<ScenarioBuilder> {
        let mut builder = ScenarioBuilder::load(self.scenario.as_deref().unwrap_or(default))?;
        builder.document.inputs.keep();
        apply_settings(builder.registry(registry), &self.set)
    }

    /// The folder for a run or a plan of `scenario`.
    pub(super) fn out_dir(&self, kind: ResultKind, scenario: &Scenario) -> Result<Option<OutDir>> {
        out_args::open_for_scenario(self.out.as_ref(), kind, scenario)
    }

    /// The folder for a sweep over `builder`.
    pub(super) fn sweep_out_dir(&self, builder: &ScenarioBuilder) -> Result<Option<OutDir>> {
        let inputs = builder.document.input_files();
        out_args::open(self.out.as_ref(), ResultKind::Sweep, inputs)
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
        Some((REVISION_KEY, text)) if !parse_value(text).is_str() => {
            Ok((REVISION_KEY, text.into()))
        }
        Some((key, text)) => Ok((key, parse_value(text))),
        None => Err(Error::setting(
            option,
            format!("--set {option}: write it as KEY=VALUE"),
        )),
    }
}

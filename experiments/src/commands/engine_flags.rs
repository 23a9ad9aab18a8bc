//! The flags with which `generate` and `serve` set up their engine.

use clap::{Arg, ArgAction, ArgGroup, ArgMatches, Args, Command, FromArgMatches, value_parser};
use toml::Value;

use super::scenario_args::apply_settings;
use crate::error::Result;
use crate::scenario::ScenarioBuilder;
use crate::scenario::flags::{Engine, Flag, Meaning, ValueKind};

#[derive(Args)]
pub(super) struct EngineArgs {
    /// reference, cpu, cuda, cuda-emulated, cubecl, cubecl-emulated, or one that this program adds [default: cpu]
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// bfloat16 or float32
    #[arg(long)]
    dtype: Option<String>,
    /// Override a key, as in engine.kv_cache_dtype=fp8
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl EngineArgs {
    pub(super) fn apply(&self, mut builder: ScenarioBuilder) -> Result<ScenarioBuilder> {
        for (key, value) in [
            ("engine.backend", &self.backend),
            ("engine.dtype", &self.dtype),
        ] {
            if let Some(value) = value {
                builder = builder.set(key, value)?;
            }
        }
        apply_settings(builder, &self.set)
    }
}

/// Those of vLLM's flags in the table of flags that set one key, and what they were given.
pub(super) struct VllmFlags(Vec<(&'static str, Value)>);

impl VllmFlags {
    pub(super) fn apply(&self, mut builder: ScenarioBuilder) -> Result<ScenarioBuilder> {
        for (key, value) in &self.0 {
            builder = builder.set(key, value)?;
        }
        Ok(builder)
    }
}

fn vllm_flags() -> impl Iterator<Item = &'static Flag> {
    // `--dtype` is among the `EngineArgs`.
    Engine::Vllm
        .flags()
        .iter()
        .filter(|flag| flag.name != "dtype")
}

/// The key that a flag sets, and the flag as clap knows it.
fn to_arg(flag: &Flag) -> Option<(&'static str, Arg)> {
    let arg = Arg::new(flag.name)
        .long(flag.name)
        .help_heading("vLLM's flags");
    match flag.meaning {
        Meaning::Switch(key, value) => Some((
            key,
            arg.action(ArgAction::SetTrue)
                .help(format!("Sets {key} to {value}")),
        )),
        Meaning::Value(key, kind) => {
            let arg = arg.help(format!("Sets {key}"));
            let arg = match kind {
                ValueKind::Count => arg
                    .value_name("N")
                    .value_parser(value_parser!(i64).range(0..)),
                ValueKind::Number => arg.value_name("NUMBER").value_parser(value_parser!(f64)),
                ValueKind::Word if key == "engine.policy" => {
                    arg.value_name("NAME").visible_alias("policy")
                }
                ValueKind::Word => arg.value_name("NAME"),
            };
            Some((key, arg))
        }
        _ => None,
    }
}

/// The key and the value that a flag sets, if it is on the command line.
fn given(flag: &Flag, matches: &ArgMatches) -> Option<(&'static str, Value)> {
    match flag.meaning {
        Meaning::Switch(key, value) if matches.get_flag(flag.name) => Some((key, value.into())),
        Meaning::Value(key, ValueKind::Count) => {
            Some((key, Value::from(*matches.get_one::<i64>(flag.name)?)))
        }
        Meaning::Value(key, ValueKind::Number) => {
            Some((key, Value::from(*matches.get_one::<f64>(flag.name)?)))
        }
        Meaning::Value(key, ValueKind::Word) => {
            Some((key, matches.get_one::<String>(flag.name)?.as_str().into()))
        }
        _ => None,
    }
}

impl Args for VllmFlags {
    fn augment_args(mut command: Command) -> Command {
        for (key, arg) in vllm_flags().filter_map(to_arg) {
            // Flags that set the same key form a group, and so exclude each other.
            if !command.get_groups().any(|group| group.get_id() == key) {
                command = command.group(ArgGroup::new(key));
            }
            command = command.arg(arg.group(key));
        }
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for VllmFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(
            vllm_flags()
                .filter_map(|flag| given(flag, matches))
                .collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}

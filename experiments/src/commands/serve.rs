//! `twinfer serve`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use twinfer_scheduler::Role;

use super::engine_flags::{EngineArgs, VllmFlags};
use super::kernels_flag::KernelsFlag;
use super::listen_args::{ListenArgs, stopped_after};
use super::scenario_args::{REAL_SCENARIO, SIMULATED_SCENARIO};
use crate::error::Result;
use crate::report::Report;
use crate::scenario::{Registry, ScenarioBuilder};
use crate::twins::{self, ServeOptions};

const MAX_LEASE_SECS: u64 = 24 * 60 * 60;

#[derive(Clone, Copy, ValueEnum)]
enum WorkerRole {
    /// Compute prompts, and hold their caches
    Prefill,
    /// Read those caches, and generate
    Decode,
}

#[derive(Args)]
pub(super) struct ServeArgs {
    /// A TOML file, or the name of a built-in scenario [default: qwen35-h100 if simulated, or else smollm2-cpu]
    scenario: Option<String>,
    /// A checkpoint folder, a GGUF file or a Hugging Face id. A preset or a config.json gets random weights
    #[arg(long)]
    model: Option<String>,
    /// Answer with placeholder text, at the times that the simulator predicts
    #[arg(long, conflicts_with = "kernels")]
    simulated: bool,
    #[command(flatten)]
    listen: ListenArgs,
    /// The names that clients may ask for [default: the model's]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    served_model_name: Vec<String>,
    /// Write each request's time and lengths to this new file, as a trace for `simulate`
    #[arg(long, value_name = "CSV")]
    record: Option<PathBuf>,
    /// Be one worker of a split deployment, whose caches NIXL moves
    #[arg(long, ignore_case = true, conflicts_with = "simulated")]
    role: Option<WorkerRole>,
    /// The secret by which such workers know each other [default: one in the user's folder of settings]
    #[arg(
        long,
        value_name = "KEY",
        env = "TWINFER_TRANSFER_KEY",
        hide_env_values = true,
        allow_hyphen_values = true
    )]
    transfer_key: Option<String>,
    /// The name by which decode workers reach this prefill worker; TWINFER_TRANSFER_HOST is read too [default: --host, or this host's name]
    #[arg(long, value_name = "HOST", requires = "role")]
    transfer_host: Option<String>,
    /// How long this prefill worker holds a cache that no decode worker asks about [default: 30]
    #[arg(long, value_name = "SECONDS", requires = "role", value_parser = clap::value_parser!(u64).range(1..=MAX_LEASE_SECS))]
    lease: Option<u64>,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    kernels: KernelsFlag,
    #[command(flatten)]
    vllm_flags: VllmFlags,
}

impl ServeArgs {
    fn builder(&self) -> Result<ScenarioBuilder> {
        let default = if self.simulated {
            SIMULATED_SCENARIO
        } else {
            REAL_SCENARIO
        };
        let builder = match (&self.scenario, &self.model) {
            (Some(scenario), Some(model)) => ScenarioBuilder::load(scenario)?.model(model),
            (Some(scenario), None) => ScenarioBuilder::load(scenario)?,
            (None, Some(model)) => ScenarioBuilder::new(model),
            (None, None) => ScenarioBuilder::load(default)?,
        };
        self.engine.apply(self.vllm_flags.apply(builder)?)
    }

    fn options(&self) -> ServeOptions {
        ServeOptions {
            simulated: self.simulated,
            api_key: self.listen.api_key(),
            model_names: self.served_model_name.clone(),
            max_requests: Some(self.listen.max_requests),
            record: self.record.clone(),
            role: self.role.map(|role| match role {
                WorkerRole::Prefill => Role::Prefill,
                WorkerRole::Decode => Role::Decode,
            }),
            transfer_key: self.transfer_key.clone(),
            transfer_host: self.transfer_host.clone(),
            lease: self.lease.map(Duration::from_secs),
        }
    }
}

pub(super) fn run(args: &ServeArgs, registry: &Registry) -> Result<Report> {
    let registry = &args.kernels.apply(registry)?;
    let scenario = args.builder()?.registry(registry).build()?;
    twins::serve(&scenario, args.listen.listen()?, &args.options()).map(stopped_after)
}

//! `twinfer serve`.

use std::net::TcpListener;
use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::engine_flags::{EngineArgs, VllmFlags};
use super::kernels_flag::KernelsFlag;
use super::scenario_args::{REAL_SCENARIO, SIMULATED_SCENARIO};
use crate::error::{Error, Result};
use crate::report::Report;
use crate::scenario::{Registry, ScenarioBuilder};
use crate::twins::{self, ServeOptions};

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
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The key that clients must send; VLLM_API_KEY is read too
    #[arg(
        long,
        env = "TWINFER_API_KEY",
        hide_env_values = true,
        allow_hyphen_values = true
    )]
    api_key: Option<String>,
    /// The names that clients may ask for [default: the model's]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    served_model_name: Vec<String>,
    /// The most requests that run or wait; more get 429
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    max_requests: u32,
    /// Write each request's time and lengths to this new file, as a trace for `simulate`
    #[arg(long, value_name = "CSV")]
    record: Option<PathBuf>,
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
            api_key: self
                .api_key
                .clone()
                .or_else(|| std::env::var("VLLM_API_KEY").ok()),
            model_names: self.served_model_name.clone(),
            max_requests: Some(self.max_requests),
            record: self.record.clone(),
        }
    }

    fn listen(&self) -> Result<TcpListener> {
        let Self { host, port, .. } = self;
        TcpListener::bind((host.as_str(), *port)).map_err(|cause| {
            let message =
                format!("cannot listen on {host}:{port}; choose another --host or --port: {cause}");
            Error::setting("port", message)
        })
    }
}

pub(super) fn run(args: &ServeArgs, registry: &Registry) -> Result<Report> {
    let registry = &args.kernels.apply(registry)?;
    let scenario = args.builder()?.registry(registry).build()?;
    let requests = twins::serve(&scenario, args.listen()?, &args.options())?;
    let text = format!("Stopped after {requests} requests.");
    Ok(Report::new(json!({"requests": requests}), text))
}

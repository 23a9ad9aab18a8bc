//! `twinfer route`.

use clap::{ArgGroup, Args};
use twinfer_server::ServerOptions;

use super::listen_args::{ListenArgs, stopped_after};
use super::scenario_args::{REAL_SCENARIO, apply_settings};
use crate::error::Result;
use crate::report::Report;
use crate::scenario::{Registry, Scenario, ScenarioBuilder};
use crate::twins::{self, WorkerUrls};

#[derive(Args)]
#[command(group = ArgGroup::new("workers").args(["worker", "prefill", "decode"]).multiple(true).required(true))]
pub(super) struct RouteArgs {
    /// A TOML file, or the name of a built-in scenario. Only its routers and SLOs are used
    scenario: Option<String>,
    /// A replica, as in http://node1:8000. Repeat it for several
    #[arg(long, value_name = "URL", conflicts_with_all = ["prefill", "decode"])]
    worker: Vec<String>,
    /// A server with --role prefill. Repeat it for several
    #[arg(long, value_name = "URL", requires = "decode")]
    prefill: Vec<String>,
    /// A server with --role decode. Repeat it for several
    #[arg(long, value_name = "URL", requires = "prefill")]
    decode: Vec<String>,
    /// The router of every role, as engine.router
    #[arg(long, value_name = "NAME")]
    router: Option<String>,
    /// Override a key, as in prefill.router=prefix-aware
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// The workers' --api-key [default: the front's own]
    #[arg(
        long,
        value_name = "KEY",
        env = "TWINFER_WORKER_API_KEY",
        hide_env_values = true,
        allow_hyphen_values = true
    )]
    worker_api_key: Option<String>,
    #[command(flatten)]
    listen: ListenArgs,
}

impl RouteArgs {
    /// A scenario must have a model, which plays no part here.
    fn scenario(&self, registry: &Registry) -> Result<Scenario> {
        let mut builder = ScenarioBuilder::load(self.scenario.as_deref().unwrap_or(REAL_SCENARIO))?;
        if !self.prefill.is_empty() {
            for section in ["prefill", "decode"] {
                builder.document.insert_default(section, "replicas", 1);
            }
        }
        if let Some(router) = &self.router {
            builder = builder.set("engine.router", router)?;
        }
        apply_settings(builder.registry(registry), &self.set)?.build()
    }
}

pub(super) fn run(args: &RouteArgs, registry: &Registry) -> Result<Report> {
    let scenario = args.scenario(registry)?;
    let mut options = ServerOptions::default();
    options.api_key = args.listen.api_key();
    options.max_requests = args.listen.max_requests;
    let workers = WorkerUrls {
        prefill: args.prefill.clone(),
        decode: [&args.worker[..], &args.decode].concat(),
        key: args.worker_api_key.clone().or(options.api_key.clone()),
    };
    twins::route(&scenario, workers, args.listen.listen()?, options).map(stopped_after)
}

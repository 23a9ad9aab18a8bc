//! `twinfer bench`.

use std::time::Duration;

use clap::Args;

use super::scenario_args::{REAL_SCENARIO, ScenarioArgs};
use crate::error::Result;
use crate::out_dir::ResultKind;
use crate::report::{self, Report};
use crate::scenario::Registry;
use crate::twins::{self, BenchOptions};

#[derive(Args)]
pub(super) struct BenchArgs {
    #[command(flatten)]
    scenario: ScenarioArgs,
    /// The server, as in http://127.0.0.1:8000. Its key is read from OPENAI_API_KEY
    #[arg(long)]
    url: String,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// Send messages to /v1/chat/completions, and not token ids. A workload with images is always sent so
    #[arg(long)]
    chat: bool,
    /// The most seconds for one request
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
}

pub(super) fn run(args: &BenchArgs, registry: &Registry) -> Result<Report> {
    let scenario = args.scenario.builder(REAL_SCENARIO, registry)?.build()?;
    let out = args.scenario.out_dir(ResultKind::Run, &scenario)?;
    let mut options = BenchOptions::new(&args.url);
    options.api_key = std::env::var("OPENAI_API_KEY").ok();
    options.model_name = args.served_model_name.clone();
    options.chat = args.chat;
    options.timeout = Duration::from_secs(args.timeout.into());
    report::bench(&scenario, &twins::bench(&scenario, &options)?, out.as_ref())
}

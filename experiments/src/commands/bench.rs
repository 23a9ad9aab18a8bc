use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::Args;
use serde_json::Value;

use super::ScenarioArgs;
use crate::load::Endpoint;
use crate::registry::Plugins;
use crate::report::{Collector, Report, Summary};
use crate::scenario::Scenario;

#[derive(Args)]
pub(crate) struct BenchArgs {
    #[command(flatten)]
    scenario: ScenarioArgs,
    /// The server, as in http://127.0.0.1:8000. Its key is read from OPENAI_API_KEY
    #[arg(long)]
    url: String,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// The most seconds for one request
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
}

pub(super) fn run(args: &BenchArgs, plugins: &Plugins) -> Result<Report> {
    let scenario = Scenario::new(&args.scenario.source("smollm2-cpu")?, plugins)?;
    let (workload, out) = (scenario.load_workload()?, args.scenario.out_dir()?);
    ensure!(
        !workload.has_pictures(),
        "bench sends token ids, which cannot carry images; remove them from [workload]"
    );
    let endpoint = Endpoint::new(
        &args.url,
        args.served_model_name.clone(),
        Duration::from_secs(args.timeout.into()),
    )?;
    let mut run = Collector::default().with_progress(workload.len());
    endpoint.play(&workload, scenario.spec.vocab, &mut run)?;

    let summary = Summary::new(&run, &scenario.slo, scenario.num_gpus());
    if let Some(reason) = summary
        .failures
        .keys()
        .next()
        .filter(|_| summary.completed == 0)
    {
        bail!("every request failed ({reason}); check that the scenario describes this server");
    }
    let mut json = summary.to_json();
    (json["kind"], json["model_id"]) = ("measured".into(), endpoint.model.clone().into());
    // A client cannot see these.
    ["preemptions", "peak_running", "peak_pool_use", "steps"]
        .iter()
        .for_each(|key| json[key] = Value::Null);
    if let Some(out) = out {
        out.scenario(&scenario)?;
        out.requests(&mut run)?;
        out.json("summary.json", &json)?;
    }
    Ok(Report::new(
        json,
        format!(
            "Measured through HTTP: {}\n{}",
            endpoint.model,
            summary.to_text()
        ),
    ))
}

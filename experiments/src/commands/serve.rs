use std::net::TcpListener;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Serialize;
use serde_json::json;
use twinfer_engine::Twin;
use twinfer_server::{ServedModel, Server, ServerOptions, Tokenizer, TraceWriter};

use super::EngineArgs;
use crate::real::Real;
use crate::registry::Plugins;
use crate::report::{Report, tell, warn};
use crate::scenario::{Deployment, Scenario, Source};
use crate::twins::real_time::RealTimeSimulation;

#[derive(Args)]
pub(crate) struct ServeArgs {
    /// A TOML file, or the name of a built-in scenario [default: qwen35-h100 if simulated, or else smollm2-cpu]
    scenario: Option<String>,
    /// A checkpoint folder or a Hugging Face id. A preset or a config.json gets random weights
    #[arg(long)]
    model: Option<String>,
    /// Answer with placeholder text, at the times that the simulator predicts
    #[arg(long)]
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
    keys: Keys,
}

#[derive(Args, Serialize)]
#[command(next_help_heading = "vLLM's flags, each the same as that key of [engine]")]
struct Keys {
    #[arg(long, value_name = "N")]
    max_model_len: Option<u32>,
    #[arg(long, value_name = "N")]
    max_num_seqs: Option<u32>,
    #[arg(long, value_name = "N")]
    max_num_batched_tokens: Option<u32>,
    #[arg(long, value_name = "DTYPE")]
    kv_cache_dtype: Option<String>,
    #[arg(long, value_name = "SHARE")]
    gpu_memory_utilization: Option<f64>,
    #[arg(long, value_name = "N")]
    tensor_parallel_size: Option<u32>,
    #[arg(long, value_name = "NAME", visible_alias = "scheduling-policy")]
    policy: Option<String>,
    #[arg(long, num_args = 0, default_missing_value = "true")]
    enable_expert_parallel: Option<bool>,
    #[arg(long, num_args = 0, default_missing_value = "true")]
    enforce_eager: Option<bool>,
    #[arg(long, num_args = 0, default_missing_value = "true")]
    enable_prefix_caching: Option<bool>,
    #[arg(long, conflicts_with = "enable_prefix_caching")]
    #[serde(skip)]
    no_enable_prefix_caching: bool,
}

impl ServeArgs {
    fn source(&self) -> Result<Source> {
        let default = self.model.is_none().then_some(if self.simulated {
            "qwen35-h100"
        } else {
            "smollm2-cpu"
        });
        let mut source = self
            .scenario
            .as_deref()
            .or(default)
            .map(Source::load)
            .transpose()?
            .unwrap_or_default();
        self.model
            .iter()
            .for_each(|name| _ = source.insert("model", "name", name.clone().into()));
        let off = self
            .keys
            .no_enable_prefix_caching
            .then(|| ("enable_prefix_caching".into(), false.into()));
        for (key, value) in toml::Table::try_from(&self.keys)?.into_iter().chain(off) {
            source.insert("engine", &key, value);
        }
        self.engine.apply(source)
    }
}

/// What answers requests, with its deployment, its text, and a line that says what it is.
type Ready = (Box<dyn Twin>, Deployment, Tokenizer, String);

fn simulated(source: &Source, plugins: &Plugins) -> Result<Ready> {
    let scenario = Scenario::new(source, plugins)?;
    let (deployment, text) = (
        scenario.deploy()?,
        Tokenizer::open(Path::new(&scenario.model.name))?,
    );
    Ok((
        Box::new(RealTimeSimulation::new(deployment.simulation(plugins)?)),
        deployment,
        text,
        format!("Simulated: {}", scenario.title()),
    ))
}

fn real(source: Source, plugins: &Plugins) -> Result<Ready> {
    let mut real = Real::new(source, plugins)?;
    let text = real.text()?;
    let (title, has_tower) = (real.scenario.title_on(&real.info.device), real.has_tower()?);
    real.load_tower(has_tower);
    let started = real.start(plugins)?;
    Ok((Box::new(started.engine), started.deployment, text, title))
}

pub(super) fn run(args: &ServeArgs, plugins: &Plugins) -> Result<Report> {
    let (source, key) = (
        args.source()?,
        args.api_key
            .clone()
            .or_else(|| std::env::var("VLLM_API_KEY").ok()),
    );
    ensure!(
        key.as_deref() != Some(""),
        "the API key is empty; give one, or leave it out"
    );
    let listener = TcpListener::bind((args.host.as_str(), args.port)).with_context(|| {
        format!(
            "cannot listen on {}:{}; choose another --host or --port",
            args.host, args.port
        )
    })?;
    let is_open = key.is_none() && !listener.local_addr()?.ip().is_loopback();
    warn(is_open.then_some("anyone who can reach this address may use the server; set --api-key"));
    let given_name = source
        .get("model", "name")
        .and_then(toml::Value::as_str)
        .map(String::from);
    let names = if args.served_model_name.is_empty() {
        Vec::from_iter(given_name)
    } else {
        args.served_model_name.clone()
    };

    let (mut twin, deployment, text, title) = if args.simulated {
        simulated(&source, plugins)
    } else {
        real(source, plugins)
    }?;
    let scenario = &deployment.scenario;
    let mut model = ServedModel::new(
        names,
        &scenario.spec,
        scenario.engine(),
        scenario.tower(),
        text,
    );
    if args.simulated {
        model = model.simulated();
    }
    let mut options = ServerOptions::default();
    options.api_key = key;
    options.max_requests = args.max_requests;
    if let Some(path) = &args.record {
        let trace = TraceWriter::create(path)
            .with_context(|| format!("--record: cannot make a new file {}", path.display()))?;
        options.trace = Some(trace);
    }
    tell(title);
    let server = Server::start(listener, &mut *twin, model, options)?;
    tell(format_args!("Listening on http://{}", server.address()));
    let requests = server.run()?;
    Ok(Report::new(
        json!({"requests": requests}),
        format!("Stopped after {requests} requests."),
    ))
}

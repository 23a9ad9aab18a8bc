//! A scenario's deployment behind OpenAI's API, on either twin.

use std::net::TcpListener;
use std::path::{Path, PathBuf};

use twinfer_server::{ServedModel, Server, ServerError, ServerOptions, Tokenizer, TraceWriter};

use super::setup::{EngineSetup, vision_tower};
use crate::error::{Error, Locate, Result};
use crate::progress;
use crate::scenario::Scenario;
use crate::twins::playing::new_simulation;
use crate::twins::real_time::RealTimeSimulation;

/// How [`serve`] treats its clients.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct ServeOptions {
    /// Answers with placeholder text, at the times that the simulator predicts.
    pub simulated: bool,
    /// The key that clients must send.
    pub api_key: Option<String>,
    /// The names that clients may ask for. With none, the model's as the scenario gives it.
    pub model_names: Vec<String>,
    /// The most requests that run or wait; more get 429. By default 4096.
    pub max_requests: Option<u32>,
    /// A new file, for each request's time and lengths as a trace.
    pub record: Option<PathBuf>,
}

/// Serves on `listener` until the process gets SIGTERM or SIGINT and the running requests have ended. Returns how many
/// requests there were.
pub fn serve(scenario: &Scenario, listener: TcpListener, options: &ServeOptions) -> Result<u64> {
    // These come before the weights, which may take minutes.
    if options.api_key.as_deref() == Some("") {
        return Err(ServerError::EmptyApiKey.into());
    }
    let address = listener.local_addr().map_err(ServerError::from)?;
    if options.api_key.is_none() && !address.ip().is_loopback() {
        tracing::warn!("anyone who can reach this address may use the server; set --api-key");
    }

    if options.simulated {
        serve_simulator(scenario, listener, options)
    } else {
        serve_engine(scenario, listener, options)
    }
}

fn serve_simulator(
    scenario: &Scenario,
    listener: TcpListener,
    options: &ServeOptions,
) -> Result<u64> {
    let mut twin = RealTimeSimulation::new(new_simulation(&scenario.deploy()?)?);
    let tokenizer = Tokenizer::open(Path::new(scenario.model_name()))?;
    let model = served_model(scenario, model_names(scenario, options), tokenizer).simulated();
    let server = Server::start(listener, &mut twin, model, server_options(options)?)?;
    announce_and_run(server, &format!("Simulated: {}", scenario.title()))
}

fn serve_engine(scenario: &Scenario, listener: TcpListener, options: &ServeOptions) -> Result<u64> {
    scenario.warn_of_unused_keys();
    let mut setup = EngineSetup::new(scenario)?;
    let files = setup.find_weights()?;
    let tokenizer = files.tokenizer()?;
    if !files.may_have_vision_tower()? {
        setup.leave_out_vision_tower();
    }
    let mut started = setup.start(&files)?;
    let fitted = &started.deployment.scenario;
    let model = served_model(fitted, model_names(scenario, options), tokenizer);
    let server = Server::start(
        listener,
        &mut started.engine,
        model,
        server_options(options)?,
    )?;
    let requests = announce_and_run(server, &fitted.title_on(&started.device));
    started.engine.stop_now();
    requests
}

/// `title` is one line that says what is served.
fn announce_and_run(server: Server, title: &str) -> Result<u64> {
    progress::notice(title);
    progress::notice(format_args!("Listening on http://{}", server.address()));
    Ok(server.run()?)
}

fn model_names(scenario: &Scenario, options: &ServeOptions) -> Vec<String> {
    if !options.model_names.is_empty() {
        return options.model_names.clone();
    }
    let given = scenario
        .document
        .get("model", "name")
        .and_then(toml::Value::as_str);
    vec![given.unwrap_or(scenario.model_name()).into()]
}

fn server_options(options: &ServeOptions) -> Result<ServerOptions> {
    let mut server = ServerOptions::default();
    server.api_key = options.api_key.clone();
    server.max_requests = options.max_requests.unwrap_or(server.max_requests);
    if let Some(path) = &options.record {
        let trace =
            TraceWriter::create(path).map_err(|cause| Error::io("make a new file", path, cause));
        server.trace = Some(trace.at("--record")?);
    }
    Ok(server)
}

fn served_model(scenario: &Scenario, names: Vec<String>, tokenizer: Tokenizer) -> ServedModel {
    ServedModel::new(
        names,
        scenario.model(),
        scenario.engine(),
        vision_tower(scenario),
        tokenizer,
    )
}

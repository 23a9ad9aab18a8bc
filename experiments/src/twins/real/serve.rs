//! A scenario's deployment behind OpenAI's API, on either twin.

use std::net::TcpListener;
use std::path::{Path, PathBuf};

use twinfer_engine::Twin;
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

/// A twin that is ready for requests.
struct LoadedTwin {
    twin: Box<dyn Twin>,
    model: ServedModel,
    /// One line that says what it is.
    title: String,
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

    let names = model_names(scenario, options);
    let mut loaded = if options.simulated {
        load_simulator(scenario, names)?
    } else {
        load_engine(scenario, names)?
    };
    let server = Server::start(
        listener,
        &mut *loaded.twin,
        loaded.model,
        server_options(options)?,
    )?;
    progress::notice(loaded.title);
    progress::notice(format_args!("Listening on http://{address}"));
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

fn load_simulator(scenario: &Scenario, names: Vec<String>) -> Result<LoadedTwin> {
    let simulation = new_simulation(&scenario.deploy()?)?;
    let tokenizer = Tokenizer::open(Path::new(scenario.model_name()))?;
    Ok(LoadedTwin {
        twin: Box::new(RealTimeSimulation::new(simulation)),
        model: served_model(scenario, names, tokenizer).simulated(),
        title: format!("Simulated: {}", scenario.title()),
    })
}

fn load_engine(scenario: &Scenario, names: Vec<String>) -> Result<LoadedTwin> {
    scenario.warn_of_unused_keys();
    let mut setup = EngineSetup::new(scenario)?;
    let files = setup.find_weights()?;
    let tokenizer = files.tokenizer()?;
    if !files.may_have_vision_tower()? {
        setup.leave_out_vision_tower();
    }
    let title = setup.scenario.title_on(&setup.info.device);
    let started = setup.start(&files)?;
    Ok(LoadedTwin {
        twin: Box::new(started.engine),
        model: served_model(&started.deployment.scenario, names, tokenizer),
        title,
    })
}

//! A scenario's deployment behind OpenAI's API, on either twin.

use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use twinfer_scheduler::Role;
use twinfer_server::{
    PeerOptions, ServedModel, Server, ServerError, ServerOptions, Tokenizer, TraceWriter,
    TransferTerms, check_nixl,
};

use super::peers::{advertised_host, transfer_key};
use super::setup::{EngineSetup, StartedEngine, WorkerPlace, vision_tower};
use crate::error::{Error, Locate, Result};
use crate::progress;
use crate::scenario::Scenario;
use crate::twins::playing::new_simulation;
use crate::twins::real_time::RealTimeSimulation;

/// As in vLLM.
const DEFAULT_LEASE: Duration = Duration::from_secs(30);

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
    /// Makes it one prefill or one decode worker, whose caches NIXL moves. That needs the feature `nixl`, and the
    /// worker's memory is kept until the process ends.
    pub role: Option<Role>,
    /// The secret by which such workers know each other. By default, one that is kept among the user's settings.
    pub transfer_key: Option<String>,
    /// The name by which decode workers reach a prefill worker. By default its address, or else its host's name.
    pub transfer_host: Option<String>,
    /// How long a prefill worker holds a cache that no decode worker asks about. By default 30 seconds.
    pub lease: Option<Duration>,
}

impl ServeOptions {
    /// The most that `max_requests` may be.
    pub(crate) const MAX_REQUESTS: u32 = 1 << 20;
}

/// Serves on `listener` until the process gets SIGTERM or SIGINT and the running requests have ended. Returns how many
/// requests there were.
pub fn serve(scenario: &Scenario, listener: TcpListener, options: &ServeOptions) -> Result<u64> {
    // These come before the weights, which may take minutes.
    if options.api_key.as_deref() == Some("") {
        return Err(ServerError::EmptyApiKey.into());
    }
    let address = listener.local_addr().map_err(ServerError::from)?;
    warn_if_open(address, options.api_key.as_deref());

    match (options.simulated, options.role) {
        (true, Some(_)) => Err(Error::unsupported(
            "a simulated server has no cache to move, and so no role",
        )),
        (true, None) => serve_simulator(scenario, listener, options),
        (false, _) => serve_engine(scenario, listener, address, options),
    }
}

pub(super) fn warn_if_open(address: SocketAddr, api_key: Option<&str>) {
    if api_key.is_none() && !address.ip().is_loopback() {
        tracing::warn!("anyone who can reach this address may use the server; set --api-key");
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

fn serve_engine(
    scenario: &Scenario,
    listener: TcpListener,
    address: SocketAddr,
    options: &ServeOptions,
) -> Result<u64> {
    scenario.warn_of_unused_keys();
    let place = options.role.map(|role| WorkerPlace { role, host: None });
    let setup = EngineSetup::for_worker(scenario, place)?;
    let StartedServer {
        mut started,
        model,
        options,
    } = StartedServer::new(scenario, setup, address, options)?;
    let fitted = &started.deployment.scenario;
    let mut title = fitted.title_on(&started.device);
    if options.peers.is_some() {
        title = format!("A {} worker: {title}", fitted.groups()[0].role_name());
    }
    let server = Server::start(listener, &mut started.engine, model, options)?;
    let requests = announce_and_run(server, &title);
    started.engine.stop_now();
    requests
}

/// An engine, and all that a server needs besides.
pub(super) struct StartedServer {
    pub(super) started: StartedEngine,
    pub(super) model: ServedModel,
    pub(super) options: ServerOptions,
}

impl StartedServer {
    /// `given` is the scenario of `setup` before it was fitted. The server will listen at `address`.
    pub(super) fn new(
        given: &Scenario,
        mut setup: EngineSetup,
        address: SocketAddr,
        options: &ServeOptions,
    ) -> Result<Self> {
        let groups = setup.scenario.groups();
        let is_lone_worker = groups.len() == 1 && groups[0].role != Role::Combined;
        // These come before the weights, which may take minutes.
        let mut identity = None;
        if is_lone_worker {
            check_nixl().map_err(Error::unsupported)?;
            let key = transfer_key(options.transfer_key.as_deref())?;
            let host = advertised_host(options.transfer_host.as_deref(), address)?;
            identity = Some((key, host));
        }

        let files = setup.find_weights()?;
        let tokenizer = files.tokenizer()?;
        if !files.may_have_vision_tower()? {
            setup.leave_out_vision_tower();
        }
        let started = setup.start(&files)?;
        let mut server_options = server_options(options)?;
        if let Some((key, host)) = identity {
            let shard = &started.deployment.output_group().shard;
            server_options.peers = Some(PeerOptions {
                key,
                host,
                lease: options.lease.unwrap_or(DEFAULT_LEASE),
                terms: TransferTerms::new(shard, files.sample()?.as_deref()),
            });
        }
        Ok(Self {
            model: served_model(
                &started.deployment.scenario,
                model_names(given, options),
                tokenizer,
            ),
            started,
            options: server_options,
        })
    }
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

//! Starting, running and stopping the server.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use tokio::runtime::Runtime;
use twinfer_engine::{EngineError, Twin, play};
use twinfer_scheduler::Role;

use crate::app::AppState;
use crate::body::BodyReader;
use crate::connections::raise_file_limit;
use crate::dispatcher::Dispatcher;
use crate::handle::{TwinCommand, TwinHandle};
use crate::handoff::WorkerRole;
use crate::lifecycle::{Stoppable, new_runtime, shut_down, spawn_http};
use crate::metrics::ServerMetrics;
use crate::model::ServedModel;
use crate::peer::{Agent, Fetcher, Lender, PeerOptions};
use crate::prepare::Preparer;
use crate::queue::QueueSlots;
use crate::reporter::Reporter;
use crate::routes::router;
use crate::trace::TraceWriter;
use crate::transfers::Transfers;

const DEFAULT_MAX_REQUESTS: u32 = 4096;

/// Why a server cannot start or go on. A bad request is no such reason: it gets an error response.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ServerError {
    /// The model was given an empty list of names.
    #[error("the served model has no name")]
    NoModelName,
    /// The key is the empty string.
    #[error("the API key is empty; give one, or leave it out")]
    EmptyApiKey,
    /// The socket, the signal handlers or the HTTP thread cannot be set up.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// A prefill or a decode worker cannot take part in transfers.
    #[error("{0}")]
    Transfers(String),
    /// A front's workers are not as it needs them.
    #[error("{0}")]
    Workers(String),
    /// The twin has failed.
    #[error(transparent)]
    Twin(#[from] EngineError),
}

/// How a server treats its clients.
#[non_exhaustive]
pub struct ServerOptions {
    /// The key that all requests must send, but those to `/health` and `/metrics`.
    pub api_key: Option<String>,
    /// The most requests that run or wait; more get 429.
    pub max_requests: u32,
    /// Where each request's time and lengths are recorded.
    pub trace: Option<TraceWriter>,
    /// For an engine that is a prefill or a decode worker by itself.
    #[doc(hidden)]
    pub peers: Option<PeerOptions>,
    /// Whether its only client is the front of a measured run.
    #[doc(hidden)]
    pub is_measured: bool,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            api_key: None,
            max_requests: DEFAULT_MAX_REQUESTS,
            trace: None,
            peers: None,
            is_measured: false,
        }
    }
}

/// A server that accepts connections. Their requests wait until [`Server::run`] is called.
pub struct Server<'a> {
    twin: &'a mut dyn Twin,
    address: SocketAddr,
    state: Arc<AppState>,
    commands: Receiver<TwinCommand>,
    trace: Option<TraceWriter>,
    is_measured: bool,
    lease: Duration,
    /// Through which decode workers read the pool of a prefill worker.
    _agent: Option<Agent>,
    runtime: Runtime,
}

impl<'a> Server<'a> {
    /// Starts the HTTP thread, takes over the process's handling of SIGTERM and SIGINT, and raises its soft limit on
    /// open files.
    pub fn start(
        listener: TcpListener,
        twin: &'a mut dyn Twin,
        model: ServedModel,
        options: ServerOptions,
    ) -> Result<Self, ServerError> {
        let name = model.names.first().ok_or(ServerError::NoModelName)?;
        if options.api_key.as_deref() == Some("") {
            return Err(ServerError::EmptyApiKey);
        }
        // A measured run has no limit on its requests.
        raise_file_limit(if options.is_measured {
            DEFAULT_MAX_REQUESTS
        } else {
            options.max_requests
        });
        let metrics = ServerMetrics::new(name, twin.cluster_state());
        let model = Arc::new(model);
        let (handle, commands) = TwinHandle::new(twin.waker());
        let address = listener.local_addr()?;
        let lease = options.peers.as_ref().map(|peers| peers.lease);
        let (role, agent) =
            take_role(twin, options.peers, address).map_err(ServerError::Transfers)?;
        let state = Arc::new(AppState {
            metrics,
            bodies: BodyReader::default(),
            preparer: Preparer::new(model.clone()),
            model,
            twin: handle,
            role,
            queue_slots: QueueSlots::new(options.max_requests),
        });
        let runtime = new_runtime()?;
        let routes = router(state.clone(), options.api_key, options.is_measured);
        spawn_http(&runtime, listener, routes, state.clone())?;
        Ok(Self {
            twin,
            address,
            state,
            commands,
            trace: options.trace,
            is_measured: options.is_measured,
            lease: lease.unwrap_or_default(),
            _agent: agent,
            runtime,
        })
    }

    /// Where the server listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What makes [`Server::run`] return at once, from any thread.
    #[doc(hidden)]
    pub fn stopper(&self) -> impl FnOnce() + Send + use<> {
        let state = self.state.clone();
        move || state.quit()
    }

    /// Drives the twin on this thread until SIGTERM or SIGINT, and then until the running requests have ended or a
    /// second signal comes. Returns how many requests have ended. If the twin is stuck then, a further signal ends the
    /// process.
    pub fn run(self) -> Result<u64, ServerError> {
        let AppState { model, metrics, .. } = &*self.state;
        let reporter = Reporter::new(self.is_measured);
        let transfers = Transfers::new(metrics, self.lease);
        let mut dispatcher = Dispatcher::new(
            model,
            metrics,
            self.commands,
            self.trace,
            reporter,
            transfers,
        );
        let played = play(self.twin, &mut dispatcher);
        let ended_requests = dispatcher.close();
        if let WorkerRole::Decode(fetcher) = &self.state.role {
            fetcher.close();
        }
        shut_down(self.runtime);
        played?;
        Ok(ended_requests)
    }
}

fn take_role(
    twin: &mut dyn Twin,
    peers: Option<PeerOptions>,
    address: SocketAddr,
) -> Result<(WorkerRole, Option<Agent>), String> {
    let Some(role) = twin.cluster_state().lone_role() else {
        return Ok((WorkerRole::Whole, None));
    };
    let layout = twin.as_engine().and_then(|engine| engine.pool_layout());
    let (Some(peers), Some(layout)) = (peers, layout) else {
        return Err(
            "a prefill or a decode worker by itself needs the real engine, and a transfer key"
                .into(),
        );
    };
    if role == Role::Prefill {
        let (lender, agent) = Lender::new(peers, &layout, address)?;
        return Ok((WorkerRole::Prefill(lender), Some(agent)));
    }
    Ok((
        WorkerRole::Decode(Fetcher::new(peers, layout, address)?),
        None,
    ))
}

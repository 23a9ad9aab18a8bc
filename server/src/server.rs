//! Starting, running and stopping the server.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Notify;
use twinfer_engine::{EngineError, Twin, play};

use crate::body::BodyReader;
use crate::connections::{raise_file_limit, serve_connections};
use crate::dispatcher::Dispatcher;
use crate::handle::{TwinCommand, TwinHandle};
use crate::metrics::ServerMetrics;
use crate::model::ServedModel;
use crate::prepare::Preparer;
use crate::queue::QueueSlots;
use crate::routes::{AppState, router};
use crate::timeouts::Timeouts;
use crate::trace::TraceWriter;

const DEFAULT_MAX_REQUESTS: u32 = 4096;
/// The bodies that are being read or parsed.
const BODIES_BYTES: u32 = 256 << 20;
/// How long clients have to read what is left, once the last request has ended.
const DRAIN_TIME: Duration = Duration::from_secs(5);
/// How long the HTTP thread has to send an error to the clients whose requests were cut off.
const LAST_ERRORS_TIME: Duration = Duration::from_millis(50);
/// How long the twin's thread has to quit.
const QUIT_TIME: Duration = Duration::from_secs(1);
/// The exit code that a shell gives a process which SIGINT has ended.
const INTERRUPTED: i32 = 130;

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
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            api_key: None,
            max_requests: DEFAULT_MAX_REQUESTS,
            trace: None,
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
        raise_file_limit(options.max_requests);
        let metrics = ServerMetrics::new(name, twin.cluster_state());
        let model = Arc::new(model);
        let (handle, commands) = TwinHandle::new(twin.waker());
        let state = Arc::new(AppState {
            metrics,
            bodies: BodyReader::new(BODIES_BYTES, Timeouts::default()),
            preparer: Preparer::new(model.clone()),
            model,
            twin: handle,
            queue_slots: QueueSlots::new(options.max_requests),
            api_key: options.api_key,
        });
        let address = listener.local_addr()?;
        let runtime = spawn_http(listener, &state)?;
        Ok(Self {
            twin,
            address,
            state,
            commands,
            trace: options.trace,
            runtime,
        })
    }

    /// Where the server listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Drives the twin on this thread until SIGTERM or SIGINT, and then until the running requests have ended or a
    /// second signal comes. Returns how many requests have ended. If the twin is stuck then, a further signal ends the
    /// process.
    pub fn run(self) -> Result<u64, ServerError> {
        let AppState { model, metrics, .. } = &*self.state;
        let mut dispatcher = Dispatcher::new(model, metrics, self.commands, self.trace);
        let played = play(self.twin, &mut dispatcher);
        let ended_requests = dispatcher.close();
        std::thread::sleep(LAST_ERRORS_TIME);
        // Dropping the runtime would wait for each image that is being decoded.
        self.runtime.shutdown_background();
        played?;
        Ok(ended_requests)
    }
}

/// Serves HTTP until a signal comes and the requests have drained, and then tells the twin's thread to quit.
fn spawn_http(listener: TcpListener, state: &Arc<AppState>) -> io::Result<Runtime> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()?;
    let _context = runtime.enter();
    let mut signals = StopSignals::handle()?;

    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let stop_accepting = Arc::new(Notify::new());
    let connections_closed = runtime.spawn(serve_connections(
        listener,
        router(state.clone()),
        Timeouts::default(),
        stop_accepting.clone().notified_owned(),
    ));

    let state = state.clone();
    runtime.spawn(async move {
        signals.next().await;
        tracing::warn!("Letting the running requests finish; a second signal stops at once.");
        stop_accepting.notify_one();
        let drained = async {
            state.queue_slots.drain().await;
            tokio::time::sleep(DRAIN_TIME).await;
        };
        tokio::select! {
            _ = connections_closed => {}
            () = drained => {}
            () = signals.next() => {}
        }
        state.twin.quit();

        // This task has been dropped by then, unless the twin's thread is stuck, as in a user's policy.
        tokio::time::sleep(QUIT_TIME).await;
        tracing::warn!("The scheduler does not stop; another signal ends the process.");
        signals.next().await;
        std::process::exit(INTERRUPTED);
    });
    Ok(runtime)
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn handle() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

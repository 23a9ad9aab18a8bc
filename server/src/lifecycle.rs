//! The HTTP thread of a server or a front, from its start to the signal that stops it.

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Notify;

use crate::connections::serve_connections;
use crate::queue::QueueSlots;
use crate::timeouts::Timeouts;

/// How long clients have to read what is left, once the last request has ended.
const DRAIN_TIME: Duration = Duration::from_secs(5);
/// How long the HTTP thread has to send an error to the clients whose requests were cut off.
const LAST_ERRORS_TIME: Duration = Duration::from_millis(50);
/// How long the caller's thread has to quit.
const QUIT_TIME: Duration = Duration::from_secs(1);
/// The exit code that a shell gives a process which SIGINT has ended.
const INTERRUPTED: i32 = 130;

/// What a signal stops.
pub(crate) trait Stoppable: Send + Sync + 'static {
    fn queue_slots(&self) -> &QueueSlots;

    /// No more connections are accepted.
    fn begin_to_stop(&self) {}

    /// Makes the caller's thread, which has the schedulers or the routers, return.
    fn quit(&self);
}

pub(crate) fn new_runtime() -> io::Result<Runtime> {
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
}

/// Serves HTTP until a signal comes and the requests have drained, and then tells the caller's thread to quit.
pub(crate) fn spawn_http(
    runtime: &Runtime,
    listener: TcpListener,
    router: Router,
    state: Arc<impl Stoppable>,
) -> io::Result<()> {
    let _context = runtime.enter();
    let mut signals = StopSignals::handle()?;

    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let stop_accepting = Arc::new(Notify::new());
    let connections_closed = runtime.spawn(serve_connections(
        listener,
        router,
        Timeouts::default(),
        stop_accepting.clone().notified_owned(),
    ));

    runtime.spawn(async move {
        signals.next().await;
        tracing::warn!("Letting the running requests finish; a second signal stops at once.");
        stop_accepting.notify_one();
        state.begin_to_stop();
        let drained = async {
            state.queue_slots().drain().await;
            tokio::time::sleep(DRAIN_TIME).await;
        };
        tokio::select! {
            _ = connections_closed => {}
            () = drained => {}
            () = signals.next() => {}
        }
        state.quit();

        // This task has been dropped by then, unless the caller's thread is stuck, as in a user's policy.
        tokio::time::sleep(QUIT_TIME).await;
        tracing::warn!("The scheduler does not stop; another signal ends the process.");
        signals.next().await;
        std::process::exit(INTERRUPTED);
    });
    Ok(())
}

/// For when the caller's thread has quit.
pub(crate) fn shut_down(runtime: Runtime) {
    std::thread::sleep(LAST_ERRORS_TIME);
    // Dropping the runtime would wait for each image that is being decoded.
    runtime.shutdown_background();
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
